"""A subgradient for each sample, from the values alone, and the least Lipschitz constant."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cnfjax.data.arguments import Floats
from cnfjax.data.samples import Samples
from cnfjax.data.whitening import Whitening
from cnfjax.fitting import refusals
from cnfjax.fitting.tables import Tables
from cnfjax.solvers.subgradient import Projection, nearest_subgradient


@dataclass(frozen=True)
class Subgradients:
    """For each sample, the set of slopes whose plane through it stays under all the samples.

    Slopes are in the coordinates of `hull`. A plane may pass above a sample by `slack`, which
    is met to within `accuracy`.
    """

    samples: Samples
    hull: Whitening
    slack: float
    accuracy: float
    tables: Tables

    def nearest_to(self, estimates: Floats) -> Floats:
        """Project each estimate on its set. An empty set proves that the data is not convex.

        Distance is measured halfway between whitened and standardised coordinates. The first
        alone would run up huge slopes where the samples barely vary; the second, ignore them.
        """
        points, values = self.hull.points, self.samples.values
        highest, _ = self.tables.best_planes(estimates, points, -values, "checking slopes")
        own = np.einsum("nd,nd->n", estimates, points) - values
        outside = np.flatnonzero(highest > own + self.slack + self.accuracy)

        halfway = self.hull.to_standard / np.sqrt(np.linalg.norm(self.hull.to_standard, axis=0))
        columns, starts = halfway.T @ points.T, np.linalg.solve(halfway, estimates.T).T
        slopes = estimates.copy()
        for sample in self.tables.track(outside, "choosing slopes"):
            found = self._project(columns, sample, starts[sample])
            if found.slope is None:
                raise refusals.wrong_curvature(self.samples, sample, found)
            slopes[sample] = halfway @ found.slope
        return slopes

    def smallest_constant(self, slopes: Floats) -> float:
        """The largest, over the samples, of the length of the shortest slope in the set."""
        lengths, smallest = self._lengths(slopes), 0.0
        for sample in self.tables.track(np.argsort(-lengths), "finding the Lipschitz constant"):
            # A known member of the set bounds its shortest one, so most samples need no solve.
            if lengths[sample] <= smallest * (1 + 1e-9):
                break
            smallest = max(smallest, float(self._lengths(self._shortest(sample, slopes)[0])))
        return smallest

    def within_ball(self, slopes: Floats, lipschitz: float) -> Floats:
        """Move each slope that is too long toward the shortest of its set, until it fits."""
        slopes = slopes.copy()
        too_long = np.flatnonzero(self._lengths(slopes) > lipschitz)
        if len(too_long) == 0:
            return slopes
        shortest, proofs = zip(
            *(self._shortest(n, slopes) for n in self.tables.track(too_long, "bounding slopes")),
            strict=True,
        )
        inner = np.array(shortest)
        lengths = self._lengths(inner)
        if lengths.max() > lipschitz * (1 + 1e-9):
            worst = lengths.argmax()
            raise refusals.too_steep(
                self.samples, too_long[worst], proofs[worst], lipschitz, lengths[worst]
            )
        # The positive root t of |start + t step| = lipschitz.
        start, step = inner @ self.hull.to_user, (slopes[too_long] - inner) @ self.hull.to_user
        along, room = (start * step).sum(1), np.maximum(lipschitz**2 - lengths**2, 0)
        divisor = along + np.sqrt(along**2 + np.square(step).sum(1) * room)
        share = np.divide(room, divisor, out=np.zeros_like(room), where=divisor > 0)
        slopes[too_long] = inner + share[:, None] * (slopes[too_long] - inner)
        return slopes

    def _shortest(self, sample: int, slopes: Floats) -> tuple[Floats, Projection]:
        zero = np.zeros_like(self.hull.scales)
        found = self._project(self._user_columns, sample, zero)
        # The set holds `slopes[sample]`, so a conflict means that it is no wider than rounding.
        return slopes[sample] if found.slope is None else found.slope * self._relative_scales, found

    def _project(self, columns: Floats, sample: int, start: Floats) -> Projection:
        values = self.samples.values
        return nearest_subgradient(columns, values, sample, start, self.slack, self.accuracy)

    def _lengths(self, slopes: Floats) -> Floats:
        return np.linalg.norm(slopes @ self.hull.to_user, axis=-1)

    @cached_property
    def _relative_scales(self) -> Floats:
        return self.hull.scales / self.hull.scales.max()

    @cached_property
    def _user_columns(self) -> Floats:
        return np.ascontiguousarray((self.hull.points * self._relative_scales).T)


def shrink_into_ball(estimates: Floats, scales: Floats, lipschitz: float) -> Floats:
    """The slopes of length at most `lipschitz` that change least over the samples.

    That takes from the directions in which the samples barely vary, where estimates are worst.
    The answer is `estimate / (1 + penalty / scales^2)`; bisection finds the penalty's logarithm.
    """
    log_variances = 2 * np.log(scales)
    low = np.full((len(estimates), 1), log_variances.min() - 40)
    high = np.full_like(low, log_variances.max() + 40)
    for _ in range(40):
        middle = (low + high) / 2
        shrunk = estimates / (1 + np.exp(middle - log_variances))
        fits = np.linalg.norm(shrunk / scales, axis=1, keepdims=True) <= lipschitz
        low, high = np.where(fits, low, middle), np.where(fits, middle, high)
    return estimates / (1 + np.exp(high - log_variances))
