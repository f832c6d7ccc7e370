"""Convex regression by a primal-dual interior-point method that generates its constraints.

A step is the predictor and corrector of Mehrotra (SIAM Journal on Optimization 2, 1992), with the
centrality correctors of Gondzio (Computational Optimization and Applications 6, 1996).

The unknowns are a value and a slope at each point. Of the N constraints on each plane, a few dozen
are kept and renewed at every step. Eliminating the slopes leaves one N x N system.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from cnfjax.arrays import Floats, Indices
from cnfjax.solvers.regression.duality import dual_bound
from cnfjax.solvers.regression.iterate import PrimalDual
from cnfjax.solvers.regression.neighbours import first_neighbours, renewed, under_all
from cnfjax.solvers.regression.newton import Conditions, NewtonSystem
from cnfjax.solvers.regression.problem import DualBound, RegressionProblem, Tangents

# A cost near zero has no relative gap, so it counts as that of errors of this size.
_SMALL_ERROR = 1e-3
# Times the barrier, this holds the slopes at the edge of the data, which nothing else bounds.
_PROXIMAL_WEIGHT = 1e-5
# The barrier on an observation's loss, over that on a constraint. Were they equal, a point's many
# constraints would outweigh its data, and the path would be long.
_LOSS_BARRIER = 100
_CORRECTORS = 3
# A gap that has not fallen by 30% in so many steps has stalled.
_PATIENCE = 4
_JAMMED = 1e-8  # no step is useful again after one that is this short
_MAX_COUPLINGS = 2**26  # N K^2, which is the work of assembling the Newton system
# A rough solution has about this relative gap, and takes at most so many steps.
_ROUGH_GAP = 0.1
_ROUGH_STEPS = 20


def solve_interior(
    problem: RegressionProblem, start: Tangents, aim: float, iterations: Iterable[int]
) -> tuple[Tangents, DualBound, int]:
    """Return a feasible fit, a bound on the least cost, and the number of steps.

    It stops at a relative gap of `aim`, when rounding ends the progress, or when `iterations` do.
    """
    neighbours = first_neighbours(problem.points)
    state = _first_iterate(problem, start, neighbours)
    floor = problem.weights.sum() * problem.loss(_SMALL_ERROR * np.array([-1, 1])).mean()
    bound = DualBound.zero(problem)
    upper = np.inf
    least_complementarity = np.inf
    gaps = [np.inf] * _PATIENCE
    for _ in iterations:
        fit = _feasible(problem, state)
        cost = problem.cost(fit)
        if cost < upper:
            upper = cost
            best = fit
        bound = max(
            bound, dual_bound(Conditions(problem, state, neighbours)), key=lambda b: b.lower
        )
        gaps.append(upper - bound.lower)
        wanted = aim * max(upper, floor)
        complementarity = state.complementarity()
        least_complementarity = min(least_complementarity, complementarity)
        is_exhausted = not 1e-4 * wanted <= complementarity <= 1e4 * least_complementarity
        if gaps[-1] <= wanted or is_exhausted:
            break
        # A gap that stays far above the barrier's own share means that constraints are missing.
        is_stalled = gaps[-1] > max(0.7 * gaps[-_PATIENCE], 10 * complementarity)
        grow = is_stalled and neighbours.size * neighbours.shape[1] < _MAX_COUPLINGS
        state, neighbours = renewed(problem.points, state, neighbours, grow)
        try:
            state, length = _step(Conditions(problem, state, neighbours), start.slopes, _CORRECTORS)
        except np.linalg.LinAlgError:
            break
        if length < _JAMMED:
            break
    return best, bound, len(gaps) - _PATIENCE - 1


def rough_path(problems: Iterable[RegressionProblem]) -> Iterator[Tangents]:
    """Solve problems that differ only in their ridge, loosely, each from where the last stopped."""
    state = None
    for problem in problems:
        if state is None:
            neighbours = first_neighbours(problem.points, is_rough=True)
            state = _first_iterate(problem, Tangents.zero(problem), neighbours)
        residual = 1.0  # the share of the first residuals that the steps have left
        for _ in range(_ROUGH_STEPS):
            state, neighbours = renewed(problem.points, state, neighbours, grow=False)
            try:
                state, length = _step(Conditions(problem, state, neighbours), problem.trend, 0)
            except np.linalg.LinAlgError:
                break
            residual *= 1 - length
            cost = problem.cost(Tangents(*state[:3]))
            if max(residual, state.complementarity() / (cost + 1e-9)) <= _ROUGH_GAP:
                break
        yield Tangents(state.fitted, problem.admit(state.slopes), state.coefficients)


def _first_iterate(problem: RegressionProblem, start: Tangents, neighbours: Indices) -> PrimalDual:
    """Return a centred iterate at `start`, whose slacks are at least one."""
    loss = problem.loss
    width = neighbours.shape[1] + len(problem.halfspaces.limits) + (problem.radii is not None)
    middle = (loss.low + loss.high) / 2 if loss.is_robust else 0.0
    bound_slacks = np.full((len(problem.values), loss.sides.size), loss.high - middle)
    zeros = np.zeros((len(neighbours), width))
    state = PrimalDual(
        *start,
        loss_duals=np.full(len(bound_slacks), middle),
        slacks=zeros,
        multipliers=zeros,
        bound_slacks=bound_slacks,
        bound_duals=_LOSS_BARRIER * problem.weights[:, None] / width / bound_slacks,
    )
    slacks = np.maximum(Conditions(problem, state, neighbours).primal, 1)
    return state._replace(slacks=slacks, multipliers=1 / width / slacks)


def _feasible(problem: RegressionProblem, state: PrimalDual) -> Tangents:
    """Lower the iterate's planes under all its values, then restore the mean of those."""
    fitted, slopes = under_all(problem.points, state.fitted, problem.admit(state.slopes))
    drop = np.average(state.fitted - fitted, weights=problem.by_point(np.ones(1)))
    return Tangents(fitted + drop, slopes, state.coefficients)


def _step(conditions: Conditions, anchor: Floats, correctors: int) -> tuple[PrimalDual, float]:
    """Return the next iterate, and the share of the Newton step that was taken."""
    problem = conditions.problem
    state = conditions.state
    barrier = state.barrier()
    products = state.products()
    system = NewtonSystem(conditions, _PROXIMAL_WEIGHT * barrier, anchor)

    predictor = system.direction([-product for product in products])
    length = min(1, state.longest_step(predictor))
    reached = state.moved(predictor, length).barrier()
    # Aiming lower would outrun the constraints that are still to be found.
    target = max((reached / barrier) ** 3, 0.1) * barrier
    targets = np.array(target), target * _LOSS_BARRIER * problem.weights[:, None]
    bend = 0.0 if problem.radii is None else np.square(predictor.slopes / problem.radii).sum(1) / 2
    # The second-order term of a short step is not to be trusted in full.
    aims = [
        target - product - length**0.5 * second_order
        for target, product, second_order in zip(
            targets, products, predictor.products(), strict=True
        )
    ]
    change = system.direction(aims, bend)

    # Each corrector tries a longer step, and brings its products within a factor of 10 of target.
    for _ in range(correctors):
        length = state.longest_step(change)
        if length >= 1:
            break
        trials = state.moved(change, min(1, 1.5 * length + 0.1)).products()
        aims = [
            aim + np.maximum(trial.clip(0.1 * target, 10 * target) - trial, -10 * target)
            for aim, trial, target in zip(aims, trials, targets, strict=True)
        ]
        corrected = system.direction(aims, bend)
        if state.longest_step(corrected) < 1.01 * length:
            break
        change = corrected
    length = min(1, 0.95 * state.longest_step(change))
    return state.moved(change, length), length
