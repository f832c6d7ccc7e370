"""The reading and checking of `fit`'s arguments."""

from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax import Array

from cnfjax.arguments import positive_integer, positive_number
from cnfjax.data.numbers import read_numbers
from cnfjax.data.reading import Given, read_given
from cnfjax.fitting.fit.objective import Loss
from cnfjax.notices import brief
from cnfjax.spaces import L2, Euclidean, Sobolev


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
    x: Any, y: Any, gradients: Any, weights: Any, space: Any, context: Any
) -> Given:
    if y is None:
        if gradients is None:
            raise ValueError("Without y, pass gradients.")
        y = np.zeros(read_numbers("x", x).nearest.shape[:1])
    return read_given(x, y, gradients, weights, space, context)


def read_local(local: Any, given: Given, has_own_network: bool, has_values: bool) -> bool | None:
    """Return `None` if both kinds are to compete."""
    if not (local is None or isinstance(local, bool | np.bool_)):
        raise ValueError(f"local must be True, False or None, not {brief(local)}.")
    is_grid = isinstance(given.space, L2 | Sobolev)
    if local and has_own_network:
        raise ValueError(
            "local=True chooses the network: pass no strict, architecture, start or alpha."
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
