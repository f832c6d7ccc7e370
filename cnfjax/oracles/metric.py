"""A quasi-Newton metric, which saves calls where the function is badly conditioned."""

import numpy as np

from cnfjax.arrays import Floats
from cnfjax.oracles.answers import Answers
from cnfjax.oracles.polytope import Polytope

# No direction counts as flatter than this share of the most curved one.
_FLATTEST = 1e-4
# Differences leave a search too few cuts to learn so much.
_FLATTEST_FROM_VALUES = 1e-2


class QuasiNewton:
    """The curvature of the objective plus the priced limits, in the polytope's directions.

    Attributes:
        hessian: The BFGS matrix, from the first `seen` points with cuts.
        stretches: Steps of length 1 in it, as columns.
    """

    def __init__(self, polytope: Polytope) -> None:
        self.polytope = polytope
        self.hessian: Floats | None = None
        self.seen = 0
        self.stretches = np.eye(polytope.directions.shape[1])

    def learn(self, answers: Answers, prices: Floats | None) -> None:
        """Make a BFGS update for each new point, against the best one before it."""
        functions = answers.functions[: 1 if prices is None else None]
        weights = np.append(np.ones(answers.objective.parts), [] if prices is None else prices)
        rows = np.all([function.has_cut for function in functions], 0)
        x = answers.x[rows]
        y = np.hstack([function.values[rows] for function in functions]) @ weights
        y += x @ answers.cost
        slopes = weights @ np.hstack([function.slopes[rows] for function in functions])
        count, dim = x.shape
        for row in range(max(self.seen, count - 2 * dim, 1), count):
            best = y[:row].argmin()
            self._update(x[row] - x[best], slopes[row] - slopes[best])
        self.seen = count
        if self.hessian is not None:
            curvatures, axes = np.linalg.eigh(self.hessian)
            flattest = _FLATTEST_FROM_VALUES if answers.lacks_gradients else _FLATTEST
            self.stretches = axes / np.sqrt((curvatures / curvatures.max()).clip(flattest))

    def _update(self, step: Floats, change: Floats) -> None:
        polytope = self.polytope
        step = polytope.in_units(step) @ polytope.directions
        change = (polytope.widths * change) @ polytope.directions
        bend = step @ change
        if bend <= 1e-6 * np.linalg.norm(step) * np.hypot.reduce(change):
            return
        if self.hessian is None:
            self.hessian = np.eye(len(step)) * bend / (step @ step)
        image = self.hessian @ step
        if step @ image > 0:
            self.hessian -= np.outer(image, image / (step @ image))
        self.hessian += np.outer(change, change / bend)
