"""The best values of a stated shape at the samples, in and out of the solver's units."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cnfjax.arrays import Floats
from cnfjax.data.box import extend_for_box
from cnfjax.data.constraints import SlopeConstraints
from cnfjax.data.samples import Samples
from cnfjax.host.progress import Track
from cnfjax.solvers.regression import solve
from cnfjax.solvers.regression.neighbours import neighbour_count
from cnfjax.solvers.regression.problem import Loss, Problem
from cnfjax.solvers.subgradient import Halfspaces

_MAX_POINTS = 10_000
_MAX_ENTRIES = 2**25  # in the normals of the constraints, of which a step holds several copies
_MAX_ITERATIONS = 150
# Beyond this an iteration takes about a second, and the last digits are far below the noise.
_MANY_POINTS = 2_000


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

    def __init__(self, samples: Samples, shape: SlopeConstraints, track: Track) -> None:
        self.samples, self.shape, self.track = samples, shape, track
        firsts = samples.starts_of_distinct_points()
        self.owners = np.repeat(np.arange(len(firsts)), np.diff(firsts, append=len(samples.rows)))
        sides = int(np.isfinite([shape.low, shape.high]).sum())
        whitening = samples.whitening
        _check_size(len(firsts), min(whitening.rank + sides, len(shape.low)), sides)
        self.whitening, self.halfspaces = extend_for_box(
            whitening._replace(points=whitening.points[firsts]), samples, shape
        )
        self.centre = np.average(samples.values, weights=samples.weights)
        forced = np.abs(shape.least_norm_slope) @ samples.points.std(0)
        y_scale = float(max(samples.values.std(), forced))
        self.y_scale = y_scale if y_scale > samples.resolution else abs(samples.offset) or 1.0

    def solve(self, loss: Loss, ridge: float = 0.0) -> FittedValues:
        """`loss` is in the units of the values."""
        whitening = self.whitening
        halfspaces = self.halfspaces
        y_scale = self.y_scale
        weights = self.samples.weights
        if whitening.rank == 0:
            return self._at_one_point(loss)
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
        design = np.column_stack([whitening.points * units, np.ones(len(whitening.points))])[
            self.owners
        ]
        roots = np.sqrt(weights)
        trend = np.linalg.lstsq(design * roots[:, None], values * roots)[0][:-1]
        stiffness = ridge * np.square(units) * (np.arange(len(units)) < whitening.rank)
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
        )
        aim, enough = (1e-9, 1e-5) if len(whitening.points) <= _MANY_POINTS else (3e-4, 1e-3)
        found = solve(problem, aim, self.track(iter(range(_MAX_ITERATIONS)), "solving"))
        values, slopes = self.centre + y_scale * found.fitted, y_scale * units * found.slopes

        def gap(residuals: Floats) -> float:
            cost = weights @ loss(residuals / y_scale) + problem.penalty(found.slopes)
            return float(max(cost - found.lower, 0) / max(cost, found.floor))

        return FittedValues(values, slopes, gap, bool(found.gap <= enough), found.iterations)

    def noise(self, ridge: float) -> float:
        """The standard deviation of normal noise with the upper quartile of a median fit's errors.

        That fit passes through many samples, so their median would be too small.
        """
        fitted = self.solve(Loss(0, -0.5, 0.5), ridge).values[self.owners]
        errors, weights = np.abs(self.samples.values - fitted), self.samples.weights
        quartile = np.quantile(errors, 0.75, weights=weights, method="inverted_cdf")
        return max(float(quartile) / 1.15, 1e-6 * self.y_scale)

    def _at_one_point(self, loss: Loss) -> FittedValues:
        """The loss's slopes fall as the fitted value rises. Bisection finds where they cancel."""
        values = self.samples.values
        low = self.samples.values.min()
        high = self.samples.values.max()
        for _ in range(60):
            middle = (low + high) / 2
            is_low = self.samples.weights @ loss.derivative(values - middle) > 0
            low, high = (middle, high) if is_low else (low, middle)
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
    _check_size(count, max(int(shape.bounded.sum()), least_rank), int(sides.sum()))


def _check_size(count: int, dim: int, sides: int) -> None:
    entries = count * (neighbour_count(count, dim) + sides + dim) * dim
    if count > _MAX_POINTS or entries > _MAX_ENTRIES:
        raise ValueError(
            f"x has {count:,} distinct points, too many for `regress`: it takes {_MAX_POINTS:,}, "
            "and fewer above 20 dimensions (1,800 in 50, 500 in 100). Use `fit`, which takes "
            "the same shapes."
        )
