"""Implicit derivatives of a solution that are right at kinks and at active bounds.

The smoothed problem's gradient is zero at its solution, so `dx = -H^-1 d(gradient)`. A kink shows
in `H` as a curvature `1 / t`, which makes this the exact derivative up to an error linear in `t`.
At the solver's last temperature rounding would swamp `H`. So the shares of the planes come from
that one, and the curvature from two higher ones, between which the error is extrapolated to zero.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from cnfjax.calculus.linear import MAX_DENSE, conjugate_gradients
from cnfjax.calculus.newton import Found
from cnfjax.calculus.problem import Problem, dot
from cnfjax.calculus.units import resolution, tiny


@jax.custom_jvp
def with_derivatives(problem: Problem, found: Found, is_finite: Array) -> tuple[Array, Array]:
    """`found.x`, and a zero that has the derivatives of the optimal value."""
    return found.x, jnp.zeros_like(found.size)


@with_derivatives.defjvp
def _jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> Any:
    implicit = partial(_implicit, found=primals[1], is_finite=primals[2])
    return with_derivatives(*primals), jax.jvp(implicit, primals[:1], tangents[:1])[1]


def _implicit(problem: Problem, found: Found, is_finite: Array) -> tuple[Array, Array]:
    eps, start = float(jnp.finfo(found.x.dtype).eps), problem.query.start
    # Even a derivative that is thrown away must be finite.
    centre, shift = (
        jnp.where(is_finite, a, b) for a, b in ((found.centre, start), (found.x - found.centre, 0))
    )
    smoothing, size, slopes = jax.tree.map(
        lambda a: jnp.where(is_finite, a, 1), (found.smoothing, found.size, found.slopes)
    )
    # How much the objective changes over the distance in which it bends, kinks apart.
    bend, diagonal = size, slopes * (slopes / size)
    if problem.query.point is not None:
        diagonal = lax.stop_gradient(problem.curvatures())
        by_step = dot(slopes, slopes / jnp.where(diagonal > 0, diagonal, jnp.inf))
        bend = jnp.where(by_step > 0, size.clip(by_step / 30, by_step), size)
    ridge = eps * slopes * (slopes / bend) + tiny(size)

    def at_stiffness(stiffness: Array) -> tuple[Array, Array]:
        def objective(x: Array) -> Array:
            return (problem.smoothed(x, smoothing, stiffness) + problem.quadratic(x)).sum()

        gradient = jax.grad(objective)
        solve = partial(_solve, ridge=ridge, diagonal=jnp.where(diagonal > 0, diagonal, ridge))
        x = lax.custom_root(gradient, centre, lambda _, x: x, solve)
        return x - centre, _envelope(problem, x, shift, smoothing, stiffness)

    stiffness = resolution(size) * size / (eps**0.4 * bend)
    both = jax.vmap(at_stiffness)(jnp.stack([stiffness, stiffness / 2]))
    change, zero = (2 * array[0] - array[1] for array in both)
    return found.x + change, zero


@jax.custom_jvp
def _envelope(problem: Problem, x: Array, shift: Array, smoothing: Any, stiffness: Array) -> Array:
    return jnp.zeros_like(x[:1])


@_envelope.defjvp
def _envelope_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    """At an optimum, the change of `x` changes the value only in the second order."""
    problem, x, shift, smoothing, stiffness = primals

    def value(problem: Problem) -> Array:
        return problem.smoothed(x, smoothing, stiffness) + problem.quadratic(x + shift)

    return _envelope(*primals), jax.jvp(value, (problem,), tangents[:1])[1]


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
