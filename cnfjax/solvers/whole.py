"""Mixed-integer linear programs, by HiGHS. No dual proves their bounds."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, milp

from cnfjax.arrays import Floats

_INFEASIBLE = 2


def lowest_whole(
    matrix: Any,
    room: Floats,
    is_equal: NDArray[np.bool_],
    is_whole: NDArray[np.bool_],
    units: Floats,
    ceiling: float = np.inf,
    gap: float = 0.0,
) -> tuple[Floats | None, float]:
    """Minimise the last entry, up to `ceiling`, subject to `matrix @ step <= room`.

    `is_whole` covers the first entries, and `units` gives the others' likely sizes. Returns the
    step, if one was found, and a lower bound.
    """
    is_whole = np.pad(is_whole, (0, len(units) - len(is_whole)))
    units = np.where(is_whole, 1, units)
    entries = sparse.csr_array(matrix * units)
    largest = abs(entries).max(1).toarray()
    largest[largest == 0] = 1
    # A row that holds the value keeps some of its size, since the tolerances are absolute.
    is_valued = abs(entries[:, ~is_whole]).sum(1) > 0
    smallest = np.where(is_valued, abs(entries[:, ~is_whole]).max(1).toarray(), largest)
    divisors = np.maximum(smallest, 1e-6 * largest)
    highest = room / divisors
    lowest = np.where(is_equal, highest, -np.inf)
    is_last = np.arange(len(units)) == len(units) - 1
    found = milp(
        1.0 * is_last,
        integrality=is_whole,
        bounds=Bounds(-np.inf, np.where(is_last, ceiling / units[-1], np.inf)),
        constraints=LinearConstraint(entries / divisors[:, None], lowest, highest),
        options={"mip_rel_gap": gap},
    )
    if found.x is None:
        return None, np.inf if found.status == _INFEASIBLE else -np.inf
    step = np.where(is_whole, found.x.round(), units * found.x)
    return step, float(
        units[-1] * (found.fun if found.mip_dual_bound is None else found.mip_dual_bound)
    )
