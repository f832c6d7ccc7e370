"""In few dimensions, the nearest subgradients of many samples at once.

Near samples hold a slope back most, so their constraints come first. The kernel then checks each
answer against all the samples, and names any that must be added.
"""

import functools
import itertools
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from cnfjax.arrays import Floats, Indices
from cnfjax.kernel.host import HostKernel
from cnfjax.solvers.subgradient import Halfspaces

LOW_DIMENSION = 3
# So few rows are solved faster one by one.
_FEW = 32
_ROUNDS = 16
_PIVOTS = 16
_ROWS_IN_CACHE = 4096


@dataclass(frozen=True)
class BulkProjector:
    """The problems of `nearest_subgradient`, with a slack and an accuracy for each sample."""

    points: Floats
    values: Floats
    halfspaces: Halfspaces
    slacks: Floats
    accuracies: Floats
    kernel: HostKernel

    @functools.cached_property
    def _tree(self) -> KDTree:
        return KDTree(self.points, balanced_tree=False)

    def project(self, rows: Indices, starts: Floats) -> Floats:
        """Return a slope for each row, or NaN where it is left to the solver for one sample."""
        slopes = np.full(starts.shape, np.nan)
        dim = starts.shape[1]
        if dim > LOW_DIMENSION or len(rows) < _FEW:
            return slopes
        left = np.arange(len(rows))
        others = self._tree.query(self.points[rows], min(8 * dim, len(self.points)), workers=-1)[1]
        for _ in range(_ROUNDS):
            parts = np.array_split(np.arange(len(left)), 1 + len(left) // _ROWS_IN_CACHE)
            found = np.vstack(
                [self._under(rows[left[p]], starts[left[p]], others[p]) for p in parts]
            )
            is_found = ~np.isnan(found[:, 0])
            left, others, found = left[is_found], others[is_found], found[is_found]
            own = rows[left]
            _, crossed = self.kernel.best_planes(found, self.points, -self.values, "checking")
            rises = np.einsum("nd,nd->n", found, self.points[crossed] - self.points[own])
            room = self.values[crossed] - self.values[own] + self.slacks[own]
            holds = rises <= room + self.accuracies[own]
            slopes[left[holds]] = found[holds]
            left = left[~holds]
            others = np.column_stack([others, crossed])[~holds]
            if len(left) < _FEW:
                break
        return slopes

    def _under(self, rows: Indices, starts: Floats, others: Indices) -> Floats:
        """Project on the slopes whose plane stays under the `others`, and in the halfspaces."""
        walls = np.tile(self.halfspaces.normals.T, (len(rows), 1, 1))
        normals = np.hstack([self.points[others] - self.points[rows, None], walls])
        gaps = self.values[others] - self.values[rows, None] + self.slacks[rows, None]
        room = np.hstack([gaps, self.halfspaces.limits + self.accuracies[rows, None]])
        room -= np.einsum("nmd,nd->nm", normals, starts)
        return starts + shortest_steps(normals, room, self.accuracies[rows] / 2)


def shortest_steps(normals: Floats, room: Floats, accuracies: Floats) -> Floats:
    """Minimise each `|h|` subject to `normals @ h <= room`; NaN where that was not achieved.

    At most d constraints bind. The most violated one enters, and of the subsets that hold it, the
    longest step whose multipliers have the right sign solves that smaller problem.
    """
    count, _, dim = normals.shape
    # Constraint 0 says nothing, and fills the slots that are not in use.
    normals = np.pad(normals, ((0, 0), (1, 0), (0, 0)))
    lengths = np.maximum(np.sqrt(np.einsum("nmd,nmd->nm", normals, normals)), 1e-100)
    normals = normals / lengths[..., None]
    room = np.pad(room, ((0, 0), (1, 0))) / lengths
    allowed = room + accuracies[:, None] / lengths
    steps = np.zeros((count, dim))
    binding = np.zeros((count, dim), np.intp)
    left = np.arange(count)
    for _ in range(_PIVOTS):
        excess = np.einsum("nmd,nd->nm", normals[left], steps[left]) - allowed[left]
        is_violated = excess.max(1) > 0
        left = left[is_violated]
        if not len(left):
            break
        entering = excess[is_violated].argmax(1)
        before = binding[left]
        longest = np.zeros(len(left))
        for size in range(dim):
            for kept in itertools.combinations(range(dim), size):
                chosen = np.column_stack([entering, before[:, list(kept)]])
                walls = normals[left[:, None], chosen]
                gram = walls @ walls.mT + 1e-14 * np.eye(size + 1)
                pulls = np.linalg.solve(gram, room[left[:, None], chosen, None])[..., 0]
                step = np.einsum("nk,nkd->nd", pulls, walls)
                squares = np.einsum("nd,nd->n", step, step)
                wins = (pulls <= 0).all(1) & (squares > longest)
                longest[wins] = squares[wins]
                steps[left[wins]] = step[wins]
                binding[left[wins]] = np.pad(chosen[wins], ((0, 0), (0, dim - 1 - size)))
    steps[left] = np.nan
    return steps
