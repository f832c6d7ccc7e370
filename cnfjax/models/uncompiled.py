"""Sums of smooth terms in NumPy. Each fit makes one of a new size, which JAX would compile for."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import numpy as np

from cnfjax.models.base import Model, in_one_precision
from cnfjax.models.cores.logsumexp import LogSumExp
from cnfjax.models.cores.quadratic import Quadratic
from cnfjax.models.cores.smooth_norm import SmoothNorm
from cnfjax.models.cores.sum import Sum
from cnfjax.models.functional import Functional
from cnfjax.models.lipschitz.bounds import MAX_AXES
from cnfjax.models.values import Recession

Result = TypeVar("Result")

# Products of larger numbers could overflow, and NumPy's factorisations then raise errors.
_LARGEST = 1e12


def runs_in_numpy(model: Model) -> bool:
    core, leaves = model.core if isinstance(model, Functional) else model, jax.tree.leaves(model)
    return (
        isinstance(core, Sum)
        and all(isinstance(term, LogSumExp | SmoothNorm | Quadratic) for term in core.terms)
        and all(isinstance(leaf, jax.Array) for leaf in leaves)
        and not any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)
        and {leaf.dtype for leaf in leaves} == {jax.dtypes.canonicalize_dtype(float)}
        and len(core.slope) <= MAX_AXES
        and all(np.abs(leaf).max() < _LARGEST for leaf in jax.tree.leaves(jax.device_get(core)))
    )


def compiled_unless_in_numpy(function: Callable[..., Result]) -> Callable[..., Result]:
    """For a function of a model, written for both namespaces. Any option that is set needs JAX."""

    @eqx.filter_jit
    @functools.wraps(function)
    def compiled(model: Model, *options: Any) -> Result:
        return function(in_one_precision(model), *options)

    def call(model: Model, *options: Any) -> Result:
        if any(option is not None for option in options) or not runs_in_numpy(model):
            return compiled(model, *options)
        with np.errstate(all="ignore"), jax.ensure_compile_time_eval():
            return jax.device_put(function(jax.device_get(model), *options))

    return call


def recession_gradients(core: Any, directions: np.ndarray) -> np.ndarray:
    """What `jax.grad` would give for `core.recession`."""
    rates, pullback = core.lower(_WithPullbacks(), (directions.T, lambda cotangents: cotangents))
    return pullback(np.ones_like(rates)).T


class _WithPullbacks(Recession):
    """Each vector comes with the map from its cotangents to those of the input."""

    def affine(self, matrix: Any, constants: Any, h: Any) -> Any:
        return matrix @ h[0], lambda cotangents: h[1](matrix.T @ cotangents)

    def add(self, a: Any, b: Any) -> Any:
        return a[0] + b[0], lambda cotangents: a[1](cotangents) + b[1](cotangents)

    def logsumexp(self, h: Any, temperatures: Any, weights: Any) -> Any:
        runs = h[0].reshape(len(weights), -1, h[0].shape[1])
        return _weighted(h, weights, runs == runs.max(1, keepdims=True), order=1)

    def smooth_norm(self, h: Any, temperatures: Any, weights: Any) -> Any:
        return _weighted(h, weights, h[0].reshape(len(weights), -1, h[0].shape[1]), order=2)

    def sum_squares(self, h: Any) -> Any:
        return super().sum_squares(h[0]), lambda _: 0


def _weighted(h: Any, weights: np.ndarray, slopes: np.ndarray, order: int) -> Any:
    """Each term's gradient is its `slopes` at a norm of 1. Its rate follows by homogeneity."""
    sizes = np.linalg.norm(slopes.astype(np.float64), order, axis=1, keepdims=True)
    slopes = weights[:, None, None] * slopes / np.where(sizes > 0, sizes, 1)
    slopes = slopes.reshape(h[0].shape).astype(weights.dtype)
    return (slopes * h[0]).sum(0, keepdims=True), lambda cotangents: h[1](slopes * cotangents)
