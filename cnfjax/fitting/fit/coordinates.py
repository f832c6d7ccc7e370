"""Models, between the user's coordinates and the standard ones that networks train in."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax import Array

from cnfjax.arrays import Floats, Indices
from cnfjax.batches import in_blocks
from cnfjax.data.numbers import Numbers
from cnfjax.data.samples import Samples
from cnfjax.data.standard import Standard
from cnfjax.data.table import Table
from cnfjax.fitting.fit.limits import into_box
from cnfjax.models import AffineMap, Core, Functional, Model, Params, lipschitz_bound
from cnfjax.models.cores.quadratic import Quadratic
from cnfjax.models.frame import add
from cnfjax.models.partly_convex import PartlyConvex
from cnfjax.models.retraction import Limits, flattened
from cnfjax.models.shape import Shape

_ROWS_PER_CALL = 1024


def in_user_coordinates(
    core: Core,
    samples: Samples,
    standard: Standard,
    shape: Shape,
) -> tuple[Functional, float]:
    """The model and its Lipschitz bound."""
    change = AffineMap(lambda slopes: slopes @ standard.encoder.T, scale=standard.y_scale)
    core = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), core).precompose(change)
    while True:
        with jax.enable_x64(True):
            core = into_box(core, shape) if shape.bounded.any() else core
        model = samples.model(core)
        bound = float(lipschitz_bound(model))
        if shape.lipschitz is None or not bound > shape.lipschitz:
            return model, bound
        # Training met the bound, but rounding since then can leave it a hair over.
        toward = (
            (shape.least_norm_slope, np.linalg.norm(shape.least_norm_slope))
            if shape.bounded.any()
            else ()
        )
        with jax.enable_x64(True):
            core = flattened(core, bound, shape.lipschitz * (1 - 1e-6), *toward)


def partly_convex_model(
    networks: list[Params],
    shares: Floats,
    axes: Array,
    context: Numbers,
    samples: Samples,
    standard: Standard,
    shape: Shape,
) -> Functional:
    """`context` is as the user gave it."""
    encoder = standard.encoder
    fixed = None
    strong_convexity = samples.stated.strong_convexity
    if strong_convexity:
        encoder = encoder if samples.basis is None else samples.basis.T @ encoder
        samples = dataclasses.replace(samples, basis=None)
        fixed = Quadratic.of_curvature(strong_convexity, np.zeros(len(encoder)))
    origin = standard.context_origin.reshape(context.nearest.shape[1:])
    arrays: Any = shares, standard.y_scale, encoder, axes, origin, standard.context_factors
    arrays += (Limits.of(shape),)
    core = PartlyConvex(tuple(networks), *arrays, fixed=fixed, columns=context.columns)
    return samples.model(core)


def zero_at_mean(model: Model, table: Table) -> Model:
    if not isinstance(model, Functional):
        return model
    step = sum(block.weights @ block.centred for block in table.blocks()) / table.weights.sum()
    if isinstance(model.core, PartlyConvex):
        zero = model.frame.to_core(np.asarray(step)[None])[0]
        return dataclasses.replace(model, core=dataclasses.replace(model.core, zero=zero))
    mean = table.summary.origin + np.reshape(step, model.element_shape)
    return dataclasses.replace(model, offset=add(model.offset, -np.asarray(model(mean))))


def gradient_errors(model: Model, samples: Samples) -> Floats:
    """For each sample, the errors of the model's partial derivatives, or of what was observed."""
    centred = model
    steps = samples.elements
    if isinstance(model, Functional) and model.origin is not None:
        # The origin comes off in float64.
        centred = dataclasses.replace(model, origin=0 * np.asarray(model.origin))
        steps = samples.x.minus(np.ravel(model.origin))
    frame = model.context_frame

    def gradients(rows: Indices) -> Array:
        x = steps[rows].reshape(-1, *model.element_shape)
        context = None
        if samples.context and frame:
            context = samples.context.nearest[rows].reshape(-1, *frame.element_shape)
        return jax.grad(lambda x: centred(x, context).sum())(x).reshape(len(rows), -1)

    found = in_blocks(gradients, np.arange(len(samples.rows)), _ROWS_PER_CALL)
    if samples.observed is not None:
        seen = np.einsum("nd,ndk->nk", found, samples.observed[:, :-1])
        return np.asarray(seen - samples.observed[:, -1])
    return samples.sign * found - samples.partials
