"""Samples, a shape and a loss as a problem in the solvers' units, and the limits on its size."""

import functools

import numpy as np

from cnfjax.arrays import Floats
from cnfjax.data.box import extend_for_box
from cnfjax.data.samples import Samples
from cnfjax.fitting.regress.sizes import value_rounding, without_outliers
from cnfjax.models.shape import Shape
from cnfjax.precision import DOUBLE
from cnfjax.solvers.regression.neighbours import neighbour_count
from cnfjax.solvers.regression.problem import Loss, RegressionProblem
from cnfjax.solvers.subgradient import Halfspaces

MAX_POINTS = 10_000
_MAX_ON_A_LINE = 1_000_000
_MAX_FOR_CLARABEL = 2_000
_MAX_ENTRIES = 2**25  # in the normals of the constraints, of which a step holds several copies
# Beyond this an iteration takes about a second, and the last digits are far below the noise.
MANY_POINTS = 2_000
# Outliers are moved to this many standard deviations of the other values, or beyond those.
_REACH = 30.0
# The best plane under a robust loss takes so many reweighted fits, on at most so many rows.
_REWEIGHTINGS = 20
_TREND_ROWS = 2**14
# The values stay this share of their rounding inside an interval.
_MARGIN = 1e-3


class Formulation:
    """The solvers see whitened points, and the values as `(values - centre) / y_scale`.

    The samples' context holds any covariates, with entries of order one.

    Attributes:
        firsts, owners: The first sample at each distinct point, and each sample's point.
        whitening: The distinct points, whitened, with the directions that a box needs.
        y_scale: The size of the values, or of those that the shape forces.
        units: The solvers' unit of each whitened slope, which a Lipschitz bound can make small.
        rounding: For each sample, the least error that counts, in the units of the values.
    """

    def __init__(self, samples: Samples, shape: Shape, loss: Loss) -> None:
        is_homogeneous = shape.homogeneous
        if is_homogeneous:
            samples = samples.about_zero()
        self.samples = samples
        self.shape = shape
        self.loss = loss
        self.is_homogeneous = is_homogeneous
        whitening = samples.whitening
        self.firsts = samples.starts_of_distinct_points()[: None if whitening.rank else 1]
        self.owners = np.searchsorted(self.firsts, np.arange(len(samples.rows)), "right") - 1
        self.whitening, self.halfspaces = extend_for_box(
            whitening._replace(points=whitening.points[self.firsts]), samples, shape
        )
        self.usual = without_outliers(samples.values) if loss.is_robust else samples.values
        near = samples.values.clip(self.usual.min(), self.usual.max())
        self.centre = 0.0 if is_homogeneous else float(np.average(near, weights=samples.weights))
        forced = np.abs(shape.least_norm_slope) @ samples.points.std(0)
        size = float(max(self.usual.std(), forced, is_homogeneous * abs(self.usual.mean())))
        is_constant = size <= 16 * DOUBLE * abs(samples.offset)
        self.y_scale = (abs(samples.offset) or 1.0) if is_constant else size
        self.rounding = value_rounding(samples)
        self.units = np.ones(len(self.whitening.to_user))
        if shape.lipschitz is not None:
            self.units = np.minimum(shape.lipschitz * self.whitening.user.scales / self.y_scale, 1)

    @property
    def is_long_line(self) -> bool:
        count, dim = self.whitening.points.shape
        return dim == 1 and count > MANY_POINTS and not self.is_homogeneous

    @property
    def needs_clarabel(self) -> bool:
        """Whether the interior-point method cannot take this problem."""
        is_bounded = self.samples.bounds is not None
        return self.is_homogeneous or is_bounded or self.is_long_line or not self.whitening.rank

    @property
    def suits_clarabel(self) -> bool:
        count, dim = self.whitening.points.shape
        return dim <= 1 or count * max(dim, 5) <= 5 * _MAX_FOR_CLARABEL

    def problem(self, ridge: float) -> RegressionProblem:
        return self._problem._replace(ridge=ridge * self._problem.ridge)

    def user_slopes(self, slopes: Floats) -> Floats:
        """Convert the solvers' slopes to the coordinates of the samples."""
        return self.y_scale * self.units * slopes @ self.whitening.to_user

    def check_size(self) -> None:
        """Refuse what is too large for the exact solvers."""
        count, dim = self.whitening.points.shape
        if self.whitening.rank == 0:
            return
        _check_size(count, dim, len(self.halfspaces.limits))
        if self.needs_clarabel and not self.suits_clarabel:
            raise ValueError(
                f"x has {count:,} distinct points in {dim} dimensions. With interval or "
                f"homogeneous, an exact `regress` takes {_MAX_FOR_CLARABEL:,}, and fewer above 5 "
                "dimensions. Pass max_planes."
            )

    @functools.cached_property
    def _problem(self) -> RegressionProblem:
        """The problem with a ridge of 1."""
        samples = self.samples
        points = self.whitening.points * self.units
        weights = samples.weights / samples.weights.sum() * len(points)
        values = samples.values - self.centre
        to_user = self.units[:, None] * self.whitening.to_user
        widths = 1 / np.maximum(np.linalg.norm(to_user, axis=0), 1e-100)
        from_user = widths[:, None] * np.linalg.pinv(to_user * widths)

        def admit(slopes: Floats) -> Floats:
            theirs = slopes @ to_user
            return slopes + (self.shape.project(theirs) - theirs) @ from_user

        normals = self.units[:, None] * self.halfspaces.normals
        sizes = np.hypot(np.linalg.norm(normals, axis=0), self.halfspaces.limits / self.y_scale)
        radii = None
        if self.shape.lipschitz is not None:
            radii = self.shape.lipschitz * self.whitening.user.scales / self.units
        reach = max(_REACH * self.y_scale, 2 * abs(self.usual - self.centre).max())
        reach = reach if self.loss.is_robust else np.inf
        # A light sample's slope is pulled as much less as its value is.
        stiffness = np.square(self.units) * (np.arange(len(self.units)) < self.whitening.rank)
        ridge = np.outer(np.bincount(self.owners, weights).clip(1e-8), stiffness)
        margin = _MARGIN * self.rounding + 8 * DOUBLE * abs(samples.offset)
        problem = RegressionProblem(
            points=points,
            owners=self.owners,
            values=values,
            weights=weights,
            loss=self.loss,
            halfspaces=Halfspaces(normals / sizes, self.halfspaces.limits / sizes),
            radii=radii,
            ridge=ridge if self.loss.curvature else ridge / self.y_scale,
            trend=self._trend(points[self.owners], values.clip(-reach, reach), weights),
            admit=admit,
            is_homogeneous=self.is_homogeneous,
            bounds=None if samples.bounds is None else self._bounds(samples.bounds) - self.centre,
            margin=np.minimum.reduceat(margin, self.firsts),
            reach=reach,
            covariates=points[self.owners, :0]
            if samples.context is None
            else samples.context.nearest,
        )
        return problem.in_units(self.y_scale)[0]

    def _bounds(self, bounds: Floats) -> Floats:
        low = np.maximum.reduceat(bounds[:, 0], self.firsts)
        high = np.minimum.reduceat(bounds[:, 1], self.firsts)
        return np.column_stack([low, high])

    def _trend(self, points: Floats, values: Floats, weights: Floats) -> Floats:
        """Return the slope of the best plane."""
        design = np.column_stack([points, np.full(len(points), float(not self.is_homogeneous))])
        rows = np.s_[:: 1 + (self.loss != Loss()) * len(values) // _TREND_ROWS]
        return best_linear(design[rows], values[rows], weights[rows], self.loss, self.y_scale)[:-1]


def best_linear(design: Floats, values: Floats, weights: Floats, loss: Loss, size: float) -> Floats:
    """Fit a linear model to values of this size, by iteratively reweighted least squares."""
    roots = np.sqrt(weights)
    for _ in range(1 if loss == Loss() else _REWEIGHTINGS):
        coefficients = np.linalg.lstsq(design * roots[:, None], values * roots)[0]
        errors = values - design @ coefficients
        # Near zero the loss counts as a parabola, so that no weight is infinite.
        errors = np.copysign(np.maximum(abs(errors), 1e-2 * size), errors)
        roots = np.sqrt(weights * loss.derivative(errors) / errors)
    return np.asarray(coefficients, np.float64)


def check_size_early(samples: Samples, shape: Shape, least_rank: int) -> None:
    """Refuse what is too large before the points are factorised."""
    dim = max(int(shape.bounded.sum()), least_rank, min(samples.points.shape[1], 1))
    sides = int(np.isfinite([shape.low, shape.high]).sum())
    _check_size(len(samples.starts_of_distinct_points()), dim, sides)


def _check_size(count: int, dim: int, sides: int) -> None:
    entries = count * (neighbour_count(count, dim) + sides + dim) * dim
    if count > (_MAX_ON_A_LINE if dim == 1 else MAX_POINTS) or entries > _MAX_ENTRIES:
        raise ValueError(
            f"x has {count:,} distinct points, too many for `regress`: exactly, it takes "
            f"{MAX_POINTS:,}, a million on a line, and fewer above 20 dimensions (1,800 in 50, "
            "500 in 100). Pass max_planes, or use `fit`; both take the same shapes."
        )
