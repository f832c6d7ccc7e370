"""A lower bound on a model's Lipschitz constant, with a direction that proves it."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from cnfjax.models import Model, split
from cnfjax.models.base import in_one_precision, require_model
from cnfjax.numerics import lengths

_STARTS = 128
_ROUNDS = 30


class SteepestSlope(NamedTuple):
    """What `lipschitz_lower_bound` returns.

    Attributes:
        value: The model's Lipschitz constant is at least this.
        direction: An element of length 1 in the space. Far along it, from any point, the model
            rises at that rate (or falls, if concave).
    """

    value: Array
    direction: Array


def lipschitz_lower_bound(model: Model, *, key: Array | None = None) -> SteepestSlope:
    """The steepest slope that a search finds. With `lipschitz_bound` it brackets the constant.

    A convex function is steepest at infinity, where its recession function `lim f(s u) / s`
    gives the rate. Moving a unit vector to the gradient of that never lowers the rate.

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
    frame, core = split(in_one_precision(model))
    space, frozen = frame.space, lax.stop_gradient(core)
    slopes, _ = frozen.planes()
    longest = slopes[lax.top_k(lengths(slopes), min(_STARTS, len(slopes)))[1]]
    starts = jax.random.normal(key, (_STARTS, slopes.shape[1]), slopes.dtype)

    def unit(vectors: Array, otherwise: Array) -> Array:
        size = lengths(vectors)[:, None]
        return jnp.where(size > 0, vectors / size, otherwise)

    def climb(_: int, directions: Array) -> Array:
        return unit(jax.grad(lambda u: frozen.recession(u).sum())(directions), directions)

    first_axis = jnp.eye(1, slopes.shape[1], dtype=slopes.dtype)
    directions = lax.fori_loop(0, _ROUNDS, climb, unit(jnp.vstack([longest, starts]), first_axis))
    elements = space.from_coordinates(frame.without_basis(directions))
    if space.is_singular and elements.shape == directions.shape:
        # No element has the rest of the coordinates, so the model may be flatter than its core.
        directions = space.coordinates(elements.reshape(-1, *space.element_shape))
        sizes = jnp.maximum(lengths(directions), 1e-3)[:, None]
        directions, elements = directions / sizes, elements / sizes
    values = core.recession(directions)
    best = jnp.argmax(values)
    rounding = frozen.slope_set(tight=False).rounding
    value = (
        values[best] * (1 - (slopes.shape[1] + 8) * float(jnp.finfo(values.dtype).eps)) - rounding
    )
    return SteepestSlope(jnp.maximum(value, 0), elements[best].reshape(model.element_shape))
