"""Small convex programs: arrays in, arrays out."""
