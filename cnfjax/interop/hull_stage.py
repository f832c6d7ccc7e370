"""A lower convex hull as a stage of a `Program`."""

import dataclasses
from typing import Any

import numpy as np
from scipy import sparse

from cnfjax.arrays import Floats
from cnfjax.interop.stages import Maxima, Stage, rows_of
from cnfjax.solvers.hull import MAX_FACETS, LowerHull
from cnfjax.solvers.nonnegative import nonnegative_least_squares


@dataclasses.dataclass(frozen=True)
class HullStage(Stage):
    """`t hull(h / t)`, of a single run."""

    hull: LowerHull
    rate: float

    def values(self, heights: Floats) -> Floats:
        if t := self.temperatures[0]:
            return t * self.hull.at(heights / t, self.rate).values
        return self.rate * np.linalg.norm(self._off_rays(heights), axis=1)

    def conjugate(self, duals: Floats) -> tuple[Floats, Floats]:
        p = self._off_rays(duals)
        p = p * self.rate / max(self.rate, float(np.linalg.norm(p)), 1e-300)
        return p, self.temperatures * (p @ self.hull.points.T - self.hull.values).max(1)

    def _off_rays(self, row: Floats) -> Floats:
        """Less its projection on the cone of the rays."""
        rays = self.hull.rays
        return row - nonnegative_least_squares(rays.T, row[0]) @ rays if len(rays) else row

    def expression(self, heights: Any, temperatures: Floats, sizes: Floats) -> Any:
        import cvxpy as cp

        return cp.hstack([self._least(row, temperatures[0]) for row in rows_of(heights)])

    def _least(self, target: Any, total: float) -> Any:
        import cvxpy as cp
        from cvxpy.transforms.partial_optimize import partial_optimize

        hull = self.hull
        weights, count = cp.Variable(len(hull.placed)), len(hull.points)
        left = target - np.vstack([hull.points, hull.rays]).T @ weights
        objective = cp.Minimize(hull.values @ weights[:count] + self.rate * cp.norm(left))
        problem = cp.Problem(objective, [weights >= 0, cp.sum(weights[:count]) == total])
        # CVXPY solves it again for the expression's value. The rate magnifies every residual, so
        # with a steep one Clarabel would stall short of a tight tolerance.
        tolerance = float(np.clip(1e-11 * self.rate, 1e-10, 1e-8))
        options = dict.fromkeys(["tol_feas", "tol_gap_abs", "tol_gap_rel"], tolerance)
        least = partial_optimize(problem, [weights], solver=cp.CLARABEL, **options)
        return cp.vec(least, order="C")

    def as_planes(self) -> Stage:
        hull, remedy = self.hull, "Use `to_cvxpy`, or take its tangents with `simplify`."
        if (facets := hull.facets(10 * hull.epsilon)) is None:
            raise ValueError(f"The hull may have more than {MAX_FACETS:,} facets. {remedy}")
        slopes, intercepts, centres = facets[:3]
        is_kept = np.linalg.norm(slopes, axis=1) <= self.rate * (1 + 1e-3)
        # Rounding leaves steep slivers at the edge, which hold no point of their own.
        centres, slopes, intercepts = centres[~is_kept], slopes[is_kept], intercepts[is_kept]
        for centre, value in zip(centres, hull.at(centres, self.rate).values, strict=True):
            if value > (slopes @ centre + intercepts).max(initial=-np.inf) + 1e-4:
                raise ValueError(f"lipschitz rounds off some of the hull's facets. {remedy}")
        constants = slopes @ self.constants + self.temperatures * intercepts
        return Maxima(sparse.csr_array(slopes @ self.matrix), constants, np.zeros(1))
