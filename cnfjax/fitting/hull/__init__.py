"""`convex_hull`: the largest convex function under the data."""
