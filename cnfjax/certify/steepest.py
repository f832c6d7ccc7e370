"""A lower bound on a model's Lipschitz constant, with a direction that proves it."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from cnfjax.models import Change, Model
from cnfjax.models.base import DENSE, in_one_precision, require_model
from cnfjax.numerics import lengths
from cnfjax.spaces import Euclidean

_STARTS = 128
_ROUNDS = 30


class SteepestSlope(NamedTuple):
    """
    Attributes:
        value: The model's Lipschitz constant is at least this.
        direction: An element of length 1 in the space. Far along it, from any point, the model
            rises at that rate (or falls, if concave).
    """

    value: Array
    direction: Array


def lipschitz_lower_bound(model: Model, *, key: Array | None = None) -> SteepestSlope:
    """The steepest slope that a search finds. With `lipschitz_bound` it brackets the constant.

    A convex function is steepest at infinity, where it looks like itself without its biases. On
    that function, moving a unit vector to its own gradient never lowers the value.

    Args:
        model: Any model or raw parameters.
        key: For the random starts, which join the model's own longest slopes.

    Example:
        >>> from cnfjax import MaxAffine, lipschitz_lower_bound
        >>> value, direction = lipschitz_lower_bound(MaxAffine([1.0, -2.0], [0.0, -9.0]))
        >>> round(float(value), 4), float(direction)
        (2.0, -1.0)
    """
    require_model(model)
    return _steepest(model, jax.random.key(0) if key is None else key)


@eqx.filter_jit
def _steepest(model: Model, key: Array) -> SteepestSlope:
    model, space = in_one_precision(model)[0], model._space or Euclidean()
    recession = model._core()._changed(Change(gain=0.0))
    frozen = lax.stop_gradient(recession)
    slopes, _ = frozen._planes()
    longest = slopes[lax.top_k(lengths(slopes), min(_STARTS, len(slopes)))[1]]
    starts = jax.random.normal(key, (_STARTS, slopes.shape[1]), slopes.dtype)

    def unit(vectors: Array, otherwise: Array) -> Array:
        size = lengths(vectors)[:, None]
        return jnp.where(size > 0, vectors / size, otherwise)

    def climb(_: int, directions: Array) -> Array:
        return unit(jax.grad(lambda u: frozen._evaluate(u, DENSE).sum())(directions), directions)

    first_axis = jnp.eye(1, slopes.shape[1], dtype=slopes.dtype)
    directions = lax.fori_loop(0, _ROUNDS, climb, unit(jnp.vstack([longest, starts]), first_axis))
    elements = space.from_coordinates(model._coordinates(directions))
    if space.is_singular and elements.shape == directions.shape:
        # No element has the rest of the coordinates, so the model may be flatter than its core.
        directions = space.coordinates(elements.reshape(-1, *space.element_shape))
        sizes = jnp.maximum(lengths(directions), 1e-3)[:, None]
        directions, elements = directions / sizes, elements / sizes
    values = recession._evaluate(directions, DENSE)
    best = jnp.argmax(values)
    # No rise at all can still leave the temperatures' floor in the value.
    rounding = frozen._slope_set(tight=False).rounding + float(jnp.finfo(values.dtype).tiny) ** 0.45
    value = (
        values[best] * (1 - (slopes.shape[1] + 8) * float(jnp.finfo(values.dtype).eps)) - rounding
    )
    return SteepestSlope(jnp.maximum(value, 0), elements[best].reshape(model.element_shape))
