"""The last step to a temperature of zero, and a check of the point that it reaches.

Each unit is `phi(h) = max_p p . h - phi*(p)`, and the core rises with every unit. So any feasible
dual variables `p` give a plane under the core, whose minimum bounds the problem by weak duality.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cnfjax.calculus.descent import descend, is_close, suits_descent, term_sizes
from cnfjax.calculus.linear import newton_solve, normal_probes
from cnfjax.calculus.newton import NewtonState, iterate, no_smoothing
from cnfjax.calculus.passes import product
from cnfjax.calculus.problem import ProblemBatch, dot
from cnfjax.calculus.tolerances import accuracy, epsilon, resolution
from cnfjax.models.domain import finite

# The greatest duality gap, in `resolution * size`. A kink that is nearly active leaves about 1.
_GAP = 4
# Four samples miss the order of magnitude of an error once in thousands.
_PROBES = 4
# An entry is never expected to be closer than this many resolutions of its own size.
_LAST_DIGITS = 10


class CheckedPoint(NamedTuple):
    """The answer in the problem's own coordinates. `total`, `size` and `slopes` are its `Scales`.

    Attributes:
        x: The solution at a temperature of zero.
        centre: The solution at `temperatures`.
        sides, row_sides: See `BoxPenalty.sides`; for the entries, and for any rows.
        row_duals: The multipliers of any rows.
        estimate: The objective at `x`, with the dual plane in place of the core.
        bound: A lower bound on the objective in the whole box.
        multipliers: The derivatives of the optimal value as the constraints and the point shift.
        is_smooth: Whether `descend` found it, so that no kink was smoothed.
    """

    x: Array
    centre: Array
    sides: Array
    row_sides: Any
    row_duals: Any
    temperatures: list[Array]
    estimate: Array
    bound: Array
    multipliers: Array
    total: Array
    size: Array
    slopes: Array
    steps: Array
    is_right: Array
    is_unbounded: Array
    is_smooth: Array


def solve_and_check(problem: ProblemBatch, is_warm: bool) -> CheckedPoint:
    if not suits_descent(problem):
        return _by_newton(problem, is_warm)
    found = _by_descent(problem)
    return lax.cond(found.is_right.all(), lambda: found, lambda: _by_newton(problem, is_warm))


def _by_descent(problem: ProblemBatch) -> CheckedPoint:
    """The tangent plane serves as the dual one."""
    x, (value, gradient), _, steps, _ = descend(problem)
    total, slopes = term_sizes(problem, x)
    descent = problem.greatest_descent(x, gradient, resolution(x) * slopes)
    is_right = is_close(problem, x, gradient) & problem.function.is_smooth(x)
    return CheckedPoint(
        x=x,
        centre=x,
        sides=jnp.zeros_like(x, int),
        row_sides=None,
        row_duals=None,
        temperatures=no_smoothing(problem, x).temperatures,
        estimate=value - descent,
        bound=value - descent - resolution(x) * total,
        multipliers=-problem.pull(x),
        total=total,
        size=total,
        slopes=slopes,
        steps=steps,
        is_right=is_right,
        is_unbounded=jnp.zeros_like(is_right),
        is_smooth=is_right,
    )


def _by_newton(problem: ProblemBatch, is_warm: bool) -> CheckedPoint:
    state = iterate(problem, is_warm)
    here = state.here
    scales = state.scales
    smoothing = state.search.smoothing
    centre = here.x + jnp.where(state.is_solved, state.step.direction, 0)
    step = jnp.where(state.is_solved, state.step.direction + state.step.predictor, 0)
    x, sides = problem.onto_bounds(here.x + step, smoothing)

    duals = problem.duals_after(here, smoothing, step)
    plane, gaps = problem.function.dual_plane(duals, x)
    plane_slopes, weights = problem.function.gradient(duals, x)
    estimate = plane + problem.quadratic(x)
    gradient = plane_slopes + problem.quadratic_gradient(x)
    gap = sum(map(dot, weights, gaps), jnp.zeros_like(plane))
    multipliers = -problem.pull(x)
    row_sides = row_duals = None
    if problem.matrix is not None:
        row_sides = sides[len(x) :]
        sides = sides[: len(x)]
        row_duals = problem.multipliers_after(here, smoothing, step, state.step.caution)
        row_duals = jnp.where(row_sides != 0, row_duals, 0)
        limits = finite(jnp.where(row_duals > 0, problem.query.high, problem.query.low))
        slack = dot(row_duals, limits - product(problem.matrix, x))
        estimate -= slack
        gap += abs(slack)
        gradient += product(problem.matrix.T, row_duals)
        multipliers -= product(problem.matrix.T, row_duals)
    descent = problem.greatest_descent(x, gradient, resolution(x) * scales.slopes)
    bound = estimate - descent - resolution(x) * scales.total

    allowed = accuracy(x) * scales.ranges[: len(x)] + _LAST_DIGITS * resolution(x) * abs(x)
    is_resolved = (_errors(problem, state, gaps) <= allowed).all(0, keepdims=True)
    return CheckedPoint(
        x=x,
        centre=centre,
        sides=sides,
        row_sides=row_sides,
        row_duals=row_duals,
        temperatures=smoothing.temperatures,
        estimate=estimate,
        bound=jnp.where(state.is_solved & jnp.isfinite(bound), bound, -jnp.inf),
        multipliers=jnp.where(sides != 0, gradient, 0) + multipliers,
        total=scales.total,
        size=scales.size,
        slopes=scales.slopes,
        steps=state.steps,
        is_right=state.is_solved & is_resolved & (gap <= _GAP * resolution(x) * scales.size),
        is_unbounded=state.is_unbounded,
        is_smooth=jnp.zeros_like(state.is_solved),
    )


def _errors(problem: ProblemBatch, state: NewtonState, gaps: list[Array]) -> Array:
    """Estimate the error of each entry of `x`.

    `x` solves a problem whose planes are off by each unit's duality gap and rounding. This is the
    root mean square of its response to random changes of that size: see Kenney, Laub and Reese,
    "Statistical condition estimation for linear systems", SIAM J. Sci. Comput. 19 (1998).
    """
    here = state.here
    smoothing = state.search.smoothing
    rng = np.random.default_rng(0)
    changes = []
    for units, gap, t in zip(here.stages, gaps, smoothing.temperatures, strict=True):
        probes = normal_probes(rng, (*units.slopes.shape[:2], _PROBES, 1), t.dtype)
        error = abs(gap) + epsilon(t) / resolution(t) * t
        changes.append(units.curvature(probes * error[:, None, None], jnp.zeros_like(t)))
    sides = problem.gradient_changes(here, changes, _PROBES)
    moves, _ = newton_solve(
        problem, here, state.scales, smoothing, state.damping, state.search.caution, sides, False
    )
    return jnp.sqrt((moves**2).mean(1))
