"""The optimality conditions, linearised at an iterate.

Each point's slope meets only that point's constraints, so a small QR eliminates it. What is left is
one N x N system in the fitted values, whose Cholesky factor is most of the cost.
"""

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from cnfjax.arrays import Floats, Indices
from cnfjax.solvers.regression.problem import Problem, State

_ENTRIES_PER_BLOCK = 2**18
_REFINEMENTS = 2


class Residuals:
    """Point i's constraints read `fitted[j] - fitted[i] - normal . slope[i] + limit >= 0`."""

    def __init__(self, problem: Problem, state: State, neighbours: Indices) -> None:
        self.problem, self.state, self.neighbours = problem, state, neighbours
        points, halfspaces, count = problem.points, problem.halfspaces, len(neighbours)
        normals = [
            points[neighbours] - points[:, None],
            np.tile(halfspaces.normals.T, (count, 1, 1)),
        ]
        limits = [np.zeros(neighbours.shape), np.tile(halfspaces.limits, (count, 1))]
        if problem.radii is not None:
            # The ellipsoid's tangent, which is a valid constraint wherever the slope is.
            normals.append((state.slopes / problem.radii**2)[:, None])
            limits.append((1 + np.square(state.slopes / problem.radii).sum(1, keepdims=True)) / 2)
        self.normals, self.limits = np.hstack(normals), np.hstack(limits)

        self.primal = self.changes(state.fitted, state.slopes) + self.limits - state.slacks
        self.in_fitted = -problem.by_point(state.loss_duals) - self.on_fitted(state.multipliers)
        self.in_slopes = np.einsum("nk,nkr->nr", state.multipliers, self.normals)
        self.in_slopes += problem.ridge * (state.slopes - problem.trend)
        errors = problem.values - state.fitted[problem.owners]
        unexplained = problem.weights * (errors - problem.loss.curvature * state.loss_duals)
        self.in_loss_duals = unexplained + state.bound_duals @ problem.loss.sides

    def changes(self, fitted: Floats, slopes: Floats | None = None) -> Floats:
        """What these do to each constraint."""
        changes = np.zeros(self.limits.shape)
        changes[:, : self.neighbours.shape[1]] = fitted[self.neighbours] - fitted[:, None]
        return changes if slopes is None else changes - (self.normals @ slopes[..., None])[..., 0]

    def on_fitted(self, duals: Floats) -> Floats:
        """The transpose of `changes`."""
        duals = duals[:, : self.neighbours.shape[1]]
        return np.bincount(self.neighbours.ravel(), duals.ravel(), len(duals)) - duals.sum(1)


class Newton:
    """`proximal_weight` holds the slopes at the edge of the data, which nothing else bounds."""

    def __init__(self, residuals: Residuals, proximal_weight: float) -> None:
        self.residuals, problem, state = residuals, residuals.problem, residuals.state
        self.proximal_weight = proximal_weight
        self.roots = np.sqrt(state.multipliers / state.slacks)
        curvatures = problem.ridge + proximal_weight
        if problem.radii is not None:
            curvatures += state.multipliers[:, -1:] / problem.radii**2
        own = np.sqrt(curvatures)[..., None] * np.eye(curvatures.shape[1])
        bases, triangles = np.linalg.qr(np.hstack([self.roots[..., None] * residuals.normals, own]))
        self.bases, self.inverses = bases[:, : self.roots.shape[1]], np.linalg.inv(triangles)

        self.stiffness = problem.weights * problem.loss.curvature
        self.stiffness += (state.bound_duals / state.bound_slacks).sum(1)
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
            blocks, scaling = -relief @ relief.mT.copy(), np.square(roots)
            blocks[:, places, places] += scaling
            blocks[:, -1, :-1] -= scaling
            blocks[:, :-1, -1] -= scaling
            blocks[:, -1, -1] += scaling.sum(1)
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
        dual_steps = (aims[0] - state.multipliers * primal) / state.slacks
        bound_steps = aims[1] / state.bound_slacks
        loss_steps = (residuals.in_loss_duals + bound_steps @ problem.loss.sides) / self.stiffness
        tilt = np.einsum(
            "nr,nrs->ns", residuals.in_slopes + self.proximal_weight * state.slopes, self.inverses
        )

        def eliminate(duals: Floats, tilt: Floats | float) -> tuple[Floats, Floats]:
            """The slopes that such duals cause, and the duals that then remain."""
            within = tilt + ((duals / self.roots)[:, None] @ self.bases)[:, 0]
            remaining = duals - self.roots * (self.bases @ within[..., None])[..., 0]
            return -(self.inverses @ within[..., None])[..., 0], remaining

        # Later rounds correct the duals, not recompute them: stiff constraints magnify rounding.
        fitted, slopes, multipliers, loss_duals = (
            0 * state.fitted,
            *eliminate(dual_steps, tilt),
            loss_steps,
        )
        for _ in range(_REFINEMENTS):
            load = residuals.on_fitted(multipliers) + problem.by_point(loss_duals)
            rise = cho_solve(self.factor, load - residuals.in_fitted, check_finite=False)
            turn, duals = eliminate(-(self.roots**2) * residuals.changes(rise), 0.0)
            fitted, slopes, multipliers = fitted + rise, slopes + turn, multipliers + duals
            loss_duals = loss_duals - problem.weights * rise[problem.owners] / self.stiffness
        bound_slacks = loss_duals[:, None] * problem.loss.sides
        return State(
            fitted,
            slopes,
            loss_duals,
            residuals.changes(fitted, slopes) + primal,
            multipliers,
            bound_slacks,
            bound_steps - state.bound_duals / state.bound_slacks * bound_slacks,
        )
