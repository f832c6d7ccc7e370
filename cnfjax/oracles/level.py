"""The level method of Lemarechal, Nemirovskii and Nesterov ("New variants of bundle methods").

The next point is the nearest to the best one at which the cuts promise a level between the bounds.
"""

import numpy as np

from cnfjax.arrays import Floats, Indices
from cnfjax.oracles.answers import Answers
from cnfjax.oracles.cuts import Cuts
from cnfjax.oracles.metric import QuasiNewton
from cnfjax.oracles.mixture import Mean, best_mean
from cnfjax.oracles.polytope import Polytope, Rows
from cnfjax.oracles.result import Status

# The level lies this share of the gap below the best value. With a cut for each part the model is
# closer, and is trusted further.
_SHARE = 0.2
_SHARE_WITH_PARTS = 0.5
# A value below this share of the function's range counts as zero, and has no relative gap.
_ZERO = 1e-3
# A value beyond this many times that range is mostly a constant, which must not loosen the gap.
_OFFSET = 30
# The search has stalled once rounding and noise make up all but this share of the gap.
_USEFUL = 0.05
# A value is huge if it exceeds the best by this many times the range of the best cut.
_HUGE = 1e4
# After an infinite slope, each step goes only this share of its way, and so stays off the boundary.
_DAMPING = 0.9
# The parts' cuts agree with the sum's if they take back no more than this share of its promise.
_AGREE = 0.2
# A gap from differences is only an estimate, so it must be this many times smaller.
_CAUTION = 100
_PATIENCE = 5


class LevelMethod:
    """The state of a search.

    Attributes:
        bound: The lower bound. It is certified unless cuts come from differences.
        aim, enough: The gap to aim for, and the one that is accepted if rounding prevents that.
        centre: The best point.
        mean: A feasible mean of points, which may be better than any that was evaluated.
        minimiser: The point where the cuts were lowest, when that was last solved for.
        halved: The gap when it last halved, and the number of stencils then.
        sums: Further cuts of a sum: a point, and the row that each part takes its cut from.
    """

    def __init__(self, answers: Answers, polytope: Polytope, gap: float, start: Floats) -> None:
        self.answers = answers
        self.polytope = polytope
        self.gap = gap
        self.bound = -np.inf
        self.aim = self.enough = 0.0
        self.centre = start
        self.mean: Mean | None = None
        self.minimiser = polytope.inside
        self.sums: list[tuple[Indices, Floats]] = []
        self.halved = np.inf, 0
        self.metric = QuasiNewton(polytope)
        self.rng = np.random.default_rng(len(answers.points))

    def next_point(self) -> Floats | Status:
        answers = self.answers
        is_damped = answers.may_be_steep and not self.polytope.has_whole_entries
        row, _ = answers.best(self.polytope, with_cut=is_damped)
        if row is None or not answers.objective.has_cut.any():
            return self.first_point()
        self.centre = answers.x[row]
        best = answers.best(self.polytope)[1]
        self.mean = best_mean(answers, self.polytope)
        if answers.lacks_gradients:
            self.bound = -np.inf
        self.metric.learn(answers, self.mean and self.mean.prices)
        if self.mean is None:
            return self._below(best)
        if not answers.may_be_steep:
            self.centre = self.mean.x
        x = self._below(self.mean.value)
        if best - self.bound <= self.aim:
            return "optimal"
        if not isinstance(x, str):
            return x
        mean = self.better_mean()
        return self.verdict(best) if mean is None else mean

    def better_mean(self) -> Floats | None:
        """Return the mean, if it promises a gain that counts."""
        best = self.answers.best(self.polytope)[1]
        if self.mean is None or best - self.mean.value <= _USEFUL * (best - self.bound):
            return None
        return None if self.answers.was_asked(self.mean.x) else self.mean.x

    def answer(self) -> tuple[Floats | None, float, float]:
        """Return the point for the user, its total, and the standard error of that."""
        row, best = self.answers.best(self.polytope)
        return None if row is None else self.answers.x[row], best, 0.0

    def verdict(self, best: float) -> Status:
        return "optimal" if best - self.bound <= self.enough else "stalled"

    def _below(self, best: float) -> Floats | Status:
        """Step on the sum's cuts, and add to them for free until its parts' cuts agree there."""
        cost = self.answers.cost
        parts = self.answers.objective.cuts(self.polytope, self.centre)
        cuts = parts.joined(*(parts.chosen(*entry) for entry in self.sums)).total(cost)
        while True:
            x = self._step(cuts, best)
            if isinstance(x, str) or parts.y.shape[1] == 1:
                return x
            rows = parts.highest(x)
            cut = parts.chosen(rows, x).total(cost)
            promised = (cuts.at(x) - cuts.errors).max()
            if (cut.y - 2 * cut.errors).item() - promised <= _AGREE * abs(best - promised):
                return x
            self.sums.append((rows, x))
            cuts = cuts.joined(cut)

    def _step(self, cuts: Cuts, best: float) -> Floats | Status:
        slopes, heights, errors = self._around(cuts, best)
        top = heights.argmax()
        room = self._raise_bound(slopes, heights - errors, best) - errors[top]
        if self.mean is not None:
            room -= 4 * self.mean.prices.sum() * self.answers.objective.tolerance
        self.set_targets(best, slopes[top])
        if best - self.bound <= self.aim:
            return "optimal"
        x = None
        if not self._is_stuck(best) and room > _USEFUL * (best - self.bound):
            x = self._on_level(Rows(slopes, -heights), room)
        return self.verdict(best) if x is None else x

    def _is_stuck(self, best: float) -> bool:
        """The errors of differences are unknown, and show only in a gap that stops halving."""
        count = max(len(function.estimates) for function in self.answers.functions)
        if not self.answers.lacks_gradients or best - self.bound <= self.halved[0] / 2:
            self.halved = best - self.bound, count
        return count - self.halved[1] > _PATIENCE * (self.polytope.directions.shape[1] + 2)

    def _around(self, cuts: Cuts, best: float) -> tuple[Floats, Floats, Floats]:
        """Return the cuts' slopes, their heights over `best` at the centre, and their errors.

        A cut with a huge value acts as a constraint. So does its mixture with the highest cut,
        which is still a cut, and is not too steep for the solvers.
        """
        heights = cuts.at(self.centre) - best
        top = (heights - cuts.errors).argmax()
        most = _HUGE * (abs(cuts.slopes[top]) @ self.polytope.widths + abs(heights[top]))
        rises = cuts.y - best
        shares = np.divide(most, rises, out=np.ones(len(rises)), where=rises > most)[:, None]
        table = np.column_stack([cuts.slopes, heights, cuts.errors])
        table = shares * table + (1 - shares) * table[top]
        return table[:, :-2], table[:, -2], table[:, -1]

    def set_targets(self, best: float, slope: Floats) -> None:
        """A constant added to the values does not loosen the aim.

        Nor does one huge value, since the range that counts is no more than that of the best cut.
        """
        if self.bound == -np.inf:
            return
        span = np.nanmax(self.answers.totals) - self.bound
        size = min(abs(best), _OFFSET * span)
        zero = _ZERO * min(span, len(slope) * _typical(abs(slope) * self.polytope.widths))
        zero *= self.bound <= 0 <= best
        caution = _CAUTION if self.answers.lacks_gradients else 1
        self.aim = self.gap * max(size, min(zero, 1)) / caution
        self.enough = self.gap * max(abs(best), zero)

    def _raise_bound(self, slopes: Floats, heights: Floats, best: float) -> float:
        """Minimise the cuts, and return how far below the best value they fall.

        The program starts with those that are highest at the last minimiser, and adds any missed.
        """
        centre = self.centre
        feasibility = self.answers.feasibility(self.polytope, centre, 1)
        is_used = np.zeros(len(slopes), bool)
        count = 2 * len(centre) + 50
        step = self.minimiser - centre
        while True:
            values = heights + slopes @ step
            if is_used[values.argmax()]:
                self.minimiser = centre + step
                return -float(values.max())
            is_used[np.argsort(np.where(is_used, np.inf, -values))[:count]] = True
            step, bound = self.polytope.lowest(
                slopes[is_used], heights[is_used], centre, feasibility
            )
            self.bound = max(self.bound, best + bound)
            count = len(centre) // 2 + 20

    def _on_level(self, cuts: Rows, room: float) -> Floats | None:
        """Return a new point where the cuts promise a lower value, if there is one."""
        answers = self.answers
        share = _SHARE if answers.objective.parts == 1 else _SHARE_WITH_PARTS
        # No level need be nearer than the aim. If the projection fails, try an easier one.
        for depth in min(max(share * room, 0.9 * self.aim), 0.9 * room), 0.1 * room:
            x = self.projected(
                self.centre, Rows(cuts.matrix, cuts.limits - self._uneven(depth, cuts))
            )
            if x is not None:
                break
        else:
            x = self.polytope.repaired(self.minimiser)
        return None if x is None or answers.was_asked(x := self.damped(x)) else x

    def damped(self, x: Floats) -> Floats:
        if not self.answers.may_be_steep:
            return x
        return self.centre + _DAMPING ** (1 + self.answers.fruitless) * (x - self.centre)

    def _uneven(self, depth: float, rows: Rows) -> Floats | float:
        """Where cuts meet on one level the function may have a kink, which spoils differences."""
        if not self.answers.lacks_gradients:
            return depth
        return depth * self.rng.uniform(0.95, 1.05, len(rows.limits))

    def first_point(self) -> Floats | Status:
        """Look for a feasible point with a cut."""
        answers = self.answers
        polytope = self.polytope
        row, _ = answers.best(polytope)
        inside = answers.x[answers.has_cuts & polytope.holds(answers.x)]
        near = self.centre if row is None else answers.x[row]
        if len(inside):
            self.centre = inside[-1]
            x = self.projected(self.centre)
            x = x if x is None else self.damped(x)
        else:
            if answers.fruitless or row is not None or answers.lacks_gradients:
                # A mean of many points is seldom on the boundary, or on a kink.
                middle = np.mean([polytope.random(self.rng) for _ in range(len(near) + 20)], 0)
                near = near + (1 if answers.may_be_steep else 1e-3) * (middle - near)
            x = self.projected(near)
        needs_stencil = answers.lacks_gradients and polytope.directions.size
        if x is not None and (needs_stencil or not answers.was_asked(x)):
            return x
        normals, room = answers.feasibility(polytope, polytope.inside, 1).in_units(polytope.widths)
        if not len(room):
            return "stalled" if answers.was_asked(polytope.inside) else polytope.inside
        if polytope.lowest(polytope.in_units(normals), -room, polytope.inside)[1] > 0:
            self.bound = np.inf
            return "infeasible"
        return "stalled"

    def projected(self, centre: Floats, *cuts: Rows) -> Floats | None:
        """Project, but keep off the feasibility cuts: on one, a curved set is never reached."""
        polytope = self.polytope
        rows = self.answers.feasibility(polytope, centre, -1)
        lengths = np.hypot.reduce(rows.matrix * polytope.widths, axis=1)
        miss = self._last_miss(rows.around(-centre), lengths)
        # Steps of one miss would creep along a steep limit, so after a few they aim much deeper.
        is_creeping = (self.answers.violations[-3:] > 0).any(1).sum() == 3 and not cuts
        shares = [100, 10] * int(is_creeping) + [1, 0.1, 0.01, 0]
        for margin in miss * np.array(shares) if miss else [0.0]:
            inner = Rows(rows.matrix, rows.limits - self._uneven(margin, rows) * lengths)
            x = polytope.nearest(centre, *cuts, inner, stretches=self.metric.stretches)
            if x is not None:
                return x
        return None

    def _last_miss(self, rows: Rows, lengths: Floats) -> float:
        """Return how far the latest infeasible point lies beyond the cuts."""
        answers = self.answers
        broken = answers.x[(answers.violations > 0).any(1)]
        points = np.vstack([answers.refused[0][-1:], broken[-1:]])
        misses = (points @ rows.matrix.T - rows.limits) / np.where(lengths > 0, lengths, np.inf)
        return float(misses.max(initial=0))


def _typical(effects: Floats) -> float:
    """Return the lower median of the positive numbers; 0 if there are none."""
    positive = np.sort(effects[effects > 0])
    return float(positive[(len(positive) - 1) // 2]) if len(positive) else 0.0
