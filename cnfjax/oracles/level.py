"""The level method (Lemarechal, Nemirovskii and Nesterov).

The next point is the nearest to the best one at which the cuts promise a level between the bounds.
Distance is in a quasi-Newton metric, which saves calls where the function is badly conditioned.
"""

import numpy as np

from cnfjax.arrays import Floats
from cnfjax.oracles.answers import Answers
from cnfjax.oracles.polytope import Polytope, Rows
from cnfjax.oracles.result import Status

# The level lies this share of the gap below the best value.
_SHARE = 0.2
# No direction counts as flatter than this share of the most curved one.
_FLATTEST = 1e-4


class LevelMethod:
    def __init__(self, answers: Answers, polytope: Polytope, gap: float) -> None:
        self.answers, self.polytope, self.gap = answers, polytope, gap
        self.bound = self.estimate = -np.inf
        self.minimiser = polytope.inside
        self.hessian: Floats | None = None
        self.seen, self.stretches = 0, np.eye(polytope.directions.shape[1])

    def next_point(self) -> Floats | Status:
        answers, polytope = self.answers, self.polytope
        normals, limits = answers.infeasible[:, answers.size : -1], answers.infeasible[:, -1]
        feasibility = Rows(normals * polytope.widths, limits - normals @ polytope.low).normalised()
        row, best = answers.best(polytope)
        if row is None:
            return self._first_feasible(feasibility)

        centre, totals = polytope.units(answers.x[row]), answers.totals
        slopes = answers.slopes + answers.cost
        heights = totals - best + np.einsum("nd,nd->n", slopes, answers.x[row] - answers.x)
        self._raise_bound(slopes * polytope.widths, heights, centre, best, feasibility)
        target = self.gap * max(abs(best), min(1, 1e-3 * np.ptp(totals)))
        if best - self.bound <= target:
            return "optimal"
        if (room := best - self.estimate) <= 0.05 * (best - self.bound):
            return "stalled"

        self._learn_metric(slopes := slopes * polytope.widths)
        for depth in min(max(_SHARE * room, 0.9 * target), 0.9 * room), 0.1 * room:
            cuts = Rows(slopes, slopes @ centre - heights - depth)
            if (u := self._inside(centre, cuts, feasibility)) is not None:
                break
        x = polytope.point(self.minimiser if u is None else u)
        return "stalled" if (x == answers.x).all(1).any() else x

    def _learn_metric(self, slopes: Floats) -> None:
        """A BFGS update for each new sample, against the best one before it."""
        u = self.polytope.units(self.answers.x)
        totals = self.answers.totals
        directions = self.polytope.directions
        for row in range(max(self.seen, len(u) - 2 * u.shape[1], 1), len(u)):
            best = totals[:row].argmin()
            step = (u[row] - u[best]) @ directions
            change = (slopes[row] - slopes[best]) @ directions
            if (bend := step @ change) <= 1e-6 * np.linalg.norm(step) * np.linalg.norm(change):
                continue
            if self.hessian is None:
                self.hessian = np.eye(len(step)) * bend / (step @ step)
            image = self.hessian @ step
            self.hessian += np.outer(change, change / bend) - np.outer(
                image, image / (step @ image)
            )
        self.seen = len(u)
        if self.hessian is not None:
            curvatures, axes = np.linalg.eigh(self.hessian)
            self.stretches = axes / np.sqrt((curvatures / curvatures.max()).clip(_FLATTEST))

    def _raise_bound(
        self, slopes: Floats, heights: Floats, centre: Floats, best: float, feasibility: Rows
    ) -> None:
        """Solve with the cuts that are highest at the last minimiser; then add any it missed."""
        answers, is_used, count = self.answers, np.zeros(len(slopes), bool), 2 * len(centre) + 50
        # The answers were rounded, and so was the way from them to these heights.
        reach = np.maximum(abs(self.polytope.low), abs(self.polytope.high))
        sizes = abs(answers.y) + 2 * (abs(answers.slopes) + abs(answers.cost)) @ reach
        lowered = heights - 4 * answers.precision * sizes - len(centre) * 2e-16 * sizes
        while True:
            values = lowered + slopes @ (self.minimiser - centre)
            if is_used.any() and is_used[values.argmax()]:
                self.estimate = best + values.max() + (heights - lowered)[heights.argmax()]
                return
            is_used[np.argsort(np.where(is_used, np.inf, -values))[:count]] = True
            found = self.polytope.lowest(slopes[is_used], lowered[is_used], centre, 1, feasibility)
            if found is None:
                self.estimate = max(self.estimate, self.bound) if self.bound > -np.inf else best
                return
            self.minimiser, count = found[0], len(centre) // 2 + 20
            self.bound = max(self.bound, best + found[1] - answers.excess)

    def _first_feasible(self, feasibility: Rows) -> Floats | Status:
        polytope, size = self.polytope, self.answers.size
        middle = np.full(size, 0.5)
        if (u := self._inside(middle, Rows.empty(size), feasibility)) is not None:
            return polytope.point(u)
        if not len(feasibility.limits):
            return polytope.point(polytope.inside)
        violations = feasibility.matrix @ middle - feasibility.limits
        found = polytope.lowest(feasibility.matrix, violations, middle, 1)
        if found is not None and found[1] > 0:
            self.bound = np.inf
            return "infeasible"
        return "stalled"

    def _inside(self, centre: Floats, cuts: Rows, feasibility: Rows) -> Floats | None:
        """The projection, kept off the feasibility cuts: on one, a curved set is never reached."""
        if not len(feasibility.limits):
            return self.polytope.nearest(centre, cuts, stretches=self.stretches)
        last = self.polytope.units(self.answers.infeasible[-1, : self.answers.size])
        depth = feasibility.matrix[-1] @ last - feasibility.limits[-1]
        for margin in depth, depth / 10, depth / 100, 0:
            inner = Rows(feasibility.matrix, feasibility.limits - margin)
            u = self.polytope.nearest(centre, cuts, inner, stretches=self.stretches)
            if u is not None:
                return u
        return None
