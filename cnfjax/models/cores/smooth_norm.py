"""Smooth norms of planes. The norm of one plane is a smooth hinge."""

from cnfjax.models.cores.smooth import SmoothTerms
from cnfjax.models.lipschitz.slope_sets import SlopeSet, slope_set
from cnfjax.models.ops import Ops, T
from cnfjax.numerics import lengths


class SmoothNorm(SmoothTerms):
    """Each term is `sqrt(|planes|^2 + t^2) - t`, whose slopes are `z @ slopes` with `|z| < 1`."""

    def lower(self, ops: Ops[T], x: T) -> T:
        return ops.smooth_norm(ops.affine(*self.planes(), x), self.temperatures, self.weights)

    def slope_set(self, tight: bool) -> SlopeSet:
        slopes = self.weights[:, None, None] * self.slopes
        size = lengths(slopes.reshape(len(slopes), -1)).sum()
        return slope_set(0 * slopes[0, 0], slopes, 0 * size, self.rounding_error(size))
