"""From the best values at the samples to the planes of a model."""

import dataclasses

import numpy as np

from cnfjax.arrays import Floats
from cnfjax.data.contradictions import Contradiction
from cnfjax.data.samples import Samples
from cnfjax.fitting.interpolation.gradients import estimate_at_each_scale
from cnfjax.fitting.interpolation.homogeneous import through_zero
from cnfjax.fitting.interpolation.planes import (
    Planes,
    ReconstructionProblem,
    from_values,
    planes_of,
)
from cnfjax.fitting.interpolation.subgradients import Subgradients
from cnfjax.fitting.interpolation.thinning import small_cover
from cnfjax.fitting.regress.formulation import MAX_POINTS, Formulation
from cnfjax.fitting.regress.sizes import typical_size
from cnfjax.kernel.host import HostKernel
from cnfjax.solvers.regression.conic import along_chords
from cnfjax.solvers.regression.optimum import BoundedFit

# Planes that differ by less than these shares of the errors are one. The coarsest is taken that
# adds no more than the next share to the loss.
_SAME = 3e-6, 3e-7, 3e-8
_ADDED_LOSS = 2e-6
# Many fitted values share a facet, which leaves each a single slope but for this share of slack.
_SLACK = 2e-9
_PROBES_PER_POINT = 4
_FEW = 256
# Noise shows in so many samples for each dimension, at a small part of the cost of trying all.
_SCREENED = 12


def errors_of(planes: Planes, samples: Samples, kernel: HostKernel) -> Floats:
    return samples.values - kernel.best_planes(samples.points, *planes[:2], "measuring errors")[0]


def planes_through(found: BoundedFit, form: Formulation, kernel: HostKernel) -> Planes:
    """Choose slopes for the fitted values: the solver's own are arbitrary at the data's edge."""
    values = form.centre + form.y_scale * found.tangents.fitted
    error = form.y_scale * found.error
    fitted = dataclasses.replace(form.samples.take(form.firsts), values=values)
    problem = ReconstructionProblem(fitted, form.shape, 0.0, kernel)
    whitening = form.whitening
    slack = _SLACK * error + 2e-4 * form.rounding[form.firsts]
    if not whitening.rank:
        planes = planes_of(problem, form.shape.least_norm_slope[None], np.nan)
        return planes._replace(intercepts=planes.intercepts * (not form.is_homogeneous))
    if form.is_long_line:
        tolerances = slack + (fitted.bounds is None) * _SAME[0] * error
        return planes_of(problem, _chords(form, values, tolerances), np.nan)
    if form.is_homogeneous:
        planes = through_zero(problem._replace(samples=fitted.about_zero(), allowance=slack.min()))
    else:
        known = form.y_scale * form.units * found.tangents.slopes
        most = slack.max()
        sets = Subgradients(
            fitted, whitening, form.halfspaces, most, most / 2, kernel, known, slack / most
        )
        estimates = estimate_at_each_scale(whitening, values, kernel.track)
        slopes, _ = sets.choose(estimates, form.shape.lipschitz)
        planes = planes_of(problem, slopes @ whitening.to_user, np.nan)
    return merged(planes, form, error, kernel)


def interpolant(form: Formulation, kernel: HostKernel) -> Planes | None:
    """Return planes through the samples, if those miss the shape by no more than `reconstruct`
    allows."""
    samples = form.samples
    values = samples.values[form.firsts]
    if not form.whitening.rank or abs(samples.values - values[form.owners]).max() > samples.noise:
        return None
    problem = ReconstructionProblem(samples, form.shape, 0.0, kernel)
    if form.is_long_line:
        lower = along_chords(form.problem(0.0), (values - form.centre) / form.y_scale)[0]
        lower = form.centre + form.y_scale * lower
        if abs(lower - values).max() > samples.noise:
            return None
        return planes_of(problem, _chords(form, lower, form.rounding[form.firsts] / 2), np.nan)
    stride = len(form.firsts) // (_SCREENED * (form.whitening.rank + 1))
    parts = [samples.take(form.firsts[::stride])] if stride > 1 else []
    try:
        for part in [*parts, samples]:
            if form.is_homogeneous:
                planes = through_zero(problem._replace(samples=part.about_zero()))
            else:
                planes = from_values(problem._replace(samples=part), None)
    except Contradiction:
        return None
    return planes


def tidied(planes: Planes, form: Formulation, kernel: HostKernel) -> Planes:
    """Drop needless planes of an interpolant, without moving it by more than it misses."""
    samples = form.samples
    misses = abs(errors_of(planes, samples, kernel)).max()
    tolerance = form.rounding + 3 * min(misses, 1e-6 * typical_size(samples.values))
    # If few planes hold the data, the others are only the slopes that its corners leave open.
    most = min(len(form.firsts) // (2 * form.whitening.rank + 2), _FEW)
    few = _covering(planes, samples.points, tolerance, kernel, most)
    if few is not None or len(samples.rows) > MAX_POINTS:
        return few or planes
    return _without_copies(planes, samples.points, tolerance.min(), kernel)


def merged(planes: Planes, form: Formulation, error: float, kernel: HostKernel) -> Planes:
    """Merge planes that differ by a small share of `error`, if that keeps the loss and bounds."""
    samples = form.samples
    if len(form.firsts) > 2**16:
        return planes
    errors = errors_of(planes, samples, kernel)
    losses = form.loss(errors)
    allowed = _ADDED_LOSS * samples.weights @ form.loss(errors.clip(-30 * error, 30 * error))
    for share in _SAME:
        tolerance = share * error + 1e-3 * form.rounding.min()
        fewer = _without_copies(planes, samples.points[form.firsts], tolerance, kernel)
        errors = errors_of(fewer, samples, kernel)
        is_above = samples.bounds is None or (samples.values - errors >= samples.bounds[:, 0]).all()
        if is_above and samples.weights @ (form.loss(errors) - losses) <= allowed:
            return fewer
    return planes


def thinned(planes: Planes, samples: Samples, count: int | None, kernel: HostKernel) -> Planes:
    """Keep few planes that reach all lower bounds; then the most useful, up to `count`."""
    assert samples.bounds is not None
    scores = samples.points @ planes.slopes.T + planes.intercepts
    highest = scores.max(1)
    reaches = scores >= np.minimum(samples.bounds[:, 0], highest)[:, None]
    kept = small_cover(np.ascontiguousarray(reaches.T), kernel).tolist()
    for _ in range((count or 0) - len(kept)):
        shortfalls = samples.weights * np.square(highest - scores[:, kept].max(1))
        kept.append(int(scores[shortfalls.argmax()].argmax()))
    return _some(planes, kept)


def _chords(form: Formulation, values: Floats, tolerances: Floats) -> Floats:
    """Return the slopes of few chords that follow values on a line. Each split is at the worst."""
    order = np.argsort(form.whitening.points[:, 0])
    places = form.whitening.points[order, 0]
    values = values[order]
    tolerances = tolerances[order]
    spans = [(0, len(order) - 1)]
    slopes = []
    while spans:
        first, last = spans.pop()
        slope = (values[last] - values[first]) / (places[last] - places[first])
        depths = slope * (places[first:last] - places[first]) - (values[first:last] - values[first])
        if (depths <= tolerances[first:last]).all():
            slopes.append(slope)
        else:
            split = first + int(depths.argmax())
            spans += [(first, split), (split, last)]
    return np.array(slopes)[:, None] @ form.whitening.to_user


def _without_copies(planes: Planes, points: Floats, tolerance: float, kernel: HostKernel) -> Planes:
    """Drop planes that others match to within `tolerance`, at the points and between them."""
    rng = np.random.default_rng(0)
    count = _PROBES_PER_POINT * min(len(points), 4096)
    first, second = points[rng.integers(len(points), size=(2, count))]
    # Most probes lie near a sample, on either side, where its own plane may be the highest.
    shares = rng.choice([-1, 1], (count, 1)) * np.geomspace(1e-3, 0.5, count)[:, None]
    probes = np.vstack([points, first + shares * (second - first)])
    return _covering(planes, probes, tolerance, kernel, len(planes.slopes)) or planes


def _covering(
    planes: Planes, probes: Floats, tolerance: Floats | float, kernel: HostKernel, most: int
) -> Planes | None:
    """Return planes within `tolerance` of all at the probes; `None` if that takes too many."""
    values, winners = kernel.best_planes(probes, *planes[:2], "merging planes")
    floors = values - tolerance
    wins = np.bincount(winners)
    kept: list[int] = []
    for plane in np.argsort(-wins, kind="stable")[: np.count_nonzero(wins)]:
        if (winners == plane).any():
            if len(kept) == most:
                return None
            kept.append(plane)
            is_open = probes @ planes.slopes[plane] + planes.intercepts[plane] < floors
            probes, floors, winners = (array[is_open] for array in (probes, floors, winners))
    return _some(planes, kept)


def _some(planes: Planes, kept: list[int]) -> Planes:
    rows = np.unique(kept)
    return planes._replace(slopes=planes.slopes[rows], intercepts=planes.intercepts[rows])
