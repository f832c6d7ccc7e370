"""The reading and checking of `fit`'s arguments."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax import Array

from cnfjax.arguments import finite_array, positive_integer, positive_number
from cnfjax.arrays import Floats
from cnfjax.data.numbers import read_numbers
from cnfjax.data.reading import Given, read_given
from cnfjax.fitting.fit.objective import Loss
from cnfjax.labels import require_same_rows
from cnfjax.notices import brief
from cnfjax.spaces import L2, Euclidean, Sobolev

_DAMPING = 1e-3


class Settings(NamedTuple):
    """How to train. Without `gradient_weight`, only the gradients count."""

    optimizer: optax.GradientTransformation | None
    loss: Loss | None
    steps: int | None
    batch_size: int | None
    gradient_weight: float | None

    @classmethod
    def read(
        cls, optimizer: Any, loss: Any, steps: Any, batch_size: Any, weight: Any, has_values: bool
    ) -> "Settings":
        if not (callable(loss) or (isinstance(loss, str) and loss == "squared")):
            raise ValueError(
                f'loss must be "squared" or a function of predicted and y, not {brief(loss)}.'
            )
        if callable(loss) and not has_values:
            raise ValueError("Without y, pass gradients, and no loss: that is one of values.")
        if isinstance(optimizer, optax.MultiSteps):
            optimizer = optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
        if not (optimizer is None or isinstance(optimizer, optax.GradientTransformation)):
            raise ValueError(f"optimizer must be like optax.adam(1e-2), not {brief(optimizer)}.")
        weight = positive_number("gradient_weight", weight, or_zero=True)
        return cls(
            optimizer,
            loss if callable(loss) else None,
            None if steps is None else positive_integer("steps", steps),
            None if batch_size is None else positive_integer("batch_size", batch_size),
            weight if has_values else None,
        )


def read_samples_or_gradients(
    x: Any, y: Any, gradients: Any, jacobians: Any, weights: Any, space: Any, context: Any
) -> Given:
    if y is None:
        if gradients is None:
            raise ValueError("Without y, pass gradients.")
        y = np.zeros(read_numbers("x", x).nearest.shape[:1])
    if jacobians is None:
        return read_given(x, y, gradients, weights, space, context)
    if gradients is None:
        raise ValueError("jacobians says what gradients observes; pass both.")
    require_same_rows(x=x, gradients=gradients, jacobians=jacobians)
    given = read_given(x, y, None, weights, space, context)
    count, *element = given.x.nearest.shape
    seen = finite_array("gradients", gradients)
    maps = finite_array("jacobians", jacobians)
    size = math.prod(element)
    width = math.prod(seen.shape[1:])
    shapes = [(count, *a, *b) for a in (element, [size]) for b in (seen.shape[1:], [width])]
    if (
        seen.shape[:1] != (count,)
        or not width
        or maps.shape not in shapes + [(count, size)] * (width == 1)
    ):
        raise ValueError(
            f"jacobians is shaped {maps.shape} and gradients {seen.shape}. With {count} rows of "
            f"{size} in x, they must be ({count}, {size}, k) and ({count}, k)."
        )
    return with_observations(given, maps.reshape(count, size, width), seen.reshape(count, width))


def with_observations(given: Given, jacobians: Floats, seen: Floats) -> Given:
    """Add them, and for the sake of scaling, a damped least-squares estimate of each gradient."""
    spreads = given.x.take(given.weights > 0).nearest.std(0)
    spreads[spreads == 0] = np.inf
    scaled = jacobians / spreads[:, None]
    damping = _DAMPING * np.square(scaled).sum((1, 2)).mean() or 1.0
    left, sizes, right = np.linalg.svd(scaled, full_matrices=False)
    along = (right @ seen[..., None]) * (sizes / (sizes**2 + damping))[..., None]
    estimates = read_numbers("gradients", (left @ along)[..., 0] / spreads)
    observed = read_numbers("jacobians", np.hstack([jacobians, seen[:, None]]))
    return given._replace(slopes=estimates, observed=observed)


def read_local(local: Any, given: Given, has_own_network: bool, has_values: bool) -> bool | None:
    """Return `None` if both kinds are to compete."""
    if not (local is None or isinstance(local, bool | np.bool_)):
        raise ValueError(f"local must be True, False or None, not {brief(local)}.")
    is_grid = isinstance(given.space, L2 | Sobolev)
    if local and has_own_network:
        raise ValueError(
            "local=True chooses the network: pass no strict, architecture, start, alpha or "
            "jacobians."
        )
    if local and not (is_grid or (isinstance(given.space, Euclidean) and given.x.nearest.ndim > 1)):
        raise ValueError(f"local=True needs a grid, as in space=L2(grid), not {given.space!r}.")
    # With a context, an integral cannot be made zero at the mean of x.
    may_compete = is_grid and not has_own_network and (has_values or given.context is None)
    return None if local is None and may_compete else bool(local)


def read_key(key: Array | None) -> np.random.Generator:
    try:
        words = jax.random.key_data(jax.random.key(0) if key is None else key)
    except TypeError:
        words = None
    if words is None or words.ndim != 1:
        raise ValueError(f"key must be one key like jax.random.key(0), not {brief(key)}.")
    return np.random.default_rng(np.asarray(words))
