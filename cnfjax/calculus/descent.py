"""The prox of a large smooth integral, by L-BFGS, which needs one pass over the field a step.

The objective is strongly convex, so its gradient alone bounds the gap. See Liu and Nocedal, "On
the limited memory BFGS method for large scale optimization", Math. Program. 45 (1989).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from cnfjax.calculus.line_search import LineTrial, line_search
from cnfjax.calculus.linear import MAX_DENSE, conjugate_gradients
from cnfjax.calculus.problem import ProblemBatch, dot
from cnfjax.calculus.strips import InStrips, ValuesByProblem
from cnfjax.calculus.tolerances import accuracy, resolution
from cnfjax.models.cores.integral import has_integrals
from cnfjax.models.values import Values

_MAX_STEPS = 500
_MEMORY = 6


class Descent(NamedTuple):
    """`here` has the objective's value and gradient at `x`."""

    x: Array
    here: tuple[Array, Array]
    memory: Any
    steps: Array
    is_over: Array


def suits_descent(problem: ProblemBatch) -> bool:
    query = problem.query
    is_free = query.point is not None and query.lower is None and problem.space.is_diagonal
    is_large = len(query.start) > MAX_DENSE and has_integrals(problem.function.core)
    return is_free and is_large and not problem.space.is_singular


def is_close(problem: ProblemBatch, x: Array, gradient: Array) -> Array:
    """Test the error that each entry would have with no curvature but that of the distance."""
    moves = abs(x - problem.query.point).max(0, keepdims=True)
    allowed = accuracy(x) * moves + resolution(x) * abs(x)
    return (abs(gradient) <= problem.curvatures() * allowed).all(0, keepdims=True)


def descend(problem: ProblemBatch) -> Descent:
    """It does not move unless the core is smooth."""
    lbfgs = optax.scale_by_lbfgs(_MEMORY)
    roots = jnp.sqrt(problem.curvatures())

    def evaluate(x: Array) -> tuple[Array, Array]:
        value, gradient = _tangent(problem, InStrips(), x)
        return value + problem.quadratic(x), gradient + problem.quadratic_gradient(x)

    def step(state: Descent) -> Descent:
        value, gradient = state.here
        # In these variables the distance is round, on any grid.
        variables = roots * (state.x - problem.query.point)
        update = jax.vmap(lbfgs.update, (1, 0, 1), (1, 0))
        with jax.numpy_dtype_promotion("standard"):  # optax mixes its types of integers
            rise, memory = update(gradient / roots, state.memory, variables)
        rise = jnp.where(state.steps == 0, gradient / roots, rise)
        direction = jnp.where(state.is_over, 0, -rise / roots)

        def along(length: Array) -> tuple[LineTrial, tuple[Array, Array]]:
            found = evaluate(state.x + length * direction)
            return LineTrial(length, found[0], dot(found[1], direction)), found

        first = LineTrial(0 * value, value, dot(gradient, direction))
        allowance = jnp.where(state.is_over, jnp.inf, 0 * value)
        length, here = line_search(along, first, allowance, resolution(value) * abs(value))
        x = state.x + length * direction
        is_over = state.is_over | is_close(problem, x, here[1]) | ~(length > 0)
        return Descent(
            x, here, memory, jnp.where(state.is_over, state.steps, state.steps + 1), is_over
        )

    x = problem.query.start
    here = evaluate(x)
    memory = jax.vmap(lbfgs.init, 1)(x)
    is_over = is_close(problem, x, here[1]) | ~problem.function.is_smooth(x)
    state = Descent(x, here, memory, jnp.zeros_like(is_over, int), is_over)
    return lax.while_loop(lambda s: (~s.is_over & (s.steps < _MAX_STEPS)).any(), step, state)


def term_sizes(problem: ProblemBatch, x: Array) -> tuple[Array, Array]:
    """Return the sums of the sizes of the terms in the objective, and in its gradient."""
    return problem.with_own_sizes(*_tangent(problem, InStrips(absolute=True), abs(x)), x)


def smooth_derivatives(problem: ProblemBatch, x: Array) -> tuple[Array, Array]:
    """Return `x`, and a zero, with the derivatives of the solution and of the optimal value."""
    diagonal = lax.stop_gradient(problem.curvatures())

    def solve(hessian: Callable[[Array], Array], sides: Array) -> Array:
        def iterate(times: Callable[[Array], Array], sides: Array) -> Array:
            return conjugate_gradients(times, sides, diagonal, 4 * accuracy(x))[0]

        return lax.custom_linear_solve(hessian, sides, iterate, symmetric=True)

    def gradient(x: Array) -> Array:
        return _tangent(problem, ValuesByProblem(), x)[1] + problem.quadratic_gradient(x)

    value = _value(problem, ValuesByProblem(), x) + problem.quadratic(x)
    return lax.custom_root(gradient, x, lambda _, x: x, solve), value - lax.stop_gradient(value)


def _value(problem: ProblemBatch, ops: Values, x: Array) -> Array:
    core, basis = problem.function
    return core.lower(ops, ops.affine(basis, None, x))


def _tangent(problem: ProblemBatch, ops: Values, x: Array) -> tuple[Array, Array]:
    value, pullback = jax.vjp(lambda x: _value(problem, ops, x), x)
    return value, pullback(jnp.ones_like(value))[0]
