"""The function under audit, its domain, and how much of a Jensen gap its rounding explains."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from cnfjax.certify.jensen import Function
from cnfjax.certify.noise import rounding_noise
from cnfjax.models import Model
from cnfjax.numerics import lengths, magnitude
from cnfjax.spaces import Space

_ROUNDINGS = 16


class ValueStatistics(NamedTuple):
    """What the values seen so far say about the size of rounding errors.

    Attributes:
        largest: The largest finite value.
        slope: The largest slope, in units of each column's spread.
        ulp: The finest power of two in any value. It is coarse where large terms have cancelled.
    """

    largest: Array
    slope: Array
    ulp: Array

    def joined(self, values: Array, slopes: Array) -> "ValueStatistics":
        values, slopes = (jnp.nan_to_num(jnp.abs(a), posinf=0) for a in (values, slopes))
        bits = lax.bitcast_convert_type(values, f"int{8 * values.dtype.itemsize}")
        without_last_bit = lax.bitcast_convert_type(bits & (bits - 1), values.dtype)
        ulps = jnp.where(values > 0, values - without_last_bit, jnp.inf)
        return ValueStatistics(
            jnp.maximum(self.largest, values.max()),
            jnp.maximum(self.slope, slopes.max()),
            jnp.minimum(self.ulp, ulps.min()),
        )


class AuditProblem(NamedTuple):
    """
    Attributes:
        evaluate: From flat points, along any leading axes, to values that should be convex.
        evaluate_anywhere: The same, without moving them into the box around the `points`.
        points: Flat. Their convex hull is the domain.
        spreads: Each column's range, or 1 if it has none.
        reach: How far the points lie from zero, in those units.
        epsilon: The precision of the points or of the values, whichever is coarser.
        noise: How far rounding inside a callable moves its values.
        stated: The user's tolerance, if any.
        space: The space in whose norm slopes are measured.
    """

    evaluate: Callable[[Array], Array]
    evaluate_anywhere: Callable[[Array], Array]
    points: Array
    spreads: Array
    reach: Array
    epsilon: float
    noise: Array | float
    stated: Array | None
    space: Space

    def rounding(self, seen: ValueStatistics) -> Array:
        """Errors come from the size of the values, from placing a point, and from cancellation."""
        # Values with few digits may be exact, as in a staircase, so the ulp counts only so far.
        cancelled = jnp.minimum(seen.ulp / self.epsilon, jnp.maximum(16, 256 * seen.largest))
        size = seen.largest + seen.slope * self.reach + jnp.where(seen.largest > 0, cancelled, 0)
        return jnp.maximum(_ROUNDINGS * self.epsilon * size, 4 * self.noise)

    def can_trace(self, derivative: Callable[[Array], Any]) -> bool:
        """A `while_loop` or a callback can be evaluated, but has no reverse-mode derivative."""
        try:
            jax.eval_shape(derivative, self.points[:1])
        except (ValueError, TypeError, NotImplementedError):
            return False
        return True

    def tolerance(self, seen: ValueStatistics) -> Array:
        return self.rounding(seen) if self.stated is None else self.stated


def audit_problem(
    f: Function, elements: Array, sign: int, tolerance: Array | None, space: Space
) -> AuditProblem:
    element_shape = elements.shape[1:]
    points = elements.reshape(len(elements), -1)
    low = points.min(0)
    high = points.max(0)
    batched = f if isinstance(f, Model) else jax.vmap(f)
    output = jax.eval_shape(lambda x: jnp.asarray(batched(x)), elements)
    if output.size != len(elements) or jnp.iscomplexobj(output):
        raise ValueError(
            f"f must give one real number for each row of points, which is shaped "
            f"{elements.shape}, but it gives {output.dtype} values shaped {output.shape}."
        )

    def evaluate_anywhere(stops: Array) -> Array:
        values = jnp.asarray(batched(stops.reshape(math.prod(stops.shape[:-1]), *element_shape)))
        return sign * values.astype(points.dtype).reshape(stops.shape[:-1])

    def evaluate(stops: Array) -> Array:
        rows = stops.reshape(math.prod(stops.shape[:-1]), -1)
        # Rounding must not push a point out of the domain, where f may be undefined.
        rows = jnp.where(
            rows < low[None], low[None], jnp.where(rows > high[None], high[None], rows)
        )
        return evaluate_anywhere(rows).reshape(stops.shape[:-1])

    types = [t for t in (points.dtype, output.dtype) if jnp.issubdtype(t, jnp.floating)]
    spreads = magnitude((high - low)[:, None], 1)[:, 0]
    reach = lengths(jnp.where(high > low, jnp.maximum(high, -low) / spreads, 0))
    epsilon = max(float(jnp.finfo(dtype).eps) for dtype in types)
    # A model's terms are no larger than its values and slopes show.
    noise = 0.0 if isinstance(f, Model) else rounding_noise(evaluate, points)
    return AuditProblem(
        evaluate, evaluate_anywhere, points, spreads, reach, epsilon, noise, tolerance, space
    )


def midpoint_gaps(one_end: Array, middle: Array, other_end: Array) -> Array:
    """Infinite wherever a value is not finite."""
    gaps = middle - one_end / 2 - other_end / 2
    return jnp.where(jnp.isfinite(gaps), gaps, jnp.inf)


def violation_score(gaps: Array, tolerance: Array, scale: Array) -> Array:
    """A failing chord's gap; for any other, its shortfall over a scale such as its squared length.

    Ranking passing chords by their gap would favour those of no length.
    """
    shortfall = jnp.where(scale > 0, (gaps - tolerance) / scale, -jnp.inf)
    return jnp.where(gaps > tolerance, gaps, shortfall)
