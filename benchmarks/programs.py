"""The library's convex programs written out in CVXPY, as peers and as references for tests."""

import cvxpy as cp
import numpy as np


def convex_regression(x, y, weights=1.0, loss=cp.square, low=None, high=None, lipschitz=None):
    """The least objective of the full program, with all N^2 constraints, by Clarabel."""
    heights, slopes = cp.Variable(len(x)), cp.Variable(x.shape)
    intercepts = heights - cp.sum(cp.multiply(slopes, x), axis=1)
    constraints = [slopes @ x.T + intercepts[:, None] <= heights[None]]
    for bound, sign in (low, -1), (high, 1):
        for entry, limit in enumerate([] if bound is None else bound):
            constraints += [sign * slopes[:, entry] <= sign * limit] if np.isfinite(limit) else []
    constraints += [cp.norm(slopes, axis=1) <= lipschitz] if lipschitz else []
    objective = cp.Minimize(cp.sum(cp.multiply(weights, loss(y - heights))))
    return cp.Problem(objective, constraints).solve(cp.CLARABEL, canon_backend="SCIPY")


def largest_interpolant(x, y, lipschitz):
    """Formula (5.4) as a function of one query, by Clarabel. It is compiled once."""
    weights, query = cp.Variable(len(x), nonneg=True), cp.Parameter(x.shape[1])
    objective = cp.Minimize(weights @ y + lipschitz * cp.norm(query - weights @ x))
    problem = cp.Problem(objective, [cp.sum(weights) == 1])

    def solve(point):
        query.value = point
        return problem.solve(cp.CLARABEL)

    return solve
