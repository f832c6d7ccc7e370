"""An array as it was given: its exact values, and the rounding that its type implies."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cnfjax.arguments import finite_array, integer_remainders, real_array, with_remainders
from cnfjax.arrays import Floats, by_column
from cnfjax.labels import as_columns, column_names, in_column_order
from cnfjax.precision import DOUBLE, SINGLE, relative_rounding

# An origin may be this many ranges away from the numbers, which costs 8 of float64's 53 bits.
_REACH = 256


class Numbers(NamedTuple):
    """Each number is `nearest + remainders`. The methods take rows that are flat.

    Attributes:
        remainders: Zero, except for integers beyond 2^53.
        precision: The machine epsilon of the type, for all or by column; 0 for integers.
        columns: A frame's labels.
    """

    nearest: Floats
    remainders: Floats
    precision: Floats
    columns: tuple[str, ...] | None = None

    def take(self, rows: Any) -> "Numbers":
        """These rows, flat."""
        flat = [a.reshape(len(a), -1) for a in self[:2]]
        is_indices = isinstance(rows, np.ndarray) and rows.dtype.kind == "i"
        # `take` is several times as fast as an index.
        nearest, remainders = (a.take(rows, 0) if is_indices else a[rows] for a in flat)
        return self._replace(nearest=nearest, remainders=remainders)

    @property
    def keys(self) -> Floats:
        """Rows that are equal only if the numbers are."""
        return np.hstack(self[:2]) if self.remainders.any() else self.nearest

    def as_array(self) -> np.ndarray:
        """In float64, unless that would lose digits or hide that they were rounded to float32."""
        if self.remainders.any():
            return with_remainders(self.nearest, self.remainders)
        is_short = (self.precision > DOUBLE).all() and np.abs(self.nearest).max() < 1e38
        single = self.nearest.astype(np.float32) if is_short else self.nearest
        return single if (single == self.nearest).all() else self.nearest

    def minus(self, origin: Floats | float) -> Floats:
        return self.nearest - origin + self.remainders

    def centre(self, exact: bool) -> Floats:
        """Return about the mean. If `exact`, zero wherever subtracting the mean could round.

        By Sterbenz's lemma it cannot if every number is within a factor of two of it. Otherwise it
        would gain at most two bits, and could cost the small numbers all of theirs.
        """
        mean = self.nearest.mean(0)
        # An origin that float32 holds exactly stays in place when JAX rounds the model.
        with np.errstate(over="ignore"):
            single = mean.astype(np.float32).astype(np.float64)
        reach = _REACH * by_column(np.ptp, self.nearest)
        mean = np.where(abs(single - mean) <= reach, single, mean)
        ratios = self.nearest / np.where(mean == 0, np.inf, mean)
        is_exact = by_column(np.all, (ratios >= 0.5) & (ratios <= 2))
        return np.where(is_exact, mean, 0) if exact else mean

    def sizes(self, origin: Floats) -> Floats:
        """What rounding is relative to. Integers are rounded only after they are centred."""
        return by_column(np.max, abs(self.minus(np.where(self.precision == 0, origin, 0))))

    def steps(self, origin: Floats) -> Floats:
        """For each column, a bound on the spacing of the numbers that it was rounded to."""
        return np.maximum(self.precision, DOUBLE) * self.sizes(origin)

    def single_shares(self) -> Floats:
        """float32's spacing as a share of each column's range, where it may have left noise.

        That excludes integers, and columns whose whole range is no more than such noise.
        """
        steps = SINGLE * by_column(np.max, abs(self.nearest))
        ranges = by_column(np.ptp, self.nearest)
        return steps / np.where((self.precision > 0) & (ranges > 2 * steps), ranges, np.inf)


def stack(rows: Sequence[Numbers], shape: tuple[int, ...]) -> Numbers:
    """Single rows as one array of rows with that shape, at the coarsest of their precisions."""
    nearest = np.array([row.nearest.reshape(shape) for row in rows])
    remainders = np.array([row.remainders.reshape(shape) for row in rows])
    return Numbers(nearest, remainders, functools.reduce(np.maximum, [r.precision for r in rows]))


def read_values(name: str, value: Any) -> Numbers:
    """An infinite value is no fault of its row, but says where the function ends."""
    if not isinstance(value, Numbers):
        is_infinite = np.isinf(np.atleast_1d(real_array(name, value)))
        if is_infinite.any():
            raise ValueError(
                f"{name} has an infinity, first in row {np.argwhere(is_infinite)[0, 0]}, so the "
                "function has a domain. Model its finite values, and then state that domain with "
                "`cnfjax.restrict`. Without it, the model is finite there, and an optimiser may go "
                "there. `convex_hull` of the finite values ends where they end."
            )
    return read_numbers(name, value)


def read_numbers(name: str, value: Any, columns: tuple[str, ...] | None = None) -> Numbers:
    """A frame is put in the order of `columns`."""
    if isinstance(value, Numbers):
        return value
    value = in_column_order(name, value, columns)
    table = as_columns(value)
    value = table or value
    nearest = finite_array(name, value)
    precision = np.array([relative_rounding(part) for part in (table.arrays if table else [value])])
    return Numbers(nearest, integer_remainders(value, nearest), precision, column_names(table))
