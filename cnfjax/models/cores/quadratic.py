"""A convex quadratic: the one kind of core that is not Lipschitz."""

import math
from collections.abc import Hashable
from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from cnfjax.models.affine_map import AffineMap
from cnfjax.models.cores.sum import Term
from cnfjax.models.lipschitz.slope_sets import SlopeSet, slope_set
from cnfjax.models.ops import Ops, T
from cnfjax.numerics import namespace


class Quadratic(Term):
    """`x -> |slopes @ x + intercepts|^2 / 2`, with `slopes` shaped (n, d)."""

    slopes: Array
    intercepts: Array

    @classmethod
    def of_curvature(cls, mu: float, like: Any) -> Self:
        """`mu |x|^2 / 2` in the length and dtype of `like`, with `mu` rounded up."""
        xp = namespace(like)
        root = mu**0.5 * (1 + float(jnp.finfo(like.dtype).eps))
        return cls(root * xp.eye(len(like), dtype=like.dtype), xp.zeros_like(like))

    @property
    def element_shape(self) -> tuple[int, ...]:
        return self.slopes.shape[1:]

    @property
    def width(self) -> int:
        return len(self.slopes)

    @property
    def batch(self) -> Hashable:
        return type(self)

    def lower(self, ops: Ops[T], x: T) -> T:
        return ops.sum_squares(ops.affine(self.slopes, self.intercepts, x))

    def planes(self) -> tuple[Array, Array]:
        return self.slopes, self.intercepts

    def precompose(self, change: AffineMap) -> Self:
        return type(self)(*change._replace(scale=change.scale**0.5).planes(*self.planes()))

    def slope_set(self, tight: bool) -> SlopeSet:
        zeros = namespace(self.slopes).zeros_like(self.slopes[0])
        return slope_set(zeros, None, zeros[0] + math.inf, zeros[0])

    def lipschitz_bound(self) -> Array:
        return self.slope_set(tight=False).radius
