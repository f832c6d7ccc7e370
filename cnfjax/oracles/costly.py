"""One costly function: its answers, and the cuts that they give."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cnfjax.arguments import real_array
from cnfjax.arrays import Floats
from cnfjax.fitting.refine.evaluations import Oracle
from cnfjax.labels import in_column_order
from cnfjax.oracles.cuts import Cuts
from cnfjax.oracles.polytope import Polytope
from cnfjax.precision import DOUBLE, relative_rounding


class Costly:
    """The oracle or a constraint, with the sign that makes it convex.

    It has one or more parts: the terms of the oracle's sum, or the constraint's limits.

    Attributes:
        cost: The linear term that goes with the oracle; `None` for a constraint.
        given_values, given_slopes: By row of the search's points, with an axis of parts.
        estimates: By row, the slopes from differences, and how far their fit missed a further point
            for each unit of distance.
        x, values, slopes: All that as arrays, with NaN for what is missing. `read` updates them.
        excess: The most that each cut passes above a value, through noise.
        precisions: The coarsest of the types of its values, and of its gradients.
    """

    def __init__(
        self, name: str, function: Oracle, sign: int, cost: Floats | None, tolerance: float
    ) -> None:
        self.name = name
        self.function = function
        self.sign = sign
        self.cost = cost
        self.tolerance = tolerance
        self.given_values: dict[int, Floats] = {}
        self.given_slopes: dict[int, Floats] = {}
        self.estimates: dict[int, tuple[Floats, Floats]] = {}
        self.precisions = [DOUBLE, DOUBLE]
        self.parts = 1
        self.was_called = False
        self.takes_batches: bool | None = None
        self.checked = 0
        self.x = self.values = self.slopes = self.excess = np.empty((0, 1))

    @property
    def lacks_gradients(self) -> bool:
        return bool(self.given_values) and not self.given_slopes

    @property
    def has_cut(self) -> NDArray[np.bool_]:
        return np.asarray(np.isfinite(self.slopes).all((1, 2)))

    def enter_values(self, name: str, rows: range, values: Any) -> Floats:
        """Keep the rows that are finite, and return all."""
        array = real_array(name, values)
        is_shaped = array.size and (len(rows) == 1 or array.shape[:1] == (len(rows),))
        if not is_shaped or (self.given_values and array.size != len(rows) * self.parts):
            raise ValueError(
                f"{name} are shaped {array.shape}, for {len(rows)} points. Give one for each "
                "point, or (rows, parts) with always the same parts."
            )
        array = self.sign * array.reshape(len(rows), -1)
        is_finite = np.isfinite(array).all(1)
        if is_finite.any():
            self.parts = array.shape[1]
            self.precisions[0] = max(self.precisions[0], relative_rounding(values))
        self.given_values |= {rows[i]: array[i] for i in np.flatnonzero(is_finite)}
        return array

    def enter_slopes(self, name: str, rows: range, slopes: Any, size: int, columns: Any) -> Floats:
        slopes = in_column_order(name, slopes, columns)
        array = real_array(name, slopes)
        shape = len(rows), self.parts, size
        is_turned = self.parts > 1 and array.shape[-2:] == shape[:0:-1] != shape[1:] and size > 1
        if array.size != np.prod(shape) or is_turned:
            raise ValueError(
                f"{name} are shaped {array.shape}; they must match the points, as "
                f"{shape if self.parts > 1 else shape[::2]} does."
            )
        self.precisions[1] = max(self.precisions[1], relative_rounding(slopes))
        array = self.sign * array.reshape(shape)
        self.given_slopes |= {
            row: slope for row, slope in zip(rows, array, strict=True) if row in self.given_values
        }
        return array

    def given(self, count: int, size: int) -> tuple[Floats, Floats]:
        values = _table(self.given_values, count, self.parts)
        return values, _table(self.given_slopes, count, self.parts, size)

    def read(self, x: Floats, polytope: Polytope | None) -> None:
        self.x = x
        self.values, self.slopes = self.given(*x.shape)
        if self.lacks_gradients:
            for row, (slopes, _) in self.estimates.items():
                self.slopes[row] = slopes
        if polytope is not None:
            # The slope in an entry that the bounds pin does not matter, even if it is infinite.
            self.slopes[np.isinf(self.slopes) & (polytope.widths == 0)] = 0

    def cuts(self, polytope: Polytope, centre: Floats) -> Cuts:
        """Those from differences are lowered by their doubt at `centre`, and under all values."""
        x, y, slopes, _ = self._as_given()
        reach = np.maximum(abs(polytope.low), abs(polytope.high))
        cost = 0 if self.cost is None else abs(self.cost) / self.parts
        sizes = abs(y) + 2 * (abs(slopes) + cost) @ reach
        if self.lacks_gradients:
            doubts = np.reshape([doubt for _, doubt in self.estimates.values()], y.shape)
            y = y - doubts * np.linalg.norm(polytope.in_units(centre - x), axis=1)[:, None]
            for row in range(len(y)):
                heights = y[row] + (self.x - x[row]) @ slopes[row].T
                # A wrong cut that still touched the best value would hold the search there.
                y[row] -= 2 * np.nanmax(heights - self.values, 0).clip(0)
            return Cuts(x, y, slopes, len(reach) * DOUBLE * sizes + self.tolerance)
        share = 4 * max(self.precisions) + (len(reach) + self.parts - 1) * DOUBLE
        return Cuts(x, y, slopes, share * sizes + self.tolerance + self.excess[: len(y)])

    def _as_given(self) -> Cuts:
        rows = self.has_cut
        return Cuts(self.x[rows], self.values[rows], self.slopes[rows], 0 * self.values[rows])

    def check(self) -> None:
        """Compare each new cut with all the others."""
        if self.lacks_gradients:
            return
        cuts = self._as_given()
        rows = np.flatnonzero(self.has_cut)
        lowered = cuts.errors
        lowered[: self.checked] = self.excess[: self.checked]
        for row in range(self.checked, len(rows)):
            excess = cuts.excess(row)
            if excess.max() <= 0:
                continue
            beyond = excess - self._allowed(cuts, row)
            if beyond.max() > 0:
                side, other, part = np.unravel_index(beyond.argmax(), beyond.shape)
                cut, value = (rows[other], rows[row]) if side else (rows[row], rows[other])
                raise ValueError(self._contradiction(cut, value, part, excess[side, other, part]))
            excess -= 2 * self.tolerance
            lowered = np.maximum(lowered, excess[1])
            lowered[row] = excess[0].max(0).clip(0)
        self.excess = lowered
        self.checked = len(rows)

    def _allowed(self, cuts: Cuts, row: int) -> Floats:
        return cuts.noise(row, self.cost, max(self.precisions)) + 2 * self.tolerance

    def _contradiction(self, cut: int, value: int, part: Any, excess: float) -> str:
        def is_consistent(cuts: Cuts) -> bool:
            return all((cuts.excess(i) <= self._allowed(cuts, i)).all() for i in range(len(cuts.y)))

        cuts = self._as_given()
        flipped = cuts._replace(slopes=-cuts.slopes)
        shape, way = ("convex", "above") if self.sign > 0 else ("concave", "below")
        hint = ""
        if is_consistent(flipped):
            hint = " With the sign of the gradients flipped they would be: check that of the duals."
        if self.cost is not None and is_consistent(flipped._replace(y=-cuts.y)):
            hint += f" They would fit concave={self.sign > 0}."
        return (
            f"The answers of {self.name} are not those of a {shape} function: "
            f"{f'in part {part}, ' * (self.parts > 1)}the cut of sample {cut} passes {excess:.3g} "
            f"{way} the value of sample {value}.{hint} If they have a bounded error, state it as "
            "tolerance=; for a Monte Carlo oracle, pass noisy=True."
        )


def _table(entries: dict[int, Floats], *shape: int) -> Floats:
    table = np.full(shape, np.nan)
    rows = [row for row in entries if row < len(table)]
    if rows:
        table[rows] = [entries[row] for row in rows]
    return table
