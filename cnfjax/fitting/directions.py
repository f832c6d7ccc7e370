"""The planes of formula (3.1), from each source of directions, with its checks on the data."""

import contextlib
from typing import NamedTuple

import numpy as np

from cnfjax.arrays import Floats, Indices
from cnfjax.data.precision import rounding_step
from cnfjax.data.samples import Samples, distinct_rows
from cnfjax.data.whitening import whiten
from cnfjax.fitting import refusals
from cnfjax.fitting.gradients import estimate_gradients
from cnfjax.fitting.slopes import Subgradients, shrink_into_ball
from cnfjax.fitting.tables import Tables
from cnfjax.models import norm_rounding

# Without gradients every sample is compared with every other. The limit is on N^2 (d + 8).
_MAX_WORK = 2**39


class Request(NamedTuple):
    samples: Samples
    lipschitz: float | None
    allowance: float  # how far from convex the data may be, beyond its rounding
    tables: Tables


class Planes(NamedTuple):
    slopes: Floats  # distinct, and exact in the model's precision
    intercepts: Floats
    lipschitz: float  # the stated one, or else the smallest that the data allows


def from_gradients(request: Request, gradients: Floats) -> Planes:
    samples = request.samples
    longest = _check_lengths("gradients", gradients, samples.rows, request.lipschitz)
    slack = samples.data_rounding(gradients) + request.allowance
    _check_repeated_points(samples, slack)
    slopes, own = _model_slopes(request, gradients)
    intercepts, touched = _intercepts(request, slopes)
    gaps = samples.values - np.einsum("nd,nd->n", slopes[own], samples.points) - intercepts[own]
    # The model's slopes are rounded, which is not the data's fault.
    tilts = np.abs(slopes[own] - gradients) @ np.ptp(samples.points, axis=0)
    worst = int((gaps - tilts).argmax())
    if gaps[worst] - tilts[worst] > slack:
        raise refusals.crossing_tangent(samples, worst, touched[own[worst]], gaps[worst])
    return Planes(slopes, intercepts, request.lipschitz or longest)


def from_values(request: Request, directions: Floats | None) -> Planes:
    """Finding a subgradient at each sample is the check on the data, so it is always done."""
    if directions is not None:
        _check_lengths("directions", directions, np.arange(len(directions)), request.lipschitz)
    subgradients, lipschitz = _subgradients(request)
    slopes, _ = _model_slopes(request, subgradients if directions is None else directions)
    return Planes(slopes, _intercepts(request, slopes)[0], lipschitz)


def _subgradients(request: Request) -> tuple[Floats, float]:
    samples, lipschitz, allowance, tables = request
    _check_size(samples)
    hull = whiten(samples)
    if len(hull.to_user) == 0:
        flat = np.zeros((1, samples.points.shape[1]))
        _check_repeated_points(samples, samples.data_rounding(flat) + allowance)
        return flat, lipschitz or 0.0

    estimates = estimate_gradients(hull, samples.values, tables.track)

    def choose(rounding: float, allowance: float) -> tuple[Floats, float]:
        _check_repeated_points(samples, rounding + allowance)
        # Rounding is allowed for in the constraints too, or it could force a steep slope.
        sets = Subgradients(samples, hull, allowance + rounding / 2, rounding / 2, tables)
        slopes, constant = sets.choose(estimates, lipschitz)
        return slopes @ hull.to_user, constant

    # Rounding in x counts by the slope, but a wild estimate must not excuse a wild error. So
    # ordinary slopes are assumed first, and steep ones or the allowance only if that fails.
    spread = np.ptp(samples.values)
    ordinary, steep = (
        samples.data_rounding(shrink_into_ball(estimates, hull.standard, length) @ hull.to_user)
        for length in (2 * spread, 1e3 * spread)
    )
    if steep + allowance > 2 * ordinary:
        with contextlib.suppress(refusals.Contradiction):
            return choose(ordinary, 0)
    return choose(steep, allowance)


def _model_slopes(request: Request, directions: Floats) -> tuple[Floats, Indices]:
    """The distinct directions as the model will hold them, and where each direction went."""
    dtype = request.samples.dtype
    if request.lipschitz is not None:
        # Far enough inside the ball that `lipschitz_bound`, which rounds up, is inside it too.
        radius = request.lipschitz / (1 + 2.5 * norm_rounding(directions.shape[1], dtype))
        lengths = np.linalg.norm(directions, axis=1, keepdims=True)
        directions = directions * (radius / np.maximum(lengths, radius))
    if (steepest := np.abs(directions).max()) > np.finfo(dtype).max:
        raise ValueError(
            f"A slope of {steepest:.3g} is beyond {dtype}. Change the units of x or y."
        )
    rounded = directions.astype(dtype).astype(np.float64)
    firsts, places = distinct_rows(rounded)
    return rounded[firsts], places


def _intercepts(request: Request, slopes: Floats) -> tuple[Floats, Indices]:
    """The inner minimum of (3.1), and the sample that attains it.

    Whatever a solver made of the slopes, these keep every plane under every sample.
    """
    samples = request.samples
    conjugate, touched = request.tables.best_planes(
        slopes, samples.points, -samples.values, "placing planes"
    )
    return -conjugate, touched


def _check_size(samples: Samples) -> None:
    count, dim = samples.points.shape
    most = int((_MAX_WORK / (min(dim, count) + 8)) ** 0.5)
    if count > most:
        raise ValueError(
            f"x has {count:,} distinct rows, and without gradients the limit in {dim} dimensions "
            f"is {most:,}. Pass gradients, pass fewer rows, or call `from_directions`, which "
            "does not check the data."
        )


def _check_lengths(name: str, slopes: Floats, rows: Indices, lipschitz: float | None) -> float:
    lengths = np.linalg.norm(slopes, axis=1)
    longest = float(lengths.max())
    if lipschitz is not None:
        rounding = 2 * np.linalg.norm(rounding_step(slopes)) + 1e-9 * lipschitz
        if longest > lipschitz + rounding:
            raise refusals.long_slope(name, rows[lengths.argmax()], longest, lipschitz)
    return longest


def _check_repeated_points(samples: Samples, slack: float) -> None:
    """Rows at one point are adjacent and in order of y, so the first and last differ most."""
    firsts = samples.starts_of_distinct_points()
    lasts = np.append(firsts[1:], len(samples.values)) - 1
    gaps = np.abs(samples.values[lasts] - samples.values[firsts])
    worst = gaps.argmax()
    if gaps[worst] > slack:
        raise refusals.conflicting_values(samples, firsts[worst], lasts[worst])
