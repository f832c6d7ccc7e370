"""Linear programs, solved by HiGHS and refined until their duals prove the minimum.

No one choice of units suits planes of very different sizes. So each round solves for a step from
the last point, in units fitted to the rows that the last multipliers used and to the gap left.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.optimize import linprog
from scipy.sparse.linalg import lsqr

from cnfjax.arrays import Floats
from cnfjax.precision import DOUBLE
from cnfjax.solvers.region import NEAR, Attempt, Region, moved, significant, wider
from cnfjax.solvers.simplex import MAX_VARIABLES, lowest_vertex

# The gap, as a share of the value, that the first rounds aim for, and that later ones accept.
_GAPS = (1e-13,) * 2 + (1e-9,) * 14
# Slopes that cancel to this share of their size count as cancelling exactly.
STATIONARY = 1e-11
# Up to this many entries, dense arithmetic costs less than the overhead of sparse arrays.
_SMALL = 200_000
_OPTIONS = {
    "presolve": False,
    "primal_feasibility_tolerance": 1e-9,
    "dual_feasibility_tolerance": 1e-10,
}


class LinearProgram(NamedTuple):
    """Minimise the last of some variables, whose first entries are a point `x` of the region.

    Attributes:
        matrix: The rows of the planes, `row @ variables + constant <= 0`, and then the region's.
            It is sparse or dense, as the region's is.
        constants: One for each plane.
        variables: The least variables that the planes allow at `x`.
    """

    matrix: Any
    constants: Floats
    variables: Callable[[Floats], Floats]
    region: Region

    @classmethod
    def of_planes(cls, slopes: Any, intercepts: Floats, region: Region) -> "LinearProgram":
        """Minimise `max(slopes @ x + intercepts)`."""
        value = np.repeat([-1.0, 0.0], [len(intercepts), len(region.limits)])[:, None]
        if sparse.issparse(region.matrix):
            matrix = sparse.hstack([sparse.vstack([slopes, region.matrix]), value], format="csr")
        else:
            matrix = np.hstack([np.vstack([slopes, region.matrix]), value])
        return cls(matrix, intercepts, lambda x: np.r_[x, max(slopes @ x + intercepts)], region)

    def attempts(
        self, x: Floats, origin: Floats, units: Floats, scale: float = 0.0
    ) -> Iterator[Attempt]:
        """Yield ever better points, from a feasible `x`.

        `units` guesses the change in each variable that moves the value by 1, and `scale` how far
        the value can fall.
        """
        if len(units) <= MAX_VARIABLES and math.prod(self.matrix.shape) <= _SMALL:
            quick = next(self._rounds(_pivot, x, origin, units.copy(), scale))
            if quick.is_optimal:
                yield quick
        yield from self._rounds(_solve, x, origin, units, scale)

    def _rounds(
        self, solve: Callable[..., Any], x: Floats, origin: Floats, units: Floats, scale: float
    ) -> Iterator[Attempt]:
        matrix, constants, _, region = self
        matrix = _dense(matrix) if math.prod(matrix.shape) <= _SMALL else matrix
        dim = len(x)
        planes = len(constants)
        magnitudes = abs(matrix)
        is_equal = np.append(np.zeros(planes, bool), region.is_equal)
        cost = np.eye(1, len(units), len(units) - 1)[0]

        def measure(x: Floats) -> tuple[float, Floats, Floats]:
            """Return the value, each row's slack, and how far rounding can move that."""
            values = self.variables(x)
            terms = magnitudes @ (np.abs(values) + np.append(np.abs(x), 0 * values[dim:]))
            depths = -(matrix @ values)[:planes] - constants
            sizes = np.append(terms[:planes] + np.abs(constants), region.slacks(x)[1])
            rounding = (dim**0.5 + 2) * DOUBLE * sizes
            return float(values[-1]), np.append(depths, region.room(x)), rounding

        value, slacks, errors = measure(x)
        depths = slacks[:planes][slacks[:planes] > errors[:planes]]
        scale = scale or min(np.median(depths) if len(depths) else np.inf, abs(value) or 1.0)
        margins = 0 * slacks
        start = x, slacks
        doubtful = None
        for share in _GAPS:
            step, multipliers, is_endless = solve(matrix, slacks - margins, is_equal, units, scale)
            noise = 1e-13 * np.abs(step / units).max() * units[:dim]
            x = moved(x, step[:dim], noise, origin, region)
            value, slacks, errors = measure(x)

            # For feasible z, value(z) >= value(x) - multipliers . slacks + residual . (z - x).
            sizes = np.abs(multipliers) @ magnitudes
            residual = significant(cost + multipliers @ matrix, sizes, STATIONARY)
            slackness = float(np.abs(multipliers) @ np.abs(slacks))
            gap = slackness + region.fall(x, residual[:dim])
            if residual[dim:].any() or not region.holds(x):
                gap = np.inf
            error = float(np.abs(multipliers) @ errors)
            tolerance = share * abs(value) + 8 * error
            attempt = Attempt(x, value, gap, tolerance, is_endless, multipliers, residual[:dim])

            units = np.divide(1, sizes, out=units, where=sizes > 0)
            scale = max(slackness, error) or scale
            # Rounding x must not lift a steep plane over the others.
            margins[:planes] = errors[:planes]
            if attempt.is_optimal and doubtful is not None:
                yield min(attempt, doubtful, key=lambda found: found.value + found.tolerance)
            elif attempt.is_optimal and error > 1e-9 * abs(value) > 0:
                # In poor units a step can run far along a flat floor. Try again in the fitted ones.
                x, slacks = start
                doubtful = attempt
                margins[:] = 0
            else:
                yield attempt
        if doubtful is not None:
            yield doubtful

    def balanced_units(self) -> Floats:
        """Guess units from the matrix alone, so that its entries are near 1 in each row.

        This is the scaling of Curtis and Reid: least squares on the logarithms of the entries.
        """
        entries = self.matrix.tocoo()
        entries.eliminate_zeros()
        rows, columns = (sparse.eye_array(size, format="csr") for size in entries.shape)
        design = sparse.hstack([columns[entries.col], rows[entries.row]])
        logs = lsqr(design, -np.log(abs(entries.data)))[0][: entries.shape[1]]
        return np.exp(logs - logs[-1])

    def certified_bound(self, multipliers: Floats, low: Floats, high: Floats) -> float:
        """Bound a program from `of_planes` from below, in a finite box.

        By weak duality this holds however wrong the multipliers are. Unlike an attempt's gap it
        ignores no slope, and it allows for its own rounding.
        """
        total = multipliers[: len(self.constants)].sum()
        if not total > 0:
            return -np.inf
        used = np.flatnonzero(multipliers)
        weights = multipliers[used] / total
        rows = _dense(self.matrix[used])[:, :-1]
        constants = np.append(self.constants, -self.region.limits)[used]
        slope = weights @ rows
        least = np.minimum(slope * low, slope * high).sum() + weights @ constants
        size = abs(weights) @ (abs(constants) + abs(rows) @ np.maximum(abs(low), abs(high)))
        return float(least - (sum(rows.shape) + 8) * DOUBLE * size)


def feasible_point(region: Region, x: Floats) -> Floats | None:
    """Find a point of the region near one in its box; `None` if the least violation is positive."""
    if region.holds(x):
        return x
    # Meeting the equalities is often enough, and needs no solver.
    equalities = region.matrix[region.is_equal].toarray()
    projected = x + np.linalg.lstsq(equalities, region.room(x)[region.is_equal])[0]
    projected = projected.clip(region.low, region.high)
    if region.holds(projected):
        return projected
    for attempt in _violations(region, 0 * x, x, 0.0):
        x = attempt.x
        if region.holds(x):
            return x
        if attempt.value - attempt.gap > attempt.tolerance:
            return None
        if attempt.is_optimal:
            break
    # What is left is the rounding of large rows, which small rows must not share.
    step = next(_violations(region, x, 0 * x, 1e-14)).x
    return (x + step).clip(region.low, region.high)


def _violations(region: Region, centre: Floats, step: Floats, share: float) -> Iterator[Attempt]:
    """Minimise the largest violation at `centre + step`, beyond this share of a row's terms."""
    slacks, sizes = region.slacks(centre)
    equal = region.is_equal
    rows = sparse.vstack([region.matrix, -region.matrix[equal], 0 * region.matrix[:1]], "csr")
    heights = np.hstack([-slacks - share * sizes, (slacks - share * sizes)[equal], 0])
    lengths = abs(rows).sum(1)
    lengths[lengths == 0] = 1
    rows = sparse.diags_array(1 / lengths) @ rows
    effects = np.append(abs(rows).max(0).toarray(), 1)
    box = Region.of(region.low - centre, region.high - centre)
    program = LinearProgram.of_planes(rows, heights / lengths, box)
    return program.attempts(step, 0 * step, 1 / np.where(effects > 0, effects, 1))


def _solve(
    matrix: Any, room: Floats, is_equal: Any, units: Floats, scale: float
) -> tuple[Floats, Floats, bool]:
    """Minimise the last entry, subject to `matrix @ step <= room`, near `scale * units` in size.

    Returns the step, the multipliers, and whether the step had to be cut short.
    """
    scaled, divisors, distances, scale = _scaled(matrix, room, is_equal, units, scale)
    cost = np.eye(1, len(units), len(units) - 1)[0]
    limit = None
    while True:
        is_near = distances <= NEAR * scale
        right = room / divisors / scale
        below = is_near & ~is_equal
        equal = is_near & is_equal
        found = linprog(
            cost, scaled[below], right[below], scaled[equal], right[equal],
            (None, None) if limit is None else (-limit, limit), options=_OPTIONS,
        )  # fmt: skip
        if found.success and (scaled @ found.x <= right)[~is_near].all():
            break
        larger = wider(scale, distances)
        if larger:
            scale = larger
        elif limit is None:
            limit = NEAR
        else:
            return np.zeros(len(units)), np.zeros(len(room)), True

    multipliers = np.zeros(len(room))
    multipliers[below] = -found.ineqlin.marginals
    multipliers[equal] = -found.eqlin.marginals
    multipliers = _polished(scaled, cost, multipliers, is_equal)
    return scale * units * found.x, units[-1] * multipliers / divisors, limit is not None


def _pivot(
    matrix: Floats, room: Floats, is_equal: Any, units: Floats, scale: float
) -> tuple[Floats, Floats, bool]:
    """`_solve` for a small, plain problem. For any other it takes no step."""
    scaled, divisors, _, scale = _scaled(matrix, room, is_equal, units, scale)
    right = room / divisors / scale
    vertex = lowest_vertex(np.vstack([scaled, -scaled[is_equal]]), np.r_[right, -right[is_equal]])
    if vertex is None:
        return np.zeros(len(units)), np.zeros(len(room)), True
    multipliers, opposed = np.split(vertex[1], [len(room)])
    multipliers[is_equal] -= opposed
    return scale * units * vertex[0], units[-1] * multipliers / divisors, False


def _scaled(
    matrix: Any, room: Floats, is_equal: Any, units: Floats, scale: float
) -> tuple[Any, Floats, Floats, float]:
    """Return rows of order one, their divisors, their distances, and a scale that reaches all."""
    entries = matrix * units
    largest = _dense(abs(entries).max(1))
    largest[largest == 0] = 1
    # HiGHS drops entries below 1e-9, so a steep row keeps some of its size.
    divisors = largest / largest.clip(1, 1e4)
    scaled = entries / divisors[:, None]
    scaled = scaled.tocsr() if sparse.issparse(scaled) else scaled
    distances = room / largest
    scale = max(scale, np.where(is_equal, np.abs(distances), -distances).max())
    return scaled, divisors, distances, scale


def _polished(matrix: Any, cost: Floats, multipliers: Floats, is_equal: Any) -> Floats:
    """Correct the multipliers in use for the entries that the solver dropped, and its rounding."""
    used = np.flatnonzero(np.where(is_equal, np.abs(multipliers), multipliers) > 0)
    shares = (_dense(matrix[used]) * multipliers[used, None]).T
    sizes = np.abs(shares).sum(1)
    residual = cost + shares.sum(1)
    # A column that does not nearly cancel is no matter of rounding.
    is_close = np.abs(residual) < 1e-3 * sizes
    change = np.linalg.lstsq(
        shares[is_close] / sizes[is_close, None], -residual[is_close] / sizes[is_close]
    )[0]
    polished = np.zeros_like(multipliers)
    polished[used] = multipliers[used] * np.maximum(1 + change, 0)
    return polished


def _dense(array: Any) -> Floats:
    return array.toarray() if sparse.issparse(array) else array
