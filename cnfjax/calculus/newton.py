"""Damped Newton steps on a smoothed problem, as its temperature falls to the size of rounding.

This is predictor-corrector path following. Newton steps centre the point at one temperature, and
each fall in temperature comes with a predictor step along the path of solutions.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from cnfjax.calculus.line_search import LineTrial, choose, line_search
from cnfjax.calculus.linear import newton_solve
from cnfjax.calculus.penalties import BoxPenalty, RowPenalty
from cnfjax.calculus.problem import ProblemBatch, SmoothedPoint, Smoothing, dot, heights_of
from cnfjax.calculus.schedule import Scales, Schedule
from cnfjax.calculus.tolerances import epsilon, flatness, resolution, tiny

# Ordinary problems take 15 to 50.
MAX_STEPS = 300
# A decrement below this many roundings of the objective's size is noise.
_SMALL = 0.03
# The most that a dual variable may change in the last step, over the sum of old and new.
_STEADY = 1 / 3
# Smoothing starts afresh once the level or a force is too small by these factors.
_TOO_COLD = 4
_TOO_WEAK = 1.8
# Damping starts small, since the line search guards each step, and moves by factors of ten.
_FIRST_DAMPING = 0.01
_MOST_DAMPING = 1e3
_DAMPING_FACTOR = 10
# Damping holds a step back if it causes this share of the decrement.
_HELD = 0.01
# A predictor may raise the objective by this many levels a unit: cooling itself raises it.
_PREDICTOR_RISE = 10
# Caution is high where other planes are likely to win: after cooling, and far from the centre.
_CAUTION_HEATED = 0.02
_CAUTION_COOLED = 0.15
_CAUTION_BY_DISTANCE = 1 / 15
_MOST_CAUTION = 0.2


class NewtonStep(NamedTuple):
    """The solution of Newton's equations at a point.

    Attributes:
        direction: The step to the solution of the smoothed problem.
        predictor: The change of that solution with the next fall in temperature.
        decrement: `-gradient . direction`, twice the gain that the step promises.
        residual: The part of `-gradient` that damping takes up, and no curvature.
        caution: That of the equations.
    """

    direction: Array
    predictor: Array
    decrement: Array
    residual: Array
    caution: Array
    has_failed: Array


class NextSearch(NamedTuple):
    """The arguments of the next line search, and the smoothing to make it at."""

    direction: Array
    allowance: Array | float
    smoothing: Smoothing
    schedule: Schedule
    caution: Array


class NewtonState(NamedTuple):
    """A point, and how to go on from it. `damping` and `caution` are those of `newton_solve`."""

    here: SmoothedPoint
    scales: Scales
    step: NewtonStep
    search: NextSearch
    damping: Array
    is_sliding: Array
    steps: Array
    is_solved: Array
    is_unbounded: Array

    @property
    def is_over(self) -> Array:
        return self.is_solved | self.is_unbounded


def iterate(problem: ProblemBatch, is_warm: bool) -> NewtonState:
    return lax.while_loop(
        lambda state: (~state.is_over & (state.steps < MAX_STEPS)).any(),
        lambda state: _step(problem, state, is_warm),
        _first_state(problem),
    )


def _step(problem: ProblemBatch, state: NewtonState, is_warm: bool) -> NewtonState:
    length, here = _move(problem, state)
    scales = Scales.at(problem, here, state.search.smoothing.penalty, state.scales.largest)
    state, last = state._replace(here=here, scales=scales), state.here
    is_cold = state.search.schedule.is_cold(scales)

    cooler = scales.smoothing(state.search.schedule.cooler(scales), here.x)
    cooler = state.search.smoothing.cooled_to(cooler)
    step = _newton_step(problem, state, cooler, is_cold)

    is_small = (step.decrement <= _SMALL * epsilon(length) * scales.size) & ~state.is_sliding
    is_balanced = (abs(step.residual) <= flatness(length) * scales.slopes).all(0, keepdims=True)
    is_solved = is_cold & is_small & is_balanced & _is_steady(here, last) & ~step.has_failed
    is_held = ~is_balanced & (
        is_small | (dot(step.residual, step.direction) > _HELD * step.decrement)
    )

    ray = step.direction
    if problem.matrix is not None:
        # A step also mends the rows, whereas the whole way keeps ever closer to them.
        ray = jnp.where(length == 0, ray, here.x - problem.query.start)
    is_unbounded, is_leaving = problem.falls_forever(ray, scales.slopes, scales.forces)
    # Heat would blur the rows, and with them the direction that shows a problem to be unbounded.
    fall = jnp.where((state.search.allowance > 0) | is_leaving, 0, last.value - here.value)

    moved = NewtonState(
        here=here,
        scales=scales,
        step=step,
        search=_next_search(state, step, cooler, last, fall, is_small, is_solved, is_warm),
        damping=_next_damping(state, step, length, is_held | (is_cold & ~is_balanced)),
        is_sliding=is_cold & is_held & ~state.is_sliding & ~step.has_failed,
        steps=state.steps + 1,
        is_solved=is_solved,
        is_unbounded=is_unbounded,
    )
    # A finished problem has not moved, so its point and scales need no choosing.
    rest = choose(state.is_over, state[2:], moved[2:])
    return NewtonState(here, scales, *rest)


def no_smoothing(problem: ProblemBatch, x: Array) -> Smoothing:
    weights = problem.function.typical_slopes(jnp.zeros_like(x[:, :1]))[1]
    temperatures = [jnp.full((len(w), x.shape[1]), tiny(x), x.dtype) for w in weights]
    forces = jnp.zeros_like(heights_of(problem.matrix, x))
    penalty = (BoxPenalty if problem.matrix is None else RowPenalty)(forces, forces + 1)
    return Smoothing(temperatures, penalty)


def _first_state(problem: ProblemBatch) -> NewtonState:
    """Start with no smoothing and no direction, so that the first step only measures the start."""
    x = problem.query.clip(problem.query.start)
    zeros = jnp.zeros_like(x)
    zero = zeros[:1]
    no = zero > 0
    smoothing = no_smoothing(problem, x)
    here = jax.eval_shape(lambda: problem.evaluate(x, smoothing))
    scales = jax.eval_shape(lambda here: Scales.at(problem, here, smoothing.penalty, zero), here)
    here, scales = jax.tree.map(jnp.zeros_like, (here, scales))
    return NewtonState(
        here=here._replace(x=x),
        scales=scales,
        step=NewtonStep(zeros, zeros, zero, zeros, zero, no),
        search=NextSearch(zeros, zero + jnp.inf, smoothing, Schedule(zero, zero + 1), zero + 1),
        damping=zero + _FIRST_DAMPING,
        is_sliding=no,
        steps=zero.astype(int),
        is_solved=no,
        is_unbounded=no,
    )


def _move(problem: ProblemBatch, state: NewtonState) -> tuple[Array, SmoothedPoint]:
    """Search along the planned direction. Return the step length and the new point."""
    direction = jnp.where(state.is_over, 0, state.search.direction)
    allowance = jnp.where(state.is_over, jnp.inf, state.search.allowance)

    def along(length: Array) -> tuple[LineTrial, SmoothedPoint]:
        here = problem.evaluate(state.here.x + length * direction, state.search.smoothing)
        return LineTrial(length, here.value, dot(here.gradient, direction)), here

    first = LineTrial(jnp.zeros_like(allowance), state.here.value, -state.step.decrement)
    return line_search(along, first, allowance, 2 * epsilon(direction) * state.scales.total)


def _newton_step(
    problem: ProblemBatch, state: NewtonState, cooler: Smoothing, is_cold: Array
) -> NewtonStep:
    """Solve for the Newton direction and the predictor. A cold predictor goes to zero temperature.

    Beside a cold kink, rounding in the Hessian damps the steps along a nearly flat edge. A *slide*
    then follows the last residual alone, which points along that edge, for a whole `size`.
    """
    here = state.here
    scales = state.scales
    search = state.search
    # A gradient that is only rounding would push `x` along any direction in which all is flat.
    noise = epsilon(here.x) * (2 * scales.slopes + problem.curvatures() * abs(here.x))
    gradient = jnp.where(abs(here.gradient) <= noise, 0, here.gradient)
    gradient = jnp.where(state.is_sliding, -state.step.residual, gradient)
    warming = jax.tree.map(
        lambda new, old: jnp.where(is_cold, 0, new / old) - 1, cooler, search.smoothing
    )
    sides = -jnp.stack([gradient, problem.drift(here, search.smoothing, warming)], 1)
    is_exact = jnp.stack([is_cold, jnp.zeros_like(is_cold)], 1)
    solutions, residuals = newton_solve(
        problem, here, scales, search.smoothing, state.damping, search.caution, sides, is_exact
    )
    has_failed = ~jnp.isfinite(solutions).all((0, 1))[None]
    direction, predictor = jnp.unstack(jnp.where(has_failed[None], 0, solutions), axis=1)
    reach = dot(scales.slopes, abs(direction))
    direction = jnp.where(
        state.is_sliding & (reach > 0), direction / reach * scales.size, direction
    )
    decrement = -dot(gradient, direction)
    return NewtonStep(direction, predictor, decrement, residuals[:, 0], search.caution, has_failed)


def _is_steady(here: SmoothedPoint, last: SmoothedPoint) -> Array:
    """Test that no plane or bound is on its way out, which a small decrement would not show."""
    is_steady = jnp.ones_like(here.value, bool)
    for new, old in zip(here.margins, last.margins, strict=True):
        is_steady &= (abs(new - old) <= _STEADY * (new + old) + resolution(new)).all((0, 1))[None]
    return is_steady


def _next_search(
    state: NewtonState,
    step: NewtonStep,
    cooler: Smoothing,
    last: SmoothedPoint,
    fall: Array,
    is_small: Array,
    is_solved: Array,
    is_warm: bool,
) -> NextSearch:
    """Heat if the smoothing is too sharp for this point, cool if it is centred, or else centre."""
    here = state.here
    scales = state.scales
    search = state.search
    schedule = search.schedule
    smoothing = search.smoothing

    distance = schedule.distance(step.decrement, scales)
    is_centred = (distance <= 1) & ~step.has_failed
    rise = _PREDICTOR_RISE * scales.units * schedule.level
    penalty = smoothing.penalty
    if isinstance(penalty, RowPenalty):
        pressure = 2 * penalty.value(here.excess)
        rise += pressure
        # What is gained by nearing the constraints, or by pressing past them, is no progress.
        fall = jnp.minimum(fall - pressure, scales.size)
        # Its forces are multipliers on the path. Off it, they count if the objective paid for them.
        is_pressed = (search.allowance == 0) & (pressure > 2 * penalty.value(last.excess))
        most = jnp.select([is_centred, is_pressed], [jnp.inf, _TOO_COLD * penalty.forces], 0)
        multipliers = jnp.minimum(abs(penalty.gradient(here.excess)), most)
        forces = jnp.maximum(jnp.maximum(scales.forces, penalty.forces), multipliers)
        scales = scales._replace(forces=forces)
    hotter = jnp.maximum(schedule.needed(scales, fall, is_warm), schedule.level)
    is_heated = hotter > _TOO_COLD * schedule.level
    if here.excess is not None:
        is_heated |= (scales.forces > _TOO_WEAK * smoothing.penalty.forces).any(0, keepdims=True)
    heat = NextSearch(
        direction=jnp.zeros_like(here.x),
        allowance=jnp.inf,
        smoothing=scales.smoothing(hotter, here.x),
        schedule=schedule.after(hotter, False),
        caution=jnp.full_like(schedule.level, _CAUTION_HEATED),
    )

    is_cooled = is_centred & ~schedule.is_cold(scales)
    rounding = 4 * epsilon(distance) * scales.total
    cool = NextSearch(
        direction=step.direction + step.predictor,
        allowance=rise + rounding,
        smoothing=cooler,
        schedule=schedule.after(schedule.cooler(scales), True),
        caution=jnp.full_like(schedule.level, _CAUTION_COOLED),
    )

    centre = NextSearch(
        direction=step.direction,
        allowance=jnp.where(step.has_failed, jnp.inf, jnp.where(is_small, rounding, 0)),
        smoothing=smoothing,
        schedule=schedule.after(schedule.level, False),
        caution=(_CAUTION_BY_DISTANCE * distance).clip(0, _MOST_CAUTION),
    )
    return choose(is_heated & ~is_solved, heat, choose(is_cooled, cool, centre))


def _next_damping(state: NewtonState, step: NewtonStep, length: Array, is_held: Array) -> Array:
    """Damp less if damping held the step back, and more if the step or the search failed."""
    eps = epsilon(length)
    less = state.damping / (_DAMPING_FACTOR * length.clip(1))
    failures = step.has_failed.astype(length.dtype) + (length == 0).astype(length.dtype)
    more = _DAMPING_FACTOR**failures * state.damping.clip(eps)
    damping = jnp.where(is_held & (state.steps > 0), less, state.damping)
    return jnp.where(failures > 0, more, damping).clip(eps**2, _MOST_DAMPING)
