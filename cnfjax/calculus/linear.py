"""Newton's equations. Arrays are shaped (d, right-hand sides, problems)."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from cnfjax.calculus.line_search import choose
from cnfjax.calculus.problem import dot

# With more variables than this, no d x d matrix is formed.
MAX_DENSE = 128
_MAX_ITERATIONS = 1000


def cholesky_solve(matrices: Array, sides: Array) -> Array:
    """NaN for a matrix that is not positive definite."""
    return cho_solve((jnp.linalg.cholesky(matrices.T), True), sides.transpose(2, 0, 1)).transpose(
        1, 2, 0
    )


def conjugate_gradients(
    times: Callable[[Array], Array], sides: Array, diagonal: Array, share: Any, enough: Any = 0.0
) -> tuple[Array, Array]:
    """The solutions and their residuals, preconditioned by a rough `diagonal` of each matrix.

    Each stops by itself, when its residual is a `share` of the first, or `enough` in every entry.
    JAX's and lineax's take one vector, and would have to go through `vmap` and a slower layout.
    """

    def iterate(state: tuple[Any, ...]) -> tuple[Any, ...]:
        count, is_going, (x, residual, direction, energy) = state
        image = times(direction)
        curvature = dot(direction, image)
        is_going &= curvature > 0
        x, residual = x + energy / curvature * direction, residual - energy / curvature * image
        less = dot(residual, residual / diagonal)
        moved = x, residual, residual / diagonal + less / energy * direction, less
        is_large = (less > share**2 * first) & (abs(residual) > enough).any(0, keepdims=True)
        return count + 1, is_going & is_large, choose(is_going, moved, state[2])

    first = dot(sides, sides / diagonal)
    state = 0, first > 0, (jnp.zeros_like(sides), sides, sides / diagonal, first)
    return lax.while_loop(lambda s: (s[0] < _MAX_ITERATIONS) & s[1].any(), iterate, state)[2][:2]
