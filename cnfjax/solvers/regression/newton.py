"""The optimality conditions, linearised at an iterate.

Each point's slope meets only that point's constraints, so a small QR eliminates it. What is left is
one N x N system in the heights, and its Cholesky factor is most of the cost.
"""

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from cnfjax.arrays import Floats, Indices
from cnfjax.solvers.regression.problem import Problem, State

_ENTRIES_PER_BLOCK = 2**18
_REFINEMENTS = 2


class Residuals:
    """Point i's constraints read `height[j] - height[i] - normal . slope[i] + limit >= 0`."""

    def __init__(self, problem: Problem, state: State, neighbours: Indices) -> None:
        self.problem, self.state, self.neighbours = problem, state, neighbours
        points, walls, count = problem.points, problem.walls, len(neighbours)
        normals = [points[neighbours] - points[:, None], np.tile(walls.normals.T, (count, 1, 1))]
        limits = [np.zeros(neighbours.shape), np.tile(walls.limits, (count, 1))]
        if problem.radii is not None:
            # The ellipsoid's tangent, which is a valid constraint wherever the slope is.
            normals.append((state.slopes / problem.radii**2)[:, None])
            limits.append((1 + np.square(state.slopes / problem.radii).sum(1, keepdims=True)) / 2)
        self.normals, self.limits = np.hstack(normals), np.hstack(limits)

        self.primal = self.changes(state.heights, state.slopes) + self.limits - state.slacks
        self.in_heights = -problem.by_point(state.influences) - self.on_heights(state.multipliers)
        self.in_slopes = np.einsum("nk,nkr->nr", state.multipliers, self.normals)
        self.in_slopes += problem.ridge * (state.slopes - problem.trend)
        errors = problem.values - state.heights[problem.owners]
        unexplained = problem.weights * (errors - problem.loss.curvature * state.influences)
        self.in_influences = unexplained + state.overshoots @ problem.loss.sides

    def changes(self, heights: Floats, slopes: Floats | None = None) -> Floats:
        """What these do to each constraint."""
        changes = np.zeros(self.limits.shape)
        changes[:, : self.neighbours.shape[1]] = heights[self.neighbours] - heights[:, None]
        return changes if slopes is None else changes - (self.normals @ slopes[..., None])[..., 0]

    def on_heights(self, forces: Floats) -> Floats:
        """The transpose of `changes`."""
        forces = forces[:, : self.neighbours.shape[1]]
        return np.bincount(self.neighbours.ravel(), forces.ravel(), len(forces)) - forces.sum(1)


class Newton:
    """`tether` holds the slopes at the edge of the data, which nothing else bounds."""

    def __init__(self, residuals: Residuals, tether: float) -> None:
        self.residuals, problem, state = residuals, residuals.problem, residuals.state
        self.tether, self.roots = tether, np.sqrt(state.multipliers / state.slacks)
        curvatures = np.tile(problem.ridge + tether, (len(state.slopes), 1))
        if problem.radii is not None:
            curvatures += state.multipliers[:, -1:] / problem.radii**2
        own = np.sqrt(curvatures)[..., None] * np.eye(curvatures.shape[1])
        bases, triangles = np.linalg.qr(np.hstack([self.roots[..., None] * residuals.normals, own]))
        self.bases, self.inverses = bases[:, : self.roots.shape[1]], np.linalg.inv(triangles)

        self.stiffness = problem.weights * problem.loss.curvature
        self.stiffness += (state.overshoots / state.rooms).sum(1)
        matrix = self._coupling()
        diagonal = matrix.reshape(-1)[:: len(matrix) + 1]
        diagonal += problem.by_point(problem.weights / self.stiffness) + 1e-14 * diagonal
        # SciPy works in place, but its threads and NumPy's fight for longer than a small one takes.
        if len(matrix) <= 2000:
            self.factor = np.linalg.cholesky(matrix).T, False
        else:
            self.factor = cho_factor(matrix.T, overwrite_a=True, check_finite=False)

    def _coupling(self) -> Floats:
        count, width = self.residuals.neighbours.shape
        members = np.column_stack([self.residuals.neighbours, np.arange(count)])
        matrix, places = np.zeros(count * count), np.arange(width)
        for rows in np.array_split(np.arange(count), 1 + count * width**2 // _ENTRIES_PER_BLOCK):
            roots = self.roots[rows, :width]
            relief = roots[..., None] * self.bases[rows, :width]
            relief = np.hstack([relief, -relief.sum(1, keepdims=True)])
            blocks, springs = -relief @ relief.mT.copy(), np.square(roots)
            blocks[:, places, places] += springs
            blocks[:, -1, :-1] -= springs
            blocks[:, :-1, -1] -= springs
            blocks[:, -1, -1] += springs.sum(1)
            entries = count * members[rows, :, None] + members[rows, None]
            np.add.at(matrix, entries.ravel(), blocks.ravel())
        return matrix.reshape(count, count)

    def direction(self, aims: list[Floats], bend: Floats | float = 0.0) -> State:
        """The change that removes the residuals and adds `aims` to the `products`.

        `bend` is how far the ellipsoid is expected to fall short of its tangent.
        """
        residuals, problem, state = self.residuals, self.residuals.problem, self.residuals.state
        primal = residuals.primal.copy()
        primal[:, -1] -= bend
        pushes, room_pushes = (
            (aims[0] - state.multipliers * primal) / state.slacks,
            aims[1] / state.rooms,
        )
        pull = (residuals.in_influences + room_pushes @ problem.loss.sides) / self.stiffness
        tilt = np.einsum(
            "nr,nrs->ns", residuals.in_slopes + self.tether * state.slopes, self.inverses
        )

        def eliminate(forces: Floats, tilt: Floats | float) -> tuple[Floats, Floats]:
            """The slopes that such forces cause, and the forces that then remain."""
            within = tilt + ((forces / self.roots)[:, None] @ self.bases)[:, 0]
            remaining = forces - self.roots * (self.bases @ within[..., None])[..., 0]
            return -(self.inverses @ within[..., None])[..., 0], remaining

        # Later rounds correct the forces, not recompute them: stiff constraints magnify rounding.
        heights, slopes, multipliers, influences = 0 * state.heights, *eliminate(pushes, tilt), pull
        for _ in range(_REFINEMENTS):
            load = residuals.on_heights(multipliers) + problem.by_point(influences)
            rise = cho_solve(self.factor, load - residuals.in_heights, check_finite=False)
            turn, forces = eliminate(-(self.roots**2) * residuals.changes(rise), 0.0)
            heights, slopes, multipliers = heights + rise, slopes + turn, multipliers + forces
            influences = influences - problem.weights * rise[problem.owners] / self.stiffness
        rooms = influences[:, None] * problem.loss.sides
        return State(
            heights,
            slopes,
            influences,
            residuals.changes(heights, slopes) + primal,
            multipliers,
            rooms,
            room_pushes - state.overshoots / state.rooms * rooms,
        )
