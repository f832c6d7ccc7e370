"""A lower bound on the least cost, from multipliers that are repaired until they are feasible.

An iterate's own dual objective is no bound: slopes at the edge of the data can be so steep that a
tiny residual there is worth more than the whole gap.
"""

import numpy as np

from cnfjax.arrays import Floats
from cnfjax.solvers.regression.newton import Conditions
from cnfjax.solvers.regression.problem import DualBound

_ROUNDS = 12


def dual_bound(conditions: Conditions) -> DualBound:
    """Return the dual value at a feasible point near the iterate."""
    problem = conditions.problem
    state = conditions.state
    loss = problem.loss
    # Without a ridge a slope is free, so the duals on it must sum to zero.
    is_free = problem.ridge[0] == 0
    multipliers = _balanced(state.multipliers, conditions.normals[..., is_free])
    # The loss's duals must cancel the others at each point. Those with most slack change most.
    missing = -conditions.on_fitted(multipliers) - problem.by_point(state.loss_duals)
    shares = state.bound_slacks.min(1, initial=1)
    loss_duals = state.loss_duals + shares * (missing / problem.by_point(shares))[problem.owners]
    if problem.covariates.size:
        multipliers, loss_duals = _without_pull(conditions, multipliers, loss_duals, shares)
    duals = np.einsum("nk,nkr->nr", multipliers, conditions.normals[..., ~is_free])

    # Any multiple of a feasible point is feasible while the loss's duals stay within their bounds.
    linear = (
        problem.weights @ (loss_duals * problem.values) - (multipliers * conditions.limits).sum()
    )
    quadratic = (loss.curvatures(loss_duals) * problem.weights) @ np.square(loss_duals)
    linear += duals.sum(0) @ problem.trend[~is_free]
    quadratic += (np.square(duals) / problem.ridge[:, ~is_free]).sum()
    scale = 1 / max(1, loss_duals.max() / loss.high, loss_duals.min() / loss.low)
    lower = float(scale * linear - scale**2 * quadratic / 2)
    return DualBound(lower, scale * problem.weights * loss_duals)


def _without_pull(
    conditions: Conditions, multipliers: Floats, loss_duals: Floats, shares: Floats
) -> tuple[Floats, Floats]:
    """A coefficient is free too. Cancel the pull on each, and keep all else that was balanced.

    If that fails, return zeros.
    """
    problem = conditions.problem
    totals = problem.by_point(shares)
    means = problem.covariates_by_point(shares) / totals[:, None]
    within = problem.covariates - means[problem.owners]
    normals = conditions.normals[..., problem.ridge[0] == 0]
    rises = np.stack([conditions.changes(column) for column in means.T], -1)
    roots = np.sqrt(multipliers)[..., None]
    rises -= normals @ (np.linalg.pinv(roots * normals) @ (roots * rises))
    gram = np.einsum("nk,nkc,nke->ce", multipliers, rises, rises, optimize=True)
    gram += within.T * (problem.weights * shares) @ within
    for _ in range(_ROUNDS):
        pulls = problem.weights * loss_duals
        pull = pulls @ problem.covariates
        if (abs(pull) <= 1e-13 * abs(pulls) @ abs(problem.covariates)).all():
            if multipliers.min() >= 0:
                return multipliers, loss_duals
            break
        turn = np.linalg.lstsq(gram, pull)[0]
        change = roots[..., 0] ** 2 * (rises @ turn)
        multipliers = multipliers + change
        across = (conditions.on_fitted(change) / totals)[problem.owners]
        loss_duals = loss_duals - shares * (across + within @ turn)
    return 0 * multipliers, 0 * loss_duals


def _balanced(multipliers: Floats, normals: Floats) -> Floats:
    """Return nearby multipliers, none negative, under which each point's normals sum to zero.

    A point for which none are found gets zeros, which are always balanced.
    """
    balanced = np.zeros_like(multipliers)
    rows = np.arange(len(multipliers))
    sizes = np.linalg.norm(normals, axis=2)
    identity = np.eye(normals.shape[2])
    for _ in range(_ROUNDS):
        weighted = multipliers[..., None] * normals
        gram = weighted.mT @ normals
        gram += (1e-15 * np.trace(gram, axis1=1, axis2=2) + 1e-300)[:, None, None] * identity
        turn = np.linalg.solve(gram, weighted.sum(1)[..., None])
        multipliers = multipliers * np.maximum(1 - (normals @ turn)[..., 0], 0)
        left = np.linalg.norm((multipliers[:, None] @ normals)[:, 0], axis=1)
        done = left <= 1e-13 * (multipliers * sizes).sum(1)
        balanced[rows[done]] = multipliers[done]
        rows, multipliers, normals, sizes = (a[~done] for a in (rows, multipliers, normals, sizes))
    return balanced
