"""The data and the loss, as the compiled training loop sees them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cnfjax.arrays import Floats
from cnfjax.data.samples import Samples
from cnfjax.data.standard import Standard
from cnfjax.data.table import Table
from cnfjax.fitting.fit.folds import Shuffle
from cnfjax.fitting.fit.limits import limits_in_training
from cnfjax.fitting.fit.tails import Tails, heavy_tails
from cnfjax.models import AffineMap, Core, Params, lipschitz_bound
from cnfjax.models.architectures.base import Parameterisation
from cnfjax.models.architectures.smooth import MAX_COLUMNS
from cnfjax.models.cores.quadratic import Quadratic
from cnfjax.models.lipschitz.bounds import quick_bound
from cnfjax.models.retraction import Limits
from cnfjax.models.shape import Shape
from cnfjax.numerics import contract

Loss = Callable[[Array, Array], Array]


class UserLoss(eqx.Module):
    """`(loss(predicted, y) - loss(y, y)) / baseline`, where a constant model has a mean of 1."""

    function: Loss = eqx.field(static=True)
    offset: Array
    factor: Array
    baseline: Array

    def __call__(self, predicted: Array, values: Array) -> Array:
        predicted, values = (self.offset + self.factor * v for v in (predicted, values))
        losses = self.function(predicted, values)
        if jnp.shape(losses) not in (values.shape, ()):
            raise ValueError(f"loss must give one number a sample, not the shape {losses.shape}.")
        return (
            jnp.broadcast_to(losses - self.function(values, values), values.shape) / self.baseline
        )


class Change(NamedTuple):
    """Turns a core `f` into `x -> scale * f(x @ matrix + shift) + constant`."""

    matrix: Any
    shift: Any
    scale: Any
    constant: Any

    def __call__(self, core: Core) -> Core:
        def transpose(slopes: Array) -> Array:
            return contract("ne,de->nd", slopes, self.matrix)

        return core.precompose(AffineMap(transpose, self.shift, self.scale)).add_affine(
            None, self.constant
        )


class Objective(eqx.Module):
    """
    Attributes:
        points, values, gradients, contexts, jacobians, weights: Standardised, shuffled and padded.
        columns: The slope of each of the user's scaled columns; none if there are too many.
        limits: The stated shape.
        bound_ratio: By how much the quick Lipschitz bound is known to exceed the tight one.
        gradient_metric: If there are no values: an error of a slope, times this, has the length
            of the root mean square error in the user's `gradients`, over `y_scale`.
        fixed: A part of the model that is not trained, and that the cores here leave out.
        change: From the coordinates of the parameters, if they are not the standard ones.
    """

    points: Array
    values: Array
    gradients: Array | None
    contexts: Array | None
    jacobians: Array | None
    weights: Array
    columns: Array
    limits: Limits
    bound_ratio: Array
    user_loss: UserLoss | None
    gradient_weight: Array
    gradient_metric: Array | None
    fixed: Core | None
    tails: Tails | None
    change: Change | None = None

    @property
    def readings(self) -> int:
        """How many numbers each row gives."""
        slopes = 0 if self.gradients is None else self.gradients.shape[1]
        return slopes + (self.gradient_metric is None)

    def built(self, architecture: Parameterisation, raw: Any) -> Core:
        if self.change is None:
            return architecture.build(raw, self.columns)
        return self.change(architecture.build(raw))

    def network(self, architecture: Parameterisation, raw: Any) -> Core | Params:
        """A core of the stated shape. With contexts there is one for each, so it stays raw."""
        if self.contexts is not None:
            return Params(raw, architecture=architecture)
        return self.limits.around(self.built(architecture, raw), self.bound_ratio)

    def bound_ratio_of(self, core: Core) -> Array:
        measured = self.limits.measured(self.limits.boxed(core))
        quick = quick_bound(measured)
        tight = lipschitz_bound(measured)
        return jnp.where(tight > 0, quick / tight, 1)

    def loss_slopes(self, values: Floats, residuals: Floats) -> Floats:
        """How hard the loss pulls the model up at each sample, up to a common factor."""
        loss = self.user_loss
        if loss is None:
            return residuals
        predicted, y = (jnp.asarray(a, self.values.dtype) for a in (values - residuals, values))
        with jax.numpy_dtype_promotion("standard"):
            slopes = jax.jit(jax.grad(lambda predicted: -loss(predicted, y).sum()))(predicted)
        return np.nan_to_num(np.asarray(slopes, np.float64), posinf=0, neginf=0)

    def evaluate(self, network: Any, x: Array, contexts: Array | None) -> Array:
        if contexts is None:
            values = network.evaluate(x)
        else:
            values = self.limits.evaluate_at(network, x, contexts, self.columns)
        return values if self.fixed is None else values + self.fixed.evaluate(x)

    def batch_loss(self, network: Any, rows: Array) -> Array:
        loss = self.losses(network, rows)[0].mean()
        if self.tails is None:
            return loss
        return loss + self.tails.penalty(functools.partial(self.evaluate, network), loss)

    def losses(self, network: Any, rows: Array) -> tuple[Array, Array]:
        """Return each row's loss, which is about 1 for a constant model, and its squared error."""
        contexts = None if self.contexts is None else self.contexts[rows]
        evaluate = functools.partial(self.evaluate, network, contexts=contexts)
        if self.gradients is None:
            predicted = evaluate(self.points[rows])
            misfit = jnp.zeros_like(predicted)
        else:
            predicted, pullback = jax.vjp(evaluate, self.points[rows])
            slopes = pullback(jnp.ones_like(predicted))[0]
            if self.jacobians is not None:
                slopes = contract("nd,ndk->nk", slopes, self.jacobians[rows])
            errors = slopes - self.gradients[rows]
            misfit = jnp.square(errors).sum(1)
            if self.gradient_metric is not None:
                errors = contract("nd,de->ne", errors, self.gradient_metric)
                return misfit, jnp.square(errors).sum(1)
        squares = jnp.square(predicted - self.values[rows])
        losses = squares if self.user_loss is None else self.user_loss(predicted, self.values[rows])
        return losses + self.gradient_weight * misfit, squares


def objective_of(
    table: Table,
    standard: Standard,
    shape: Shape,
    loss: Loss | None,
    gradient_weight: float | None,
    shuffle: Shuffle,
) -> Objective:
    """With no `gradient_weight`, only the gradients count."""
    samples = table.summary
    strong_convexity = samples.stated.strong_convexity
    # Scaled data needs no more than float32. A user's loss sees the offset again.
    dtype = np.float32 if loss is None else np.dtype(jnp.result_type(float))

    def on_device(array: Any) -> Array:
        return jax.device_put(np.asarray(array, dtype))

    columns = standard.decoder.T[np.ptp(samples.points, axis=0) > 0]
    columns = columns / np.maximum((standard.points[:4096] @ columns.T).std(0), 1e-300)[:, None]
    user_loss = gradient_metric = fixed = None
    if gradient_weight is None and standard.jacobians is not None:
        count = standard.jacobians.shape[2]
        gradient_metric = on_device(np.eye(count) * standard.jacobian_unit / count**0.5)
    elif gradient_weight is None:
        factor = np.linalg.qr(samples.partials_of(standard.encoder.T).T).R.T
        gradient_metric = on_device(factor / samples.origin.size**0.5)
    if strong_convexity:
        factor = (
            np.linalg.qr(standard.decoder.T).R * (strong_convexity / (standard.y_scale or 1)) ** 0.5
        )
        fixed = Quadratic(on_device(factor), on_device(0 * factor[:, 0]))
    if loss is not None:
        units = samples.offset, samples.sign * (standard.y_scale or 1)
        unscaled = UserLoss(loss, *map(on_device, (*units, 1)))
        values = on_device(standard.values)
        baseline = np.average(unscaled(0 * values, values), weights=samples.weights)
        if not (0 < baseline < np.inf or (baseline == 0 and not standard.values.any())):
            raise ValueError(
                "loss(predicted, y) must be finite, and least where the two are equal; "
                f"but predicting the mean adds {baseline:.3g} to it."
            )
        user_loss = UserLoss(loss, *map(on_device, (*units, baseline or 1)))
    arrays = jax.device_put(_shuffled(table, shuffle, standard, dtype))
    points, values, gradients, contexts, jacobians, weights = arrays
    return Objective(
        points,
        values,
        gradients,
        contexts,
        jacobians,
        weights,
        on_device(columns if len(columns) <= MAX_COLUMNS else columns[:0]),
        jax.tree.map(on_device, limits_in_training(shape, standard)),
        on_device(1),
        user_loss,
        on_device(gradient_weight or 0),
        gradient_metric,
        fixed,
        jax.tree.map(on_device, heavy_tails(samples, standard, len(table.rows))),
    )


def _shuffled(table: Table, shuffle: Shuffle, standard: Standard, dtype: Any) -> tuple[Any, ...]:
    """The points, values, gradients, contexts, Jacobians and weights of all the samples."""

    def parts(samples: Samples) -> tuple[Any, ...]:
        block = standard if samples is table.summary else standard.at(samples)
        return *block[:3], standard.contexts(samples), block.jacobians

    places = np.empty_like(shuffle.order)
    places[shuffle.order] = np.arange(len(places))
    arrays = jax.tree.map(
        lambda a: np.zeros((shuffle.length, *a.shape[1:]), dtype), parts(table.summary)
    )
    for block in table.blocks():
        rows, places = np.split(places, [len(block.values)])
        for array, part in zip(*map(jax.tree.leaves, (arrays, parts(block))), strict=True):
            array[rows] = part
    weights = np.maximum(shuffle.weights, 1e-30).astype(dtype)
    return *arrays, np.pad(weights, (0, shuffle.length - len(weights)))
