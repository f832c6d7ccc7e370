"""Smooth maxima of planes."""

from cnfjax.models.cores.smooth import SmoothTerms
from cnfjax.models.lipschitz.slope_sets import SlopeSet, enclosing_ellipsoid, slope_set
from cnfjax.models.ops import Ops, T
from cnfjax.numerics import lengths


class LogSumExp(SmoothTerms):
    """Each term is `t log mean exp(planes / t)`, whose slopes are averages of the planes'."""

    def lower(self, ops: Ops[T], x: T) -> T:
        return ops.logsumexp(ops.affine(*self.planes(), x), self.temperatures, self.weights)

    def slope_set(self, tight: bool) -> SlopeSet:
        slopes = self.weights[:, None, None] * self.slopes
        size = lengths(slopes).max(1).sum()
        if not tight:
            return slope_set(0 * slopes[0, 0], None, size, self.rounding_error(size))
        centres, factors, radii = enclosing_ellipsoid(slopes)
        return slope_set(centres.sum(0), factors, radii.sum(), self.rounding_error(size))
