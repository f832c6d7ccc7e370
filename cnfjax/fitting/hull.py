"""The driver that makes the largest convex function under the data."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from cnfjax.arrays import Floats
from cnfjax.data.constraints import SlopeConstraints, read_constraints
from cnfjax.data.reading import read_given, samples_of
from cnfjax.data.samples import Samples
from cnfjax.data.subspace import projected_points
from cnfjax.host.kernel import HostKernel
from cnfjax.host.progress import tracker
from cnfjax.models import Core, Functional, MaxAffine
from cnfjax.models.cores.hull import Hull
from cnfjax.precision import DOUBLE, rounded_down
from cnfjax.solvers.combination import is_affordable
from cnfjax.solvers.hull import LowerHull
from cnfjax.spaces import Space

_MAX_COLUMNS = 4096
_PROBES = 500
# An estimated rate is this multiple of the steepest slope that was found.
_HEADROOM = 2


@dataclass(frozen=True, kw_only=True)
class HullReport:
    """The second result of `convex_hull`. Printing it gives a summary.

    Attributes:
        lipschitz: The rate at which the model rises beyond the samples.
        estimated: Whether that was chosen from some of the facets, there being too many to list.
            A steeper one, which would be a sliver at the edge, is then lowered.
        gaps: For each row, how far `y` is above the model, or below it if `concave`.
        vertices: How many samples the model keeps.
    """

    lipschitz: float
    estimated: bool
    gaps: Floats = field(repr=False)
    vertices: int

    def __str__(self) -> str:
        lines = [
            f"Hull of {len(self.gaps):,} rows, on {self.vertices:,} of them",
            f"  largest gap to a row  {self.gaps.max():.3g}",
            f"  rate beyond them      {self.lipschitz:.6g}{' (estimated)' * self.estimated}",
        ]
        return "\n".join(lines)


def convex_hull(
    x: ArrayLike,
    y: ArrayLike,
    *,
    lipschitz: float | None = None,
    monotone: ArrayLike | None = None,
    concave: bool = False,
    space: Space | None = None,
) -> tuple[Functional, HullReport]:
    """The largest convex function under the data, which need not be convex itself.

    `f(z) = min over the simplex of  weights . y + lipschitz * |z - weights . x|`. If `y` comes from
    a convex function with that constant, the model is never below it.

    Args:
        x: The points, along the first axis.
        y: One value for each point.
        lipschitz: The steepest that it may be, and so its rate beyond the samples. By default, a
            rate that leaves the hull unchanged between them.
        monotone: +1 for increasing, -1 for decreasing, 0 for free; one for all entries or each.
        concave: The least concave function above the data. With `monotone=1`, a DEA frontier.
        space: The Hilbert space of the rows of `x`, from `cnfjax.spaces`; Euclidean by default.

    Returns:
        The model, in JAX's default precision, and a report.

    Examples:
        >>> from cnfjax import convex_hull
        >>> model, report = convex_hull([-8, -3, -1, 0], [9, 0, 7, 4])
        >>> round(float(model(-1.5)), 4), report.gaps.round(3).tolist()
        (2.0, [0.0, 0.0, 4.333, 0.0])
    """
    given = read_given(x, y, None, None, space)
    samples = samples_of(given, concave, np.dtype(jnp.result_type(float)))
    if samples.origin.size > _MAX_COLUMNS:
        raise ValueError(f"x has {samples.origin.size:,} columns; a hull takes {_MAX_COLUMNS:,}.")
    shape = read_constraints(samples.space, lipschitz, monotone, None, concave, samples.x.columns)
    # Across the rounding of columns that depend on each other, every facet would be steep.
    points = projected_points(samples, samples.full_whitening.axes())
    values, rays = samples.values, _rays(samples, shape)
    hull = LowerHull(points, values, rays, DOUBLE)
    spreads = points.std(0)
    flatness = 100 * (samples.point_step / np.where(spreads > 0, spreads, np.inf)).max()
    facets = hull.facets(float(np.clip(flatness, 1e-12, 1e-4)) if hull.rank > 1 else 1e-14)
    if facets is not None:
        rate = shape.lipschitz or float(np.linalg.norm(facets.slopes, axis=1).max()) * (1 + 1e-5)
        kept = facets.corners
    else:
        _check_size(len(points), hull.rank)
        rate = shape.lipschitz or _estimated_rate(hull)
        kept = np.flatnonzero(values <= hull.at(points, rate).values + 1e-7 * np.ptp(values))

    kernel = HostKernel("auto", tracker(False))
    arrays: Any = points[kept], values[kept], rays, rounded_down(np.array(rate), samples.dtype)
    core: Core = Hull(*arrays)
    if facets is not None and points.shape[1] == 1:
        slopes = np.vstack([facets.slopes, [[-rate], [rate]]])
        slopes = np.unique(shape.rounded(slopes, samples.dtype), axis=0)
        conjugates = kernel.best_planes(slopes, points[kept], -values[kept], "")[0]
        core = MaxAffine(*jax.device_put((slopes, -conjugates)))
    model, rows = samples.model(core), np.s_[:]
    heights = kernel.values(model, *given.x.take(rows)[:2])
    gaps = samples.sign * (given.y.nearest.ravel() - heights)
    is_estimated = facets is None and shape.lipschitz is None
    return model, HullReport(
        lipschitz=rate, estimated=is_estimated, gaps=gaps.clip(0) + 0.0, vertices=len(kept)
    )


def _rays(samples: Samples, shape: SlopeConstraints) -> Floats:
    """The directions in which it may not rise, each about as long as the samples are wide."""
    widths, entries = np.ptp(samples.centred, axis=0), np.flatnonzero(shape.bounded)
    steps = np.zeros((len(entries), len(widths)))
    lengths = np.where(shape.low == 0, -1, 1) * np.where(widths > 0, widths, widths.max() or 1)
    steps[np.arange(len(entries)), entries] = lengths[entries]
    return samples.space.to_coordinates(steps)


def _estimated_rate(hull: LowerHull) -> float:
    """The steepest facets lie at the edge, so it looks just inside the edge, from many sides."""
    rng, steps = np.random.default_rng(0), hull.points - hull.centre
    narrowest = np.linalg.svdvals(hull.placed).min() / len(hull.placed) ** 0.5
    steep = 1e7 * np.ptp(hull.values) / narrowest
    lengths = np.geomspace(0.5, 5, _PROBES)[:, None] / 3**0.5
    mixtures = lengths * steps[rng.integers(len(steps), size=(3, _PROBES))].sum(0)
    found = hull.at(hull.centre + mixtures, steep)
    nearest = np.einsum("bk,bkr->br", found.weights, hull.placed[found.rows]) @ hull.basis.T
    slopes = hull.at(hull.centre + (1 - 1e-4) * np.vstack([steps, nearest]), steep).slopes
    return _HEADROOM * float(np.linalg.norm(slopes, axis=1).max())


def _check_size(count: int, rank: int) -> None:
    if not is_affordable(count + _PROBES, count, rank):
        raise ValueError(
            f"x has {count:,} distinct rows in {rank:,} dimensions, too many for a hull. That of "
            "some of the rows lies above it, and so is safe too."
        )
