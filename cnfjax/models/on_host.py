"""A model in NumPy and float64, for evaluation, conversion and export."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from cnfjax.models.base import Core, Model
from cnfjax.models.frame import Frame
from cnfjax.numerics import in_one_precision
from cnfjax.precision import in_float64, is_on_host, run_in_float64, unseen

# With more numbers than this, splitting a model is little of the work of one row.
_SMALL_MODEL = 2**17


class _Remembered(NamedTuple):
    leaves: list[Any]
    contents: list[bytes]
    split: tuple[Frame, Core]


_REMEMBERED: weakref.WeakKeyDictionary[Model, _Remembered] = weakref.WeakKeyDictionary()


def remembered_split(model: Model) -> tuple[Frame, Core] | None:
    """`split_on_host` of a small model in NumPy, kept while none of its arrays is written to."""
    known = _REMEMBERED.get(model)
    if known is None or known.contents != [leaf.tobytes() for leaf in known.leaves]:
        leaves = jax.tree.leaves(model)
        is_numpy = all(isinstance(leaf, np.ndarray | np.generic) for leaf in leaves)
        if not is_numpy or sum(leaf.size for leaf in leaves) > _SMALL_MODEL:
            return None
        known = _Remembered(leaves, [leaf.tobytes() for leaf in leaves], split_on_host(model))
        _REMEMBERED[model] = known
    return known.split


def split_on_host(model: Model) -> tuple[Frame, Core]:
    """Split any model in float64. The frame has an origin and an offset, if only of zero."""
    model = unseen(in_float64(model))
    # Raw parameters build their core in JAX.
    with jax.enable_x64(True), jax.core.eval_context():
        frame = model.frame
        core = in_float64(model.convex_core)
    origin = np.zeros(frame.element_shape) if frame.origin is None else np.asarray(frame.origin)
    offset = 0.0 if frame.offset is None else float(frame.offset)
    return frame._replace(origin=origin, offset=offset), core


def in_numpy_or_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Turn a function of a frame and a core, written for both array libraries, into one of a model.

    It runs in NumPy if no JAX array takes part, and under `jit` otherwise.
    """

    @eqx.filter_jit
    def compiled(model: Model, *options: Any) -> Any:
        model = in_one_precision(model)
        return function(model.frame, model.convex_core, *options)

    def call(model: Model, *options: Any) -> Any:
        if not is_on_host((model, options)):
            return compiled(model, *options)
        # NumPy's factorisations raise an error for what JAX's answer with NaN.
        with np.errstate(all="ignore"), contextlib.suppress(np.linalg.LinAlgError):
            return function(*split_on_host(model), *options)
        return run_in_float64(compiled, in_float64(model), *options)

    return call


def precision_of(model: Model) -> np.dtype:
    """Return the type in which JAX would evaluate the model."""
    with jax.numpy_dtype_promotion("standard"):
        return np.dtype(jnp.promote_types(jnp.result_type(*jax.tree.leaves(model), float), "f4"))
