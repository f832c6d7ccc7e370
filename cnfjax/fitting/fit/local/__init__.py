"""How `fit` learns the integral of a density, from the total values of fields on a grid."""
