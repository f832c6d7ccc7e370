"""The dual simplex method for a few variables, where a call of HiGHS is mostly overhead."""

import numpy as np

from cnfjax.arrays import Floats

MAX_VARIABLES = 12
_FAR = 1e6
_FEASIBLE = 1e-11
_LEAST_PIVOT = 1e-7


def lowest_vertex(matrix: Floats, limits: Floats) -> tuple[Floats, Floats] | None:
    """Minimise the last entry, subject to `matrix @ x <= limits` with entries of order one.

    Returns the point and the multipliers, or `None` for a problem that needs more care.
    """
    count, dim = matrix.shape
    # Distant bounds make the first vertex. All must leave it again.
    rows = np.vstack([matrix, -np.eye(dim)])
    limits = np.append(limits, np.full(dim, _FAR))
    basis = np.arange(count, count + dim)
    for _ in range(10 * dim):
        inverse = np.linalg.inv(rows[basis])
        x = inverse @ limits[basis]
        duals = -inverse[-1]
        excess = rows @ x - limits
        entering = excess.argmax()
        if excess[entering] <= _FEASIBLE:
            if basis.max() >= count or duals.min() < -_FEASIBLE:
                return None
            multipliers = np.zeros(count)
            multipliers[basis] = duals.clip(0)
            return x, multipliers
        shares = rows[entering] @ inverse
        leaving = np.flatnonzero(shares > _LEAST_PIVOT * abs(shares).max())
        if not len(leaving):
            return None
        # Of tied rows, the one with the largest pivot leaves.
        basis[leaving[((duals[leaving] + 1e-13) / shares[leaving]).argmin()]] = entering
    return None
