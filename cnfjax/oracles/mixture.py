"""The best mean of the evaluated points that keeps the limits.

By convexity, a weighted mean of points does no worse than the same mean of their values. So points
on both sides of a limit give a feasible one, which need not be evaluated until the search ends.
"""

import itertools
from typing import NamedTuple

import numpy as np

from cnfjax.arrays import Floats
from cnfjax.oracles.answers import Answers
from cnfjax.oracles.costly import Costly
from cnfjax.oracles.polytope import Polytope
from cnfjax.solvers.linear import LinearProgram
from cnfjax.solvers.region import Region


class Mean(NamedTuple):
    """A point, a bound on its total, and what one more unit of each limit would save."""

    x: Floats
    value: float
    prices: Floats


def best_mean(answers: Answers, polytope: Polytope) -> Mean | None:
    """Solve the dual: the prices that make the least of the priced totals highest."""
    row, best = answers.best(polytope)
    if row is None or not answers.limits or polytope.has_whole_entries:
        return None
    rows = np.flatnonzero(answers.is_complete & polytope.holds(answers.x))
    rises = answers.totals[rows] - best
    violations = answers.violations[rows]
    # On a flat piece the mean lands on the limit itself, and rounding must not tip it over.
    sizes = np.median(abs(violations), 0)
    margins = np.hstack([_margins(limit, answers.x[row]) for limit in answers.limits])
    violations = np.minimum(
        violations + margins + 1e-9 * sizes, np.where(violations > 0, np.inf, 0)
    )
    zero = np.zeros(len(sizes))
    program = LinearProgram.of_planes(-violations, -rises, Region.of(zero, zero + np.inf))
    units = np.append(1 / np.where(sizes > 0, sizes, 1), 1)
    for attempt in itertools.islice(program.attempts(zero, zero, units), 4):
        if attempt.is_optimal:
            weights = attempt.multipliers[: len(rows)].clip(0)
            weights /= weights.sum()
            x = polytope.repaired(answers.x[row] + weights @ (answers.x[rows] - answers.x[row]))
            return None if x is None else Mean(x, best + min(weights @ rises, 0), attempt.x)
    return None


def _margins(limit: Costly, x: Floats) -> Floats:
    terms = np.nan_to_num(abs(limit.slopes[limit.has_cut][-1:]) @ abs(x)).sum(0)
    return 2 * limit.tolerance + 8 * limit.precisions[0] * terms
