"""The planes of formula (3.1), from each source of directions, with its checks on the data."""

import contextlib
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from cnfjax.arrays import Floats, Indices
from cnfjax.data import refusals
from cnfjax.data.across import widen
from cnfjax.data.exact import check_repeated_points, check_slopes
from cnfjax.data.samples import Samples, distinct_rows
from cnfjax.data.shapes import Shape
from cnfjax.fitting.gradients import estimate_gradients
from cnfjax.fitting.slopes import Subgradients, shrink_into_ball
from cnfjax.host.tables import Tables
from cnfjax.models import Functional, MaxAffine

# Without gradients every sample is compared with every other. The limit is on N^2 (d + 8).
_MAX_WORK = 2**39
_MAX_WALL_WORK = 2**40
# With no stated constant, the slope across V_d may be this many times a typical one along it.
_UNSEEN_STEEPNESS = 8


class Request(NamedTuple):
    samples: Samples
    shape: Shape
    allowance: float  # how far from convex the data may be, beyond its rounding
    tables: Tables


class Planes(NamedTuple):
    slopes: Floats  # distinct, and exact in the model's precision
    intercepts: Floats
    lipschitz: float  # the stated one, or else the smallest that the data allows

    def model(self, samples: Samples) -> Functional:
        return samples.model(MaxAffine(jnp.asarray(self.slopes), jnp.asarray(self.intercepts)))


def from_gradients(request: Request, partials: Floats) -> Planes:
    samples, gradients = request.samples, request.samples.slopes(partials)
    longest = check_slopes("gradients", partials, samples.rows, samples, request.shape)
    slack = samples.data_rounding(gradients) + request.allowance + 2 * longest * samples.residual
    check_repeated_points(samples, slack)
    slopes, own = _model_slopes(request, gradients)
    intercepts, touched = _intercepts(request, slopes)
    gaps = samples.values - np.einsum("nd,nd->n", slopes[own], samples.points) - intercepts[own]
    # The model's slopes are rounded, which is not the data's fault.
    tilts = np.abs(slopes[own] - gradients) @ np.ptp(samples.points, axis=0)
    worst = int((gaps - tilts).argmax())
    if gaps[worst] - tilts[worst] > slack:
        raise refusals.crossing_tangent(samples, worst, touched[own[worst]], gaps[worst])
    return Planes(slopes, intercepts, request.shape.lipschitz or longest)


def from_values(request: Request, directions: Floats | None) -> Planes:
    """Finding a subgradient at each sample is the check on the data, so it is always done."""
    if directions is not None:
        check_slopes(
            "directions", directions, np.arange(len(directions)), request.samples, request.shape
        )
        directions = request.samples.slopes(directions)
    subgradients, lipschitz = _subgradients(request)
    return planes_of(request, subgradients if directions is None else directions, lipschitz)


def planes_of(request: Request, directions: Floats, lipschitz: float) -> Planes:
    slopes, _ = _model_slopes(request, directions)
    return Planes(slopes, _intercepts(request, slopes)[0], lipschitz)


def _subgradients(request: Request) -> tuple[Floats, float]:
    samples, shape, allowance, tables = request
    _check_size(samples, int(shape.bounded.sum()))
    hull = samples.hull
    if hull.rank == 0:
        flat = shape.flattest[None]
        check_repeated_points(samples, samples.data_rounding(flat) + allowance)
        return flat, shape.lipschitz or float(np.linalg.norm(flat))

    estimates = estimate_gradients(hull, samples.values, tables.track)
    wide, walls = widen(hull, samples, shape)

    def choose(rounding: float, allowance: float) -> tuple[Floats, float]:
        check_repeated_points(samples, rounding + allowance)
        # Rounding is allowed for in the constraints too, or it could force a steep slope.
        sets = Subgradients(samples, wide, walls, allowance + rounding / 2, rounding / 2, tables)
        slopes, constant = sets.choose(estimates, shape.lipschitz)
        return slopes @ wide.to_user, constant

    # Rounding in x counts by the slope, but a wild estimate must not excuse a wild error. So
    # ordinary slopes are assumed first, and steep ones or the allowance only if that fails.
    spread = np.ptp(samples.values)
    ordinary, steep = (
        samples.data_rounding(shrink_into_ball(estimates, hull.standard, length) @ hull.to_user)
        for length in (2 * spread, 1e3 * spread)
    )
    # Projected points can break convexity by 2 L residual. Needless slack would lower the planes.
    typical = np.median(hull.user.lengths(estimates))
    blur = 2 * samples.residual * (shape.lipschitz or _UNSEEN_STEEPNESS * typical)
    attempts = [(ordinary, 0.0)] if steep + allowance + blur > 2 * ordinary else []
    attempts += [(steep, allowance + b) for b in blur / 3.0 ** np.arange(6, 0, -1) if b > steep]
    for attempt in attempts:
        with contextlib.suppress(refusals.Contradiction):
            return choose(*attempt)
    return choose(steep, allowance + blur)


def _model_slopes(request: Request, directions: Floats) -> tuple[Floats, Indices]:
    """The distinct directions as the model will hold them, and where each direction went."""
    rounded = request.shape.rounded(directions, request.samples.dtype)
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


def _check_size(samples: Samples, bounded: int) -> None:
    count, dim = samples.points.shape
    if max(count, 64) * bounded**3 > _MAX_WALL_WORK:
        raise ValueError(
            f"monotone or slope_bounds bound {bounded:,} entries, too many for {count:,} rows "
            f"without gradients: N n^3 may be {_MAX_WALL_WORK:.2g}. Pass gradients; or use a "
            "coarser grid and `regrid`, which keeps a model increasing or decreasing."
        )
    most = int((_MAX_WORK / (min(dim, count) + 8)) ** 0.5)
    if count > most:
        raise ValueError(
            f"x has {count:,} distinct rows, and without gradients the limit in {dim} dimensions "
            f"is {most:,}. Pass gradients, pass fewer rows, or call `from_directions`, which "
            "does not check the data."
        )
