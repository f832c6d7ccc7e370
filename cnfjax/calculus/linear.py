"""Newton's equations. Right-hand sides are shaped (d, sides, problems)."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from cnfjax.calculus.line_search import choose
from cnfjax.calculus.problem import ProblemBatch, SmoothedPoint, Smoothing, dot
from cnfjax.calculus.schedule import Scales
from cnfjax.calculus.tolerances import epsilon, flatness

# With more variables than this, no d x d matrix is formed.
MAX_DENSE = 128
_MAX_ITERATIONS = 1000
# A step that will be corrected again needs only this relative residual.
_ROUGH = 1e-2
_MOST_PROBES = 65_521  # a prime, which shares no period with a grid


def newton_solve(
    problem: ProblemBatch,
    here: SmoothedPoint,
    scales: Scales,
    smoothing: Smoothing,
    damping: Array,
    caution: Array,
    sides: Array,
    is_exact: Array | bool,
) -> tuple[Array, Array]:
    """Solve `(H + ridge) steps = sides`. Return the steps, and `sides - H steps`.

    The ridge is `damping * slopes^2 / size`, as in the Levenberg-Marquardt method. `H` includes
    `caution` times a barrier's Hessian, since a smooth maximum has next to no curvature from a
    plane that is about to win.
    """
    natural = scales.slopes * (scales.slopes / scales.size)
    ridge = damping * natural
    at_bounds: Any = 0
    if here.excess is not None:
        at_bounds = smoothing.penalty.curvature(here.excess, caution)[: len(ridge)]

    def times(steps: Array) -> Array:
        return problem.hessian_times(here, smoothing, steps, caution)

    if len(ridge) <= MAX_DENSE:
        axes = jnp.eye(len(ridge), dtype=ridge.dtype)[:, :, None]
        matrices = times(axes)
        ridge += 4 * epsilon(ridge) * abs((matrices * axes).sum(1))  # definite despite rounding
        ridge = jnp.where(ridge > 0, ridge, 1)
        factors = jnp.linalg.cholesky((matrices + (ridge + at_bounds)[None] * axes).T)
        steps = cho_solve((factors, True), sides.transpose(2, 0, 1)).transpose(1, 2, 0)
        return steps, ridge[:, None] * steps

    ridge = jnp.where(ridge > 0, ridge, 1)
    diagonal = natural if problem.query.point is None else problem.curvatures()
    # A row's stiffness is not in the diagonal, so its residual would hide all others.
    rough = _ROUGH if problem.matrix is None else _ROUGH**3
    steps, residuals = conjugate_gradients(
        lambda steps: times(steps) + (ridge + at_bounds)[:, None] * steps,
        sides,
        (diagonal + ridge + at_bounds)[:, None],
        share=jnp.where(is_exact, 0, rough).astype(ridge.dtype),
        enough=flatness(ridge) * scales.slopes[:, None] / 2,
    )
    return steps, ridge[:, None] * steps + residuals


def normal_probes(rng: np.random.Generator, shape: tuple[int, ...], dtype: Any) -> Array:
    """Return fixed random numbers. Many repeat, since each is a constant of the compiled code."""
    return jnp.resize(rng.standard_normal(min(math.prod(shape), _MOST_PROBES)).astype(dtype), shape)


class _Conjugates(NamedTuple):
    x: Array
    residual: Array
    direction: Array
    energy: Array


def conjugate_gradients(
    times: Callable[[Array], Array], sides: Array, diagonal: Array, share: Any, enough: Any = 0.0
) -> tuple[Array, Array]:
    """Return the solutions and residuals, preconditioned by a rough `diagonal` of each matrix.

    Each stops by itself, when its residual is a `share` of the first, or `enough` in every entry.
    JAX's and lineax's take one vector, and would have to go through `vmap` and a slower layout.
    """

    def iterate(state: tuple[Any, Array, _Conjugates]) -> tuple[Any, Array, _Conjugates]:
        count, is_going, old = state
        image = times(old.direction)
        curvature = dot(old.direction, image)
        is_going &= curvature > 0
        length = old.energy / curvature
        residual = old.residual - length * image
        energy = dot(residual, residual / diagonal)
        direction = residual / diagonal + energy / old.energy * old.direction
        new = _Conjugates(old.x + length * old.direction, residual, direction, energy)
        is_large = (energy > share**2 * first) & (abs(residual) > enough).any(0, keepdims=True)
        return count + 1, is_going & is_large, choose(is_going, new, old)

    first = dot(sides, sides / diagonal)
    state = 0, first > 0, _Conjugates(jnp.zeros_like(sides), sides, sides / diagonal, first)
    *_, found = lax.while_loop(lambda s: (s[0] < _MAX_ITERATIONS) & s[1].any(), iterate, state)
    return found.x, found.residual
