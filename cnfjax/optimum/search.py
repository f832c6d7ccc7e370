"""Each status from its evidence: a feasible point, a dual bound, or a direction of descent."""

from collections.abc import Iterator
from typing import Literal

import numpy as np
from scipy.linalg import orth

from cnfjax.arrays import Floats
from cnfjax.interop.program import Program, padded, variables
from cnfjax.interop.stages import Powers
from cnfjax.optimum import conic, linear
from cnfjax.solvers.linear import STATIONARY, feasible_point
from cnfjax.solvers.region import Attempt, Region
from cnfjax.spaces import Space

Status = Literal["optimal", "inaccurate", "infeasible", "unbounded"]


def least(
    program: Program, origin: Floats, region: Region, space: Space | None
) -> tuple[Attempt | None, Status]:
    """Minimise `program(x - origin)` in the region. Of ties, prefer the `space`'s shortest."""
    start = feasible_point(region, origin.clip(region.low, region.high))
    if start is None:
        return None, "infeasible"
    tried: list[Attempt] = []
    for attempt in _attempts(program, origin, region, start):
        if attempt.is_optimal:
            if space is not None:
                attempt = _nearest_to_origin(attempt, program, origin, region, space)
            return attempt, "optimal"
        is_first = attempt.may_be_unbounded and not any(a.may_be_unbounded for a in tried)
        if is_first and region.holds(start) and _falls_forever(program, region):
            return None, "unbounded"
        tried.append(attempt)
    best = min(tried, key=lambda attempt: (not region.holds(attempt.x), attempt.value))
    gap = best.value - max(attempt.bound for attempt in tried)
    return best._replace(gap=gap, tolerance=0.0), "inaccurate"


def _attempts(program: Program, origin: Floats, region: Region, x: Floats) -> Iterator[Attempt]:
    return (linear if program.is_linear else conic).attempts(program, origin, region, x)


def _nearest_to_origin(
    found: Attempt, program: Program, origin: Floats, region: Region, space: Space
) -> Attempt:
    """Move a minimiser towards the origin, in the directions along which the model is constant.

    A driver's slopes lie along its samples' affine hull, and its origin lies on it. So this is the
    projection on that hull. It is kept only if it passes the same check.
    """
    matrices = [stage.matrix for stage in program.stages] + [program.output.matrix]
    slopes = space.riesz_map(np.vstack([rows[:, : len(origin)].toarray() for rows in matrices]))
    axes, _ = _row_space(slopes)
    # Leave out the columns that no flat direction moves: in large units their rounding would count.
    probe = np.random.default_rng(0).normal(size=slopes.shape[1])
    is_moved = abs(probe - axes @ (probe @ axes)) > 1e-13
    if axes.shape[1] == len(axes) or not is_moved.any():
        return found
    axes, sizes = _row_space(slopes[:, is_moved])
    span = np.linalg.qr(axes * sizes[:, None]).Q
    step = space.to_coordinates((found.x - origin)[None])[0]
    step[is_moved] = span @ (step[is_moved] @ span)
    x = origin + space.from_coordinates(step[None])[0]
    matrix, constants = program.output
    value = (matrix @ variables(program.stages, x - origin) + constants).item()
    moved = found._replace(x=x, value=value, gap=found.gap + value - found.value)
    return moved if moved.is_optimal and region.holds(x) else found


def _row_space(slopes: Floats) -> tuple[Floats, Floats]:
    """Return orthonormal columns that span the rows of `slopes / sizes`, and those `sizes`."""
    lengths = abs(slopes).max(1, keepdims=True)
    rows = slopes / np.where(lengths > 0, lengths, 1)
    sizes = abs(rows).max(0)
    return orth((rows / np.where(sizes > 0, sizes, 1)).T, STATIONARY), sizes


def _falls_forever(program: Program, region: Region) -> bool:
    """Whether the recession function is negative in a direction that stays in the region."""
    zero = np.zeros_like(region.low)
    squared = [padded(stage.matrix, len(zero)) for stage in program.stages if stage.degree > 1]
    directions = region.directions(*squared)
    for attempt in _attempts(program.recession(), zero, directions, zero):
        is_falling = attempt.value < -attempt.tolerance and directions.holds(attempt.x)
        if is_falling and not _raises_a_power(program, attempt.x):
            return True
        if attempt.is_optimal:
            break
    return False


def _raises_a_power(program: Program, ray: Floats) -> bool:
    """A power that rises at all outgrows the wall that stands for it in the recession function."""
    stages = program.recession().stages
    rates = variables(stages, ray)
    sizes = abs(ray)
    for stage, far in zip(program.stages, stages, strict=True):
        terms = (abs(far.matrix) @ sizes[: far.matrix.shape[1]]).reshape(far.runs, -1).sum(1)
        if isinstance(stage, Powers) and (rates[len(sizes) :][: far.runs] > 1e-7 * terms).any():
            return True
        sizes = np.append(sizes, terms)
    return False
