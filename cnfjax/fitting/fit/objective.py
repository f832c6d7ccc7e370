"""The data and the loss, as the compiled training loop sees them."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cnfjax.arrays import Floats
from cnfjax.data.constraints import SlopeConstraints
from cnfjax.data.samples import Samples
from cnfjax.data.standard import Standard
from cnfjax.fitting.fit.retraction import Box, flattened
from cnfjax.models import AffineMap, Core, lipschitz_bound
from cnfjax.models.architectures.smooth import MAX_COLUMNS
from cnfjax.models.lipschitz.bounds import quick_bound
from cnfjax.numerics import contract, lengths

Loss = Callable[[Array, Array], Array]

# Errors of slopes run larger than those of values, and jump at kinks.
_GRADIENT_SHARE = 0.1


class UserLoss(eqx.Module):
    """A loss in the user's units, less its value at a perfect fit, over what a constant leaves."""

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


class Objective(eqx.Module):
    """
    Attributes:
        points, values, gradients: Standardised, and padded so that like sizes compile once.
        columns: The slope of each of the user's scaled columns; none if there are too many.
        metric: `slope @ metric` has the length of the user's slope over the stated `lipschitz`.
        box: The stated bounds on single slopes.
        bound_ratio: By how much the quick Lipschitz bound is known to exceed the tight one.
    """

    points: Array
    values: Array
    gradients: Array | None
    columns: Array
    metric: Array | None
    box: Box | None
    bound_ratio: Array
    user_loss: UserLoss | None

    def bounded(self, core: Core) -> Core:
        """The core, moved into the box and then flattened until it meets `lipschitz`."""
        core = self._boxed(core)
        if self.metric is None:
            return core
        bound = quick_bound(self._measured(core)) / self.bound_ratio
        if self.box is None:
            return flattened(core, bound, 1.0)
        least_norm = self.box.least_norm
        return flattened(
            core, bound, 1.0, least_norm, lengths(contract("d,de->e", least_norm, self.metric))
        )

    def _boxed(self, core: Core) -> Core:
        return core if self.box is None else self.box.around(core)

    def bound_ratio_of(self, core: Core) -> Array:
        quick, tight = (
            bound(self._measured(self._boxed(core))) for bound in (quick_bound, lipschitz_bound)
        )
        return jnp.where(tight > 0, quick / tight, 1)

    def _measured(self, core: Core) -> Core:
        return core.precompose(AffineMap(lambda slopes: contract("nd,de->ne", slopes, self.metric)))

    def loss_slopes(self, values: Floats, residuals: Floats) -> Floats:
        """How hard the loss pulls the model up at each sample, up to a common factor."""
        if (loss := self.user_loss) is None:
            return residuals
        predicted, y = (jnp.asarray(a, self.values.dtype) for a in (values - residuals, values))
        with jax.numpy_dtype_promotion("standard"):
            slopes = jax.jit(jax.grad(lambda predicted: -loss(predicted, y).sum()))(predicted)
        return np.nan_to_num(np.asarray(slopes, np.float64), posinf=0, neginf=0)

    def losses(self, evaluate: Callable[[Array], Array], rows: Array) -> tuple[Array, Array]:
        """Each row's loss, which is about 1 for a constant model, and its squared error."""
        if self.gradients is None:
            predicted = evaluate(self.points[rows])
            misfit = jnp.zeros_like(predicted)
        else:
            predicted, pullback = jax.vjp(evaluate, self.points[rows])
            (slopes,) = pullback(jnp.ones_like(predicted))
            misfit = _GRADIENT_SHARE * jnp.square(slopes - self.gradients[rows]).sum(1)
        squares = jnp.square(predicted - self.values[rows])
        losses = squares if self.user_loss is None else self.user_loss(predicted, self.values[rows])
        return losses + misfit, squares


def objective_of(
    samples: Samples, standard: Standard, shape: SlopeConstraints, loss: Loss | None, dtype: Any
) -> Objective:
    def on_device(array: Any) -> Array:
        return jax.device_put(np.asarray(array, dtype))

    def padded(array: np.ndarray) -> Array:
        rows = len(array) if len(array) > 2**14 else 2**14
        return on_device(np.resize(array, (rows, *array.shape[1:])))

    columns = standard.decoder.T[np.ptp(samples.points, axis=0) > 0]
    columns = columns / np.maximum((standard.points[:4096] @ columns.T).std(0), 1e-300)[:, None]
    metric = box = user_loss = None
    if shape.bounded.any():
        box = jax.tree.map(on_device, Box.in_standard_coordinates(shape, standard))
    if shape.lipschitz is not None:
        metric = on_device(np.linalg.qr(standard.encoder).R.T * standard.y_scale / shape.lipschitz)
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
    return Objective(
        padded(standard.points),
        padded(standard.values),
        None if standard.gradients is None else padded(standard.gradients),
        on_device(columns if len(columns) <= MAX_COLUMNS else columns[:0]),
        metric,
        box,
        on_device(1),
        user_loss,
    )
