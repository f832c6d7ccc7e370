"""A batch of problems in a model's own coordinates. Each is a column of every array."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cnfjax.calculus.box import Penalty
from cnfjax.calculus.passes import Function
from cnfjax.calculus.units import Units, resolution, tiny
from cnfjax.spaces import Space


class Query(NamedTuple):
    """What differs between problems, shaped (d, problems); `step` is shaped (1, problems)."""

    start: Any = None
    cost: Any = None
    point: Any = None
    step: Any = None
    lower: Any = None
    upper: Any = None


class Smoothing(NamedTuple):
    """The least temperature of each unit, and the penalty for leaving the box, if there is one."""

    temperatures: list[Array]
    penalty: Any

    def cooled_to(self, other: "Smoothing") -> "Smoothing":
        """With no part warmer than it is, and the same forces."""
        temperatures, penalty = jax.tree.map(jnp.minimum, self, other)
        return Smoothing(temperatures, penalty and penalty._replace(forces=self.penalty.forces))


class Evaluation(NamedTuple):
    """The smoothed objective and its gradient at a point.

    Attributes:
        stages: The core's units.
        weights: The core's derivatives in those.
        excess: As `Penalty.excess`, if there is a box.
    """

    value: Array
    gradient: Array
    stages: list[Units]
    weights: list[Array]
    excess: Any

    @property
    def margins(self) -> list[Array]:
        """How far each dual variable is from the edge of its range, on a scale of 0 to 1."""
        bounds = [] if self.excess is None else [jax.nn.sigmoid(self.excess)]
        return [units.margins for units in self.stages] + bounds


class Problem(eqx.Module):
    """Minimise `function(x) + cost . x + |x - point|^2 / (2 step)` in `[lower, upper]`.

    The norm is that of `space`. A part that is `None` is left out, and the two bounds go together.
    """

    function: Function
    query: Query
    space: Space = eqx.field(static=True)

    def evaluate(self, x: Array, smoothing: Smoothing) -> Evaluation:
        value, stages = self.function.smoothed(x, smoothing.temperatures)
        gradient, weights = self.function.gradient([units.slopes for units in stages], x)
        value += self.quadratic(x)
        if self.query.cost is not None:
            gradient += self.query.cost
        if self.query.point is not None:
            gradient += self.quadratic_times((x - self.query.point)[:, None])[:, 0]
        if (penalty := smoothing.penalty) is None:
            return Evaluation(value, gradient, stages, weights, None)
        excess = self.excess(x, penalty)
        value, gradient = value + penalty.value(excess), gradient + penalty.gradient(excess)
        return Evaluation(value, gradient, stages, weights, excess)

    def excess(self, x: Array, penalty: Penalty) -> Array:
        return penalty.excess(x, self.query.lower, self.query.upper)

    def hessian_times(
        self, here: Evaluation, smoothing: Smoothing, steps: Array, caution: Array
    ) -> Array:
        """Without the penalty's, for steps shaped (d, directions, problems or 1)."""
        cautions = _where_raised(here, smoothing, [caution] * len(here.stages))
        change = self.function.hessian_times(here.stages, here.weights, steps, cautions)
        return change + self.quadratic_times(steps)

    def drift(self, here: Evaluation, smoothing: Smoothing, warming: Smoothing) -> Array:
        """The change of the gradient as the temperatures and widths rise by these shares."""
        shares = _where_raised(here, smoothing, warming.temperatures)
        still, no_caution = jnp.zeros_like(here.gradient[:, None, :1]), [0 * s for s in shares]
        change = self.function.hessian_times(here.stages, here.weights, still, no_caution, shares)
        if smoothing.penalty is None:
            return change[:, 0]
        return change[:, 0] + smoothing.penalty.drift(here.excess, warming.penalty.widths)

    def sizes(self, stages: list[Units], x: Array) -> tuple[Array, Array, list[Array]]:
        """As `Function.sizes`, for the whole objective."""
        size, slopes, unit_sizes = self.function.sizes(stages, x)
        if (cost := self.query.cost) is not None:
            size, slopes = size + dot(abs(cost), abs(x)), slopes + abs(cost)
        if (point := self.query.point) is not None:
            pull = self.curvatures() * (abs(x - point) + resolution(x) * abs(x))
            size, slopes = size + dot(pull, abs(x) + abs(x - point)), slopes + pull
        return size, slopes, unit_sizes

    def quadratic(self, x: Array) -> Array:
        """The part of the objective that is not the model's."""
        _, cost, point, step, _, _ = self.query
        total = jnp.zeros_like(x[:1]) if cost is None else dot(cost, x)
        if point is None:
            return total
        distances = self.space.to_coordinates((x - point).T).T
        return total + dot(distances / step, distances) / 2

    def quadratic_times(self, steps: Array) -> Array:
        """Its Hessian times steps shaped (d, directions, problems or 1)."""
        if self.query.step is None:
            return jnp.zeros_like(steps)
        if self.space.is_diagonal:
            return self.curvatures()[:, None] * steps
        rows = self.space.to_partials(self.space.to_coordinates(steps.reshape(len(steps), -1).T))
        return rows.T.reshape(steps.shape) / self.query.step[None]

    def curvatures(self) -> Array:
        """The diagonal of that Hessian, if there is a point."""
        masses = (self.space.coordinate_matrix**2).sum(0)
        return np.asarray(masses, self.query.start.dtype)[:, None] / self.query.step

    def exact(self, x: Array) -> Array:
        return self.function.exact(x) + self.quadratic(x)

    def clip(self, x: Array) -> Array:
        return x if self.query.lower is None else x.clip(self.query.lower, self.query.upper)

    def falls_forever(self, direction: Array, slopes: Array) -> Array:
        """Whether the objective's slope far along a feasible direction is below its rounding."""
        _, cost, point, _, lower, upper = self.query
        if point is not None:
            return jnp.zeros_like(direction[:1], bool)
        if lower is not None:
            is_free = jnp.where(direction > 0, upper == jnp.inf, lower == -jnp.inf)
            direction = jnp.where(is_free, direction, 0)
        direction = direction / jnp.maximum(dot(slopes, abs(direction)), tiny(direction))
        rate = self.function.recession(direction, abs(direction))
        return rate + (0 if cost is None else dot(cost, direction)) < -resolution(rate)


def _where_raised(here: Evaluation, smoothing: Smoothing, numbers: list[Array]) -> list[Array]:
    """Zero for each unit that is at its own temperature, which is the model's and stays."""
    parts = zip(here.stages, smoothing.temperatures, numbers, strict=True)
    return [jnp.where(units.t > least, 0, number) for units, least, number in parts]


def dot(a: Array, b: Array) -> Array:
    return (a * b).sum(0, keepdims=True)
