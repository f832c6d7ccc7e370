"""One network's training, a round at a time, keeping the state that did best on held-out rows."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from cnfjax.arrays import Floats, Indices
from cnfjax.fitting.fit.evidence import Prior, Ridge
from cnfjax.fitting.fit.objective import Objective
from cnfjax.fitting.fit.program import (
    Layout,
    Program,
    assess,
    bound_ratio,
    initial_state,
    take_steps,
)
from cnfjax.models.architectures.base import Direct, Parameterisation

ROUNDS = 40
BATCH = 128
_STEPS_PER_CALL = 256
_CHECKED_PER_CALL = 512
_PATIENCE = 16
_NEARLY = 1.01


class Split(NamedTuple):
    """Rows to train on and rows to check on, and the weights of all rows."""

    training: Indices
    held_out: Indices
    weights: Floats


class Checkpoint(NamedTuple):
    """
    Attributes:
        core: In standard coordinates.
        error: The root of its mean held-out loss.
        training_error: The same on the rows that it trained on.
        squared_error: Its mean squared held-out error, whatever the loss.
    """

    core: Any
    error: float
    training_error: float
    squared_error: float


class Run:
    """
    Attributes:
        best: The checkpoint to keep.
        history: For each round, the steps so far and the root mean loss in training and held out.
    """

    def __init__(
        self,
        architecture: Parameterisation,
        start: Any,
        prior: Prior,
        objective: Objective,
        split: Split,
        steps: int,
        optimizer: optax.GradientTransformation | None,
        rng: np.random.Generator,
    ) -> None:
        leaves, structure = jax.tree.flatten(start)
        layout = Layout(structure, tuple(leaf.shape for leaf in leaves))
        self.program, self.objective = Program(architecture, layout, optimizer), objective
        self.split, self.steps, self.rng = split, steps, rng
        flat = np.concatenate([np.ravel(leaf) for leaf in leaves])
        self.flat = flat.astype(objective.values.dtype)
        self.ridge = Ridge.initial(start, prior)

        weights = split.weights[split.training] / split.weights[split.training].max()
        self.thresholds = None if weights.min() == 1 else np.cumsum(weights) / weights.sum()
        readings = 1 + (0 if objective.gradients is None else objective.gradients.shape[1])
        self.observations = readings * weights.sum() ** 2 / np.square(weights).sum()
        self.state: Any = None
        self.device = jax.default_device.value
        self.best = Checkpoint(None, math.inf, math.inf, math.inf)
        self.least, self.best_round, self.stopped = math.inf, -1, False
        self.history: list[tuple[int, float, float]] = []

    def advance(self, index: int) -> None:
        """Take round `index` of the `ROUNDS`."""
        # A thread inherits neither device nor precision, and optax relies on implicit promotion.
        with (
            jax.default_device(self.device),
            jax.enable_x64(self.flat.dtype == np.float64),
            jax.numpy_dtype_promotion("standard"),
        ):
            if index == 0:
                self.state, start = initial_state(self.program, self.flat), self._checkpoint(0)
                self.best, self.least = start._replace(training_error=start.error), start.error
            first, last = (self.steps * i // ROUNDS for i in (index, index + 1))
            if self.stopped or first == last:
                return
            now = self._checkpoint(self._train(last - first))
        self.history.append((last, now.training_error, now.error))
        # Of nearly equal states the later is better, since it has less of the steps' noise.
        if now.error < _NEARLY * self.least:
            self.best, self.best_round, self.least = now, index, min(now.error, self.least)
        overfits = now.training_error < self.best.training_error and now.error > 1.05 * self.least
        has_waited = index - self.best_round >= _PATIENCE
        self.stopped = (overfits and has_waited) or not math.isfinite(now.training_error)
        if self.program.optimizer is None and not self.stopped:
            # With a loss of unit scale, a batch's squared gradient is its curvature over its size.
            curvatures = BATCH * np.asarray(self.state.nu, np.float64)
            self.ridge = self.ridge.retuned(self.flat, curvatures, self._noise, self.observations)

    @property
    def _noise(self) -> float:
        return min(max(self.best.error, 1e-7), 0.5)

    def _train(self, steps: int) -> float:
        dtype, total = self.flat.dtype, 0.0
        decay = self.ridge.weight_decay(self._noise, self.observations)
        ridge = np.asarray(self.steps, dtype), self.ridge.means.astype(dtype), decay.astype(dtype)
        for done in range(0, steps, _STEPS_PER_CALL):
            count = min(_STEPS_PER_CALL, steps - done)
            # Drawing rows in proportion to their weights is steadier than weighing a batch.
            if self.thresholds is None:
                places = self.rng.integers(len(self.split.training), size=(count, BATCH))
            else:
                places = np.searchsorted(self.thresholds[:-1], self.rng.random((count, BATCH)))
            batches = np.resize(
                self.split.training[places].astype(np.int32), (_STEPS_PER_CALL, BATCH)
            )
            flat, self.state, loss = take_steps(
                self.program, self.objective, self.flat, self.state, batches, count, ridge
            )
            self.flat, total = np.asarray(flat), total + float(loss)
        return math.sqrt(max(total, 0) / steps) if math.isfinite(total) else math.inf

    def _checkpoint(self, training_error: float) -> Checkpoint:
        # Smooth terms learn to make the quick bound tight. Deep networks cannot.
        if isinstance(self.program.architecture, Direct) and self.objective.metric is not None:
            measured = bound_ratio(self.program, self.objective, self.flat)
            self.objective = dataclasses.replace(self.objective, bound_ratio=measured)
        rows = self.split.held_out
        calls = -(-len(rows) // _CHECKED_PER_CALL)
        parts = np.resize(rows.astype(np.int32), (calls, _CHECKED_PER_CALL))
        found = jax.device_get([assess(self.program, self.objective, self.flat, p) for p in parts])
        cores, losses, squares = zip(*found, strict=True)

        def mean(parts: Any) -> float:
            values = np.concatenate(parts, dtype=np.float64)[: len(rows)]
            if not np.isfinite(values).all():
                return math.inf
            return max(float(np.average(values, weights=self.split.weights[rows])), 0)

        return Checkpoint(cores[0], math.sqrt(mean(losses)), training_error, mean(squares))
