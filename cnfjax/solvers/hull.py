"""The lower convex hull of some points, continued by rays and at a bounded rate.

`f(z) = min  w . values + rate * |z - w . points - m . rays|`, over weights `w` in the simplex and
`m >= 0`. Its slopes `p` are those with `|p| <= rate` and `rays @ p <= 0`.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.spatial import ConvexHull

from cnfjax.arrays import Floats, Indices
from cnfjax.solvers.combination import Table, lowest_combination

MAX_FACETS = 500_000
_ENTRIES_PER_BATCH = 2**18


class HullPoints(NamedTuple):
    """The hull at some targets. `rows` count the points and then the rays."""

    values: Floats
    slopes: Floats
    rows: Indices
    weights: Floats


class Facets(NamedTuple):
    """Each one's plane, its centre, and the points that are corners of any."""

    slopes: Floats
    intercepts: Floats
    centres: Floats
    corners: Indices


class LowerHull:
    """`epsilon` is that of the type which the points were rounded to."""

    def __init__(self, points: Floats, values: Floats, rays: Floats, epsilon: float) -> None:
        self.points, self.values, self.rays, self.epsilon = points, values, rays, epsilon
        self.centre, sizes = points.mean(0), np.abs(np.vstack([points, rays])).max(0)
        # Each column is rounded at its own size, so the rank is judged on scaled ones.
        steps = np.vstack([points - self.centre, rays]) / np.where(sizes > 0, sizes, 1)
        axes = np.linalg.svd(np.linalg.qr(steps, "r"), full_matrices=False).Vh
        axes = axes[np.abs(steps @ axes.T).max(0) > max(2 * epsilon, 1e-13) * np.abs(axes).sum(1)]
        is_full = len(axes) == len(sizes)
        self.basis = np.eye(len(sizes)) if is_full else np.linalg.qr((axes * sizes).T).Q
        self.placed = np.vstack([points - self.centre, rays]) @ self.basis
        self.sizes = sizes

    @property
    def rank(self) -> int:
        return self.basis.shape[1]

    def at(self, targets: Floats, rate: float) -> HullPoints:
        masses = np.repeat([1.0, 0.0], [len(self.points), len(self.rays)])
        values = np.pad(self.values - self.values.min(), (0, len(self.rays)))
        spreads = np.sqrt(np.square(self.placed).mean(0))
        table = Table(self.placed, values, max(rate, 1e-100), spreads, masses)
        entries = max((self.rank + 1) * len(self.centre), len(values) // 8)
        batches = np.array_split(targets, 1 + len(targets) * entries // _ENTRIES_PER_BATCH)
        found = HullPoints(
            *map(np.concatenate, zip(*(self._at(table, b) for b in batches), strict=True))
        )
        return found._replace(values=found.values + self.values.min())

    def _at(self, table: Table, targets: Floats) -> HullPoints:
        placed, own = (targets - self.centre) @ self.basis, self.placed[: len(self.points)]
        across = targets - self.centre - placed @ self.basis.T
        across *= self._is_visible(across)[:, None] & (self.rank < len(self.centre))
        away = np.linalg.norm(across, axis=1, keepdims=True)
        starts = (np.square(own).sum(1) - 2 * placed @ own.T).argmin(1)
        rows, weights, slopes = lowest_combination(
            table, np.hstack([placed, away]), starts, 1e-11 * table.values.max()
        )
        left = placed - np.einsum("bk,bkr->br", weights, table.points[rows])
        distances = np.hypot(np.linalg.norm(left, axis=1), away[:, 0])
        distances *= self._is_visible(left @ self.basis.T + across)
        slopes = slopes[:, :-1] @ self.basis.T + slopes[:, -1:] * across / np.maximum(away, 1e-300)
        values = (weights * table.values[rows]).sum(1) + table.lipschitz * distances
        return HullPoints(values, slopes, rows, weights)

    def _is_visible(self, steps: Floats) -> np.ndarray:
        """Rounding off the points' hull is no distance, which a steep rate would magnify."""
        sizes = self.sizes + abs(self.basis) @ (self.sizes @ abs(self.basis))
        return (abs(steps) > max(self.epsilon, 1e-14) * sizes).any(1)

    def facets(self, flatness: float) -> Facets | None:
        """`None` if there may be too many. A scaled slope above 1 / `flatness` is vertical."""
        count, rank = len(self.points) * (1 + len(self.rays)), self.rank
        if rank == 0:
            lowest = self.values.argmin(0, keepdims=True)
            return Facets(0 * self.points[:1], self.values[lowest], self.points[:1], lowest)
        # The first is the number for random points, and the second the most that there can be.
        typical, half = count * math.factorial(rank + 1) // 4, (rank + 1) // 2
        if rank > 1 and min(typical, 2 * math.comb(count + 1 - half, half)) > MAX_FACETS:
            return None
        own, rays = np.split(self.placed, [len(self.points)])
        points = np.vstack([own, *(own + ray for ray in rays)])
        centre, values = points.mean(0), np.tile(self.values, 1 + len(rays))
        whitening = np.linalg.inv(np.linalg.qr(points - centre, "r") / count**0.5)
        low, height = values.min(), np.ptp(values) or 1
        lifted = np.column_stack([(points - centre) @ whitening, (values - low) / height])
        # A point above all the others gives even a flat table some volume.
        hull = ConvexHull(
            np.vstack([lifted, 2 * np.eye(1, rank + 1, rank)]), qhull_options="Qt Qx Q12"
        )
        is_lower = hull.equations[:, -2] < -flatness
        equations, simplices = hull.equations[is_lower], hull.simplices[is_lower]
        slopes = -height * (equations[:, :-2] / equations[:, -2:-1]) @ whitening.T
        is_kept = (slopes @ rays.T <= 1e-7 * height).all(1)
        slopes, simplices = slopes[is_kept], simplices[is_kept]
        centres = points[simplices].mean(1) @ self.basis.T + self.centre
        slopes = slopes @ self.basis.T
        intercepts = values[simplices].mean(1) - (slopes * centres).sum(1)
        # Qhull cuts a facet with many corners into simplices, which share its equation.
        distinct = np.unique(equations[is_kept], axis=0, return_index=True)[1]
        corners = np.unique(simplices % len(self.points))
        return Facets(slopes[distinct], intercepts[distinct], centres[distinct], corners)
