"""A plain optax loop, shared by the benchmarks that train a CNF themselves."""

import functools

import jax
import jax.numpy as jnp
import optax


def squared_error(params, x, y):
    return jnp.square(params(x) - y).mean()


@functools.partial(jax.jit, static_argnums=0)
def train(optimizer, params, x, y, batches):
    def step(carry, rows):
        gradient = jax.grad(squared_error)(carry[0], x[rows], y[rows])
        updates, state = optimizer.update(gradient, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    return jax.lax.scan(step, (params, optimizer.init(params)), batches)[0][0]
