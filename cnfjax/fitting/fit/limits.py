"""The shape that a user states, in the coordinates of a network or of the finished model."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cnfjax.arrays import Floats
from cnfjax.data.constraints import SlopeConstraints
from cnfjax.data.standard import Standard
from cnfjax.models import AffineMap, Core
from cnfjax.models.retraction import Box, Limits, fitted_ranges
from cnfjax.spaces import Euclidean

# How many roundings of its terms the finished model's slopes stay inside their bounds.
_MARGIN = 16
# In place of infinity, which a file cannot hold and a derivative would turn to NaN.
_UNBOUNDED = 1e30


def limits_in_training(shape: SlopeConstraints, standard: Standard) -> Limits:
    box = metric = None
    if shape.bounded.any():
        box = _box(shape, standard.encoder, standard.decoder, standard.y_scale or 1)
    if shape.lipschitz is not None:
        metric = np.linalg.qr(standard.encoder).R.T * standard.y_scale / shape.lipschitz
    return Limits(box, metric)


def limits_of_model(shape: SlopeConstraints) -> Limits:
    box: Any = None
    if shape.bounded.any():
        identity = np.eye(len(shape.low))
        box = _box(shape, identity, identity, 1)
    metric: Any = shape.lipschitz and np.array(1 / shape.lipschitz)
    return Limits(box, metric)


def _box(shape: SlopeConstraints, encoder: Floats, decoder: Floats, y_scale: float) -> Box:
    entries = shape.bounded
    to_entries = shape.space.to_partials(encoder.T)[:, entries]
    sizes, units = np.linalg.norm(to_entries, axis=0), np.zeros((entries.sum(), len(entries)))
    units[:, entries] = np.diag(sizes)
    arrays: Any = (
        (shape.low[entries] / y_scale / sizes).clip(-_UNBOUNDED),
        (shape.high[entries] / y_scale / sizes).clip(None, _UNBOUNDED),
        to_entries / sizes,
        shape.space.riesz_map(units) @ decoder.T,
        decoder @ shape.least_norm_slope / y_scale,
    )
    return Box(*arrays)


@jax.jit(static_argnums=3)
def _into_box(core: Core, low: Array, high: Array, epsilon: float) -> Core:
    least, greatest = core.slope_range()
    margin = jnp.minimum(_MARGIN * epsilon * (jnp.abs(least) + jnp.abs(greatest)), (high - low) / 2)
    stretches, shifts = fitted_ranges(least, greatest, low + margin, high - margin)
    return core.precompose(AffineMap(lambda slopes: slopes * stretches[None])).add_affine(shifts)


def into_box(core: Core, shape: SlopeConstraints, dtype: np.dtype) -> Core:
    """In the coordinates of the space, with room for rounding to `dtype`."""

    def changed(core: Core, slopes: Any) -> Core:
        return core.precompose(AffineMap(lambda rows: slopes(np.asarray(rows))))

    if not isinstance(shape.space, Euclidean):
        shape = shape.narrowed(np.abs(core.slope_range()).sum(0), dtype)
    core = _into_box(
        changed(core, shape.space.to_partials), shape.low, shape.high, float(np.finfo(dtype).eps)
    )
    return changed(core, shape.space.riesz_map)
