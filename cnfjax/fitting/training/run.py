"""One network's training, a round at a time, keeping the state that did best on held-out rows."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from cnfjax.arrays import Floats, Indices
from cnfjax.fitting.training import evidence
from cnfjax.fitting.training.designs import Design, Given, Start
from cnfjax.fitting.training.evidence import Ridge
from cnfjax.fitting.training.objective import Objective
from cnfjax.models import Core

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


class Layout(NamedTuple):
    """Parameters live in one vector, so the optimiser is one short loop to compile and run."""

    structure: Any
    shapes: tuple[tuple[int, ...], ...]

    def tree(self, flat: Array) -> Any:
        pieces = lax.split(flat, [math.prod(shape) for shape in self.shapes])
        return self.structure.unflatten(map(jnp.reshape, pieces, self.shapes))


class Program(NamedTuple):
    """All that is fixed when the loop compiles."""

    design: Design
    layout: Layout
    optimizer: optax.GradientTransformation | None

    def core(self, flat: Array, objective: Objective) -> Core:
        return objective.bounded(self.design.core(self.layout.tree(flat), objective.columns))


class Run:
    """
    Attributes:
        core: The best so far, in standard coordinates.
        error: The root of its mean held-out loss.
        squared_error: Its mean squared held-out error, whatever the loss.
        history: For each round, the steps so far and the root mean loss in training and held out.
    """

    def __init__(
        self,
        design: Design,
        start: Any,
        caution: float,
        objective: Objective,
        split: Split,
        steps: int,
        optimizer: optax.GradientTransformation | None,
        rng: np.random.Generator,
    ) -> None:
        leaves, structure = jax.tree.flatten(start, lambda node: isinstance(node, Start))
        layout = Layout(structure, tuple(leaf.value.shape for leaf in leaves))
        self.program, self.objective = Program(design, layout, optimizer), objective
        self.split, self.steps, self.rng = split, steps, rng
        self.flat = np.concatenate([leaf.value.ravel() for leaf in leaves]).astype(
            objective.values.dtype
        )
        groups = [np.full(leaf.value.size, leaf.tuned * (i + 1)) for i, leaf in enumerate(leaves)]
        anchors = np.concatenate([leaf.anchor.ravel() for leaf in leaves])
        self.ridge = Ridge.initial(anchors, np.concatenate(groups), caution)

        weights = split.weights[split.training] / split.weights[split.training].max()
        self.thresholds = None if weights.min() == 1 else np.cumsum(weights) / weights.sum()
        readings = 1 + (0 if objective.gradients is None else objective.gradients.shape[1])
        self.observations = readings * weights.sum() ** 2 / np.square(weights).sum()
        self.state: Any = None
        self.error = self.least = math.inf
        self.best_round, self.stopped = 0, False
        self.history: list[tuple[int, float, float]] = []

    def advance(self, index: int) -> None:
        """Take round `index` of the `ROUNDS`."""
        # A thread does not inherit the precision, and optax relies on implicit promotion.
        with jax.enable_x64(self.flat.dtype == np.float64), jax.numpy_dtype_promotion("standard"):
            if index == 0:
                self.state = _initial_state(self.program, self.flat)
                self._check(-1)
            first, last = (self.steps * i // ROUNDS for i in (index, index + 1))
            if self.stopped or first == last:
                return
            training_error = self._train(last - first)
            error = self._check(index)
        self.history.append((last, training_error, error))
        overfitting = index - self.best_round >= _PATIENCE and error > 1.05 * self.error
        self.stopped = overfitting or not math.isfinite(training_error)
        if self.program.optimizer is None and not self.stopped:
            # With a loss of unit scale, a batch's squared gradient is its curvature over its size.
            curvatures = BATCH * np.asarray(self.state.nu, np.float64)
            self.ridge = self.ridge.retuned(self.flat, curvatures, self._noise, self.observations)

    @property
    def _noise(self) -> float:
        return min(max(self.error, 1e-7), 0.5)

    def _train(self, steps: int) -> float:
        dtype, total = self.flat.dtype, 0.0
        pulls = self.ridge.pulls(self._noise, self.observations)
        ridge = np.asarray(self.steps, dtype), self.ridge.anchors.astype(dtype), pulls.astype(dtype)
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
            flat, self.state, loss = _train(
                self.program, self.objective, self.flat, self.state, batches, count, ridge
            )
            self.flat, total = np.asarray(flat), total + float(loss)
        return math.sqrt(max(total, 0) / steps) if math.isfinite(total) else math.inf

    def _check(self, index: int) -> float:
        # Smooth designs learn to make the quick bound tight. Deep networks cannot.
        if isinstance(self.program.design, Given) and self.objective.metric is not None:
            leeway = _leeway(self.program, self.objective, self.flat)
            self.objective = dataclasses.replace(self.objective, leeway=leeway)
        rows = self.split.held_out
        parts = np.resize(
            rows.astype(np.int32), (-(-len(rows) // _CHECKED_PER_CALL), _CHECKED_PER_CALL)
        )
        cores, *results = zip(
            *(_check(self.program, self.objective, self.flat, p) for p in parts), strict=True
        )
        loss, squared_error = (
            np.average(
                np.nan_to_num(np.concatenate(r)[: len(rows)], nan=np.inf, posinf=np.inf),
                weights=self.split.weights[rows],
            )
            for r in results
        )
        error = math.sqrt(max(loss, 0))
        # Of nearly equal states the later is better, since it has less of the steps' noise.
        if error < _NEARLY * self.least or index < 0:
            self.core, self.best_round = jax.device_get(cores[0]), index
            self.error, self.squared_error, self.least = (
                error,
                squared_error,
                min(error, self.least),
            )
        return error


@functools.partial(jax.jit, static_argnums=0)
def _initial_state(program: Program, flat: Array) -> Any:
    if program.optimizer is None:
        return evidence.ADAM.init(flat)
    return program.optimizer.init(program.layout.tree(flat))


@functools.partial(jax.jit, static_argnums=0)
def _train(
    program: Program,
    objective: Objective,
    flat: Array,
    state: Any,
    batches: Array,
    count: int,
    ridge: tuple[Array, Array, Array],
) -> tuple[Array, Any, Array]:
    def batch_error(flat: Array, rows: Array) -> Array:
        core = program.core(flat, objective)
        losses, _ = objective.losses(lambda x: core._evaluate(x, "dense"), rows)
        # Under the root, gradients keep their size as the fit improves.
        return jnp.sqrt(jnp.maximum(losses.mean(), 0) + 1e-14)

    def step(index: Array, carry: tuple[Array, Any, Array]) -> tuple[Array, Any, Array]:
        flat, state, total = carry
        error, gradient = jax.value_and_grad(batch_error)(flat, batches[index])
        if program.optimizer is None:
            return *evidence.adam_step(flat, gradient, state, *ridge), total + error**2
        tree, gradient_tree = program.layout.tree(flat), program.layout.tree(gradient)
        updates, state = optax.with_extra_args_support(program.optimizer).update(
            gradient_tree,
            state,
            tree,
            value=error,
            grad=gradient_tree,
            value_fn=lambda tree: batch_error(ravel_pytree(tree)[0], batches[index]),
        )
        return ravel_pytree(optax.apply_updates(tree, updates))[0], state, total + error**2

    return lax.fori_loop(0, count, step, (flat, state, jnp.zeros((), flat.dtype)))


@functools.partial(jax.jit, static_argnums=0)
def _check(
    program: Program, objective: Objective, flat: Array, rows: Array
) -> tuple[Core, Array, Array]:
    core = program.core(flat, objective)
    return core, *objective.losses(lambda x: core._evaluate(x, "dense"), rows)


@functools.partial(jax.jit, static_argnums=0)
def _leeway(program: Program, objective: Objective, flat: Array) -> Array:
    return objective.leeway_of(program.design.core(program.layout.tree(flat), objective.columns))
