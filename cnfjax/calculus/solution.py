"""From the user's units to a `ProblemBatch` and back, with a check of the returned point."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from cnfjax.calculus.batching import in_chunks
from cnfjax.calculus.certificate import CheckedPoint, solve_and_check
from cnfjax.calculus.derivatives import with_derivatives
from cnfjax.calculus.feasibility import restored
from cnfjax.calculus.passes import CoreFunction
from cnfjax.calculus.problem import ProblemBatch, Query, dot
from cnfjax.calculus.tolerances import epsilon
from cnfjax.models import AffineMap, Core
from cnfjax.models.base import Model, split
from cnfjax.models.cores.integral import has_integrals
from cnfjax.models.domain import Domain
from cnfjax.models.frame import Frame, add
from cnfjax.numerics import in_one_precision
from cnfjax.spaces import Euclidean

# Far from zero, the rounding of `x` and the origin may cost this share of the objective's size.
_COARSEST = 1e-3


class Solution(NamedTuple):
    """What `argmin`, `prox` and `conjugate` return. Every field has the arguments' batch axes.

    Attributes:
        x: The best point found, which meets the bounds exactly, and any rows up to rounding.
        value: The objective there. It is infinite if the problem is unbounded or no point meets
            the constraints, and NaN if an argument is. Then `x` is only the start, and all
            derivatives are zero.
        converged: Whether `value` and each entry of `x` passed the check of optimality.
        gap: An estimate of how far `value` is from the optimum; infinite unless `converged`.
        steps: How many steps it took.
        bound: A bound on the optimal value, by duality: from below, or from above for `conjugate`.
            It is infinite unless a box or the point of a `prox` limits `x`.
    """

    x: Array
    value: Array
    converged: Array
    gap: Array
    steps: Array
    bound: Array


@jax.jit(static_argnums=(3, 4))
def solve(
    model: Model, query: Query, rows: Domain, batch: tuple[int, ...], is_conjugate: bool
) -> Solution:
    """Solve a query in the user's units and shapes. A conjugate's `cost` is its slope.

    The right-hand sides of `rows` may have batch axes.
    """
    model, query, rows = in_one_precision((model, query, rows))
    frame, core = split(model)
    element = frame.element_shape
    origin = add(frame.origin, jnp.zeros(element, jax.tree.leaves(model)[0].dtype))

    def columns(array: Any, shape: tuple[int, ...]) -> Any:
        if array is None:
            return None
        return jnp.broadcast_to(array, batch + shape).reshape(-1, math.prod(shape)).T

    given = Query(*(columns(a, () if n == "step" else element) for n, a in query._asdict().items()))
    if is_conjugate:
        given = given._replace(cost=-given.cost)
    origin = columns(origin, element)
    parts = []
    for domain in rows, frame.domain or Domain():
        kinds = (domain.A_ub, domain.b_ub, False), (domain.A_eq, domain.b_eq, True)
        for matrix, limits, is_equal in kinds:
            if matrix is not None:
                high = columns(limits, (len(matrix),))
                parts.append((matrix, high if is_equal else jnp.full_like(high, -jnp.inf), high))
    matrix, low, high = map(jnp.vstack, zip(*parts, strict=True)) if parts else [None] * 3
    given = given._replace(low=low, high=high)
    if parts or frame.domain:
        given = _with_box(given, frame.domain or Domain(), origin)
    with jax.default_matmul_precision("highest"):
        found = _minimise(frame, core, given, matrix, origin)
    if is_conjugate:
        found = found._replace(value=-found.value, bound=-found.bound)
    return Solution(found.x.T.reshape(batch + element), *(a.reshape(batch) for a in found[1:]))


def _with_box(query: Query, domain: Domain, like: Array) -> Query:
    """Return the query with a box, which may be infinite, that lies in the domain's."""
    lower = jnp.full_like(like, -jnp.inf) if query.lower is None else query.lower
    upper = jnp.full_like(like, jnp.inf) if query.upper is None else query.upper
    if domain.lower is not None:
        lower = jnp.maximum(lower, domain.lower[:, None])
    if domain.upper is not None:
        upper = jnp.minimum(upper, domain.upper[:, None])
    return query._replace(lower=lower, upper=upper)


def _minimise(frame: Frame, core: Core, given: Query, matrix: Any, origin: Array) -> Solution:
    """Solve problems that are columns, in the user's units."""
    query, is_number, is_feasible = _repaired(given, origin)
    if matrix is not None:
        is_number &= jnp.isfinite(matrix).all()
        matrix = jnp.where(jnp.isfinite(matrix).all(), matrix, 0)
    problem, to_problem, to_user = _in_coordinates(frame, core, query, matrix, origin)
    frozen = lax.stop_gradient(problem)
    found = in_chunks(solve_and_check, frozen, given.start is not None)
    is_finite = is_number & is_feasible & ~found.is_unbounded & jnp.isfinite(found.estimate)
    start = lax.stop_gradient(query.clip(query.start))
    if matrix is not None:
        near = jnp.where(is_finite, _in_box(to_user(found.x), found, query), start)
        is_held = is_finite & (found.sides != 0)
        inside, is_inside = restored(*lax.stop_gradient((matrix, query, near)), is_held)
        is_feasible &= is_inside
        is_finite &= is_inside

    point, zero = with_derivatives(problem, found, is_finite)
    x = _in_box(to_user(point), found, query)
    if matrix is not None:
        x = inside + (x - lax.stop_gradient(x))
    x = jnp.where(is_finite, x, jnp.where(is_number, start, jnp.nan))
    exact = frozen.exact(lax.stop_gradient(to_problem(x)))
    paid = jnp.zeros_like(origin) if query.cost is None else query.cost * origin
    constant = add(paid.sum(0, keepdims=True), frame.offset)
    failure = jnp.where(is_feasible, -jnp.inf, jnp.full_like(exact, jnp.inf))
    failure = jnp.where(is_number & (found.is_unbounded | ~is_feasible), failure, jnp.nan)

    # The origin was rounded, which shifts the box and the point against the model.
    eps = epsilon(x)
    (multipliers,) = jax.vjp(to_problem, origin)[1](found.multipliers)
    blur = eps / 2 * dot(abs(multipliers), abs(origin))
    gap = (exact - found.estimate).clip(0) + blur
    converged = is_finite & found.is_right & (gap <= _COARSEST * found.size + 4 * eps * found.total)
    rounding = 2 * eps * (found.total + abs(paid).sum(0, keepdims=True) + abs(constant))
    bound = found.bound + constant - 4 * blur - rounding
    return Solution(
        x=x,
        value=jnp.where(is_finite, exact + zero + constant, failure),
        converged=converged,
        gap=lax.stop_gradient(jnp.where(converged, gap + rounding, jnp.inf)),
        steps=found.steps,
        bound=lax.stop_gradient(jnp.where(is_finite, bound, -jnp.inf)),
    )


def _in_box(x: Array, found: CheckedPoint, query: Query) -> Array:
    """Meet the bounds exactly, although adding the origin has rounded `x`."""
    if query.lower is None:
        return x
    inside = lax.stop_gradient(query.clip(x)) + (x - lax.stop_gradient(x))
    return jnp.select([found.sides < 0, found.sides > 0], [query.lower, query.upper], inside)


def _repaired(query: Query, origin: Array) -> tuple[Query, Array, Array]:
    """Replace invalid inputs by safe ones. Return the query and two masks: valid, limits in order.

    A start is only a hint, so an invalid one is replaced and spoils nothing.
    """
    is_number = is_feasible = jnp.ones_like(origin[:1], bool)
    start, cost, point, step, *_ = query
    lower, upper = query.limits
    for array in cost, point:
        is_number &= True if array is None else jnp.isfinite(array).all(0, keepdims=True)
    if step is not None:
        is_number &= (step > 0) & (step < jnp.inf)
    if lower is not None:
        is_number &= ~(jnp.isnan(lower) | jnp.isnan(upper)).any(0, keepdims=True)
        is_feasible = ((lower <= upper) & (lower < jnp.inf) & (upper > -jnp.inf)).all(0)[None]
    harmless = Query(origin, 0, origin, 1, origin, origin, -jnp.inf, jnp.inf)
    query = Query(
        *(
            None if array is None else jnp.where(is_number & is_feasible, array, other)
            for array, other in zip(query, harmless, strict=True)
        )
    )
    default = origin if point is None else query.point
    start = default if start is None else jnp.where(jnp.isfinite(start), start, default)
    return query._replace(start=lax.stop_gradient(start)), is_number, is_feasible


def _in_coordinates(
    frame: Frame, core: Core, query: Query, matrix: Any, origin: Array
) -> tuple[ProblemBatch, Callable[[Array], Array], Callable[[Array], Array]]:
    """State the problem in steps from the origin. Return it, and the maps from `x` and back.

    A space that couples the entries can be badly conditioned in them, so its own coordinates serve
    wherever they can state the problem.
    """
    space = frame.space
    has_cost = query.cost is not None
    in_entries = space.is_diagonal or query.lower is not None or (space.is_singular and has_cost)
    in_entries |= has_integrals(core)

    def to_problem(x: Array) -> Array:
        return x - origin if in_entries else space.to_coordinates((x - origin).T).T

    def function(transpose: Any, new: Any = None) -> CoreFunction:
        if isinstance(space, Euclidean):
            return CoreFunction(core, frame.basis)
        if frame.basis is None:
            return CoreFunction(core.precompose(AffineMap(transpose, space=new)), None)
        return CoreFunction(core, transpose(frame.basis))

    points = query._replace(cost=None, step=None, low=None, high=None)
    moved = jax.tree.map(to_problem, points)._replace(cost=query.cost, step=query.step)
    if matrix is not None:
        moved = moved._replace(low=query.low - matrix @ origin, high=query.high - matrix @ origin)
    if in_entries:
        problem = ProblemBatch(function(space.to_partials, Euclidean()), moved, space, matrix)
        return problem, to_problem, lambda steps: origin + steps

    if has_cost:
        moved = moved._replace(cost=space.riesz_map(query.cost.T).T)
    inner = CoreFunction(core, frame.basis)
    base = origin
    if space.is_singular:
        inner = function(lambda slopes: space.riesz_map(space.to_partials(slopes)))
        if query.point is not None:  # what has no length stays as it is in the point
            base = query.point - space.from_coordinates(moved.point.T).T
    problem = ProblemBatch(inner, moved, Euclidean((frame.size,)))
    return problem, to_problem, lambda steps: base + space.from_coordinates(steps.T).T
