"""A convex quadratic."""

from collections.abc import Hashable
from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from cnfjax.models.affine_map import AffineMap
from cnfjax.models.cores.sum import SteepTerm
from cnfjax.models.ops import Ops, T
from cnfjax.numerics import namespace


class Quadratic(SteepTerm):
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
