"""From the points that users pass to a model, to an array in JAX's precision."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cnfjax.arguments import in_column_order, integer_remainders, real_array
from cnfjax.arrays import Floats
from cnfjax.kernel import as_floats
from cnfjax.models.frame import Frame


def read_points(name: str, points: Any, columns: tuple[str, ...] | None = None) -> Array:
    """Whatever the drivers take as `x`, or a JAX array, which may be traced."""
    return rounded(name, gather(name, points, columns))


def read_element(name: str, value: Any, frame: Frame) -> Array:
    """One element, or one number for each of its entries."""
    point = read_points(name, value, frame.columns)
    if point.shape not in ((), frame.element_shape):
        raise ValueError(
            f"{name} is shaped {point.shape}, but the model takes elements shaped "
            f"{frame.element_shape}."
        )
    return jnp.broadcast_to(point, frame.element_shape)


def gather(name: str, points: Any, columns: tuple[str, ...] | None) -> Any:
    """Something with a shape, in the order of `columns`, with no number rounded yet."""
    if isinstance(points, Array) or type(points) is np.ndarray:
        return points
    if isinstance(points, np.ma.MaskedArray):
        return np.where(points.mask, np.nan, points.data)
    leaves = jax.tree.leaves(points)
    if any(isinstance(leaf, Array) or hasattr(leaf, "__jax_array__") for leaf in leaves):
        return jnp.asarray(points)
    points = in_column_order(name, points, columns)
    if hasattr(points, "shape"):
        return points
    values = real_array(name, points)
    return np.array(points, object) if integer_remainders(points, values).any() else values


def needs_rounding(points: Any) -> bool:
    """Whether JAX's floating-point types may be too short for these numbers."""
    if isinstance(points, Array):
        return jnp.issubdtype(points.dtype, jnp.integer)
    return not _holds_floats(points) or points.itemsize > jnp.result_type(float).itemsize


def _holds_floats(points: Any) -> bool:
    is_array = isinstance(points, np.ndarray | np.generic)
    return is_array and jnp.issubdtype(points.dtype, jnp.floating)


def rounded(name: str, points: Any, origin: Any = None) -> Array:
    """`points - origin`, rounded after the subtraction, so that no offset costs digits.

    An origin is for points that need rounding.
    """
    if origin is None and (isinstance(points, Array) or not needs_rounding(points)):
        return as_floats(**{name: points})[0]
    dtype = jnp.result_type(float)
    if isinstance(points, Array):
        # Without its last 11 bits, an integer is exact as a float of its own size.
        low = points % 2**11 if points.itemsize >= 4 else jnp.zeros_like(points)
        high, low = as_floats(high=points - low, low=low)
    elif isinstance(origin, jax.core.Tracer):
        near = difference(name, points, None).astype(dtype)
        high, low = jnp.asarray(near), jnp.asarray(difference(name, points, near), dtype)
    else:
        return jnp.asarray(np.asarray(difference(name, points, origin), dtype))
    high = high - jnp.broadcast_to(jnp.asarray(origin, high.dtype), high.shape)
    # XLA would otherwise add the constants first.
    return jax.lax.optimization_barrier(high) + low


def difference(name: str, points: Any, origin: Any) -> Floats:
    """The same on the host, in float64."""
    nearest = points if _holds_floats(points) else real_array(name, points)
    steps = nearest if origin is None else nearest - np.asarray(origin, np.float64)
    return steps if nearest is points else steps + integer_remainders(points, nearest)
