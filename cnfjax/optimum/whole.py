"""The minimum over points with whole entries.

HiGHS searches a piecewise-linear model, and branch and bound any other. Either way the answer
comes from a checked program in which the whole entries are pinned.
"""

import heapq
import itertools

import numpy as np
from numpy.typing import NDArray

from cnfjax.arrays import Floats
from cnfjax.interop.inequalities import inequalities, stages_of
from cnfjax.interop.program import Program, padded, variables
from cnfjax.optimum.linear import first_units
from cnfjax.optimum.search import Status, least
from cnfjax.solvers.region import Attempt, Region
from cnfjax.solvers.whole import lowest_whole

# The gap that counts as none, as a share of the value and of what whole units cost.
_GAP = 1e-6
_MOST_BRANCHES = 10_000

Found = tuple[Attempt | None, Status]


def least_whole(
    program: Program, origin: Floats, region: Region, is_whole: NDArray[np.bool_]
) -> Found:
    """Minimise `program(x - origin)` in the region."""
    region = region.in_whole_units(is_whole)
    if (region.low > region.high).any():
        return None, "infeasible"
    relaxed, status = least(program, origin, region, None)
    if status == "unbounded":
        # Whole points follow a ray that falls forever, if there are any.
        return None, status if _has_whole_point(region, is_whole) else "infeasible"
    if relaxed is None:
        return None, status
    search = _by_highs if program.is_linear else _by_branching
    found, bound = search(program, origin, region, is_whole, relaxed)
    if found is None:
        return None, "infeasible" if bound == np.inf else "inaccurate"
    gap = found.value - max(bound, relaxed.bound)
    is_closed = gap <= _enough(found, relaxed) and region.holds(found.x)
    return found._replace(gap=gap, tolerance=0.0), "optimal" if is_closed else "inaccurate"


def _enough(found: Attempt, relaxed: Attempt) -> float:
    sizes = abs(found.value) + abs(found.value - relaxed.value)
    return _GAP * sizes + 4 * (found.tolerance + relaxed.tolerance)


def _has_whole_point(region: Region, is_whole: NDArray[np.bool_]) -> bool:
    size = len(is_whole)
    floor = region.of(
        np.r_[np.full(size, -np.inf), 0],
        np.full(size + 1, np.inf),
        (padded(region.matrix, size + 1), region.limits, region.is_equal),
    )
    return lowest_whole(*floor[:3], is_whole, np.ones(size + 1))[0] is not None


def _by_highs(
    program: Program, origin: Floats, region: Region, is_whole: NDArray[np.bool_], relaxed: Attempt
) -> tuple[Attempt | None, float]:
    """Solve for a step from the rounded minimiser, in units of what rounding it costs."""
    x = np.where(is_whole, relaxed.x.round(), relaxed.x)
    stages = stages_of(program)
    matrix = inequalities(stages, region)
    constants = np.concatenate([stage.constants for stage in stages])
    values = variables(stages, x - origin)
    room = np.append(-(matrix @ values)[: len(constants)] - constants, region.room(x))
    is_equal = np.append(np.zeros(len(constants), bool), region.is_equal)
    units = first_units(stages)
    whole_step = 1 / units[: len(x)][is_whole].max()
    scale = max(abs(values[-1] - relaxed.value), 1e-3 * whole_step)
    found = None
    bound = -np.inf
    # HiGHS's tolerances are absolute, so a gap that is left gets another round in finer units.
    for fineness in 1e-1, 1e-4:
        step, rise = lowest_whole(matrix, room, is_equal, is_whole, fineness * scale * units)
        if step is None:
            return found, bound if found else rise
        found = (
            least(program, origin, region.pinned(x + step[: len(x)], is_whole), None)[0] or found
        )
        bound = values[-1] + rise
        if found and found.value - bound <= _enough(found, relaxed):
            break
    return found, bound


def _by_branching(
    program: Program, origin: Floats, region: Region, is_whole: NDArray[np.bool_], relaxed: Attempt
) -> tuple[Attempt | None, float]:
    """Split the box with the lowest bound, at its minimiser's least whole entry."""
    order = itertools.count()
    boxes = [(relaxed.bound, next(order), relaxed.x, region)]
    best = None
    settled = np.inf
    tried = set()
    for _ in range(_MOST_BRANCHES):
        if not boxes or (best and best.value - boxes[0][0] <= _enough(best, relaxed)):
            break
        bound, _, x, box = heapq.heappop(boxes)
        if (key := tuple(x[is_whole].round())) not in tried:
            tried.add(key)
            found = least(program, origin, region.pinned(x.round(), is_whole), None)[0]
            best = found if found and (best is None or found.value < best.value) else best
        fractions = np.where(is_whole & (box.low < box.high), abs(x - x.round()), -1)
        if fractions.max() < 0:
            settled = min(settled, bound)
            continue
        is_split = np.arange(len(x)) == fractions.argmax()
        floor = np.minimum(np.floor(x), box.high - 1)
        lower = box.with_box(box.low, np.where(is_split, floor, box.high))
        upper = box.with_box(np.where(is_split, floor + 1, box.low), box.high)
        for half in lower, upper:
            found = least(program, origin, half, None)[0]
            if found is not None:
                heapq.heappush(boxes, (max(bound, found.bound), next(order), found.x, half))
    return best, min(settled, boxes[0][0] if boxes else np.inf)
