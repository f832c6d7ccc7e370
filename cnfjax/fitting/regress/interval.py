"""The bounds that a user puts on the model's value at each sample."""

import dataclasses
from typing import Any

import numpy as np

from cnfjax.arguments import real_array
from cnfjax.arrays import Floats
from cnfjax.data.reading import Given
from cnfjax.data.samples import Samples, distinct_rows
from cnfjax.kernel.host import HostKernel
from cnfjax.labels import require_same_rows
from cnfjax.models import Functional
from cnfjax.models.evaluation import values_at
from cnfjax.notices import brief, warn
from cnfjax.precision import DOUBLE

# A row of no weight, such as a censored one, gets this share of the greatest, to keep its bounds.
_TOKEN_WEIGHT = 1e-16
# An interval is missed if by more than this share of the spread of y, beyond rounding.
_MISS = 1e-7


class Interval:
    """`low` and `high` have an entry for each of the user's rows."""

    def __init__(self, interval: Any, given: Given, **labelled: Any) -> None:
        try:
            low, high = interval
        except (TypeError, ValueError):
            raise ValueError(
                f"interval must be a pair (low, high), not {brief(interval)}."
            ) from None
        require_same_rows(**labelled, **{"interval[0]": low, "interval[1]": high})
        self.x = given.x.take(np.s_[:])
        self.low = _read_end(low, -np.inf, len(given.weights))
        self.high = _read_end(high, np.inf, len(given.weights))
        is_empty = (self.low > self.high) | (self.low == np.inf) | (self.high == -np.inf)
        if is_empty.any():
            row = is_empty.argmax()
            raise ValueError(
                f"interval is empty in row {row}: from {self.low[row]:g} to {self.high[row]:g}."
            )
        self.rows = np.flatnonzero(self.kept(given).weights)
        self.places = distinct_rows(self.x.keys[self.rows])[1]

    def kept(self, given: Given) -> Given:
        """Give each bounded row of no weight a token one, and a harmless `y`."""
        is_used = given.weights > 0
        is_bounded = np.isfinite(self.low) | np.isfinite(self.high)
        weights = np.where(is_used, given.weights, _TOKEN_WEIGHT * given.weights.max() * is_bounded)
        y = given.y.take(np.s_[:])
        harmless = np.median(y.nearest[is_used]).clip(self.low, self.high)
        y = y._replace(nearest=np.where(is_used, y.nearest.T, harmless).T)
        return given._replace(y=y, weights=weights)

    def added_to(self, samples: Samples) -> Samples:
        """Give each sample the tightest bounds of any row at its point."""
        starts = samples.starts_of_distinct_points()
        ends = np.tile([-np.inf, np.inf], (len(starts), 1))
        np.maximum.at(ends[:, 0], self.places, self.low[self.rows])
        np.minimum.at(ends[:, 1], self.places, self.high[self.rows])
        excess = ends[:, 0] - ends[:, 1]
        if excess.max() > 0:
            raise self.clash(samples.rows[starts[[excess.argmax()]]], excess.max() / 2, "function")
        ends = (samples.sign * (ends - samples.offset))[:, :: samples.sign]
        return dataclasses.replace(
            samples, bounds=ends.repeat(np.diff(starts, append=len(samples.rows)), 0)
        )

    def clash(self, rows: np.ndarray, excess: float, kind: str) -> ValueError:
        """Return the error that names all of the user's rows at the points of these."""
        rows = self.rows[np.isin(self.places, self.places[np.isin(self.rows, rows)])]
        return ValueError(
            f"No {kind} lies within interval in rows {brief(rows.tolist())}: it would miss one by "
            f"{excess:.3g}. Widen or drop one of them."
        )

    def is_met_by(self, model: Functional, y_scale: float, kernel: HostKernel) -> bool:
        """Check the model at each of the user's rows, and warn if it misses."""
        values = values_at(model, kernel, self.x.nearest, self.x.remainders)
        misses = abs(values - values.clip(self.low, self.high)) - 8 * DOUBLE * abs(values)
        if misses.max() <= _MISS * y_scale:
            return True
        warn(f"The model misses interval in row {misses.argmax()} by {misses.max():.3g}.")
        return False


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
