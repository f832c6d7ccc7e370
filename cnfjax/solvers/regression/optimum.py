"""The optimum of a regression, to a gap that is relative to its errors and not to its values.

A solver resolves about nine digits of the largest number that it is given. So errors far below the
values get another round in their own units, as in iterative refinement. And under a robust loss a
far outlier is moved closer, which changes nothing unless the fit reaches it.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cnfjax.arrays import Floats
from cnfjax.solvers.regression.conic import Clash
from cnfjax.solvers.regression.problem import DualBound, RegressionProblem, Tangents

Solver = Callable[[RegressionProblem, Tangents], tuple[Tangents, DualBound, int]]

# Each round gains about six digits, and reaching an outlier takes two more.
_ROUNDS = 5


class BoundedFit(NamedTuple):
    """A feasible fit, and a value of the dual: no fit costs less than `lower`.

    Attributes:
        error: The root mean square error, with outliers moved closer.
        converged: Whether the gap is small enough even with outliers moved closer.
    """

    tangents: Tangents
    lower: float
    error: float
    converged: bool
    iterations: int


def find_optimum(
    problem: RegressionProblem, solver: Solver, enough: float, rounding: Floats
) -> BoundedFit:
    """Solve to a relative gap of `enough`, beyond what `rounding` of the values could change."""
    fit = Tangents.zero(problem)
    reach = problem.reach
    unit = 1.0
    iterations = 0
    for _ in range(_ROUNDS):
        reached = problem.predicted(fit)
        near = problem._replace(values=problem.values.clip(reached - reach, reached + reach))
        fit, bound, steps = _solve_in_units(near, solver, fit, unit)
        iterations += steps

        moves = problem.values - near.values
        reached = problem.predicted(fit)
        errors = near.values - reached
        error = _root_mean_square(problem, errors)
        cost = near.cost(fit)
        # An outlier is caught if it pulls less than it would from where it really is.
        pulls = problem.loss.derivative(errors - np.copysign(reach / 10, moves))
        is_caught = (moves != 0) & (pulls != problem.loss.derivative(errors + moves))
        converged = cost - bound.lower <= enough * cost + unresolved(problem, errors, rounding)
        converged = bool(converged and not is_caught.any())
        lower = bound.lower + float(bound.pulls @ moves)
        found = BoundedFit(fit, lower, error, converged, iterations)
        if converged:
            break

        errors = problem.values - reached
        reach = max(problem.reach, abs(errors[is_caught]).max(initial=0))
        last_unit = unit
        unit = max(_root_mean_square(problem, errors.clip(-reach, reach)), rounding.min())
        if not is_caught.any() and unit > last_unit / 10:
            break
    return found


def unresolved(problem: RegressionProblem, errors: Floats, rounding: Floats) -> float:
    """Return how much the cost could rise if each value were off by its rounding."""
    worse = np.maximum(problem.loss(errors + rounding), problem.loss(errors - rounding))
    return float(problem.weights @ (worse - problem.loss(errors)))


def _solve_in_units(
    problem: RegressionProblem, solver: Solver, start: Tangents, unit: float
) -> tuple[Tangents, DualBound, int]:
    scaled, cost_unit = problem.in_units(unit)
    try:
        fit, bound, steps = solver(scaled, start.times(1 / unit))
    except Clash as clash:
        raise Clash(clash.points, unit * clash.excess) from None
    bound = DualBound(cost_unit * bound.lower, cost_unit / unit * bound.pulls)
    return fit.times(unit), bound, steps


def _root_mean_square(problem: RegressionProblem, errors: Floats) -> float:
    return float(np.sqrt(np.average(errors**2, weights=problem.weights)))
