"""Slopes from forward differences, for a function that gives values alone.

Beside a point and a step along each direction, a stencil has one step backwards. For a convex
function, the plane through the others misses it only through a kink, curvature or noise. That miss
says how far to trust the cut, and how long the next steps must be.
"""

import numpy as np

from cnfjax.arrays import Floats
from cnfjax.oracles.answers import Answers
from cnfjax.oracles.costly import Costly
from cnfjax.oracles.polytope import Polytope, Rows
from cnfjax.precision import DOUBLE

# Lengths are shares of the box.
_FIRST_STEP = 1e-6
_LONGEST_STEP = 0.05
# Steps grow by this factor for as long as they have never changed a value.
_GROWTH = 100
_RECENT = 5
_CLEARANCE = 1e-4


class Differences:
    """The stencils in one polytope.

    Attributes:
        pattern: The steps of a stencil of length 1, in the polytope's directions.
        scanned: The rows before this one have been searched for stencils.
        steps: By its first row, the length of each stencil.
    """

    def __init__(self, answers: Answers, polytope: Polytope, noisy: bool) -> None:
        self.shortest = _LONGEST_STEP * noisy
        self.answers = answers
        self.polytope = polytope
        self.rank = polytope.directions.shape[1]
        self.rng = np.random.default_rng(len(answers.points))
        # Irrational weights, so that rounded values do not fit by chance.
        backwards = -np.sqrt(2 + np.arange(self.rank) / np.pi) / np.sqrt(3 + self.rank**2 / 3)
        self.pattern = np.vstack([0 * backwards, np.eye(self.rank), backwards])
        self.offsets = self.pattern @ polytope.directions.T * polytope.widths
        self.scanned = 0
        self.steps: dict[int, float] = {}
        self.middle = polytope.deepest()

    def around(self, x: Floats, centre: Floats, avoid_kink: bool) -> Floats:
        """Return a stencil in the polytope, near `x`, for a search that is now about `centre`."""
        polytope = self.polytope
        distance = float(np.linalg.norm(polytope.in_units(x - centre)))
        lacking = [function for function in self.answers.functions if function.lacks_gradients]
        step = max(self._step(function, distance or 1e-3) for function in lacking)
        step = max(step, self.shortest, 1e3 * DOUBLE * polytope.in_units(abs(x)).max())
        matrix, depths = polytope.inequalities.around(self.middle)
        reach = (matrix @ self.offsets.T).max(1)
        # A row with no depth is an equality in disguise, which no stencil can keep.
        counts = (reach > 0) & (depths > 1e-9 * reach)
        step = min(step, _LONGEST_STEP, 0.5 * (depths[counts] / reach[counts]).min(initial=np.inf))
        if avoid_kink:
            jitter = self.rng.normal(size=self.rank) @ self.offsets[1:-1]
            x = x + min(100 * step, 1e-3, 0.01 * distance or np.inf) * jitter
        # A slope may be infinite on the boundary, so short steps keep several lengths away from it.
        clearance = np.clip(_CLEARANCE, 1.5 * step, 10 * step) * reach
        room = depths - np.minimum(clearance, 0.9 * depths) - matrix @ (x - self.middle)
        base = polytope.nearest(x, Rows(matrix[counts], room[counts]))
        base = self.middle if base is None else base
        return (base + step * self.offsets).clip(polytope.low, polytope.high)

    def _step(self, function: Costly, distance: float) -> float:
        """Balance noise against curvature, given that slopes change over about this distance."""
        blurs = []
        for row, (slopes, doubts) in list(function.estimates.items())[-_RECENT:]:
            steepness = np.linalg.norm(slopes @ self.offsets[1:-1].T, axis=1).sum()
            if steepness:
                # The distance over which the function changes by its noise.
                blurs.append(max(doubts.sum() * self.steps[row], function.tolerance) / steepness)
        if blurs:
            return float(np.sqrt(np.median(blurs) * distance))
        first = 1e-2 if function.tolerance else max(_FIRST_STEP, function.precisions[0] ** 0.5)
        return float(max(first, _GROWTH * max(self.steps.values(), default=0)))

    def read(self) -> Floats:
        """Turn new stencils into cuts, and return what is missing of an unfinished one."""
        answers = self.answers
        while self.rank and self.scanned < len(answers.x) - 1:
            row = self.scanned
            points = answers.x[row : row + len(self.pattern)]
            steps = self.polytope.in_units(points - points[0]) @ self.polytope.directions
            step = steps[1, 0]
            if not abs(steps - step * self.pattern[: len(steps)]).max() < 0.01 * step:
                self.scanned += 1
            elif len(points) < len(self.pattern):
                missing = points[0] + step * self.offsets[len(points) :]
                return missing[self.polytope.holds(missing).cumprod() > 0]
            else:
                self.steps[row] = step
                self.scanned += len(points)
                for function in answers.functions:
                    self._estimate(function, row, steps)
        return answers.x[:0]

    def _estimate(self, function: Costly, row: int, steps: Floats) -> None:
        rises = function.values[row + 1 : row + len(steps)] - function.values[row]
        if not (function.lacks_gradients and np.isfinite(rises).all()):
            return
        # Values that were rounded can look flat over a short step.
        if not (rises.any() or function.estimates or _GROWTH * steps[1, 0] > _LONGEST_STEP):
            return
        slopes = np.linalg.solve(steps[1:-1], rises[:-1])
        rounding = 4 * function.precisions[0] * abs(function.values[row])
        doubts = np.maximum(abs(rises[-1] - steps[-1] @ slopes), rounding) / steps[1, 0]
        slopes = self.polytope.in_units((self.polytope.directions @ slopes).T)
        function.estimates[row] = slopes, doubts
