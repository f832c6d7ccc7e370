"""The kinds of convex core, one to a file."""
