"""The loss of a local model on some rows, and its Gauss-Newton matrix.

The cells share so few parameters that a second-order step costs little more than a gradient.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from cnfjax.arrays import Floats, Indices
from cnfjax.batches import in_blocks
from cnfjax.fitting.fit.local.fields import Fields
from cnfjax.fitting.fit.local.parts import Network
from cnfjax.fitting.fit.marquardt import LeastSquares
from cnfjax.fitting.fit.objective import UserLoss
from cnfjax.fitting.fit.stacks import compiled
from cnfjax.numerics import contract

_CELLS_PER_CALL = 2**15
# The matrix sees so many numbers of the gradients for each parameter.
_READINGS = 3


class FieldLoss(eqx.Module):
    """
    Attributes:
        layout: Some parameters of each network.
        metric: Times the error of each partial derivative; its square is in the loss.
        has_values: Whether they count too.
    """

    networks: tuple[Network, ...]
    layout: tuple[Any, ...]
    user_loss: UserLoss | None
    metric: Array | None
    has_values: bool = eqx.field(static=True)

    def raw(self, flat: Any) -> tuple[Any, ...]:
        return ravel_pytree(self.layout)[1](flat)

    def predict(self, flat: Array, row: Fields) -> tuple[Array, Array]:
        """Return the value, and the errors of the partial derivatives."""

        def value(x: Array) -> Array:
            pairs = zip(self.networks, self.raw(flat), strict=True)
            return sum((network(raw, x, row.contexts) for network, raw in pairs), row.fixed)

        if row.partials is None:
            return value(row.x), row.x[:0]
        predicted, partials = jax.value_and_grad(value)(row.x)
        return predicted, partials - row.partials

    def of_value(self, predicted: Array, row: Fields) -> Array:
        if self.user_loss is None:
            return jnp.square(predicted - row.values) * float(self.has_values)
        return self.user_loss(predicted[None], row.values[None])[0]

    def scaled(self, errors: Array) -> Array:
        return errors if self.metric is None else self.metric * errors


class _Linear(NamedTuple):
    """A row's part of the matrix is `factor.T @ factor`."""

    factor: Array
    slope: Array


@functools.partial(jax.vmap, in_axes=(None, None, 0))
def _losses(loss: FieldLoss, flat: Array, row: Fields) -> tuple[Array, Array]:
    """Return the loss and the squared error."""
    predicted, errors = loss.predict(flat, row)
    square = jnp.square(predicted - row.values) if loss.has_values else jnp.square(errors).mean()
    return loss.of_value(predicted, row) + jnp.square(loss.scaled(errors)).sum(), square


@functools.partial(jax.vmap, in_axes=(None, None, 0, 0))
def _linearised(loss: FieldLoss, flat: Array, row: Fields, sketch: Array) -> _Linear:
    """The slope is exact. The matrix sees the gradient along the random rows of `sketch`."""

    def readings(flat: Array) -> tuple[Array, Array]:
        predicted, errors = loss.predict(flat, row)
        if row.partials is None:
            return predicted[None], predicted
        errors = loss.scaled(errors)
        along = contract("kn,n->k", sketch, errors)
        return jnp.hstack([predicted, along, jnp.square(errors).sum() / 2]), predicted

    jacobian, predicted = jax.jacrev(readings, has_aux=True)(flat)
    pull = jax.grad(loss.of_value)(predicted, row) / 2
    # For any loss but the square, this is iteratively reweighted least squares.
    residual = predicted - row.values
    root = jnp.sqrt(abs(pull) / jnp.maximum(abs(residual), 1e-6))
    factor = jacobian[: 1 + len(sketch)].at[0].multiply(root)
    slope = pull * jacobian[0]
    return _Linear(factor, slope if row.partials is None else slope + jacobian[-1])


@dataclasses.dataclass(frozen=True)
class FieldObjective:
    loss: FieldLoss
    fields: Fields
    weights: Floats

    @property
    def directions(self) -> int:
        """How many directional derivatives of each row the matrix sees."""
        if self.fields.partials is None:
            return 0
        size = sum(leaf.size for leaf in jax.tree.leaves(self.loss.layout))
        return min(-(-_READINGS * size // len(self.weights)), self.fields.x.shape[1])

    @property
    def work(self) -> int:
        """About how many cells a step goes through, for each row."""
        return self.fields.x.shape[1] * (2 * (2 + self.directions) if self.directions else 1)

    def on(self, training: Indices, held_out: Indices) -> LeastSquares:
        weights = self.weights[training]
        return LeastSquares(
            lambda flat: self.means(flat, training)[0],
            lambda flat: self.means(flat, held_out)[0],
            lambda flat: self._linearised(flat, training),
            weights.sum() ** 2 / (weights @ weights) * (1 + self.directions),
        )

    def means(self, flat: Floats, rows: Indices) -> Floats:
        """Return the mean loss, and the mean squared error."""
        flat = flat.astype(self.fields.x.dtype)
        losses = compiled(_losses, jax.default_backend() == "cpu")
        found = self._each(lambda rows: losses(self.loss, flat, self.fields.take(rows)), rows)
        means = np.average(np.array(found, float), axis=1, weights=self.weights[rows])
        return np.nan_to_num(means, nan=np.inf, posinf=np.inf).clip(0)

    def _linearised(self, flat: Floats, rows: Indices) -> tuple[Floats, Floats]:
        dtype = self.fields.x.dtype
        count = self.directions
        linearised = compiled(_linearised, jax.default_backend() == "cpu")
        rng = np.random.default_rng(0)

        def of_block(rows: Indices) -> _Linear:
            signs = rng.integers(2, size=(len(rows), count, self.fields.x.shape[1]), dtype=np.int8)
            sketch = (2 * signs - 1).astype(dtype) / dtype.type(max(count, 1) ** 0.5)
            return linearised(self.loss, flat.astype(dtype), self.fields.take(rows), sketch)

        factors, slopes = map(np.nan_to_num, self._each(of_block, rows))
        shares = self.weights[rows] / self.weights[rows].sum()
        factor = (np.sqrt(shares)[:, None, None] * factors).reshape(-1, len(flat))
        return factor.T @ factor, shares @ slopes

    def _each(self, function: Any, rows: Indices) -> Any:
        size = np.clip(_CELLS_PER_CALL // self.fields.x.shape[1], 1, 64)
        return in_blocks(function, rows, int(size))
