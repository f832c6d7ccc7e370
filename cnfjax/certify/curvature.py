"""An audit's search for negative curvature, by products with the Hessian at many points at once.

Conjugate gradients meet a direction of negative curvature as soon as their Krylov space holds one,
and need no eigensolver. See Steihaug, SIAM J. Numer. Anal. 20 (1983). What they find is only a
suspect: values along a chord decide.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cnfjax.certify.audit_problem import AuditProblem, midpoint_gaps
from cnfjax.numerics import contract

_ANCHORS = 256
_PRODUCTS = 8
_FINALISTS = 16
_REFINEMENTS = 6
# Half the lengths of the chords to try, in standard deviations of the points.
_REACHES = 2 * 0.7 ** np.arange(16)


def has_hessian(problem: AuditProblem) -> bool:
    return problem.can_trace(lambda x: jax.jvp(_gradients(problem), (x,), (x,)))


def bent_chord(
    problem: AuditProblem, tolerance: Array, key: Array, count: int
) -> tuple[Array, Array]:
    """Return the gap and the ends of the worst chord that the Hessians at `count` points foretell.

    Its middle lies in the points' hull. Its ends need not, since the curvature at the middle has to
    show a gap above the tolerance too. If it does so for no chord, the gap is minus infinity.
    """
    axes = _axes(problem)
    centres = _centres(problem.points, key, count)
    start = jnp.asarray(np.random.default_rng(0).normal(size=(count, len(axes))), centres.dtype)
    z, least = _least_curvature(_hessians(problem, axes, centres), start, 0 * start[:, 0])
    chosen = lax.top_k(-least, min(count, _FINALISTS))[1]
    centres = centres[chosen]
    times = _hessians(problem, axes, centres)
    found = z[chosen], least[chosen]
    z, least = lax.fori_loop(0, _REFINEMENTS, lambda _, old: _least_curvature(times, *old), found)

    reaches = _REACHES.astype(centres.dtype)[:, None]
    halves = reaches[:, :, None] * contract("lr,rd->ld", z, axes)[None]
    stops = centres[None, None] + jnp.stack([-halves, 0 * halves, halves])
    gaps = midpoint_gaps(*problem.evaluate_anywhere(stops))
    # Beyond the hull a function may be undefined, or bend for reasons of its own.
    gaps = jnp.where(gaps < jnp.inf, gaps, -jnp.inf)
    gaps = jnp.where(-least[None] * reaches**2 / 2 > tolerance, gaps, -jnp.inf)
    return gaps.max(), stops[::2].reshape(2, gaps.size, -1)[:, gaps.argmax()]


def _axes(problem: AuditProblem) -> Array:
    """Return rows that span the points, each a standard deviation long, whatever the units."""
    anchors = problem.points[:: -(-len(problem.points) // _ANCHORS)]
    centred = (anchors - anchors.mean(0, keepdims=True)) / problem.spreads[None]
    _, sizes, axes = jnp.linalg.svd(centred / len(anchors) ** 0.5, full_matrices=False)
    # Points in a subspace leave it by their rounding.
    is_real = sizes > 8 * problem.epsilon * (1 + problem.reach)
    return jnp.where(is_real, sizes, 0)[:, None] * axes * problem.spreads[None]


def _centres(points: Array, key: Array, count: int) -> Array:
    """The points themselves come first; any others lie between two of them."""
    one, other, mix = jax.random.bits(key, (3, count), jnp.uint32)
    if len(points) >= count:
        return points[np.linspace(0, len(points) - 1, count).astype(int)]
    start = points[one % len(points)]
    shares = (mix >> 8).astype(points.dtype)[:, None] / 2**24
    return (start + shares * (points[other % len(points)] - start)).at[: len(points)].set(points)


def _gradients(problem: AuditProblem) -> Callable[[Array], Array]:
    return jax.grad(lambda x: problem.evaluate_anywhere(x).sum())


def _hessians(problem: AuditProblem, axes: Array, centres: Array) -> Callable[[Array], Array]:
    _, times = jax.linearize(_gradients(problem), centres)
    return lambda z: contract("ld,rd->lr", times(contract("lr,rd->ld", z, axes)), axes)


def _least_curvature(
    times: Callable[[Array], Array], start: Array, shifts: Array
) -> tuple[Array, Array]:
    """Return each row's unit direction of the least curvature met, and that curvature.

    It iterates on the Hessians less their `shifts`, and so goes on from a curvature that is known.
    """

    def dot(a: Array, b: Array) -> Array:
        return (a * b).sum(1, keepdims=True)

    def step(_: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        residual, direction, best, least = state
        image = times(direction)
        squares = dot(direction, direction)
        curvature = dot(direction, image) / squares
        best = jnp.where(curvature < least, direction / jnp.sqrt(squares), best)
        energy = dot(residual, residual)
        length = energy / squares / (curvature - shift)
        residual -= length * (image - shift * direction)
        direction = residual + dot(residual, residual) / energy * direction
        return residual, direction, best, jnp.fmin(least, curvature)

    unknown = jnp.full((len(start), 1), jnp.inf, start.dtype)
    # A little lower, since a step along a direction of no curvature would be endless.
    shift = jnp.reshape(shifts - 0.1 * abs(shifts), (-1, 1))
    state: tuple[Array, ...] = start, start, start, unknown
    *_, best, least = lax.fori_loop(0, min(_PRODUCTS, start.shape[1] + 1), step, state)
    return best, least[:, 0]
