"""A partly convex model at one context, or at a context for each row."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from cnfjax.kernel import sharded
from cnfjax.models import inputs
from cnfjax.models.base import Model, in_one_precision
from cnfjax.numerics import in_batches
from cnfjax.spaces.base import batch_shape


def read_context(model: Model, context: Any) -> Array:
    """Flat after any batch axes, and less its origin, which goes before any rounding."""
    if (frame := model.context_frame) is None:
        raise ValueError(
            "model takes no context. One from `fit(x, y, context=c)` or "
            "`init_smooth(key, dim, context=k)` does."
        )
    values = inputs.gather("context", context, frame.columns)
    is_number = frame.element_shape == (1,) and not values.shape
    shape = (1,) if is_number else values.shape
    batch = batch_shape("context", shape, frame.element_shape, "the model's contexts are")
    if frame.origin is None or inputs.needs_rounding(values):
        origin = (
            frame.origin.reshape(()) if is_number and frame.origin is not None else frame.origin
        )
        return inputs.rounded("context", values, origin).reshape(*batch, frame.size)
    steps, origin = in_one_precision((inputs.rounded("context", values), frame.origin))
    return steps.reshape(*batch, frame.size) - jnp.broadcast_to(
        origin.ravel(), (*batch, frame.size)
    )


def at(model: Model, context: Any) -> Model:
    steps = read_context(model, context)
    if steps.size != steps.shape[-1]:
        raise ValueError(
            f"`at` takes one context, not a batch shaped {steps.shape[:-1]}. Use `jax.vmap`, or "
            "`model(x, context)`."
        )
    if not isinstance(steps, jax.core.Tracer) and np.isnan(steps).any():
        raise ValueError(f"context has a NaN in entry {np.isnan(steps).argmax()}.")
    return _at(model, steps.ravel())


@jax.jit
def _at(model: Model, context: Array) -> Model:
    model, context = in_one_precision((model, context))
    return model.given(context)


@eqx.filter_jit
def apply_given(
    model: Model, x: Array, centre: Array | None, context: Array, mesh: Mesh | None
) -> Array:
    """The model at `x + centre`. The batch axes of `x` and of the context broadcast."""
    model, x, centre, context = in_one_precision((model, x, centre, context))
    own, size = x.shape[: x.ndim - len(model.element_shape)], math.prod(model.element_shape)
    try:
        batch = jnp.broadcast_shapes(own, context.shape[:-1])
    except ValueError:
        raise ValueError(
            f"x has the batch axes {own} and context {context.shape[:-1]}. Pass one context, or "
            "one for each row."
        ) from None
    parts = (jnp.broadcast_to(a, (*batch, a.shape[-1])) for a in (x.reshape(*own, size), context))
    rows = jnp.concatenate(list(parts), -1)

    def evaluate(rows: Array, shared: tuple[Model, Array | None]) -> Array:
        model, centre = shared

        frame = model.frame

        def in_one_batch(rows: Array) -> Array:
            steps = rows[:, :size]
            if centre is not None:
                steps = steps - (frame.origin - centre).reshape(1, -1)
            return frame.from_core(model.core_values(frame.to_core(steps), rows[:, size:]))

        one_context = jnp.zeros(rows.shape[-1] - size, rows.dtype)
        made = jax.eval_shape(type(model).given, model, one_context)
        return in_batches(in_one_batch, rows, sum(leaf.size for leaf in jax.tree.leaves(made)))

    if mesh is None:
        return sharded.on_explicit_rows(evaluate, rows, (model, centre), len(batch))
    return sharded.map_rows(evaluate, mesh, rows, (model, centre), len(batch))
