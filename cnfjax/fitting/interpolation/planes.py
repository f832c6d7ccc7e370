"""The highest planes under the samples, from each source of slopes, with checks on the data."""

from typing import NamedTuple

import numpy as np

from cnfjax.arrays import Floats, Indices, by_column
from cnfjax.data import contradictions
from cnfjax.data.exact import as_repair, check_repeated_points, check_slopes, tangent_violations
from cnfjax.data.numbers import Numbers
from cnfjax.data.samples import Samples, distinct_rows
from cnfjax.data.whitening import Whitening
from cnfjax.fitting.interpolation.bulk import LOW_DIMENSION
from cnfjax.fitting.interpolation.repair import subgradients
from cnfjax.kernel.host import HostKernel
from cnfjax.models import Functional, MaxAffine
from cnfjax.models.shape import Shape
from cnfjax.precision import DOUBLE

# Without gradients every sample is compared with every other. The limit is on N^2 (d + 8).
_MAX_WORK = 2**39
# In few dimensions pruning skips most of those comparisons.
_MAX_PRUNED_ROWS = 2**21
_MAX_BOX_WORK = 2**40
_MAX_RECHECKED = 1024


class ReconstructionProblem(NamedTuple):
    samples: Samples
    shape: Shape
    allowance: float  # how far from convex the data may be, beyond its rounding
    kernel: HostKernel


class Planes(NamedTuple):
    slopes: Floats  # distinct
    intercepts: Floats
    lipschitz: float  # the stated one, or else the smallest that the data allows
    repair: float = 0.0  # how far a value was lowered, at most, to make the data convex
    whitening: Whitening | None = None  # that of the slopes, if it is not the samples' own
    own: Indices | None = None  # for each sample, the plane that was made from its gradient

    def model(self, samples: Samples) -> Functional:
        return samples.model(MaxAffine(self.slopes, self.intercepts))


def from_gradients(problem: ReconstructionProblem, partials: Floats) -> Planes:
    samples, shape, allowance, kernel = problem
    gradients = samples.slopes(partials)
    longest = check_slopes(
        "gradients", partials, samples.gradient_step, samples.rows, samples, shape
    )
    slack = max(samples.data_rounding(gradients), samples.noise)
    slack += allowance + 2 * longest * samples.residual
    check_repeated_points(samples, slack)
    slopes, own = _model_slopes(problem, gradients)
    intercepts, touched = _intercepts(problem, slopes)
    # A plane passes farthest above the sample that it touches once it is lowered. A gradient that
    # was moved into the stated shape may have touched another, so that one is tried at all of them.
    crossed = touched[own]
    gaps = np.einsum("nd,nd->n", gradients, samples.points[crossed] - samples.points)
    gaps -= samples.values[crossed] - samples.values
    moves = np.abs(slopes[own] - gradients) @ by_column(np.ptp, samples.points)
    rows = _largest(gaps + moves, max(gaps.max(), samples.resolution))
    gaps[rows], crossed[rows] = tangent_violations(samples, kernel, gradients, rows)
    worst = int(gaps.argmax())
    if gaps[worst] > slack:
        raise contradictions.crossing_tangent(samples, worst, crossed[worst], gaps[worst])
    # That move is a repair too.
    rows = _largest(moves, samples.resolution)
    gaps[rows], _ = tangent_violations(samples, kernel, slopes[own], rows)
    repair = as_repair(samples, gaps.max())
    return Planes(slopes, intercepts, shape.lipschitz or longest, repair, own=own)


def _largest(scores: Floats, floor: float) -> Indices:
    """The rows with the largest scores above `floor`, few enough to cost next to nothing."""
    rows = np.flatnonzero(scores > floor)
    return rows[np.argsort(-scores[rows])[:_MAX_RECHECKED]]


def from_values(problem: ReconstructionProblem, directions: Numbers | None) -> Planes:
    """Finding a subgradient at each sample is the check on the data, so it is always done."""
    samples, shape, allowance, kernel = problem
    if directions is not None:
        given = samples.sign * directions.nearest
        steps = directions.steps(np.zeros(1))
        check_slopes("directions", given, steps, np.arange(len(given)), samples, shape)
    check_size(samples, int(shape.bounded.sum()))
    found = subgradients(samples, shape, allowance, kernel)
    slopes = found.slopes if directions is None else samples.slopes(given)
    return planes_of(problem, slopes, found.lipschitz)._replace(
        repair=found.repair, whitening=found.whitening
    )


def planes_of(problem: ReconstructionProblem, directions: Floats, lipschitz: float) -> Planes:
    slopes, _ = _model_slopes(problem, directions)
    return Planes(slopes, _intercepts(problem, slopes)[0], lipschitz)


def _model_slopes(problem: ReconstructionProblem, directions: Floats) -> tuple[Floats, Indices]:
    """The distinct directions as the model will hold them, and where each direction went."""
    rounded = problem.shape.rounded(directions)
    firsts, places = distinct_rows(rounded)
    return rounded[firsts], places


def _intercepts(problem: ReconstructionProblem, slopes: Floats) -> tuple[Floats, Indices]:
    """For each slope `p`, the least `y - p . x`, and the sample that attains it.

    Whatever a solver made of the slopes, these keep every plane under every sample.
    """
    samples = problem.samples
    conjugate, touched = problem.kernel.best_planes(
        slopes, samples.points, -samples.values, "placing planes"
    )
    # Lowered by the rounding of that sum, no plane passes above a sample.
    sizes = (slopes.shape[1] + 2) * np.abs(slopes) @ by_column(np.max, abs(samples.points))
    return -conjugate - DOUBLE * (sizes + 2 * np.abs(conjugate)), touched


def check_size(samples: Samples, bounded: int) -> None:
    count, dim = samples.points.shape
    if max(count, 64) * bounded**3 > _MAX_BOX_WORK:
        raise ValueError(
            f"monotone or slope_bounds bound {bounded:,} entries, too many for {count:,} rows "
            f"without gradients: N n^3 may be {_MAX_BOX_WORK:.2g}. Pass gradients; or use a "
            "coarser grid and `regrid`, which keeps a model increasing or decreasing."
        )
    most = int((_MAX_WORK / (min(dim, count) + 8)) ** 0.5)
    most = _MAX_PRUNED_ROWS if dim <= LOW_DIMENSION else most
    if count > most:
        raise ValueError(
            f"x has {count:,} distinct rows, and without gradients the limit in {dim} dimensions "
            f"is {most:,}. Pass gradients, pass fewer rows, or call `from_directions`, which "
            "does not check the data."
        )
