"""Stand-ins for costly convex functionals that are convex and Lipschitz by construction."""

from cnfjax.fitting.nets import ball_net, box_net, simplex_net
from cnfjax.fitting.recipe import Recipe, uniform_recipe
from cnfjax.fitting.reconstruct import reconstruct
from cnfjax.fitting.report import ReconstructionReport
from cnfjax.kernel import argmax_affine, max_affine
from cnfjax.models import Functional, MaxAffine, apply, from_directions, lipschitz_bound

__version__ = "0.1.0"

__all__ = [
    "Functional",
    "MaxAffine",
    "Recipe",
    "ReconstructionReport",
    "apply",
    "argmax_affine",
    "ball_net",
    "box_net",
    "from_directions",
    "lipschitz_bound",
    "max_affine",
    "reconstruct",
    "simplex_net",
    "uniform_recipe",
]
