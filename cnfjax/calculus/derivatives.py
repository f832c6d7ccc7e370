"""Implicit derivatives of a solution that are right at kinks and at active bounds.

The smoothed problem's gradient is zero at its solution, so `dx = -H^-1 d(gradient)`. A kink shows
in `H` as a curvature `1 / t`, which makes this the exact derivative up to an error linear in `t`.
At the solver's last temperature rounding would swamp `H`. So the shares of the planes come from
that one, and the curvature from two higher ones, between which the error is extrapolated to zero.
An entry at a bound is no unknown: it moves with the bound. An active row is a kink too: it has
its multiplier for a slope, and as much curvature as the others.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cnfjax.calculus.certificate import CheckedPoint
from cnfjax.calculus.descent import smooth_derivatives, suits_descent
from cnfjax.calculus.linear import MAX_DENSE, conjugate_gradients, normal_probes
from cnfjax.calculus.passes import product
from cnfjax.calculus.problem import ProblemBatch, dot
from cnfjax.calculus.tolerances import resolution, tiny


class _ActiveRows(NamedTuple):
    sides: Array
    duals: Array
    bends: Array


@jax.custom_jvp
def with_derivatives(
    problem: ProblemBatch, found: CheckedPoint, is_finite: Array
) -> tuple[Array, Array]:
    """`found.x`, and a zero that has the derivatives of the optimal value."""
    return found.x, jnp.zeros_like(found.size)


@with_derivatives.defjvp
def _jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> Any:
    found = primals[1]
    general = partial(_implicit, found=found, is_finite=primals[2])

    def implicit(problem: ProblemBatch) -> tuple[Array, Array]:
        if not suits_descent(problem):
            return general(problem)
        smooth = partial(smooth_derivatives, x=found.x)
        return lax.cond(found.is_smooth.all(), smooth, general, problem)

    return with_derivatives(*primals), jax.jvp(implicit, primals[:1], tangents[:1])[1]


def _implicit(problem: ProblemBatch, found: CheckedPoint, is_finite: Array) -> tuple[Array, Array]:
    """Two arrays with the same derivatives. Each problem is solved at two stiffnesses."""
    query, found, is_finite = jax.tree.map(
        lambda columns: jnp.tile(columns, 2), (problem.query, found, is_finite)
    )
    problem = ProblemBatch(problem.function, query, problem.space, problem.matrix)
    eps = float(jnp.finfo(found.x.dtype).eps)
    start = query.start
    # Even a derivative that is thrown away must be finite.
    centre, shift = (
        jnp.where(is_finite, a, b) for a, b in ((found.centre, start), (found.x - found.centre, 0))
    )
    temperatures, size, slopes = jax.tree.map(
        lambda a: jnp.where(is_finite, a, 1), (found.temperatures, found.size, found.slopes)
    )
    sides = jnp.where(is_finite, found.sides, 0)
    # How much the objective changes over the distance in which it bends, kinks apart.
    bend = size
    diagonal = slopes * (slopes / size)
    if problem.query.point is not None:
        diagonal = lax.stop_gradient(problem.curvatures())
        by_step = dot(slopes, slopes / jnp.where(diagonal > 0, diagonal, jnp.inf))
        bend = jnp.where(by_step > 0, size.clip(by_step / 30, by_step), size)
    ridge = eps * slopes * (slopes / bend) + tiny(size)

    # A slight kink keeps more of its curvature, so that it too outweighs what is smooth.
    probes = normal_probes(np.random.default_rng(0), (len(start), 4, 1), start.dtype)
    probes = probes / len(start) ** 0.5 * jnp.where(slopes > 0, bend / slopes, 0)[:, None]
    kinks = lax.stop_gradient(problem.function).curvatures(centre, temperatures, probes)
    halves = np.repeat(np.array([[1, 0.5]], start.dtype), size.size // 2, axis=1)
    least = resolution(size) * size / (eps**0.4 * bend)
    stiffness = [halves * jnp.fmax(jnp.fmin(bend / (eps**0.4 * abs(k)), 1), least) for k in kinks]
    diagonal = jnp.where(diagonal > 0, diagonal, ridge)

    rows = None
    if problem.matrix is not None:
        moves = jnp.where(sides == 0, 1 / jnp.maximum(slopes * (slopes / bend), diagonal), 0)
        reaches = product(lax.stop_gradient(problem.matrix) ** 2, moves)
        row_sides = jnp.where(is_finite, found.row_sides, 0)
        bends = jnp.where((row_sides != 0) & (reaches > 0), halves / (eps**0.4 * reaches), 0)
        rows = _ActiveRows(row_sides, jnp.where(is_finite, found.row_duals, 0), bends)

    def objective(x: Array) -> Array:
        # `custom_root` gives constants a tangent of zero, which an infinite factor would spoil.
        fixed = lax.stop_gradient((temperatures, stiffness, centre, 0 * shift, sides, rows))
        return _smoothed(problem, x, *fixed).sum()

    solve = partial(_solve, ridge=jnp.where(sides == 0, ridge, diagonal), diagonal=diagonal)
    x = lax.custom_root(jax.grad(objective), centre, lambda _, x: x, solve)
    zero = _envelope(problem, x, temperatures, stiffness, centre, shift, sides, rows)
    return _extrapolated(x), _extrapolated(zero)


def _smoothed(
    problem: ProblemBatch,
    x: Array,
    temperatures: list[Array],
    stiffness: list[Array],
    centre: Array,
    shift: Array,
    sides: Array,
    rows: _ActiveRows | None,
) -> Array:
    query = problem.query
    if query.lower is not None:
        bounds = jnp.where(sides < 0, query.lower, jnp.where(sides > 0, query.upper, 0))
        x = jnp.where(sides == 0, x, centre + (bounds - lax.stop_gradient(bounds)))
    value = problem.function.smoothed(x, temperatures, stiffness)[0] + problem.quadratic(x + shift)
    if rows is None:
        return value
    limits = jnp.where(rows.sides < 0, query.low, jnp.where(rows.sides > 0, query.high, 0))
    misses = product(problem.matrix, x + shift) - limits
    misses -= lax.stop_gradient(misses)
    return value + dot(rows.duals + rows.bends * misses / 2, misses)


def _extrapolated(columns: Array) -> Array:
    stiffer, softer = jnp.hsplit(columns, 2)
    return 2 * stiffer - softer


@jax.custom_jvp
def _envelope(problem: ProblemBatch, x: Array, *rest: Any) -> Array:
    return jnp.zeros_like(x[:1])


@_envelope.defjvp
def _envelope_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    """At an optimum, the change of `x` changes the value only in the second order."""
    change = jax.jvp(lambda problem: _smoothed(problem, *primals[1:]), primals[:1], tangents[:1])[1]
    return _envelope(*primals), change


def _solve(hessian: Callable[[Array], Array], sides: Array, ridge: Array, diagonal: Array) -> Array:
    def times(steps: Array) -> Array:
        return hessian(steps) + ridge * steps

    if len(sides) > MAX_DENSE:
        share = resolution(sides)
        return lax.custom_linear_solve(
            times, sides, lambda f, b: conjugate_gradients(f, b, diagonal, share)[0], symmetric=True
        )
    axes = jnp.eye(len(sides), dtype=sides.dtype)
    matrices = lax.map(lambda axis: times(jnp.broadcast_to(axis[:, None], sides.shape)), axes)
    # Pivoting needs entries of one size; and a singular matrix needs more than rounding can undo.
    scales = lax.stop_gradient(lax.rsqrt(abs(jnp.diagonal(matrices))))
    matrices = scales[:, :, None] * matrices.T * scales[:, None]
    matrices += 2 * float(jnp.finfo(sides.dtype).eps) * axes[None]
    return (scales * jnp.linalg.solve(matrices, (scales * sides.T)[..., None])[..., 0]).T
