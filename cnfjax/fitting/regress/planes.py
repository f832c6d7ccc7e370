"""From the best values at the samples to the planes of a model."""

import dataclasses

import numpy as np

from cnfjax.arrays import Floats
from cnfjax.fitting.interpolation.gradients import estimate_gradients
from cnfjax.fitting.interpolation.homogeneous import through_zero
from cnfjax.fitting.interpolation.planes import Planes, ReconstructionProblem, planes_of
from cnfjax.fitting.interpolation.subgradients import Subgradients
from cnfjax.fitting.regress.values import MANY_POINTS, MAX_POINTS, FittedValues, Regression
from cnfjax.host.kernel import HostKernel

# Planes that differ by less than this share of the spread of y are one.
SAME = 1e-6
_PROBES_PER_POINT = 4
_FEW = 256


def planes_through(
    solution: FittedValues, regression: Regression, kernel: HostKernel, is_rough: bool
) -> Planes:
    """The solver's own slopes are arbitrary at the edge of the data, and would predict badly."""
    samples, shape, whitening = regression.samples, regression.shape, regression.whitening
    fitted = samples.take(samples.starts_of_distinct_points())
    fitted = dataclasses.replace(fitted, values=solution.values)
    problem = ReconstructionProblem(fitted, shape, 0.0, kernel)
    tolerance = SAME * regression.y_scale
    if not whitening.rank:
        planes = planes_of(problem, shape.least_norm_slope[None], np.nan)
        return planes._replace(intercepts=planes.intercepts * (not regression.is_homogeneous))
    if regression.is_homogeneous:
        planes = through_zero(
            problem._replace(samples=fitted.about_zero(), allowance=tolerance / 100)
        )
    elif whitening.points.shape[1] == 1 and len(solution.values) > MANY_POINTS:
        chords = _chords(whitening.points[:, 0], solution.values, tolerance)
        planes = planes_of(problem, chords[:, None] @ whitening.to_user, np.nan)
    else:
        # Many fitted values share a facet, which leaves each a single slope but for this slack.
        slack = 1e-8 * np.ptp(solution.values) + 1e-12 * regression.y_scale
        sets = Subgradients(
            fitted, whitening, regression.halfspaces, slack, slack / 2, kernel, solution.slopes
        )
        estimates = estimate_gradients(whitening, solution.values, kernel.track)
        slopes = sets.choose(estimates, shape.lipschitz)[0] @ whitening.to_user
        planes = planes_of(problem, slopes, np.nan)
    if abs(samples.values - solution.values[regression.owners]).max() <= 100 * tolerance:
        # If few planes hold exact data, the others are only the slopes that its corners leave open.
        most = len(fitted.points) // (2 * whitening.rank + 2)
        if (
            few := _covering(planes, fitted.points, 3 * tolerance, kernel, min(most, _FEW))
        ) is not None:
            return few
    if is_rough or len(fitted.points) > MAX_POINTS:
        return planes

    def squares(planes: Planes) -> float:
        reached = kernel.best_planes(samples.points, *planes[:2], "merging planes")[0]
        return float(samples.weights @ np.square(samples.values - reached))

    # Under very uneven weights, even that much can cost a visible share of the loss.
    allowed = (1 + 2e-6) * squares(planes) + samples.weights.sum() * (tolerance / 100) ** 2
    merged = (without_copies(planes, fitted.points, tolerance / k, kernel) for k in (4, 40, 400))
    return next((found for found in merged if squares(found) <= allowed), planes)


def _chords(places: Floats, values: Floats, tolerance: float) -> Floats:
    """The slopes of few chords within `tolerance` of the values. Each split is at the worst one."""
    order = np.argsort(places)
    places, values, spans, slopes = places[order], values[order], [(0, len(order) - 1)], []
    while spans:
        first, last = spans.pop()
        slope = (values[last] - values[first]) / (places[last] - places[first])
        depths = slope * (places[first:last] - places[first]) - (values[first:last] - values[first])
        if depths.max() <= tolerance:
            slopes.append(slope)
        else:
            spans += [(first, split := first + int(depths.argmax())), (split, last)]
    return np.array(slopes)


def without_copies(planes: Planes, points: Floats, tolerance: float, kernel: HostKernel) -> Planes:
    """Drop those that others match to within `tolerance`, at the points and between them."""
    rng, count = np.random.default_rng(0), _PROBES_PER_POINT * min(len(points), 4096)
    first, second = points[rng.integers(len(points), size=(2, count))]
    # Most probes lie near a sample, on either side, where its own plane may be the highest.
    shares = rng.choice([-1, 1], (count, 1)) * np.geomspace(1e-3, 0.5, count)[:, None]
    probes = np.vstack([points, first + shares * (second - first)])
    return _covering(planes, probes, tolerance, kernel, len(planes.slopes)) or planes


def _covering(
    planes: Planes, probes: Floats, tolerance: float, kernel: HostKernel, most: int
) -> Planes | None:
    """Some that come within `tolerance` of all at the probes; `None` if that takes too many."""
    values, winners = kernel.best_planes(probes, *planes[:2], "merging planes")
    wins = np.bincount(winners)
    kept: list[int] = []
    for plane in np.argsort(-wins, kind="stable")[: np.count_nonzero(wins)]:
        if (winners == plane).any():
            if len(kept) == most:
                return None
            kept.append(plane)
            is_open = probes @ planes.slopes[plane] + planes.intercepts[plane] < values - tolerance
            probes, values, winners = probes[is_open], values[is_open], winners[is_open]
    kept.sort()
    return planes._replace(slopes=planes.slopes[kept], intercepts=planes.intercepts[kept])
