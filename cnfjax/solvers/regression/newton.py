"""The optimality conditions, linearised at an iterate.

Each point's slope meets only that point's constraints, so a small QR eliminates it. What is left is
one N x N system in the fitted values, whose Cholesky factor is most of the cost.
"""

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from cnfjax.arrays import Floats, Indices
from cnfjax.solvers.regression.iterate import PrimalDual
from cnfjax.solvers.regression.problem import RegressionProblem, Tangents

_ENTRIES_PER_BLOCK = 2**18
_REFINEMENTS = 2


class Conditions:
    """The residuals of the optimality conditions at an iterate.

    Point i's constraints read `fitted[j] - fitted[i] - normal . slope[i] + limit >= 0`.
    """

    def __init__(self, problem: RegressionProblem, state: PrimalDual, neighbours: Indices) -> None:
        self.problem = problem
        self.state = state
        self.neighbours = neighbours
        points = problem.points
        halfspaces = problem.halfspaces
        count = len(neighbours)
        normals = [
            points[neighbours] - points[:, None],
            np.tile(halfspaces.normals.T, (count, 1, 1)),
        ]
        limits = [np.zeros(neighbours.shape), np.tile(halfspaces.limits, (count, 1))]
        if problem.radii is not None:
            # The ellipsoid's tangent, which is a valid constraint wherever the slope is.
            normals.append((state.slopes / problem.radii**2)[:, None])
            limits.append((1 + np.square(state.slopes / problem.radii).sum(1, keepdims=True)) / 2)
        self.normals = np.hstack(normals)
        self.limits = np.hstack(limits)

        self.primal = self.changes(state.fitted, state.slopes) + self.limits - state.slacks
        self.in_fitted = -problem.by_point(state.loss_duals) - self.on_fitted(state.multipliers)
        self.in_slopes = np.einsum("nk,nkr->nr", state.multipliers, self.normals)
        self.in_slopes += problem.ridge * (state.slopes - problem.trend)
        errors = problem.values - problem.predicted(Tangents(*state[:3]))
        self.curvatures = problem.loss.curvatures(state.loss_duals)
        unexplained = problem.weights * (errors - self.curvatures * state.loss_duals)
        self.in_loss_duals = unexplained + state.bound_duals @ problem.loss.sides

    def changes(self, fitted: Floats, slopes: Floats | None = None) -> Floats:
        """Return what these changes add to the left side of each constraint."""
        changes = np.zeros(self.limits.shape)
        changes[:, : self.neighbours.shape[1]] = fitted[self.neighbours] - fitted[:, None]
        return changes if slopes is None else changes - (self.normals @ slopes[..., None])[..., 0]

    def on_fitted(self, duals: Floats) -> Floats:
        """Apply the transpose of `changes` in the fitted values."""
        duals = duals[:, : self.neighbours.shape[1]]
        return np.bincount(self.neighbours.ravel(), duals.ravel(), len(duals)) - duals.sum(1)


class NewtonSystem:
    """The factorised system, with a pull of `proximal_weight` on each slope toward `anchor`."""

    def __init__(self, conditions: Conditions, proximal_weight: float, anchor: Floats) -> None:
        self.conditions = conditions
        problem = conditions.problem
        state = conditions.state
        self.roots = np.sqrt(state.multipliers / state.slacks)
        curvatures = problem.ridge + proximal_weight
        if problem.radii is not None:
            curvatures += state.multipliers[:, -1:] / problem.radii**2
        own = np.sqrt(curvatures)[..., None] * np.eye(curvatures.shape[1])
        bases, triangles = np.linalg.qr(
            np.hstack([self.roots[..., None] * conditions.normals, own])
        )
        self.bases = bases[:, : self.roots.shape[1]]
        self.inverses = np.linalg.inv(triangles)
        forces = conditions.in_slopes + proximal_weight * (state.slopes - anchor)
        self.tilt = np.einsum("nr,nrs->ns", forces, self.inverses)

        self.stiffness = problem.weights * conditions.curvatures
        self.stiffness += (state.bound_duals / state.bound_slacks).sum(1)
        matrix = self._coupling()
        diagonal = matrix.reshape(-1)[:: len(matrix) + 1]
        diagonal += problem.by_point(problem.weights / self.stiffness) + 1e-14 * diagonal
        if problem.covariates.size:
            pulls = problem.weights / self.stiffness
            border = problem.covariates_by_point(pulls)
            corner = problem.covariates.T * (problem.weights * pulls) @ problem.covariates
            matrix = np.block(
                [[matrix, border], [border.T, corner + 1e-14 * np.diag(corner.diagonal())]]
            )
        # SciPy works in place, but its threads and NumPy's fight for longer than a small one takes.
        if len(matrix) <= 2000:
            self.factor = np.linalg.cholesky(matrix).T, False
        else:
            self.factor = cho_factor(matrix.T, overwrite_a=True, check_finite=False)

    def _coupling(self) -> Floats:
        """Return the constraints' part of the N x N matrix, once the slopes are eliminated."""
        count, width = self.conditions.neighbours.shape
        members = np.column_stack([self.conditions.neighbours, np.arange(count)])
        matrix = np.zeros(count * count)
        places = np.arange(width)
        for rows in np.array_split(np.arange(count), 1 + count * width**2 // _ENTRIES_PER_BLOCK):
            roots = self.roots[rows, :width]
            relief = roots[..., None] * self.bases[rows, :width]
            relief = np.hstack([relief, -relief.sum(1, keepdims=True)])
            blocks = -relief @ relief.mT.copy()
            scaling = np.square(roots)
            blocks[:, places, places] += scaling
            blocks[:, -1, :-1] -= scaling
            blocks[:, :-1, -1] -= scaling
            blocks[:, -1, -1] += scaling.sum(1)
            entries = count * members[rows, :, None] + members[rows, None]
            np.add.at(matrix, entries.ravel(), blocks.ravel())
        return matrix.reshape(count, count)

    def direction(self, aims: list[Floats], bend: Floats | float = 0.0) -> PrimalDual:
        """Return the change that removes the residuals and adds `aims` to the `products`.

        `bend` is how far the ellipsoid is expected to fall short of its tangent.
        """
        conditions = self.conditions
        problem = conditions.problem
        state = conditions.state
        primal = conditions.primal.copy()
        primal[:, -1] -= bend
        dual_steps = (aims[0] - state.multipliers * primal) / state.slacks
        bound_steps = aims[1] / state.bound_slacks
        loss_steps = (conditions.in_loss_duals + bound_steps @ problem.loss.sides) / self.stiffness

        def eliminate(duals: Floats, tilt: Floats | float) -> tuple[Floats, Floats]:
            """Return the slopes that such duals cause, and the duals that then remain."""
            within = tilt + ((duals / self.roots)[:, None] @ self.bases)[:, 0]
            remaining = duals - self.roots * (self.bases @ within[..., None])[..., 0]
            return -(self.inverses @ within[..., None])[..., 0], remaining

        # Later rounds correct the duals, not recompute them: stiff constraints magnify rounding.
        fitted = np.zeros_like(state.fitted)
        slopes, multipliers = eliminate(dual_steps, self.tilt)
        loss_duals = loss_steps
        coefficients = np.zeros_like(state.coefficients)
        for _ in range(_REFINEMENTS):
            load = conditions.on_fitted(multipliers) + problem.by_point(loss_duals)
            on_covariates = (problem.weights * (state.loss_duals + loss_duals)) @ problem.covariates
            load = np.append(load - conditions.in_fitted, on_covariates)
            rise, shift = np.split(cho_solve(self.factor, load, check_finite=False), [len(fitted)])
            turn, duals = eliminate(-(self.roots**2) * conditions.changes(rise), 0.0)
            fitted += rise
            slopes += turn
            multipliers += duals
            coefficients += shift
            moves = problem.predicted(Tangents(rise, turn, shift))
            loss_duals = loss_duals - problem.weights * moves / self.stiffness
        bound_slacks = loss_duals[:, None] * problem.loss.sides
        return PrimalDual(
            fitted,
            slopes,
            coefficients,
            loss_duals,
            conditions.changes(fitted, slopes) + primal,
            multipliers,
            bound_slacks,
            bound_steps - state.bound_duals / state.bound_slacks * bound_slacks,
        )
