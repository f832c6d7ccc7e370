"""The hull of several columns: its facets on a domain, or else its vertices and a solver."""

from typing import Any

import numpy as np

from cnfjax.arrays import Floats, Indices
from cnfjax.data.hull_coordinates import hull_coordinates
from cnfjax.data.samples import Samples
from cnfjax.fitting.hull.generators import SAME, Built, Generators, slope_rays, values_of_cone
from cnfjax.models import AffineMap, MaxAffine
from cnfjax.models.cores.hull import Hull
from cnfjax.models.domain import Domain, row_tolerance
from cnfjax.models.ops import Edge
from cnfjax.models.shape import Shape
from cnfjax.precision import DOUBLE, SINGLE
from cnfjax.solvers.combination import is_affordable
from cnfjax.solvers.hull import Facets, LowerHull, central_row, typical_sizes

# A query that float32 has rounded stays inside, if that takes at most this share of the spread.
_WIDEST_ROUNDING = 1e-4
# An optimiser goes right up to a domain's walls, and those allow for the type of a query anyway.
_WIDEST_WALL = 4 * SINGLE
# The solver resolves a facet up to `_FINEST ** -0.5` times as steep as the data.
_FINEST = 1e-12
# A listed rate is steeper than the steepest facet by this factor, which covers Qhull's error.
_MARGIN = 1 + 1e-5
# Qhull's tolerance is a share of the range of y, so it is not trusted below this share.
_RESOLVED = 1e-6


def of_columns(samples: Samples, shape: Shape, homogeneous: bool) -> Built:
    """Only with `lipschitz`, or with facets that cannot be listed, does a value take a solver."""
    points, matrix, intercepts, rounding = hull_coordinates(
        samples, keep_norm=shape.lipschitz is not None, homogeneous=homogeneous
    )
    rays, rises = slope_rays(samples, shape)
    rays = rays if matrix is None else rays @ matrix.T
    generators = Generators(points, samples.values, rays, rises, rounding, homogeneous)
    if homogeneous:
        values = values_of_cone(generators, samples, shape.lipschitz)
        # Only a ray's direction counts, so one large row must not dwarf the others.
        lengths = np.linalg.norm(points, axis=1)
        lengths = lengths / (np.median(lengths) or 1) + (lengths == 0)
        generators = generators._replace(points=points / lengths[:, None], values=values / lengths)

    kept, rate, facets = _vertices(generators, shape.lipschitz)
    hull = generators.take(kept).hull()
    if not shape.lipschitz and facets is not None and _are_exact(facets, generators.take(kept)):
        change = AffineMap(shift=intercepts)
        if matrix is not None:
            change = change._replace(transpose=lambda slopes: slopes @ matrix)
        edge = _edge(samples, matrix, generators, _WIDEST_WALL)
        domain = _domain(samples, hull, change, edge)
        if _is_sharp(domain, samples, edge):
            slopes, heights = change.planes(facets.slopes, facets.intercepts)
            planes: Any = shape.rounded(slopes), heights * (not homogeneous)
            return Built(MaxAffine(*planes), len(kept), domain)
    outer = None if shape.lipschitz else _edge(samples, matrix, generators, _WIDEST_ROUNDING)
    arrays: Any = hull.points, hull.values[: len(hull.points)], hull.rays, np.array(rate)
    fields: Any = {"rises": hull.rises, "slopes": matrix, "intercepts": intercepts, "edge": outer}
    return Built(Hull(*arrays, **fields), len(kept))


def _are_exact(facets: Facets, generators: Generators) -> bool:
    """Whether Qhull resolved the small values too, and no steep plane cancels to above a sample."""
    values = generators.values
    rises = np.unique(values - values.min())[1:]
    unit = np.quantile(rises, 0.1) if len(rises) else 0.0
    if not len(facets.slopes) or unit < _RESOLVED * np.ptp(values):
        return False
    terms = abs(facets.slopes) @ abs(generators.points).max(0)
    return bool(DOUBLE * terms.max() <= _RESOLVED * unit + SAME * abs(values).max())


def _domain(samples: Samples, hull: LowerHull, change: AffineMap, edge: Edge) -> Domain | None:
    """Return the hull's walls for the user's `x`; `None` if it has none."""
    normals, limits = hull.walls()
    if not len(limits):
        return None
    rows, heights = change.planes(normals, -limits - edge.margin)
    rows = samples.space.to_partials(rows)
    # A wall along an axis must not meet that axis far away.
    effects = abs(rows) * np.maximum(np.ptp(samples.centred, axis=0), samples.point_size)
    rows = np.where((effects > 0) & (effects < SAME * effects.max(1)[:, None]), 0, rows)
    return Domain(A_ub=rows, b_ub=rows @ samples.origin.ravel() - heights)


def _is_sharp(domain: Domain | None, samples: Samples, edge: Edge) -> bool:
    """A domain has no origin, so far from zero the tolerance of its rows would widen it."""
    terms = 0.0 if domain is None else (abs(domain.A_ub) @ abs(samples.origin.ravel())).max()
    return bool(row_tolerance(DOUBLE) * terms <= edge.margin)


def _edge(samples: Samples, matrix: Floats | None, generators: Generators, widest: float) -> Edge:
    """Widen the hull by the rounding of its samples, and by float32's of a typical query."""
    sizes = typical_sizes(samples.space.to_coordinates(samples.elements))
    single = 2 * SINGLE * (sizes if matrix is None else np.abs(matrix) @ sizes)
    spread = np.linalg.norm(typical_sizes(generators.points - central_row(generators.points)))
    query = min(np.linalg.norm(single), widest * spread)
    is_across = ~generators.points.any(0) & ~generators.rays.any(0)
    margin = np.array(np.linalg.norm(generators.rounding) + query)
    arrays: Any = margin, generators.rounding * is_across
    return Edge(*arrays)


def _vertices(generators: Generators, rate: float | None) -> tuple[Indices, float, Facets | None]:
    """Return the rows that the hull needs, a rate that no facet passes, and any listed facets."""
    values = generators.values
    hull = generators.hull()
    facets = hull.facets(generators.rounding)
    if facets is None:
        _check_size(len(values), hull.rank)
        rate = rate or _resolved_rate(hull, generators)
        slack = 1e-7 * (values - values.min())
        heights = hull.at(generators.points, rate).values
        return np.flatnonzero(values <= heights + slack + SAME * np.abs(values)), rate, None

    is_corner = np.isin(np.arange(len(values)) + generators.homogeneous, facets.corners)
    is_unresolved = values - values.min() <= _RESOLVED * np.ptp(values)
    kept = np.flatnonzero(is_corner | is_unresolved)
    if np.ptp(values[kept]) < _RESOLVED**0.5 * np.ptp(values):
        # The huge values are above the hull. Without them, the others are resolved.
        needed, rate, facets = _vertices(generators.take(kept), rate)
        return kept[needed], rate, facets
    steepest = float(np.linalg.norm(facets.slopes, axis=1).max(initial=0))
    return kept, rate or _MARGIN * steepest, facets


def _resolved_rate(hull: LowerHull, generators: Generators) -> float:
    """Return the slope past which a facet is a sliver that the data's rounding could have made."""
    steps = generators.points - generators.points.mean(0)
    narrowest = np.linalg.svdvals(hull.placed).min() / len(hull.placed) ** 0.5
    rounding = (generators.rounding / typical_sizes(steps))[steps.any(0)].sum()
    return float(np.ptp(hull.values) / narrowest / max(rounding, _FINEST) ** 0.5)


def _check_size(count: int, rank: int) -> None:
    if not is_affordable(count, count, rank):
        raise ValueError(
            f"x has {count:,} distinct rows in {rank:,} dimensions, too many for a hull. The hull "
            "of some of the rows lies above it, and so is safe too."
        )
