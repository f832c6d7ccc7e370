"""The lower convex hull of some points, continued by rays and at a bounded rate.

`f(z) = min  w . values + rate * |z - w . points - m . rays|`, over weights `w` in the simplex and
`m >= 0`. Its slopes `p` are those with `|p| <= rate` and `rays @ p <= 0`.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import null_space, qr
from scipy.spatial import ConvexHull

from cnfjax.arrays import Floats, Indices
from cnfjax.precision import DOUBLE, SINGLE
from cnfjax.solvers.combination import NUDGE, CombinationProblem, lowest_combination
from cnfjax.solvers.subgradient import Halfspaces, Projection, nearest_subgradient

MAX_FACETS = 500_000
_ENTRIES_PER_BATCH = 2**18
# Rounding moves the corners on both sides of a sliver, so it can be this many roundings wide.
_SLIVER = 4
# A column's typical size may be only its rounding, so it counts down to this share of its spread.
_LEAST_SPREAD = 1e-4
# What float64's arithmetic leaves of a zero, as a share of the numbers that went into it.
_EXACT = 1e-13
# The last entry of a vertical facet's unit normal is zero to within this.
_VERTICAL = 1e-14
# A facet passes through a point if it misses by this share of the range of the values.
_TOUCHING = 1e-7
# A ray runs along a wall if it leaves at no more than this angle.
_PARALLEL = 1e-10


class HullPoints(NamedTuple):
    """The hull at some targets. `rows` count the points and then the rays."""

    values: Floats
    slopes: Floats
    rows: Indices
    weights: Floats


class Facets(NamedTuple):
    """The plane and the centre of each facet, and the points and rays that span any."""

    slopes: Floats
    intercepts: Floats
    centres: Floats
    corners: Indices


class LowerHull:
    """A hull of points and rays that were rounded to a type with this `epsilon`.

    Attributes:
        values: One for each point, and then the most that the hull may rise along each ray.
        basis: Orthonormal columns that span the rays and the steps between the points.
        placed: The points, less their `centre`, and then the rays, in that basis.
    """

    def __init__(
        self, points: Floats, values: Floats, rays: Floats, epsilon: float = DOUBLE
    ) -> None:
        self.points = points
        self.values = values
        self.rays = rays
        self.epsilon = epsilon
        self.centre = central_row(points)
        self.sizes = np.abs(np.vstack([points, rays])).max(0)
        steps = np.vstack([points - self.centre, rays])
        self.basis = _span(steps, self.sizes, epsilon)
        self.placed = steps @ self.basis

    @property
    def rank(self) -> int:
        return self.basis.shape[1]

    @property
    def rises(self) -> Floats:
        return self.values[len(self.points) :]

    def perspective(self, targets: Floats, scale: float, rate: float) -> Floats:
        """Return `scale * hull(targets / scale)`, or its limit if `scale` is zero."""
        if scale:
            return scale * self.at(targets / scale, rate).values
        cone = LowerHull(0 * self.points[:1], np.append(0, self.rises), self.rays)
        return cone.at(targets, rate).values

    def at(self, targets: Floats, rate: float) -> HullPoints:
        """Evaluate the hull, which is no steeper than `rate`, at each row of `targets`."""
        masses = np.repeat([1.0, 0.0], [len(self.points), len(self.rays)])
        spreads = np.sqrt(np.square(self.placed).mean(0))
        # One distant point must not set the solver's tolerances.
        spreads = np.clip(typical_sizes(self.placed), _LEAST_SPREAD * spreads, spreads)
        table = CombinationProblem(self.placed, self.values, max(rate, 1e-100), spreads, masses)
        entries = max((self.rank + 1) * len(self.centre), len(masses) // 8)
        batches = np.array_split(targets, 1 + len(targets) * entries // _ENTRIES_PER_BATCH)
        found = [self._at(table, batch) for batch in batches]
        return HullPoints(*map(np.concatenate, zip(*found, strict=True)))

    def within(self, targets: Floats, rate: Any, margin: Any) -> HullPoints:
        """`at`, but infinite beyond a `margin` from the points and rays, and level within it."""
        found = self.at(targets, float(rate))
        if margin == np.inf:
            return found
        used = np.einsum(
            "bk,bkd->bd", found.weights, np.vstack([self.points, self.rays])[found.rows]
        )
        # A target that the best combination misses is outside, or on a sliver that is too steep.
        is_missed = found.values > (found.weights * self.values[found.rows]).sum(1)
        is_missed |= np.linalg.norm(targets - used, axis=1) > margin
        distances = np.zeros(len(targets))
        if is_missed.any():
            flat = LowerHull(self.points, 0 * self.values, self.rays, self.epsilon)
            distances[is_missed] = flat.at(targets[is_missed], 1.0).values
        allowed = margin + 2 * SINGLE * np.linalg.norm(targets, axis=1)
        is_outside = distances > allowed
        values = np.where(is_outside, np.inf, found.values - rate * distances)
        return found._replace(values=values, slopes=np.where(is_outside[:, None], 0, found.slopes))

    def _at(self, table: CombinationProblem, targets: Floats) -> HullPoints:
        placed = (targets - self.centre) @ self.basis
        across = self._visible(targets - self.centre - placed @ self.basis.T)
        away = np.linalg.norm(across, axis=1, keepdims=True)
        own = self.placed[: len(self.points)] / table.spreads
        nearest = (np.square(own).sum(1) - 2 * (placed / table.spreads) @ own.T).argmin(1)
        rows, weights, slopes = lowest_combination(table, np.hstack([placed, away]), nearest, 0)

        # At the optimum, what is left is parallel to the slope. A tiny entry without such a slope
        # comes from the solver's nudge, and in a very wide column the rate would magnify it.
        left = placed - np.einsum("bk,bkr->br", weights, table.points[rows])
        is_flat = np.abs(slopes[:, :-1]) < 1e-3 * table.lipschitz
        left[is_flat & (np.abs(left) < 10 * NUDGE * table.spreads)] = 0
        distances = np.linalg.norm(self._visible(left @ self.basis.T) + across, axis=1)
        slopes = slopes[:, :-1] @ self.basis.T + slopes[:, -1:] * across / np.maximum(away, 1e-300)
        values = (weights * table.values[rows]).sum(1) + table.lipschitz * distances
        return HullPoints(values, slopes, rows, weights)

    def _visible(self, steps: Floats) -> Floats:
        """Set to zero the entries that are only rounding, which a steep rate would magnify."""
        sizes = self.sizes + abs(self.basis) @ (self.sizes @ abs(self.basis))
        return np.where(abs(steps) > max(self.epsilon, 1e-14) * sizes, steps, 0)

    def facets(self, rounding: Floats | float = 0.0) -> Facets | None:
        """List the facets, or return `None` if there may be too many.

        Points on a vertical face, if each column is moved by up to `rounding`, make steep slivers.
        These are left out.
        """
        count = len(self.points) * (1 + len(self.rays))
        rank = self.rank
        if rank == 0:
            lowest = self.values[: len(self.points)].argmin(0, keepdims=True)
            return Facets(0 * self.points[:1], self.values[lowest], self.points[:1], lowest)
        typical = count * math.factorial(rank + 1) // 4  # for random points
        half = (rank + 1) // 2
        most = 2 * math.comb(count + 1 - half, half)  # by the upper bound theorem
        if rank > 1 and min(typical, most) > MAX_FACETS:
            return None
        own = self.points
        points, steps = self._stepped()
        rises = np.append(0, self.rises)
        values = (rises[:, None] + self.values[: len(own)]).ravel()
        simplices, slopes, is_steep = _lower_facets(points, values)
        step, point = np.divmod(simplices, len(own))
        # A facet is allowed if it passes through one of the points themselves.
        slack = np.einsum("fr,fr->f", slopes, steps[step[:, 0]]) - rises[step[:, 0]]
        is_allowed = (step == 0).any(1) | (slack <= _TOUCHING * np.ptp(values))
        corners = np.union1d(point[is_allowed], len(own) - 1 + np.setdiff1d(step[is_allowed], 0))

        blur = np.maximum(rounding, _EXACT * typical_sizes(self.placed @ self.basis.T))
        edges = np.diff(points[simplices[is_steep]], axis=1) @ (self.basis.T / blur)
        is_sliver = is_steep.copy()
        is_sliver[is_steep] = np.linalg.svdvals(edges)[:, -1] < _SLIVER
        # Qhull cuts a facet with many corners into simplices, which share its slope.
        kept = np.flatnonzero(is_allowed & ~is_sliver)
        kept = kept[np.unique(slopes[kept], axis=0, return_index=True)[1]]
        slopes = slopes[kept] @ self.basis.T
        centres = points[simplices[kept]].mean(1) @ self.basis.T + self.centre
        intercepts = values[simplices[kept]].mean(1) - (slopes * centres).sum(1)
        return Facets(slopes, intercepts, centres, corners)

    def walls(self) -> tuple[Floats, Floats]:
        """Return what the points and the rays span, as `normals @ z <= limits` with unit rows."""
        points, _ = self._stepped()
        if self.rank > 1:
            centred, whitening = _whitened(points)
            hull = ConvexHull(centred, qhull_options="Qt Qx Q12")
            sides, firsts = np.unique(hull.equations[:, :-1], axis=0, return_index=True)
            sides = sides @ whitening.T
            sides /= np.linalg.norm(sides, axis=1, keepdims=True)
            reaches = np.einsum("fr,fkr->fk", sides, points[hull.simplices[firsts]]).max(1)
        else:
            sides = np.vstack([np.eye(self.rank), -np.eye(self.rank)])
            reaches = (sides @ points.T).max(1)
        sides = sides @ self.basis.T
        holds = (sides @ self.rays.T <= _PARALLEL * np.linalg.norm(self.rays, axis=1)).all(1)
        across = null_space(self.basis.T).T
        normals = np.vstack([sides[holds], across, -across])
        return normals, normals @ self.centre + np.pad(reaches[holds], (0, 2 * len(across)))

    def _stepped(self) -> tuple[Floats, Floats]:
        """The points, and their steps along each ray, span the hull's faces and some more."""
        own = self.placed[: len(self.points)]
        steps = np.pad(self.placed[len(own) :], ((1, 0), (0, 0)))
        return np.vstack(steps[:, None] + own), steps


def central_row(points: Floats) -> Floats:
    """Return a row near the median. Unlike the mean, it is not moved by one distant row."""
    steps = points - np.median(points, 0)
    return points[np.abs(steps / typical_sizes(steps)).sum(1).argmin()]


def typical_sizes(table: Floats) -> Floats:
    """Return the median size of the nonzero entries of each column; 1 if it has none."""
    sizes = np.sort(np.abs(table), axis=0)
    zeros = (sizes == 0).sum(0)
    medians = sizes[(zeros + len(sizes) - 1) // 2, np.arange(len(zeros))]
    return np.where(medians > 0, medians, 1)


def nearest_allowed_slope(rays: Floats, rises: Floats, start: Floats) -> Projection:
    """Project `start` on the slopes with `rays @ slope <= rises`. Its rows count rays from 1."""
    columns = np.pad(rays, ((1, 0), (0, 0))).T
    accuracy = _EXACT * (np.abs(rises) + np.abs(rays) @ np.abs(start)).max(initial=0)
    no_bounds = Halfspaces(columns[:, :0], rises[:0])
    return nearest_subgradient(
        columns, np.append(0, rises), no_bounds, 0, start, accuracy, accuracy
    )


def _lower_facets(points: Floats, values: Floats) -> tuple[Indices, Floats, Any]:
    """Return the corners and the slope of each lower facet, and whether it is steep.

    A steep facet rises by more than the range of the values over a standard deviation.
    """
    count, rank = points.shape
    centred, whitening = _whitened(points)
    height = np.ptp(values) or 1
    lifted = np.column_stack([centred, (values - values.min()) / height])
    # A point above all the others gives even a flat table some volume.
    apex = 2 * np.eye(1, rank + 1, rank)
    hull = ConvexHull(np.vstack([lifted, apex]), qhull_options="Qt Qx Q12")
    is_lower = (hull.equations[:, -2] < -_VERTICAL) & (hull.simplices < count).all(1)
    normals = hull.equations[is_lower, :-1]
    simplices = hull.simplices[is_lower]
    slopes = -normals[:, :-1] / normals[:, -1:]
    return simplices, height * slopes @ whitening.T, np.linalg.norm(slopes, axis=1) > 1


def _whitened(points: Floats) -> tuple[Floats, Floats]:
    centred = points - points.mean(0)
    whitening = np.linalg.inv(np.linalg.qr(centred, "r") / len(points) ** 0.5)
    return centred @ whitening, whitening


def _span(steps: Floats, sizes: Floats, epsilon: float) -> Floats:
    """Return orthonormal columns that span the steps, up to the rounding of each entry."""
    scaled = steps / np.where(sizes > 0, sizes, 1)
    axes = np.linalg.svd(np.linalg.qr(scaled, "r"), full_matrices=False).Vh
    axes = axes[np.abs(scaled @ axes.T).max(0) > max(2 * epsilon, _EXACT) * np.abs(axes).sum(1)]
    if len(axes) in (0, len(sizes)):
        return np.eye(len(sizes), len(axes))
    # With its rows sorted by size and its columns pivoted, QR keeps the small rows' digits.
    order = np.argsort(-sizes)
    return qr((axes * sizes).T[order], mode="economic", pivoting=True)[0][np.argsort(order)]
