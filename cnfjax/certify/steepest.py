"""A lower bound on a model's Lipschitz constant, with a direction that proves it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cnfjax.models import Model, split
from cnfjax.models.base import require_model
from cnfjax.models.uncompiled import compiled_unless_in_numpy, recession_gradients
from cnfjax.numerics import frozen, iterate, lengths, namespace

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

    Examples:
        >>> from cnfjax import MaxAffine, lipschitz_lower_bound
        >>> value, direction = lipschitz_lower_bound(MaxAffine([1.0, -2.0], [0.0, -9.0]))
        >>> round(float(value), 4), float(direction)
        (2.0, -1.0)
    """
    require_model(model)
    return _steepest(model, key)


@compiled_unless_in_numpy
def _steepest(model: Model, key: Array | None) -> SteepestSlope:
    frame, core = split(model)
    space, fixed = frame.space, jax.tree.map(frozen, core)
    slopes, _ = fixed.planes()
    xp, dim = namespace(slopes), slopes.shape[1]
    longest = slopes[xp.argsort(-lengths(slopes))[:_STARTS]]
    starts: Any = np.random.default_rng(0).normal(size=(_STARTS, dim)).astype(slopes.dtype)
    starts = starts if key is None else jax.random.normal(key, starts.shape, slopes.dtype)

    def unit(vectors: Any, otherwise: Any) -> Array:
        size = lengths(vectors)[:, None]
        return xp.where(size > 0, vectors / size, otherwise)

    def climb(directions: Any) -> Array:
        if xp is np:
            return unit(recession_gradients(fixed, directions), directions)
        return unit(jax.grad(lambda u: fixed.recession(u).sum())(directions), directions)

    first_axis = xp.eye(1, dim, dtype=slopes.dtype)
    directions = iterate(climb, unit(xp.vstack([longest, starts]), first_axis), _ROUNDS)
    elements = xp.asarray(space.from_coordinates(frame.without_basis(directions)))
    if space.is_singular and elements.shape == directions.shape:
        # No element has the rest of the coordinates, so the model may be flatter than its core.
        directions = xp.asarray(space.coordinates(elements.reshape(-1, *space.element_shape)))
        sizes = xp.maximum(lengths(directions), 1e-3)[:, None]
        directions, elements = directions / sizes, elements / sizes
    values = core.recession(directions)
    best, rounding = xp.argmax(values), fixed.slope_set(tight=False).rounding
    value = values[best] * (1 - (dim + 8) * float(jnp.finfo(values.dtype).eps)) - rounding
    direction = elements[best].reshape(model.element_shape).astype(slopes.dtype)
    return SteepestSlope(xp.maximum(value, 0).astype(slopes.dtype), direction)
