"""The search on a Monte Carlo oracle.

Noise in the values would set the cuts at random heights, so only the slopes choose the steps. Their
running second moment is the metric, as in full-matrix AdaGrad (Duchi, Hazan and Singer). The answer
is a mean of the last points, and calls that took no part in choosing it give its value.
"""

import numpy as np

from cnfjax.arrays import Floats
from cnfjax.oracles.answers import Answers
from cnfjax.oracles.level import LevelMethod
from cnfjax.oracles.polytope import Polytope
from cnfjax.oracles.result import Status

# As a share of the box. A step shrinks if the slope turns back, and grows more slowly if not.
_LONGEST_STEP = 0.15
_SHRINKING = 0.8
_GROWING = 0.3
_MEMORY = 0.8
_MOMENTUM = 0.5
# Each eigenvalue of the second moment is raised by this share of their mean.
_FLOOR = 0.1
_AVERAGED = 0.4


class Averaging(LevelMethod):
    """Projected steps, of which the state follows from the samples alone.

    Attributes:
        seen: How many slopes have been taken in.
        heading: The latest slope, in the metric.
        target: Where the next step leads, before it is projected.
        final: The answer, once the search is over.
    """

    def __init__(self, answers: Answers, polytope: Polytope, budget: int, start: Floats) -> None:
        super().__init__(answers, polytope, 0.0, start)
        rank = polytope.directions.shape[1]
        self.budget = budget
        self.seen = 0
        self.step = _LONGEST_STEP
        self.moment = np.zeros((rank, rank))
        self.heading = self.velocity = np.zeros(rank)
        self.target = start
        self.final: Floats | None = None

    def next_point(self) -> Floats | Status:
        answers = self.answers
        rows = np.flatnonzero(answers.objective.has_cut & self.polytope.holds(answers.x))
        if not len(rows):
            return self.first_point()
        left = self.budget - answers.calls
        stencil = (len(self.heading) + 1) * answers.lacks_gradients
        if left <= 0:
            return "unproved"
        if left > min(max(self.budget // 8, 2), self.budget // 2) + stencil:
            for row in rows[self.seen :]:
                self._follow(answers.x[row], answers.objective.slopes[row].sum(0) + answers.cost)
            self.seen = len(rows)
            x = self.projected(self.target)
            return "stalled" if x is None else self.damped(x)
        if self.final is None or not answers.was_asked(self.final):
            latest = answers.x[rows[int((1 - _AVERAGED) * len(rows)) :]]
            self.final = self.projected(latest.mean(0))
        return "stalled" if self.final is None else self.final

    def better_mean(self) -> Floats | None:
        return self.final

    def _follow(self, x: Floats, slope: Floats) -> None:
        polytope = self.polytope
        self.centre = self.target = x
        slope = self._along_boundary(x, polytope.widths * slope)
        if not slope.any():
            return
        self.moment = _MEMORY * self.moment + (1 - _MEMORY) * np.outer(slope, slope)
        squares, axes = np.linalg.eigh(self.moment)
        sizes = np.sqrt(squares.clip(0) + _FLOOR * squares.mean())
        heading = axes @ (slope @ axes / sizes)
        if self.heading.any():
            cosine = heading @ self.heading / np.linalg.norm(heading) / np.linalg.norm(self.heading)
            change = np.exp(cosine * (_SHRINKING if cosine < 0 else _GROWING))
            self.step = min(change * self.step, _LONGEST_STEP)
        self.heading = heading
        self.velocity = _MOMENTUM * self.velocity + heading
        self.metric.stretches = axes * np.sqrt(sizes.max() / sizes)
        move = self.step * len(slope) ** 0.5 * self.velocity
        self.target = x - polytope.widths * (polytope.directions @ move)

    def _along_boundary(self, x: Floats, slope: Floats) -> Floats:
        """Leave out the part of a slope that only presses on the constraints."""
        polytope = self.polytope
        slope = slope @ polytope.directions
        length = np.hypot.reduce(slope, initial=0) / 1e-4
        if not length:
            return slope
        near = polytope.nearest(x - polytope.widths * (polytope.directions @ slope) / length)
        return slope if near is None else length * polytope.in_units(x - near) @ polytope.directions

    def answer(self) -> tuple[Floats | None, float, float]:
        """Return the latest point, and not the one with the luckiest value."""
        answers = self.answers
        rows = np.flatnonzero(answers.is_complete & self.polytope.holds(answers.x))[::-1]
        if not len(rows):
            return None, np.inf, np.nan
        is_repeat = (answers.x[rows] == answers.x[rows[0]]).all(1).cumprod() > 0
        totals = answers.totals[rows[is_repeat]]
        error = totals.std(ddof=1) / len(totals) ** 0.5 if len(totals) > 1 else np.nan
        return answers.x[rows[0]], float(totals.mean()), float(error)
