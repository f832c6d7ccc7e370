"""Ways to make a convex core from unconstrained parameters."""
