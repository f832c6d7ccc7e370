"""The compiled parts of training."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from cnfjax.fitting.fit import evidence
from cnfjax.fitting.fit.objective import Objective
from cnfjax.models import Core
from cnfjax.models.architectures.base import Parameterisation


class Layout(NamedTuple):
    """Parameters live in one vector, so the optimiser is one short loop to compile and run."""

    structure: Any
    shapes: tuple[tuple[int, ...], ...]

    def tree(self, flat: Array) -> Any:
        pieces = lax.split(flat, [math.prod(shape) for shape in self.shapes])
        return self.structure.unflatten(map(jnp.reshape, pieces, self.shapes))


class Program(NamedTuple):
    """All that is fixed when the loop compiles."""

    architecture: Parameterisation
    layout: Layout
    optimizer: optax.GradientTransformation | None

    def core(self, flat: Array, objective: Objective) -> Core:
        return objective.bounded(self.architecture.build(self.layout.tree(flat), objective.columns))


@functools.partial(jax.jit, static_argnums=0)
def initial_state(program: Program, flat: Array) -> Any:
    if program.optimizer is None:
        return evidence.ADAM.init(flat)
    return program.optimizer.init(program.layout.tree(flat))


@functools.partial(jax.jit, static_argnums=0)
def take_steps(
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
        losses, _ = objective.losses(core.evaluate, rows)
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
def assess(
    program: Program, objective: Objective, flat: Array, rows: Array
) -> tuple[Core, Array, Array]:
    core = program.core(flat, objective)
    return core, *objective.losses(core.evaluate, rows)


@functools.partial(jax.jit, static_argnums=0)
def bound_ratio(program: Program, objective: Objective, flat: Array) -> Array:
    return objective.bound_ratio_of(
        program.architecture.build(program.layout.tree(flat), objective.columns)
    )
