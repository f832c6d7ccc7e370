"""Hilbert spaces of curves, fields and random variables, for `space=`."""

from cnfjax.spaces.base import Euclidean, Space
from cnfjax.spaces.gram import RKHS, Gram
from cnfjax.spaces.grids import L2, Sobolev, Weighted

__all__ = ["L2", "RKHS", "Euclidean", "Gram", "Sobolev", "Space", "Weighted"]
