"""A search from values alone.

Planes through the samples are too hopeful where there are none. So each round minimises them in a
box around the best point, and samples around that minimiser; then the box shrinks.
"""

import warnings

import jax
import numpy as np

from cnfjax.arrays import Floats
from cnfjax.fitting.reconstruct import reconstruct
from cnfjax.interop.expressions import planes
from cnfjax.oracles.answers import Answers
from cnfjax.oracles.polytope import Polytope
from cnfjax.oracles.result import Status

_FIRST_RADIUS, _LEAST_RADIUS = 0.4, 1e-6
_SAMPLES_PER_VARIABLE = 12


class ShrinkingBox:
    def __init__(self, answers: Answers, polytope: Polytope, gap: float) -> None:
        self.answers, self.polytope, self.gap = answers, polytope, gap
        self.rank, self.rng = polytope.directions.shape[1], np.random.default_rng(0)
        self.queue: list[Floats] = []
        self.radius, self.centre = 0.0, polytope.inside

    def next_point(self) -> Floats | Status:
        if len(self.answers.infeasible):
            raise ValueError("An oracle that calls points infeasible must give gradients too.")
        if not self.queue:
            self.queue = self._round()
        return self.polytope.point(self.queue.pop()) if self.queue else "unproved"

    def _round(self) -> list[Floats]:
        answers, (row, best) = self.answers, self.answers.best(self.polytope)
        if row is None or len(answers.y) < 3 * (self.rank + 1):
            self.rng = np.random.default_rng(len(answers.y))
            return [self._random() for _ in range(3 * (self.rank + 1))] if self.rank else []
        u, totals, count = self.polytope.units(answers.x), answers.totals, self.rank + 4
        distances = abs(u - u[row]).max(1)
        near = np.argsort(distances)[: _SAMPLES_PER_VARIABLE * (self.rank + 1)]
        if not self.radius:
            self.radius = min(_FIRST_RADIUS, 2 * distances[near[:count]].max())
        elif distances[np.abs(u - self.centre).max(1).argmin()] < 0.45 * self.radius:
            # While the best point runs to the edge of its box, the minimum is not yet in it.
            self.radius *= 0.5 ** (1 / max(self.rank, 1) ** 0.5)
        is_flat = max(np.ptp(totals[-count:]), totals[-1] - best) <= self.gap * abs(best)
        if self.radius < _LEAST_RADIUS or is_flat:
            return []
        self.centre, aim = u[row], self._minimiser(np.sort(near), row)
        return [aim + self.radius * (self._random() - aim) for _ in range(count)] + [aim]

    def _minimiser(self, near: np.ndarray, row: int) -> Floats:
        answers, polytope = self.answers, self.polytope
        x, y = (part.take(near) for part in answers.log.numbers[:2])
        with jax.enable_x64(True), warnings.catch_warnings(action="ignore"):
            model = reconstruct(x, y, concave=answers.sign < 0, progress=False)[0]  # type: ignore[arg-type]
            slopes, intercepts = (answers.sign * part for part in planes(model))
        heights = slopes @ answers.x[row] + intercepts - answers.y[row]
        slopes = (slopes + answers.cost) * polytope.widths
        found = polytope.lowest(slopes, heights, self.centre, self.radius / 2)
        aim = None if found is None else polytope.nearest(found[0])
        return self.centre if aim is None else aim

    def _random(self) -> Floats:
        """Projecting puts many entries on their bounds, as at a typical minimum."""
        found = self.polytope.nearest(self.rng.normal(0.5, 0.3, self.answers.size))
        return self.polytope.inside if found is None else found
