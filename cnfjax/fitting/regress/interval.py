"""The bounds that a user puts on the model's value at each sample."""

import dataclasses
from typing import Any

import numpy as np

from cnfjax.arguments import brief, real_array
from cnfjax.arrays import Floats
from cnfjax.data.reading import Given
from cnfjax.data.samples import Samples, distinct_rows


class Interval:
    """`low` and `high` have an entry for each of the user's rows."""

    def __init__(self, interval: Any, given: Given) -> None:
        try:
            low, high = interval
        except (TypeError, ValueError):
            raise ValueError(
                f"interval must be a pair (low, high), not {brief(interval)}."
            ) from None
        self.x, count = given.x.take(np.s_[:]), len(given.weights)
        self.low, self.high = _read_end(low, -np.inf, count), _read_end(high, np.inf, count)
        if (
            is_empty := (self.low > self.high) | (self.low == np.inf) | (self.high == -np.inf)
        ).any():
            row = is_empty.argmax()
            raise ValueError(
                f"interval is empty in row {row}: from {self.low[row]:g} to {self.high[row]:g}."
            )
        # A row of no weight, such as a censored one, keeps its bounds.
        is_bounded = np.isfinite(self.low) | np.isfinite(self.high)
        self.weights = np.where(
            given.weights > 0, given.weights, 1e-12 * given.weights.max() * is_bounded
        )
        self.rows = np.flatnonzero(self.weights)
        self.places = distinct_rows(self.x.keys[self.rows])[1]

    def added_to(self, samples: Samples) -> Samples:
        """Each sample gets the tightest bounds of any row at its point."""
        starts = samples.starts_of_distinct_points()
        ends = np.tile([-np.inf, np.inf], (len(starts), 1))
        np.maximum.at(ends[:, 0], self.places, self.low[self.rows])
        np.minimum.at(ends[:, 1], self.places, self.high[self.rows])
        if (excess := ends[:, 0] - ends[:, 1]).max() > 0:
            raise self.clash(samples.rows[starts[[excess.argmax()]]], excess.max() / 2, "function")
        ends = (samples.sign * (ends - samples.offset))[:, :: samples.sign]
        return dataclasses.replace(
            samples, bounds=ends.repeat(np.diff(starts, append=len(samples.rows)), 0)
        )

    def clash(self, rows: np.ndarray, excess: float, kind: str) -> ValueError:
        rows = self.rows[np.isin(self.places, self.places[np.isin(self.rows, rows)])]
        return ValueError(
            f"No {kind} lies within interval in rows {brief(rows.tolist())}: it would miss one by "
            f"{excess:.3g}. Widen or drop one of them."
        )

    def misses(self, values: Floats) -> Floats:
        return np.maximum(self.low - values, values - self.high)


def _read_end(end: Any, missing: float, count: int) -> Floats:
    array = real_array("interval", missing if end is None else end)
    if array.shape not in ((), (count,), (count, 1)):
        raise ValueError(
            f"interval has a part shaped {array.shape}, but there are {count} samples."
        )
    if np.isnan(array).any():
        raise ValueError(
            f"interval has a NaN in row {np.isnan(array).argmax()}. For no bound, pass an infinity."
        )
    return np.broadcast_to(array.ravel(), count)
