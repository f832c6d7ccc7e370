"""The best values of a stated shape at the samples, in and out of the solver's units."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from cnfjax.arrays import Floats
from cnfjax.data.box import extend_for_box
from cnfjax.data.constraints import SlopeConstraints
from cnfjax.data.samples import Samples
from cnfjax.fitting.interpolation.planes import Planes
from cnfjax.host.progress import Track
from cnfjax.solvers.regression import solve
from cnfjax.solvers.regression.conic import Clash, solve_conic
from cnfjax.solvers.regression.few_planes import solve_few
from cnfjax.solvers.regression.neighbours import neighbour_count
from cnfjax.solvers.regression.problem import Loss, Problem
from cnfjax.solvers.subgradient import Halfspaces

MAX_POINTS, _MAX_ON_A_LINE, _MAX_FOR_CLARABEL = 10_000, 1_000_000, 2_000
_MAX_ENTRIES = 2**25  # in the normals of the constraints, of which a step holds several copies
_MAX_ITERATIONS = 150
# Beyond this an iteration takes about a second, and the last digits are far below the noise.
MANY_POINTS = 2_000


class FittedValues(NamedTuple):
    """A value and a subgradient, in whitened coordinates, at each distinct point.

    Attributes:
        gap: That of a model, from its residuals: the share of its cost that may be needless.
        converged: Whether the solver's own gap is small enough.
    """

    values: Floats
    slopes: Floats
    gap: Callable[[Floats], float]
    converged: bool
    iterations: int


class Regression:
    """
    Attributes:
        whitening: Of the distinct points.
        y_scale: The size of the values, or of those that the shape forces.
    """

    def __init__(
        self, samples: Samples, shape: SlopeConstraints, track: Track, is_homogeneous: bool
    ) -> None:
        samples = samples.about_zero() if is_homogeneous else samples
        self.samples, self.shape, self.track = samples, shape, track
        self.is_homogeneous = is_homogeneous
        firsts = samples.starts_of_distinct_points()
        self.owners = np.repeat(np.arange(len(firsts)), np.diff(firsts, append=len(samples.rows)))
        whitening = samples.whitening
        self.whitening, self.halfspaces = extend_for_box(
            whitening._replace(points=whitening.points[firsts]), samples, shape
        )
        self.centre = np.average(samples.values, weights=samples.weights) * (not is_homogeneous)
        self.bounds = None if samples.bounds is None else samples.bounds[firsts]
        forced = np.abs(shape.least_norm_slope) @ samples.points.std(0)
        y_scale = float(
            max(samples.values.std(), forced, is_homogeneous * abs(samples.values.mean()))
        )
        self.y_scale = y_scale if y_scale > samples.resolution else abs(samples.offset) or 1.0

    def problem(self, loss: Loss, ridge: float) -> tuple[Problem, Floats]:
        """`loss` is in the units of the values. Also what turns its slopes into whitened ones."""
        whitening = self.whitening
        halfspaces = self.halfspaces
        y_scale = self.y_scale
        weights = self.samples.weights
        radii, units = None, np.ones(len(whitening.to_user))
        if self.shape.lipschitz is not None:
            radii = self.shape.lipschitz * whitening.user.scales / y_scale
            units = np.minimum(radii, 1)
        to_user = y_scale * units[:, None] * whitening.to_user
        normals = y_scale * units[:, None] * halfspaces.normals
        sizes = np.hypot(np.linalg.norm(normals, axis=0), halfspaces.limits)
        widths = 1 / np.maximum(np.linalg.norm(to_user, axis=0), 1e-100)
        from_user = widths[:, None] * np.linalg.pinv(to_user * widths)

        def admit(slopes: Floats) -> Floats:
            theirs = slopes @ to_user
            return slopes + (self.shape.project(theirs) - theirs) @ from_user

        if loss.curvature:
            loss = Loss(1, loss.low / y_scale, loss.high / y_scale)
            if loss.high < 1:  # a narrow loss is nearly a quantile's, and is scaled like one
                loss, ridge = Loss(loss.high, -1, 1), ridge / loss.high
        values = (self.samples.values - self.centre) / y_scale
        weights = weights / weights.sum() * len(whitening.points)
        design = np.column_stack([whitening.points * units, np.ones(len(whitening.points))])
        design[:, -1] *= not self.is_homogeneous
        design = design[self.owners]
        roots = np.sqrt(weights)
        trend = np.linalg.lstsq(design * roots[:, None], values * roots)[0][:-1]
        stiffness = ridge * np.square(units) * (np.arange(len(units)) < whitening.rank)
        # A light sample's slope is pulled as much less as its value is.
        stiffness = np.outer(np.bincount(self.owners, weights).clip(1e-8), stiffness)
        problem = Problem(
            whitening.points * units,
            self.owners,
            values,
            weights,
            loss,
            Halfspaces(normals / sizes, halfspaces.limits / sizes),
            None if radii is None else radii / units,
            stiffness,
            trend,
            admit,
            self.is_homogeneous,
            None if self.bounds is None else (self.bounds - self.centre) / y_scale,
        )
        return problem, y_scale * units

    def few_planes(self, loss: Loss, ridge: float, count: int, effort: float) -> tuple[Planes, int]:
        """Also how many steps it took."""
        problem, units = self.problem(loss, ridge)
        # SciPy's threads and NumPy's would fight for twenty times as long as the products take.
        with threadpool_limits(1):
            found = solve_few(problem, count, effort, lambda tries: self.track(tries, "solving"))
        slopes, intercepts, steps = found
        slopes = self.shape.rounded(slopes * units @ self.whitening.to_user, self.samples.dtype)
        # The whitened points are centred on their mean.
        intercepts = self.centre + self.y_scale * intercepts - slopes @ self.samples.points.mean(0)
        return Planes(slopes, intercepts * (not self.is_homogeneous), np.nan), steps

    @property
    def margin(self) -> float:
        """About how far merging planes and rounding can move a value, over `y_scale`."""
        size = abs(self.samples.offset) + 2 * np.abs(self.samples.values).max()
        return float(5e-6 + 2 * np.finfo(self.samples.dtype).eps * size / self.y_scale)

    @property
    def _needs_clarabel(self) -> bool:
        return self.is_homogeneous or self.bounds is not None

    def check_size(self) -> None:
        """Refuse what is too large for `solve`."""
        count, dim = self.whitening.points.shape
        if self.whitening.rank == 0:
            return
        _check_size(count, dim, len(self.halfspaces.limits))
        if self._needs_clarabel and dim > 1 and count * max(dim, 5) > 5 * _MAX_FOR_CLARABEL:
            raise ValueError(
                f"x has {count:,} distinct points in {dim} dimensions. With interval or "
                f"homogeneous, an exact `regress` takes {_MAX_FOR_CLARABEL:,}, and fewer above 5 "
                "dimensions. homogeneous also goes with max_planes."
            )

    def solve(self, loss: Loss, ridge: float = 0.0, is_rough: bool = False) -> FittedValues:
        count, dim = self.whitening.points.shape
        if self.whitening.rank == 0:
            return self._at_one_point(loss)
        (problem, units), y_scale = self.problem(loss, ridge), self.y_scale
        aim, enough = (1e-9, 1e-5) if count <= MANY_POINTS else (3e-4, 1e-3)
        steps = self.track(iter(range(_MAX_ITERATIONS)), "solving")
        if self._needs_clarabel or (dim == 1 and count > MANY_POINTS):
            try:
                found = solve_conic(problem, self.margin, steps)
            except Clash as clash:
                rows = self.samples.rows[np.isin(self.owners, clash.points)]
                raise Clash(rows, y_scale * clash.excess) from None
        else:
            found = solve(problem, 3e-3 if is_rough else aim, steps)
        values, slopes = self.centre + y_scale * found.fitted, units * found.slopes
        weights, loss = problem.weights, problem.loss

        def gap(residuals: Floats) -> float:
            cost = weights @ loss(residuals / y_scale) + problem.penalty(found.slopes)
            return float(max(float(cost) - found.lower, 0) / max(float(cost), found.floor))

        return FittedValues(values, slopes, gap, bool(found.gap <= enough), found.iterations)

    def _at_one_point(self, loss: Loss) -> FittedValues:
        """The loss's slopes fall as the fitted value rises. Bisection finds where they cancel."""
        values = self.samples.values
        low = self.samples.values.min()
        high = self.samples.values.max()
        for _ in range(60):
            middle = (low + high) / 2
            is_low = self.samples.weights @ loss.derivative(values - middle) > 0
            low, high = (middle, high) if is_low else (low, middle)
        low = (
            0.0
            if self.is_homogeneous
            else low
            if self.bounds is None
            else low.clip(*self.bounds[0])
        )
        weights = self.samples.weights
        least = float(weights @ loss(values - low))
        floor = float(weights.sum() * loss(1e-3 * self.y_scale * np.array([-1, 1])).mean())

        def gap(residuals: Floats) -> float:
            cost = float(weights @ loss(residuals))
            return max(cost - least, 0) / max(cost, floor)

        return FittedValues(
            np.full(len(self.whitening.points), low), self.whitening.points, gap, True, 0
        )


def check_size_early(samples: Samples, shape: SlopeConstraints, least_rank: int) -> None:
    """Refuse what is too large before the points are factorised."""
    count, sides = len(samples.starts_of_distinct_points()), np.isfinite([shape.low, shape.high])
    dim = max(int(shape.bounded.sum()), least_rank, min(samples.points.shape[1], 1))
    _check_size(count, dim, int(sides.sum()))


def _check_size(count: int, dim: int, sides: int) -> None:
    entries = count * (neighbour_count(count, dim) + sides + dim) * dim
    if count > (_MAX_ON_A_LINE if dim == 1 else MAX_POINTS) or entries > _MAX_ENTRIES:
        raise ValueError(
            f"x has {count:,} distinct points, too many for `regress`: exactly, it takes "
            f"{MAX_POINTS:,}, a million on a line, and fewer above 20 dimensions (1,800 in 50, "
            "500 in 100). Pass max_planes, or use `fit`; both take the same shapes."
        )
