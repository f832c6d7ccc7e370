"""The feasible set, and the check that a point in it is optimal."""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from cnfjax.arrays import Floats

# Solvers' tolerances are absolute. They see only the rows within this many units of the point.
NEAR = 1e2
# A constraint holds if it misses by no more than this share of its terms.
FEASIBLE = 1e-12


class Region(NamedTuple):
    """`matrix @ x <= limits`, with equality in the rows of `is_equal`. They include the box."""

    matrix: Any
    limits: Floats
    is_equal: NDArray[np.bool_]
    low: Floats
    high: Floats

    @classmethod
    def of(cls, low: Floats, high: Floats, *rows: tuple[Any, Floats, Any]) -> Self:
        """Build it from a box, and any number of `(matrix, limits, is_equal)`."""
        sides = np.append(high, -low)
        columns = np.flatnonzero(np.isfinite(sides))
        entries = np.arange(len(columns)), columns % len(low)
        signs = np.where(columns < len(low), 1.0, -1.0)
        box = sparse.csr_array((signs, entries), (len(columns), len(low)))
        matrices, limits, kinds = zip((box, sides[columns], False), *rows, strict=True)
        matrix = sparse.vstack(list(map(sparse.csr_array, matrices)), format="csr")
        is_equal = np.concatenate(list(map(np.broadcast_to, kinds, map(len, limits))))
        return cls(matrix, np.concatenate(limits), is_equal, low, high)

    @classmethod
    def empty(cls, size: int) -> Self:
        return cls.of(np.ones(size), np.zeros(size))

    @property
    def box_rows(self) -> int:
        """How many of the first rows are the box."""
        return int(np.isfinite([self.low, self.high]).sum())

    def with_box(self, low: Floats, high: Floats) -> Self:
        rows = slice(self.box_rows, None)
        return self.of(low, high, (self.matrix[rows], self.limits[rows], self.is_equal[rows]))

    def pinned(self, x: Floats, where: NDArray[np.bool_]) -> Self:
        return self.with_box(np.where(where, x, self.low), np.where(where, x, self.high))

    def in_whole_units(self, is_whole: NDArray[np.bool_]) -> Self:
        """Round the bounds of those entries inwards."""
        if not is_whole.any():
            return self
        low = np.where(is_whole, np.ceil(self.low - 1e-9), self.low)
        return self.with_box(low, np.where(is_whole, np.floor(self.high + 1e-9), self.high))

    def slacks(self, x: Floats) -> tuple[Floats, Floats]:
        """`limits - matrix @ x`, and the size of its terms."""
        return self.limits - self.matrix @ x, np.abs(self.limits) + abs(self.matrix) @ np.abs(x)

    def room(self, x: Floats) -> Floats:
        """The slacks, with misses that are only rounding set to zero."""
        slacks, sizes = self.slacks(x)
        is_met = ((slacks < 0) | self.is_equal) & (np.abs(slacks) <= FEASIBLE * sizes)
        return np.where(is_met, 0, slacks)

    def holds(self, x: Floats) -> bool:
        room = self.room(x)
        return bool((room >= 0).all() and not room[self.is_equal].any())

    def directions(self, *orthogonal: Any) -> Self:
        """The recession cone, with entries in [-1, 1], and orthogonal to these rows."""
        low = np.where(self.low > -np.inf, 0, -1.0)
        high = np.where(self.high < np.inf, 0, 1.0)
        equal = sparse.vstack([self.matrix[self.is_equal], *orthogonal])
        rows = (equal, True), (self.matrix[~self.is_equal], False)
        return self.of(low, high, *((a, np.zeros(a.shape[0]), kind) for a, kind in rows))

    def fall(self, x: Floats, residual: Floats) -> float:
        """How far `residual . (z - x)` can fall in the box."""
        counts = residual != 0
        distances = np.where(residual > 0, x - self.low, self.high - x)
        return float(np.abs(residual[counts]) @ distances[counts])


class Attempt(NamedTuple):
    """A point, with what weak duality proves about it.

    Attributes:
        value: The objective at `x`.
        gap: No feasible point is lower by more. Infinite if `x` is not feasible.
        tolerance: The gap that counts as none.
        may_be_unbounded: Whether the solver found no end to the descent.
        multipliers: One for each row of the program, of which the region's come last.
        residual: The slope in `x` that they leave, and that the box must hold.
    """

    x: Floats
    value: float
    gap: float
    tolerance: float
    may_be_unbounded: bool
    multipliers: Floats
    residual: Floats

    @property
    def is_optimal(self) -> bool:
        return self.gap <= self.tolerance

    @property
    def bound(self) -> float:
        return float(self.value - max(self.gap, self.tolerance))


def significant(sums: Floats, sizes: Floats, tolerance: float) -> Floats:
    """Zero each sum that is within `tolerance` times the size of its terms."""
    return np.where(np.abs(sums) > tolerance * sizes, sums, 0)


def moved(x: Floats, step: Floats, noise: Floats, origin: Floats, region: Region) -> Floats:
    """`x + step` in the box. Entries within `noise` of a bound, the origin or zero go there."""
    x = x + step
    for place in origin, 0, region.low, region.high:
        x = np.where(np.abs(x - place) <= noise, place, x)
    return x.clip(region.low, region.high)


def wider(unit: float, distances: Floats) -> float | None:
    """A larger unit, under which more of these distances are near; `None` if all are."""
    beyond = distances[distances > NEAR * unit]
    return max(100 * unit, 10 * beyond.min() / NEAR) if len(beyond) else None
