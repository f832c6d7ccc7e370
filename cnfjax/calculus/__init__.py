"""Minimisers, proximal points and conjugates of any convex model, in pure JAX."""

from cnfjax.calculus.api import argmin, conjugate, prox
from cnfjax.calculus.solution import Solution

__all__ = ["Solution", "argmin", "conjugate", "prox"]
