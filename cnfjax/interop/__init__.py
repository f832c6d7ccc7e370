"""Models outside JAX: in convex solvers, and in files."""
