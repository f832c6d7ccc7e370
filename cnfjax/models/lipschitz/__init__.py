"""Upper bounds on the Lipschitz constant of a core."""
