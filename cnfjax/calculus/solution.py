"""From the user's units to a `Problem` and back, and the check of the point that is returned."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from cnfjax.calculus.batching import in_chunks
from cnfjax.calculus.derivatives import with_derivatives
from cnfjax.calculus.newton import iterate
from cnfjax.calculus.passes import Function
from cnfjax.calculus.problem import Problem, Query, dot
from cnfjax.calculus.units import resolution
from cnfjax.models import AffineMap, Core
from cnfjax.models.base import Model, in_one_precision, split
from cnfjax.models.frame import Frame, add
from cnfjax.spaces import Euclidean

# The gap of a solved problem is a few temperatures, each `resolution` times the objective's size.
_GAP = 50


class Solution(NamedTuple):
    """What `argmin`, `prox` and `conjugate` return. Every field has the arguments' batch axes.

    Attributes:
        x: The best point found, which meets the bounds exactly.
        value: The objective there. It is infinite if the problem is unbounded or the box empty,
            and NaN if an argument is. Then `x` is only the start, and all derivatives are zero.
        converged: Whether `x` is optimal to about the precision of its type.
        gap: An estimate of how far `value` is from the optimum; infinite unless `converged`.
        steps: How many Newton steps it took.
    """

    x: Array
    value: Array
    converged: Array
    gap: Array
    steps: Array


@jax.jit(static_argnums=(2, 3))
def solve(model: Model, query: Query, batch: tuple[int, ...], is_conjugate: bool) -> Solution:
    """The query's arrays are in the user's units and shapes. A conjugate's `cost` is its slope."""
    model, query = in_one_precision((model, query))
    frame, core = split(model)
    sign, element = -1 if is_conjugate else 1, frame.element_shape
    dtype = jax.tree.leaves(model)[0].dtype
    origin = jnp.asarray(add(frame.origin, jnp.zeros(element, dtype))).reshape(-1, 1)

    def columns(array: Any, shape: tuple[int, ...]) -> Any:
        if array is None:
            return None
        return jnp.broadcast_to(array, batch + shape).reshape(-1, math.prod(shape)).T

    given = Query(*(columns(a, () if n == "step" else element) for n, a in query._asdict().items()))
    if is_conjugate:
        given = given._replace(cost=-given.cost)
    default = columns(origin.reshape(element), element)
    given, is_number, is_feasible = _repaired(given, default)
    with jax.default_matmul_precision("highest"):
        problem, to_user = _in_coordinates(frame, core, given, origin)
        frozen = lax.stop_gradient(problem)
        found = in_chunks(iterate, frozen, query.start is not None)
        is_finite = is_number & is_feasible & ~found.is_unbounded & jnp.isfinite(found.bound)
        steps, value = with_derivatives(problem, found, is_finite)
        x = to_user(steps)
        if given.lower is not None:
            inside = lax.stop_gradient(x.clip(given.lower, given.upper)) + (
                x - lax.stop_gradient(x)
            )
            x = jnp.where(
                found.sides < 0, given.lower, jnp.where(found.sides > 0, given.upper, inside)
            )
        start = given.start if given.lower is None else given.start.clip(given.lower, given.upper)
        x = jnp.where(is_finite, x, lax.stop_gradient(jnp.where(is_number, start, jnp.nan)))
        returned = _in_coordinates(frame, core, given._replace(start=x), origin)[0].query.start
        exact = frozen.exact(lax.stop_gradient(returned))

    eps = float(jnp.finfo(dtype).eps)
    gap = jnp.maximum(exact - found.bound, 0) + 2 * eps * found.size
    rounding = eps * dot(found.slopes, abs(origin))
    converged = (
        is_finite & found.is_solved & (gap <= _GAP * resolution(gap) * found.size + rounding)
    )
    value = add(exact + value, frame.offset) + (
        0 if given.cost is None else dot(given.cost, origin)
    )
    failure = jnp.where(is_feasible, -jnp.inf, jnp.full_like(value, jnp.inf))
    failure = jnp.where(is_number & (found.is_unbounded | ~is_feasible), failure, jnp.nan)
    return Solution(
        x.T.reshape(batch + element),
        sign * jnp.where(is_finite, value, failure).reshape(batch),
        converged.reshape(batch),
        jnp.where(converged, gap, jnp.inf).reshape(batch),
        found.steps.reshape(batch),
    )


def _repaired(query: Query, origin: Array) -> tuple[Query, Array, Array]:
    """Harmless numbers in place of bad ones, and which problems had only numbers, and a box.

    A start is only a hint, so a bad one spoils nothing.
    """
    is_number = is_feasible = jnp.ones_like(origin[:1], bool)
    start, cost, point, step, lower, upper = query
    for array in cost, point:
        is_number &= True if array is None else jnp.isfinite(array).all(0, keepdims=True)
    if step is not None:
        is_number &= (step > 0) & (step < jnp.inf)
    if lower is not None:
        is_number &= ~(jnp.isnan(lower) | jnp.isnan(upper)).any(0, keepdims=True)
        is_feasible = ((lower <= upper) & (lower < jnp.inf) & (upper > -jnp.inf)).all(0)[None]
    harmless = Query(origin, 0, origin, 1, origin, origin)
    query = Query(
        *(
            None if array is None else jnp.where(is_number & is_feasible, array, other)
            for array, other in zip(query, harmless, strict=True)
        )
    )
    default = origin if point is None else query.point
    start = default if start is None else jnp.where(jnp.isfinite(start), start, default)
    return query._replace(start=lax.stop_gradient(start)), is_number, is_feasible


def _in_coordinates(frame: Frame, core: Core, query: Query, origin: Array) -> tuple[Problem, Any]:
    """The problem for the step from the origin, and the map from its variable to `x`.

    A space that couples the entries can be badly conditioned in them, so its own coordinates serve
    wherever they can state the problem.
    """
    space = frame.space
    steps = {n: getattr(query, n) for n in ("start", "point", "lower", "upper")}
    query = query._replace(**{n: a - origin for n, a in steps.items() if a is not None})

    def function(transpose: Any) -> Function:
        if isinstance(space, Euclidean):
            return Function(core, frame.basis)
        if frame.basis is None:
            return Function(core.precompose(AffineMap(transpose)), None)
        return Function(core, transpose(frame.basis))

    has_cost = query.cost is not None
    if space.is_diagonal or query.lower is not None or (space.is_singular and has_cost):
        return Problem(function(space.to_partials), query, space), lambda steps: origin + steps

    def to_coordinates(columns: Any) -> Any:
        return None if columns is None else space.to_coordinates(columns.T).T

    moved = query._replace(
        start=to_coordinates(query.start),
        point=to_coordinates(query.point),
        cost=space.riesz_map(query.cost.T).T if has_cost else None,
    )
    if not space.is_singular:
        inner = Function(core, frame.basis)
    else:
        inner = function(lambda slopes: space.riesz_map(space.to_partials(slopes)))
        if query.point is not None:  # what has no length stays as it is in the point
            origin += query.point - space.from_coordinates(moved.point.T).T
    problem = Problem(inner, moved, Euclidean((frame.size,)))
    return problem, lambda steps: origin + space.from_coordinates(steps.T).T
