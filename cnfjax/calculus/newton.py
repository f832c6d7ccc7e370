"""Damped Newton steps on a smoothed problem, as its temperature falls to the size of rounding.

Each fall comes with a predictor step along the path of solutions, and the last goes on to a
temperature of zero. Every tolerance is relative to the terms that are active at the current point.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from cnfjax.calculus import linear
from cnfjax.calculus.box import Penalty
from cnfjax.calculus.line_search import Trial, choose, line_search
from cnfjax.calculus.problem import Evaluation, Problem, Smoothing, dot
from cnfjax.calculus.schedule import Schedule
from cnfjax.calculus.units import resolution, tiny

MAX_STEPS = 300
# The penalty's greatest force, over the size of the gradient's terms.
_FORCE = 3.0


class Found(NamedTuple):
    """What `iterate` returns.

    Attributes:
        x: The solution at a temperature of zero.
        centre: The solution at `temperatures`.
        sides: As `Penalty.sides`.
        bound: An estimate of the least objective, from below.
        size: The sum of the absolute values of the objective's terms.
        slopes: Likewise, of each partial derivative's.
    """

    x: Array
    centre: Array
    sides: Array
    temperatures: list[Array]
    bound: Array
    size: Array
    slopes: Array
    steps: Array
    is_solved: Array
    is_unbounded: Array


class _State(NamedTuple):
    """A point, and the line search to make from it.

    Attributes:
        predictor: The change of the solution with the next fall in temperature.
        margins: Those of the units and the bounds.
        damping: A share of `slopes^2 / size`, added to the Hessian's diagonal.
        caution: A share of a barrier's Hessian, added to it too. A smooth maximum has next to no
            curvature from a plane that is about to win, and a barrier has.
        largest: The greatest `size` so far.
    """

    x: Array
    direction: Array
    first: Trial
    allowance: Array
    predictor: Array
    smoothing: Smoothing
    schedule: Schedule
    margins: list[Array]
    damping: Array
    caution: Array
    size: Array
    largest: Array
    slopes: Array
    steps: Array
    is_solved: Array
    is_unbounded: Array


def iterate(problem: Problem, is_warm: bool) -> Found:
    x = problem.clip(problem.query.start)
    zeros, ones, no = jnp.zeros_like(x), jnp.ones_like(x[:1]), jnp.zeros_like(x[:1], bool)
    typical, weights = problem.function.typical_slopes(zeros[:, :1])
    temperatures = [tiny(x) * ones.repeat(len(w), 0) for w in weights]
    penalty = None if problem.query.lower is None else Penalty(zeros + tiny(x), zeros + 1)
    smoothing = Smoothing(temperatures, penalty)
    margins = jax.eval_shape(lambda: problem.evaluate(x, smoothing).margins)
    state = _State(
        x=x,
        direction=zeros,
        first=Trial(0 * ones, ones, ones),
        allowance=jnp.inf * ones,
        predictor=zeros,
        smoothing=smoothing,
        schedule=Schedule(0 * ones, ones),
        margins=jax.tree.map(jnp.zeros_like, margins),
        damping=0.01 * ones,
        caution=ones,
        size=ones,
        largest=0 * ones,
        slopes=zeros,
        steps=no.astype(int),
        is_solved=no,
        is_unbounded=no,
    )
    state = lax.while_loop(
        lambda s: (~s.is_solved & ~s.is_unbounded & (s.steps < MAX_STEPS)).any(),
        lambda s: _step(problem, typical, weights, is_warm, s),
        state,
    )
    centre = state.x + jnp.where(state.is_solved, state.direction, 0)
    x = centre + jnp.where(state.is_solved, state.predictor, 0)
    sides, bound = zeros.astype(int), state.first.value + state.first.slope
    if (penalty := state.smoothing.penalty) is not None:
        sides = penalty.sides(problem.excess(x, penalty))
        bound -= penalty.most_inside(sides)
    rest = state.size, state.slopes, state.steps, state.is_solved, state.is_unbounded
    return Found(x, centre, sides, state.smoothing.temperatures, bound, *rest)


def _step(
    problem: Problem, typical: Array, weights: list[Array], is_warm: bool, state: _State
) -> _State:
    """A line search, and then the next direction and temperature."""
    eps, fine, least = float(jnp.finfo(state.x.dtype).eps), resolution(state.x), tiny(state.x)
    schedule, smoothing, units = state.schedule, state.smoothing, max(sum(map(len, weights)), 1)
    is_over, is_first = state.is_solved | state.is_unbounded, state.steps == 0
    direction = jnp.where(is_over, 0, state.direction)

    def along(length: Array) -> tuple[Trial, Evaluation]:
        here = problem.evaluate(state.x + length * direction, smoothing)
        return Trial(length, here.value, dot(here.gradient, direction)), here

    allowance = jnp.where(is_over, jnp.inf, state.allowance)
    length, here = line_search(along, state.first, allowance, 2 * eps * state.size)
    x = state.x + length * direction

    size, slopes, unit_sizes = problem.sizes(here.stages, x)
    slopes, largest = slopes + eps * typical, jnp.maximum(state.largest, size)
    # Where every term vanishes at the solution, as a norm's do, only the path gives a scale.
    size = jnp.maximum(size, eps * largest)
    size = jnp.where(size > 0, jnp.maximum(size, least / eps**1.5), fine)
    coldest = fine * size / (2 * units)
    is_cold = (schedule.level <= 2 * coldest) & ~is_first
    forces = _FORCE * jnp.maximum(slopes, typical)
    if problem.query.point is not None:  # even an entry that nothing pulls has a scale
        forces = jnp.maximum(forces, jnp.sqrt(size / len(x)) * jnp.sqrt(problem.curvatures()))
    forces = jnp.where(forces > 0, forces, 1)

    def smoothing_at(level: Array) -> Smoothing:
        temperatures = [
            jnp.maximum(jnp.where(weight > 0, level / weight, 0), fine * unit_size)
            for weight, unit_size in zip(weights, unit_sizes, strict=True)
        ]
        widths = jnp.maximum(min(15, 120 / len(x)) * units**0.5 * level / forces, fine * abs(x))
        found = Smoothing(temperatures, smoothing.penalty and Penalty(forces, widths))
        return jax.tree.map(lambda array: array.clip(least, 1 / least), found)

    cooler = smoothing.cooled_to(smoothing_at(schedule.cooler(coldest)))
    warming = jax.tree.map(lambda new, old: jnp.where(is_cold, 0, new / old) - 1, cooler, smoothing)
    # A gradient that is only rounding would push `x` along any direction in which all is flat.
    gradient = jnp.where(abs(here.gradient) <= 2 * eps * slopes, 0, here.gradient)
    sides = -jnp.stack([gradient, problem.drift(here, smoothing, warming)], 1)
    ridge = state.damping * slopes * (slopes / size)
    solutions, residual = _newton(problem, here, state, sides, ridge, slopes, size, is_cold)
    has_failed = ~jnp.isfinite(solutions).all((0, 1))[None]
    newton, predictor = jnp.unstack(jnp.where(has_failed[None], 0, solutions), axis=1)
    decrement = -dot(gradient, newton)

    # A small decrement alone would pass a point that only damping holds, or a plane on its way out.
    is_small = decrement <= 0.03 * eps * size
    is_balanced = (abs(residual) <= fine * slopes).all(0, keepdims=True)
    is_solved = is_cold & is_small & is_balanced & ~has_failed
    for new, old in zip(here.margins, state.margins, strict=True):
        is_solved &= (abs(new - old) <= (new + old) / 3 + fine).all((0, 1))[None]

    fall = jnp.where(state.allowance > 0, 0, state.first.value - here.value)
    hotter = schedule.hotter(coldest, size / units, fall / units, is_warm)
    is_heated = hotter > 4 * schedule.level
    if smoothing.penalty is not None:
        is_heated |= (forces > 0.6 * _FORCE * smoothing.penalty.forces).any(0, keepdims=True)
    is_heated &= ~is_solved
    hotter = jnp.maximum(hotter, schedule.level)
    distance = schedule.distance(decrement, units)
    is_cooled = (distance <= 1) & ~(has_failed | is_cold | is_heated)
    level = jnp.where(is_cooled, schedule.cooler(coldest), schedule.level)

    is_held = ~is_balanced & (is_cold | (dot(residual, newton) > 0.01 * decrement))
    damping = jnp.where(is_held & ~is_first, 0.1 / length.clip(1), 1) * state.damping
    damping = jnp.where(has_failed | (length == 0), 10 * state.damping.clip(eps), damping)
    allowance = jnp.where(
        is_cooled, 10 * units * schedule.level, jnp.where(is_small, 4 * eps * size, 0)
    )
    moved = _State(
        x=x,
        direction=jnp.where(is_heated, 0, newton + jnp.where(is_cooled, predictor, 0)),
        first=Trial(0 * length, here.value, -decrement),
        allowance=jnp.where(is_heated | has_failed, jnp.inf, allowance),
        predictor=predictor,
        smoothing=choose(is_heated, smoothing_at(hotter), choose(is_cooled, cooler, smoothing)),
        schedule=schedule.after(jnp.where(is_heated, hotter, level), is_cooled),
        margins=here.margins,
        damping=damping.clip(eps**2, 1e3),
        caution=jnp.where(
            is_heated, 0.02, jnp.where(is_cooled, 0.15, (distance / 15).clip(0, 0.2))
        ),
        size=size,
        largest=largest,
        slopes=slopes,
        steps=state.steps + 1,
        is_solved=is_solved,
        is_unbounded=problem.falls_forever(newton, slopes),
    )
    return choose(is_over, state._replace(margins=here.margins), moved)


def _newton(
    problem: Problem,
    here: Evaluation,
    state: _State,
    sides: Array,
    ridge: Array,
    slopes: Array,
    size: Array,
    is_cold: Array,
) -> tuple[Array, Array]:
    """The solutions for both right-hand sides, and what the first leaves of the undamped system."""
    smoothing, eps = state.smoothing, float(jnp.finfo(size.dtype).eps)
    at_bounds = jnp.zeros_like(ridge)
    if smoothing.penalty is not None:
        at_bounds = smoothing.penalty.curvature(here.excess, state.caution)

    def times(steps: Array) -> Array:
        return problem.hessian_times(here, smoothing, steps, state.caution)

    if len(ridge) <= linear.MAX_DENSE:
        axes = jnp.eye(len(ridge), dtype=ridge.dtype)[:, :, None]
        matrices = times(axes)
        ridge += 4 * eps * abs((matrices * axes).sum(1))
        ridge = jnp.where(ridge > 0, ridge, 1)
        solutions = linear.cholesky_solve(matrices + (ridge + at_bounds)[None] * axes, sides)
        return solutions, ridge * solutions[:, 0]

    ridge = jnp.where(ridge > 0, ridge, 1)
    rough = slopes * (slopes / size) if problem.query.point is None else problem.curvatures()
    solutions, residuals = linear.conjugate_gradients(
        lambda steps: times(steps) + (ridge + at_bounds)[:, None] * steps,
        sides,
        (rough + ridge + at_bounds)[:, None],
        share=jnp.stack([jnp.where(is_cold, 0, 1e-2), jnp.full(size.shape, 1e-2)], 1).astype(
            size.dtype
        ),
        enough=resolution(size) * slopes[:, None] / 4,
    )
    return solutions, ridge * solutions[:, 0] + residuals[:, 0]
