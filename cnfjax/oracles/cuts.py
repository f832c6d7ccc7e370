"""The cuts of a convex function, and the check that none passes above another's value."""

from typing import NamedTuple

import numpy as np

from cnfjax.arrays import Floats, Indices

# A solver inside the oracle errs by about this share of the differences between values,
_NOISE = 1e-6
# and by its own tolerance, both as a share of a value and absolutely.
_SOLVER = 1e-8
# A value this many times as far above the least as the median does not count towards their range.
_OUTLIER = 1e3


class Cuts(NamedTuple):
    """The planes `z -> y + slopes . (z - x)`: one for each row, and for each of a function's parts.

    Attributes:
        errors: How far each may be too high.
    """

    x: Floats
    y: Floats
    slopes: Floats
    errors: Floats

    def joined(self, *others: "Cuts") -> "Cuts":
        return Cuts(*map(np.concatenate, zip(self, *others, strict=True)))

    def at(self, z: Floats) -> Floats:
        return self.y + np.einsum("n...d,nd->n...", self.slopes, z - self.x)

    def total(self, cost: Floats) -> "Cuts":
        """Return the cuts of `cost . z` plus the sum of the parts."""
        y = self.y.sum(1) + self.x @ cost
        return Cuts(self.x, y, self.slopes.sum(1) + cost, self.errors.sum(1))

    def highest(self, z: Floats) -> Indices:
        """Return for each part the row whose cut is highest at `z`."""
        return np.asarray((self.at(z) - self.errors).argmax(0))

    def chosen(self, rows: Indices, z: Floats) -> "Cuts":
        """Return a single row at `z`, in which each part has the cut of another of these rows."""
        parts = np.arange(len(rows))
        slopes = self.slopes[rows, parts]
        y = self.y[rows, parts] + (slopes * (z - self.x[rows])).sum(1)
        return Cuts(z[None], y[None], slopes[None], self.errors[rows, parts][None])

    def excess(self, row: int) -> Floats:
        """Return how far this row's cuts pass above each value, and each cut above its values."""
        own = self.y[row] + (self.x - self.x[row]) @ self.slopes[row].T
        return np.stack([own - self.y, self.at(self.x[row]) - self.y[row]])

    def noise(self, row: int, cost: Floats | None, precision: float) -> Floats:
        """Return how much of that an oracle's own solver and rounding can explain."""
        steps = abs(self.x - self.x[row])
        slopes = abs(self.slopes) + abs(self.slopes[row])
        changes = _spread(self.y) + np.einsum("npd,nd->np", slopes, steps)
        if cost is not None:
            changes += _spread(self.total(cost).y) + steps @ abs(cost)[:, None]
        values = abs(self.y) + abs(self.y[row])
        terms = values + np.einsum("npd,nd->np", slopes, abs(self.x))
        return _NOISE * changes + _SOLVER * (1 + values) + 16 * precision * terms


def _spread(y: Floats) -> Floats:
    return np.minimum(np.ptp(y, 0), _OUTLIER * np.median(y - y.min(0), 0))
