"""The search for a point with whole entries.

A mixed-integer program over the cuts is slow, so it is solved only once neither the rounded step of
the level method nor a local search on the cuts finds a point that might be better.
"""

from typing import Any

import numpy as np
from scipy import sparse

from cnfjax.arrays import Floats
from cnfjax.oracles.answers import Answers
from cnfjax.oracles.cuts import Cuts
from cnfjax.oracles.level import LevelMethod
from cnfjax.oracles.polytope import Polytope
from cnfjax.oracles.result import Status
from cnfjax.solvers.whole import lowest_whole

# The local search starts from so many of the best points, and looks at so many neighbours a step.
_STARTS = 20
_CHILDREN = 50
_NEIGHBOURS = 500
_STEPS = 8
# The share of the way to the middle by which a point steps off an infinite slope.
_NUDGE = 1e-12
# Any point below the level will do, so the program need not be solved closely.
_MASTER_GAP = 0.3


class WholeUnits(LevelMethod):
    """The level method, on whole points.

    Attributes:
        inner: A search of the other entries, while the whole ones stay as they are.
        tried: The whole entries of the points so far, of which `latest` is the last.
    """

    def __init__(self, answers: Answers, polytope: Polytope, gap: float, start: Floats) -> None:
        super().__init__(answers, polytope, gap, start)
        self.inner: LevelMethod | None = None
        self.latest = start
        self.tried: set[bytes] = set()

    def better_mean(self) -> Floats | None:
        return None if self.inner is None else self.inner.better_mean()

    def next_point(self) -> Floats | Status:
        if self.answers.fruitless and self.inner is None:
            # A slope is infinite here, so the cut has to come from just inside.
            share = _NUDGE * 100**self.answers.fruitless
            return self.latest + share * (self.polytope.deepest() - self.latest)
        while True:
            best = self.answers.best(self.polytope)[1]
            if self.inner is not None:
                x = self.inner.next_point()
                if not isinstance(x, str) and self.inner.bound < best - self.aim / 2:
                    self.centre = self.inner.centre
                    return x
                self.inner = None
            x = self._whole_point(best)
            if isinstance(x, str):
                return x
            self.tried.add(self._key(x))
            pinned = self.polytope.pinned(x)
            if pinned is not None and pinned.directions.shape[1]:
                self.inner = LevelMethod(self.answers, pinned, self.gap / 2, x)
            elif pinned is not None and not self.answers.was_asked(pinned.inside):
                self.latest = pinned.inside
                return self.latest

    def _key(self, x: Floats) -> bytes:
        return (x[self.polytope.is_whole] + 0.0).tobytes()

    def _whole_point(self, best: float) -> Floats | Status:
        answers = self.answers
        polytope = self.polytope
        x = super().next_point()
        if isinstance(x, str) and x != "stalled":
            return x
        x = polytope.rounded(self.minimiser if isinstance(x, str) else x)
        cuts = answers.objective.cuts(polytope, self.centre)
        level = best - 0.99 * self.aim
        if self._is_new(x) and self._promises(cuts, x[None])[0] < level:
            return x
        if len(cuts.x) and best < np.inf:
            totals = np.where(polytope.is_integral(answers.x), answers.totals, np.nan)
            good = answers.x[np.argsort(totals)[:_STARTS]]
            # Each entry of a child comes from one of two good points.
            parents = self.rng.choice(good, (2, _CHILDREN))
            children = np.where(self.rng.random(parents.shape[1:]) < 0.5, *parents)
            for start in x, *polytope.rounded(good), *polytope.rounded(children):
                found = self._descend(cuts, start, level)
                if found is not None:
                    return found
        return self._solve(cuts, best, level)

    def _is_new(self, x: Floats) -> bool:
        return self._key(x) not in self.tried

    def _promises(self, cuts: Cuts, points: Floats) -> Floats:
        """Return the cuts' total at these points; an infinity where they are infeasible."""
        matrix, room = self.answers.feasibility(self.polytope, self.centre, 1)
        steps = points - self.centre
        is_kept = self.polytope.holds(points) & (steps @ matrix.T <= room).all(1)
        heights = np.full((len(points), cuts.y.shape[1]), -np.inf)
        for slopes, height in zip(cuts.slopes, cuts.at(self.centre), strict=True):
            np.maximum(heights, height + steps @ slopes.T, out=heights)
        return np.where(is_kept, heights.sum(1) + points @ self.answers.cost, np.inf)

    def _descend(self, cuts: Cuts, x: Floats, level: float) -> Floats | None:
        """Change one or two entries by one, for as long as the cuts fall."""
        units = np.eye(len(x))[self.polytope.is_whole]
        moves = np.vstack([0 * x, units, -units])
        pairs = np.transpose(np.triu_indices(len(moves), 1))
        pairs = pairs[np.sort(self.rng.permutation(len(pairs))[:_NEIGHBOURS])]
        moves = np.vstack([moves, moves[pairs].sum(1)])
        for _ in range(_STEPS):
            promises = self._promises(cuts, x + moves)
            x = x + moves[promises.argmin()]
            if promises.min() < level and self._is_new(x):
                return x
            if not promises.argmin():
                break
        return None

    def _solve(self, cuts: Cuts, best: float, level: float) -> Floats | Status:
        """Minimise the cuts, over a step from a whole point, a value for each part, and the sum."""
        answers = self.answers
        polytope = self.polytope
        centre = polytope.rounded(self.centre)
        count, parts, dim = cuts.slopes.shape
        slopes = cuts.slopes if count else np.zeros((1, parts, dim))
        heights = cuts.at(centre) - cuts.errors if count else np.zeros((1, parts))
        tops = heights.max(0)
        base = tops.sum() + answers.cost @ centre
        feasibility = answers.feasibility(polytope, centre, 1)
        equal = polytope.equal.around(centre)
        rows = equal.joined(polytope.inequalities.around(centre), feasibility)
        owners = sparse.vstack([-sparse.eye_array(parts)] * len(slopes))
        blocks: list[list[Any]] = [
            [rows.matrix, None, None],
            [slopes.reshape(-1, dim), owners, None],
            [answers.cost[None], np.ones((1, parts)), -np.ones((1, 1))],
        ]
        room = np.r_[rows.limits, (tops - heights).ravel(), 0]
        is_equal = np.arange(len(room)) < len(equal.limits)
        # The solver's tolerances must be small beside the aim.
        span = abs(slopes.sum(1) + answers.cost).max(0) @ polytope.widths
        scale = min(best - self.bound, span or 1, 1e3 * self.aim or np.inf)
        units = np.append(polytope.widths + (polytope.widths == 0), np.full(parts + 1, scale))
        program = sparse.block_array(blocks), room, is_equal, polytope.is_whole, units
        step, bound = lowest_whole(*program, level - base, _MASTER_GAP)
        if count or bound == np.inf:
            self.bound = max(self.bound, min(base + bound, level))
        if best == self.bound == np.inf:
            return "infeasible"
        if step is None or best - self.bound <= self.aim:
            return self.verdict(best)
        x = polytope.rounded(centre + step[:dim])
        return x if self._is_new(x) else self.verdict(best)
