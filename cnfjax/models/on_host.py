"""A model in NumPy and float64, for conversion and export."""

import jax
import jax.numpy as jnp
import numpy as np

from cnfjax.models.base import Model, split
from cnfjax.models.core import Core
from cnfjax.models.frame import Frame


def split_on_host(model: Model) -> tuple[Frame, Core]:
    """The frame has an origin and an offset, if only of zero."""
    with jax.enable_x64(True):
        frame, core = split(jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), model))
    return frame._replace(
        origin=np.zeros(frame.element_shape) if frame.origin is None else np.asarray(frame.origin),
        offset=0.0 if frame.offset is None else float(frame.offset),
    ), jax.device_get(core)


def precision_of(model: Model) -> np.dtype:
    with jax.numpy_dtype_promotion("standard"):
        return np.dtype(jnp.promote_types(jnp.result_type(*jax.tree.leaves(model), float), "f4"))
