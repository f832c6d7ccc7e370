"""Shape-constrained regression, by an interior-point method that generates its constraints."""

from collections.abc import Iterable

import numpy as np

from cnfjax.arrays import Floats, Indices
from cnfjax.solvers.regression.duality import lower_bound
from cnfjax.solvers.regression.neighbours import first_neighbours, renewed, under_all
from cnfjax.solvers.regression.newton import Newton, Residuals
from cnfjax.solvers.regression.problem import Problem, Solution, State

_PROXIMAL_WEIGHT = 1e-5
_CORRECTORS = 3
_PATIENCE = 4
_MAX_COUPLINGS = 2**26  # N K^2, which is the work of assembling the Newton system


def solve(problem: Problem, aim: float, iterations: Iterable[int]) -> Solution:
    """Stops at a gap of `aim`, when rounding ends the progress, or when `iterations` run out."""
    neighbours = first_neighbours(problem.points)
    state, masses = _start(problem, neighbours), problem.by_point(np.ones(1))
    floor = problem.floor
    upper, lower, gaps = np.inf, 0.0, [np.inf] * _PATIENCE
    least_own_gap = np.inf
    for iteration in iterations:
        slopes = problem.admit(state.slopes)
        fitted, planes = under_all(problem.points, state.fitted, slopes)
        fitted += np.average(state.fitted - fitted, weights=masses)
        if (cost := problem.cost(fitted, slopes[planes])) < upper:
            upper, best = cost, (fitted, slopes[planes])
        lower = max(lower, lower_bound(Residuals(problem, state, neighbours)))
        scale = max(upper, floor)
        solution = Solution(*best, max(upper - lower, 0) / scale, lower, floor, iteration)
        own_gap = sum(product.sum() for product in state.products())
        least_own_gap = min(least_own_gap, own_gap)
        if solution.gap <= aim or own_gap < 1e-4 * aim * scale or own_gap > 1e4 * least_own_gap:
            break
        # A gap that stays far above the barrier's own share means that constraints are missing.
        gaps.append(upper - lower)
        is_stalled = gaps[-1] > max(0.7 * gaps[-_PATIENCE], 10 * own_gap)
        grow = is_stalled and neighbours.size * neighbours.shape[1] < _MAX_COUPLINGS
        state, neighbours = renewed(problem.points, state, neighbours, grow)
        try:
            state = _step(Residuals(problem, state, neighbours))
        except np.linalg.LinAlgError:
            break
    return solution


def _start(problem: Problem, neighbours: Indices) -> State:
    count, loss = len(neighbours), problem.loss
    width = neighbours.shape[1] + len(problem.halfspaces.limits) + (problem.radii is not None)
    middle = (loss.low + loss.high) / 2 if loss.sides.size else 0.0
    bound_slacks = np.full((len(problem.values), loss.sides.size), loss.high - middle)
    return State(
        fitted=np.zeros(count),
        slopes=np.zeros(problem.points.shape),
        loss_duals=np.full(len(bound_slacks), middle),
        slacks=np.ones((count, width)),
        multipliers=np.full((count, width), 1 / width),
        bound_slacks=bound_slacks,
        bound_duals=_shares(problem) / width / bound_slacks,
    )


def _shares(problem: Problem) -> Floats:
    """The barrier on an observation's loss, over that on a constraint.

    Were they equal, a point's many constraints would outweigh its data, and the path would be long.
    """
    return 100 * problem.weights[:, None]


def _step(residuals: Residuals) -> State:
    """Mehrotra's predictor and corrector, then Gondzio's correctors while they help."""
    state, radii = residuals.state, residuals.problem.radii
    barrier, products = state.barrier(), state.products()
    newton = Newton(residuals, _PROXIMAL_WEIGHT * barrier)
    change = newton.direction([-product for product in products])
    step = min(1, state.longest_step(change))
    reached = state.moved(change, step).barrier()
    # Aiming lower would outrun the constraints that are still to be found.
    target = max((reached / barrier) ** 3, 0.1) * barrier
    bend = 0.0 if radii is None else np.square(change.slopes / radii).sum(1) / 2
    targets = np.array(target), target * _shares(residuals.problem)
    # The second-order term of a short step is not to be trusted in full.
    aims = [
        t - a - step**0.5 * b for t, a, b in zip(targets, products, change.products(), strict=True)
    ]
    change = newton.direction(aims, bend)
    for _ in range(_CORRECTORS):
        if (step := state.longest_step(change)) >= 1:
            break
        trials = state.moved(change, min(1, 1.5 * step + 0.1)).products()
        aims = [
            aim + np.maximum(trial.clip(0.1 * target, 10 * target) - trial, -10 * target)
            for aim, trial, target in zip(aims, trials, targets, strict=True)
        ]
        corrected = newton.direction(aims, bend)
        if state.longest_step(corrected) < 1.01 * step:
            break
        change = corrected
    return state.moved(change, min(1, 0.95 * state.longest_step(change)))
