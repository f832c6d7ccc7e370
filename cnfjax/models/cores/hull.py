"""The largest convex function of a given Lipschitz constant under some points."""

from typing import Self

import equinox as eqx
from jax import Array

from cnfjax.models.affine_map import AffineMap
from cnfjax.models.constraints import NONNEGATIVE, replace
from cnfjax.models.cores.mapped import Mapped
from cnfjax.models.ops import Ops, T


class Hull(Mapped):
    """`min  w . values + rate |h - w . points - m . rays|`.

    The weights `w` lie in the simplex, and `m >= 0`. So it never rises along a ray.
    """

    points: Array
    values: Array
    rays: Array
    rate: Array = eqx.field(metadata=NONNEGATIVE)

    @property
    def size(self) -> int:
        return self.points.shape[1]

    @property
    def radius(self) -> Array:
        return self.rate

    @property
    def width(self) -> int:
        return 3 * self.size

    def lower(self, ops: Ops[T], x: T) -> T:
        heights = ops.affine(*self.planes(), x)
        return ops.lower_hull(heights, self.points, self.values, self.rays, self.rate)

    def precompose(self, change: AffineMap) -> Self:
        values, rate = change.scale * self.values, change.scale * self.rate
        return replace(super().precompose(change), values=values, rate=rate)
