"""A batch of problems in a model's own coordinates. Each problem is a column of every array."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cnfjax.calculus.passes import CoreFunction, product
from cnfjax.calculus.penalties import BoxPenalty
from cnfjax.calculus.tolerances import flatness, leak, tiny
from cnfjax.calculus.units import SmoothUnits
from cnfjax.spaces import Space

# A row's multiplier is seldom more than this many times its force.
_HOLD = 3


class Query(NamedTuple):
    """What differs between problems, shaped (d, problems); `step` is shaped (1, problems).

    `low` and `high` bound the rows of a matrix, and have a row for each. They come with a box.
    """

    start: Any = None
    cost: Any = None
    point: Any = None
    step: Any = None
    lower: Any = None
    upper: Any = None
    low: Any = None
    high: Any = None

    @property
    def limits(self) -> tuple[Array, Array]:
        """The bounds on the *heights*: the entries of `x`, and then any rows."""
        if self.low is None:
            return self.lower, self.upper
        return jnp.vstack([self.lower, self.low]), jnp.vstack([self.upper, self.high])

    def clip(self, x: Array) -> Array:
        return x if self.lower is None else x.clip(self.lower, self.upper)


class Smoothing(NamedTuple):
    """The least temperature of each unit, and the penalty for leaving any constraints."""

    temperatures: list[Array]
    penalty: BoxPenalty

    def cooled_to(self, other: "Smoothing") -> "Smoothing":
        """Take the colder of each part, and keep the forces."""
        temperatures, penalty = jax.tree.map(jnp.minimum, self, other)
        return Smoothing(temperatures, penalty._replace(forces=self.penalty.forces))


class SmoothedPoint(NamedTuple):
    """The smoothed objective and its gradient at `x`.

    Attributes:
        stages: The core's units.
        weights: The core's derivative in each unit.
        excess: See `BoxPenalty.excess`; `None` without a box.
    """

    x: Array
    value: Array
    gradient: Array
    stages: list[SmoothUnits]
    weights: list[Array]
    excess: Any

    @property
    def margins(self) -> list[Array]:
        """How far each dual variable is from the edge of its range, on a scale of 0 to 1."""
        bounds = [] if self.excess is None else [jax.nn.sigmoid(self.excess)]
        return [units.margins for units in self.stages] + bounds

    def where_raised(self, smoothing: Smoothing, numbers: list[Any]) -> list[Array]:
        """Zero the number of each unit that is at the model's own temperature, which stays."""
        parts = zip(self.stages, smoothing.temperatures, numbers, strict=True)
        return [jnp.where(units.t > least, 0 * least, number) for units, least, number in parts]


class ProblemBatch(eqx.Module):
    """Minimise `function(x) + cost . x + |x - point|^2 / (2 step)` in `[lower, upper]`.

    The norm is that of `space`, and `matrix @ x` lies in `[low, high]`. A part that is `None` is
    left out, and the two bounds go together. Steps are shaped (d, directions, problems or 1).
    """

    function: CoreFunction
    query: Query
    space: Space = eqx.field(static=True)
    matrix: Any = None

    def evaluate(self, x: Array, smoothing: Smoothing) -> SmoothedPoint:
        value, stages = self.function.smoothed(x, smoothing.temperatures)
        gradient, weights = self.function.gradient([units.slopes for units in stages], x)
        value += self.quadratic(x)
        gradient += self.quadratic_gradient(x)
        excess = None
        if self.query.lower is not None:
            excess = smoothing.penalty.excess(heights_of(self.matrix, x), *self.query.limits)
            value += smoothing.penalty.value(excess)
            gradient += spread_by(self.matrix, smoothing.penalty.gradient(excess))
        return SmoothedPoint(x, value, gradient, stages, weights, excess)

    def hessian_times(
        self, here: SmoothedPoint, smoothing: Smoothing, steps: Array, caution: Array
    ) -> Array:
        """Multiply steps by the Hessian, without the box's penalty, which is a diagonal."""
        cautions = here.where_raised(smoothing, [caution] * len(here.stages))
        changes = self.function.slope_changes(here.stages, steps, cautions=cautions)
        image = self.gradient_changes(here, changes, steps.shape[1]) + self._quadratic_times(steps)
        if self.matrix is None:
            return image
        bends = smoothing.penalty.curvature(here.excess, caution)[len(steps) :, None]
        return image + product(self.matrix.T, bends * product(self.matrix, steps))

    def gradient_changes(self, here: SmoothedPoint, changes: list[Array], count: int) -> Array:
        """Turn `count` changes of the units' slopes into changes of the gradient."""
        like = here.x[:, None].repeat(count, 1)
        return self.function.gradient_changes(here.stages, here.weights, changes, like)

    def drift(self, here: SmoothedPoint, smoothing: Smoothing, warming: Smoothing) -> Array:
        """Return the change of the gradient as the temperatures and widths rise by these shares."""
        shares = here.where_raised(smoothing, warming.temperatures)
        still = jnp.zeros_like(here.x[:, None, :1])
        changes = self.function.slope_changes(here.stages, still, warming=shares)
        drift = self.gradient_changes(here, changes, 1)[:, 0]
        if here.excess is None:
            return drift
        forces = smoothing.penalty.drift(here.excess, warming.penalty.widths)
        return drift + spread_by(self.matrix, forces)

    def duals_after(self, here: SmoothedPoint, smoothing: Smoothing, step: Array) -> list[Array]:
        """Extrapolate the units' slopes to `x + step` and zero temperature, and keep them feasible.

        Slopes that were computed there afresh would be swamped by rounding.
        """
        shares = here.where_raised(smoothing, [-1.0] * len(here.stages))
        changes = self.function.slope_changes(here.stages, step[:, None], warming=shares)
        pairs = zip(here.stages, changes, strict=True)
        return [units.feasible(units.slopes + change[:, :, 0]) for units, change in pairs]

    def multipliers_after(
        self, here: SmoothedPoint, smoothing: Smoothing, step: Array, caution: Array
    ) -> Array:
        """Extrapolate the rows' multipliers likewise. One is positive where `high` holds it."""
        penalty = smoothing.penalty
        forces = penalty.gradient(here.excess) + penalty.drift(here.excess, -1.0)
        forces += penalty.curvature(here.excess, caution) * heights_of(self.matrix, step)
        forces = forces[len(step) :]
        limits = jnp.where(forces > 0, self.query.high, self.query.low)
        return jnp.where(jnp.isfinite(limits), forces, 0)

    def sizes(self, stages: list[SmoothUnits], x: Array) -> tuple[Array, Array, list[Array]]:
        """Extend `CoreFunction.sizes` to the whole objective."""
        total, slopes, unit_sizes = self.function.sizes(stages, x)
        return *self.with_own_sizes(total, slopes, x), unit_sizes

    def with_own_sizes(self, total: Array, slopes: Array, x: Array) -> tuple[Array, Array]:
        """Add the terms that are not the model's."""
        if self.query.cost is not None:
            total += dot(abs(self.query.cost), abs(x))
            slopes += abs(self.query.cost)
        if self.query.point is not None:
            pull = self.curvatures() * abs(x - self.query.point)
            total += dot(pull, abs(x) + abs(x - self.query.point))
            slopes += pull
        return total, slopes

    def ranges(self, slopes: Array) -> Array:
        """Return the length that the query gives each entry, for a model of these typical slopes.

        It is the box's width, or the point's size plus how far a prox can move it, if that is less.
        It is infinite where there is neither, or where the entry cannot move.
        """
        _, _, point, _, lower, upper, *_ = self.query
        ranges = jnp.full_like(self.query.start, jnp.inf) if lower is None else upper - lower
        if point is not None:
            size = jnp.maximum(abs(point), abs(self.query.clip(point)))
            ranges = jnp.fmin(ranges, size + slopes / self.curvatures())
        return jnp.where(ranges > 0, ranges, jnp.inf)

    def exact(self, x: Array) -> Array:
        return self.function.exact(x) + self.quadratic(x)

    def quadratic(self, x: Array) -> Array:
        """Return the part of the objective that is not the model's."""
        return self.distance(x) + (0 if self.query.cost is None else dot(self.query.cost, x))

    def quadratic_gradient(self, x: Array) -> Array:
        return self.pull(x) + (0 if self.query.cost is None else self.query.cost)

    def distance(self, x: Array) -> Array:
        """`|x - point|^2 / (2 step)`."""
        if self.query.point is None:
            return jnp.zeros_like(x[:1])
        distances = self.space.to_coordinates((x - self.query.point).T).T
        return dot(distances / self.query.step, distances) / 2

    def pull(self, x: Array) -> Array:
        """The gradient of `distance`."""
        if self.query.point is None:
            return jnp.zeros_like(x)
        return self._quadratic_times((x - self.query.point)[:, None])[:, 0]

    def curvatures(self) -> Array:
        """The diagonal of the Hessian of `distance`."""
        if self.query.step is None:
            return jnp.zeros_like(self.query.start)
        return np.asarray(self.space.masses, self.query.start.dtype)[:, None] / self.query.step

    def _quadratic_times(self, steps: Array) -> Array:
        if self.query.step is None or self.space.is_diagonal:
            return self.curvatures()[:, None] * steps
        rows = self.space.to_partials(self.space.to_coordinates(steps.reshape(len(steps), -1).T))
        return rows.T.reshape(steps.shape) / self.query.step[None]

    def onto_bounds(self, x: Array, smoothing: Smoothing) -> tuple[Array, Array]:
        """Put each entry that is at a bound exactly on it. Return `x` and `BoxPenalty.sides`."""
        lower = self.query.lower
        upper = self.query.upper
        if lower is None:
            return x, jnp.zeros_like(x, int)
        sides = smoothing.penalty.sides(heights_of(self.matrix, x), *self.query.limits)
        own = sides[: len(x)]
        return jnp.select([own < 0, own > 0], [lower, upper], x), sides

    def greatest_descent(self, x: Array, gradient: Array, error: Array) -> Array:
        """Bound how far a plane plus `distance` can fall in the box, from their gradient at `x`."""
        lower = self.query.lower
        upper = self.query.upper
        rooms = (jnp.inf, jnp.inf) if lower is None else (x - lower, upper - x)
        curvatures = self.curvatures() if self.space.is_diagonal else jnp.zeros_like(x)

        def descent(rate: Array, room: Array | float) -> Array:
            move = jnp.minimum(rate / curvatures, room)
            return jnp.where(rate > 0, move * (rate - curvatures * move / 2), 0)

        descents = map(descent, (error + gradient, error - gradient), rooms)
        return jnp.maximum(*descents).sum(0, keepdims=True)

    def falls_forever(self, direction: Array, slopes: Array, forces: Array) -> tuple[Array, Any]:
        """Test whether the objective's slope far along a feasible direction is clearly negative.

        The second answer is whether it may be so, for a direction near this that meets the rows.
        """
        _, cost, point, _, lower, upper, low, high = self.query
        if point is not None:
            return jnp.zeros_like(direction[:1], bool), False
        if lower is not None:
            is_free = jnp.where(direction > 0, upper == jnp.inf, lower == -jnp.inf)
            direction = jnp.where(is_free, direction, 0)
        direction = direction / jnp.maximum(dot(slopes, abs(direction)), tiny(direction))
        if self.matrix is not None:
            is_noise = slopes * abs(direction) < leak(slopes)
            direction = jnp.where(is_noise, 0, direction)
        rate = self.function.recession(direction, abs(direction))
        rate += 0 if cost is None else dot(cost, direction)
        # Half, so that every slope is either flat enough to solve or steep enough to fall.
        flat = -flatness(rate) / 2
        if self.matrix is None:
            return rate < flat, False
        rises = product(self.matrix, direction)
        leaks = jnp.where(jnp.isinf(jnp.where(rises > 0, high, low)), 0, abs(rises))
        terms = product(abs(self.matrix), abs(direction)).clip(tiny(rate))
        share = (leaks / terms).max(0, keepdims=True)
        rate += _HOLD * dot(forces[len(direction) :], leaks)
        return (rate + _HOLD * share < flat) & (share <= leak(rate)), rate < 0


def heights_of(matrix: Array | None, x: Array) -> Array:
    return x if matrix is None else jnp.vstack([x, product(matrix, x)])


def spread_by(matrix: Array | None, forces: Array) -> Array:
    """The transpose of `heights_of`."""
    if matrix is None:
        return forces
    return forces[: -len(matrix)] + product(matrix.T, forces[-len(matrix) :])


def dot(a: Array, b: Array) -> Array:
    return (a * b).sum(0, keepdims=True)
