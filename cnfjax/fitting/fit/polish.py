"""Levenberg-Marquardt steps on a small smooth model, which go on where Adam's noise stops it."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from cnfjax.arrays import Floats, Indices
from cnfjax.batches import in_blocks
from cnfjax.data.standard import Standard
from cnfjax.fitting.fit.folds import Fold, Shuffle
from cnfjax.fitting.fit.marquardt import LeastSquares, as_vector, iterates
from cnfjax.fitting.fit.training import Checkpoint
from cnfjax.models import Core
from cnfjax.models.ranges import map_constrained
from cnfjax.numerics import contract

_WORK_ON_VALUES, _WORK_ON_GRADIENTS = 2e10, 1e11  # in products, for one model
_MIN_STEPS = 10
_MAX_STEPS = 60
_PATIENCE = 10
_LOG_RANGE = 25
_ROWS_PER_CALL = 128


@jax.enable_x64(True)
def polished(
    checkpoint: Checkpoint, standard: Standard, shuffle: Shuffle, fold: Fold
) -> Checkpoint:
    """The state on the way that does best on the held-out rows.

    It fits the gradients alone if there are any, and otherwise the values.
    """
    targets = standard.values if standard.gradients is None else standard.gradients
    logs = map_constrained(lambda _, array: np.log(np.maximum(array, 1e-10)), checkpoint.core)
    logs = jax.tree.map(np.float64, logs)
    flat = as_vector(logs)
    training = fold.training_rows()
    held_out = np.arange(fold.start, fold.end)
    count = len(training) * targets[0].size
    work = _WORK_ON_VALUES if standard.gradients is None else _WORK_ON_GRADIENTS
    steps = min(_MAX_STEPS, int(work / (count + len(flat)) / len(flat) ** 2))
    if steps < _MIN_STEPS:
        return checkpoint

    def weighted(function: Callable[..., Array], flat: Floats, rows: Indices) -> Floats:
        def at(samples: Indices) -> Array:
            jacobians = None if standard.jacobians is None else standard.jacobians[samples]
            return function(flat, logs, standard.points[samples], targets[samples], jacobians)

        roots = np.sqrt(shuffle.weights[rows] / shuffle.weights[rows].sum())
        scaled = (in_blocks(at, shuffle.order[rows], _ROWS_PER_CALL).T * roots).T
        return scaled.reshape(-1, *scaled.shape[targets.ndim :])

    def loss_on(rows: Indices) -> Callable[[Floats], float]:
        return lambda flat: float(np.square(weighted(_residuals, flat, rows)).sum())

    def linearised(flat: Floats) -> tuple[Floats, Floats]:
        residuals, jacobian = (weighted(f, flat, training) for f in (_residuals, _jacobian))
        return jacobian.T @ jacobian, jacobian.T @ residuals

    problem = LeastSquares(loss_on(training), loss_on(held_out), linearised, count)
    path = itertools.islice(iterates(problem, flat, flat, _PATIENCE), 1 + steps)
    best, training_error, least = min(path, key=lambda iterate: iterate.error)
    core = jax.device_get(_core(best, logs))
    # For gradients the squared error is in the user's units, and is taken to fall in proportion.
    gain = least / max(checkpoint.error, 1e-300)
    return Checkpoint(core, least, training_error, gain**2 * checkpoint.squared_error)


@jax.jit
def _core(flat: Any, layout: Core) -> Core:
    """`flat` holds the leaves, with logarithms for the weights and the temperatures."""
    logs = ravel_pytree(layout)[1](flat)
    return map_constrained(lambda _, array: jnp.exp(array.clip(-_LOG_RANGE, _LOG_RANGE)), logs)


@jax.jit
def _residuals(flat: Array, layout: Core, points: Array, targets: Array, jacobians: Any) -> Array:
    evaluate = _core(flat, layout).evaluate
    if targets.ndim == 1:
        return evaluate(points) - targets
    slopes = jax.grad(lambda x: evaluate(x).sum())(points)
    return (slopes if jacobians is None else contract("nd,ndk->nk", slopes, jacobians)) - targets


@jax.jit
def _jacobian(flat: Array, layout: Core, *rows: Any) -> Array:
    def one_row(flat: Array, row: Any) -> Array:
        return _residuals(flat, layout, *jax.tree.map(lambda part: part[None], row))[0]

    return jax.vmap(jax.jacrev(one_row), (None, 0))(flat, rows)
