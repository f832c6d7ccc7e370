"""The minimum of a piecewise-linear core: a linear program, refined until its dual proves it.

No one choice of units suits planes of very different sizes. So each round solves for a step from
the last point, in units fitted to the rows that the last multipliers used and to the gap left.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.optimize import linprog

from cnfjax.arrays import Floats
from cnfjax.interop.optimum.region import EPSILON, NEAR, Attempt, Region, moved, wider
from cnfjax.models import CNF, Core, partitions

# The gap, as a share of the value, that the first rounds aim for, and that later ones accept.
_GAPS = (1e-13,) * 2 + (1e-9,) * 14
_STATIONARY = 1e-11
_OPTIONS = {
    "presolve": False,
    "primal_feasibility_tolerance": 1e-9,
    "dual_feasibility_tolerance": 1e-10,
}


class Maxima(NamedTuple):
    """New variables: the maximum in each of `runs` parts of `matrix @ earlier + constants`."""

    matrix: Any
    constants: Floats
    runs: int


def maxima_of(core: Core) -> list[Maxima]:
    """The variables after the input, of which the last is the core's value."""
    slopes, intercepts = np.asarray(core.slopes), np.asarray(core.intercepts)  # type: ignore[attr-defined]
    if not isinstance(core, CNF):
        return [Maxima(sparse.csr_array(slopes), intercepts, 1)]
    basis = sparse.eye_array(slopes.shape[1]) if core.basis is None else np.asarray(core.basis)
    hidden, constants, stages = sparse.csr_array(slopes @ basis), intercepts, []
    for layer in core.layers:
        if layer.weights is not None:
            weights = sparse.csr_array(np.asarray(layer.weights))
            hidden, constants = weights @ hidden, weights @ constants
        constants, known = constants + np.asarray(layer.biases), hidden.shape[1]
        if layer.skips is not None:
            skips = sparse.csr_array(np.asarray(layer.skips) @ basis)
            hidden = hidden + _padded(skips, known)
        members = partitions.members(layer.groups, len(constants))
        factors = np.ones(members.shape)
        if layer.gates is not None:
            gates = np.broadcast_to(layer.gates, len(constants))[members]
            members, factors = np.hstack([members, members]), np.hstack([factors, gates])
        choices = sparse.csr_array(sparse.diags_array(factors.ravel()) @ hidden[members.ravel()])
        stages.append(Maxima(choices, (factors * constants[members]).ravel(), len(members)))
        hidden = sparse.eye_array(len(members), known + len(members), k=known, format="csr")
        constants = np.zeros(len(members))
    return stages


def attempts(stages: list[Maxima], origin: Floats, region: Region, x: Floats) -> Iterator[Attempt]:
    """Ever better points, from a feasible `x`. The stages take `x - origin`."""
    matrix, dim = _rows(stages, region), len(x)
    magnitudes, planes = abs(matrix), matrix.shape[0] - len(region.limits)
    is_equal = np.append(np.zeros(planes, bool), region.is_equal)
    constants = np.concatenate([stage.constants for stage in stages])
    cost = np.eye(1, matrix.shape[1], matrix.shape[1] - 1)[0]
    rounding = (dim**0.5 + 2) * EPSILON

    def measure(x: Floats) -> tuple[float, Floats, Floats]:
        """The value, each row's slack, and how far rounding can move that."""
        values = _lifted(stages, x - origin)
        slacks, sizes = region.room(x), region.slacks(x)[1]
        terms = magnitudes @ (np.abs(values) + np.pad(np.abs(x), (0, len(values) - dim)))
        depths = -(matrix @ values)[:planes] - constants
        sizes = np.append(terms[:planes] + np.abs(constants), sizes)
        return float(values[-1]), np.append(depths, slacks), rounding * sizes

    value, slacks, errors = measure(x)
    units, margins = _first_units(stages), 0 * slacks
    depths = slacks[:planes][slacks[:planes] > errors[:planes]]
    gain = min(np.median(depths) if len(depths) else np.inf, abs(value) or 1.0)
    start, blurred = (x, slacks), None
    for share in _GAPS:
        room = slacks - margins
        step, multipliers, is_endless = _solve(matrix, room, is_equal, units, gain)
        noise = 1e-13 * np.abs(step / units).max() * units[:dim]
        x = moved(x, step[:dim], noise, origin, region)
        value, slacks, errors = measure(x)

        # For feasible z, value(z) >= value(x) - multipliers . slacks + residual . (z - x).
        residual, sizes = cost + matrix.T @ multipliers, magnitudes.T @ np.abs(multipliers)
        slackness = float(np.abs(multipliers) @ np.abs(slacks))
        gap = slackness + region.fall(x, residual[:dim], sizes[:dim], _STATIONARY)
        if (np.abs(residual) > _STATIONARY * sizes)[dim:].any() or not region.holds(x):
            gap = np.inf
        blur = float(np.abs(multipliers) @ errors)
        attempt = Attempt(x, value, gap, share * abs(value) + 8 * blur, is_endless)

        units = np.divide(1, sizes, out=units, where=sizes > 0)
        gain = max(slackness, blur) or gain
        # Rounding x must not lift a steep plane over the others.
        margins[:planes] = errors[:planes]
        if attempt.is_optimal and blurred is not None:
            yield min(attempt, blurred, key=lambda found: found.value + found.tolerance)
        elif attempt.is_optimal and blur > 1e-9 * abs(value) > 0:
            # In poor units a step can run far along a flat floor. Try again in the fitted ones.
            (x, slacks), blurred, margins = start, attempt, 0 * margins
        else:
            yield attempt
    if blurred is not None:
        yield blurred


def _solve(
    matrix: Any, room: Floats, is_equal: Any, units: Floats, gain: float
) -> tuple[Floats, Floats, bool]:
    """Minimise the last entry, subject to `matrix @ step <= room`, near `gain * units` in size.

    Returns the step, the multipliers, and whether the step had to be cut short.
    """
    rows, entries = (
        np.repeat(np.arange(len(room)), np.diff(matrix.indptr)),
        matrix.data * units[matrix.indices],
    )
    largest = np.zeros(len(room))
    np.maximum.at(largest, rows, np.abs(entries))
    largest[largest == 0] = 1
    # HiGHS drops entries below 1e-9, so a steep row keeps some of its size.
    divisors = largest / largest.clip(1, 1e4)
    scaled = sparse.csr_array(
        (entries / divisors[rows], matrix.indices, matrix.indptr), matrix.shape
    )
    distances = room / largest
    gain = max(gain, np.where(is_equal, np.abs(distances), -distances).max())
    cost, limit = np.eye(1, len(units), len(units) - 1)[0], None
    while True:
        is_near, right = distances <= NEAR * gain, room / divisors / gain
        below, equal = is_near & ~is_equal, is_near & is_equal
        found = linprog(
            cost, scaled[below], right[below], scaled[equal], right[equal],
            (None, None) if limit is None else (-limit, limit), options=_OPTIONS,
        )  # fmt: skip
        if found.success and (scaled @ found.x <= right)[~is_near].all():
            break
        if larger := wider(gain, distances):
            gain = larger
        elif limit is None:
            limit = NEAR
        else:
            return np.zeros(len(units)), np.zeros(len(room)), True

    multipliers = np.zeros(len(room))
    multipliers[below], multipliers[equal] = -found.ineqlin.marginals, -found.eqlin.marginals
    multipliers = _polished(scaled, cost, multipliers, is_equal)
    return gain * units * found.x, units[-1] * multipliers / divisors, limit is not None


def _polished(matrix: Any, cost: Floats, multipliers: Floats, is_equal: Any) -> Floats:
    """Correct the multipliers in use for the entries that the solver dropped, and its rounding."""
    used = np.flatnonzero(np.where(is_equal, np.abs(multipliers), multipliers) > 0)
    shares = (matrix[used].toarray() * multipliers[used, None]).T
    sizes, residual = np.abs(shares).sum(1), cost + shares.sum(1)
    # A column that does not nearly cancel is no matter of rounding.
    is_close = np.abs(residual) < 1e-3 * sizes
    shares, residual, sizes = shares[is_close], residual[is_close], sizes[is_close]
    change = np.linalg.lstsq(shares / sizes[:, None], -residual / sizes)[0]
    polished = np.zeros_like(multipliers)
    polished[used] = multipliers[used] * np.maximum(1 + change, 0)
    return polished


def _rows(stages: list[Maxima], region: Region) -> Any:
    """The left sides, over the input and the new variables, of the stages and then the region."""
    width, blocks = stages[-1].matrix.shape[1] + 1, []
    for matrix, constants, runs in stages:
        rows = np.arange(len(constants))
        owners = matrix.shape[1] + rows // (len(rows) // runs)
        own = sparse.csr_array((np.ones(len(rows)), (rows, owners)), (len(rows), width))
        blocks.append(_padded(matrix, width) - own)
    return sparse.vstack([*blocks, _padded(region.matrix, width)], format="csr")


def _padded(matrix: Any, width: int) -> Any:
    return sparse.csr_array((matrix.data, matrix.indices, matrix.indptr), (matrix.shape[0], width))


def _lifted(stages: list[Maxima], values: Floats) -> Floats:
    for matrix, constants, runs in stages:
        values = np.append(values, (matrix @ values + constants).reshape(runs, -1).max(1))
    return values


def _first_units(stages: list[Maxima]) -> Floats:
    """For each variable, a change that moves the value by at most about 1."""
    effects = np.eye(1, stages[-1].matrix.shape[1] + 1, stages[-1].matrix.shape[1])[0]
    for matrix, constants, runs in reversed(stages):
        known = matrix.shape[1]
        weights = np.repeat(effects[known : known + runs], len(constants) // runs)
        entries = np.repeat(weights, np.diff(matrix.indptr)) * np.abs(matrix.data)
        np.maximum.at(effects, matrix.indices, entries)
    return 1 / np.where(effects > 0, effects, np.median(effects[effects > 0]))
