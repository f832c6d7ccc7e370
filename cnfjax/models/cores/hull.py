"""The largest convex function under some points: formula (5.4) as a model."""

from typing import Self

import equinox as eqx
from jax import Array

from cnfjax.models.affine_map import AffineMap
from cnfjax.models.constraints import NONNEGATIVE, replace
from cnfjax.models.cores.sum import Term
from cnfjax.models.lipschitz.slope_sets import SlopeSet, slope_set
from cnfjax.models.ops import Ops, T
from cnfjax.numerics import lengths, namespace, norm_rounding


class Hull(Term):
    """`min  w . values + rate |h - w . points - m . rays|`, for `h = slopes @ x + intercepts`.

    The weights `w` lie in the simplex, and `m >= 0`. So it never rises along a ray.

    Attributes:
        slopes, intercepts: `None` for `h = x`.
    """

    points: Array
    values: Array
    rays: Array
    rate: Array = eqx.field(metadata=NONNEGATIVE)
    slopes: Array | None = None
    intercepts: Array | None = None

    @property
    def element_shape(self) -> tuple[int, ...]:
        return (self.points if self.slopes is None else self.slopes).shape[1:]

    @property
    def width(self) -> int:
        return 3 * self.points.shape[1]

    def lower(self, ops: Ops[T], x: T) -> T:
        heights = ops.affine(*self.planes(), x)
        return ops.lower_hull(heights, self.points, self.values, self.rays, self.rate)

    def planes(self) -> tuple[Array, Array]:
        if self.slopes is not None and self.intercepts is not None:
            return self.slopes, self.intercepts
        identity = namespace(self.points).eye(self.points.shape[1], dtype=self.points.dtype)
        return identity, 0 * identity[0]

    def precompose(self, change: AffineMap) -> Self:
        scaled = replace(self, values=change.scale * self.values, rate=change.scale * self.rate)
        if change.only_scales:
            return scaled
        slopes, intercepts = change._replace(scale=1).planes(*self.planes())
        return replace(scaled, slopes=slopes, intercepts=intercepts)

    def slope_set(self, tight: bool) -> SlopeSet:
        factor = self.rate * self.planes()[0]
        rounding = lengths(factor.ravel()) * 8 * norm_rounding(len(factor), factor.dtype)
        return slope_set(0 * factor[0], factor[None], 0 * rounding, rounding)

    def lipschitz_bound(self) -> Array:
        return self.rate if self.slopes is None else super().lipschitz_bound()
