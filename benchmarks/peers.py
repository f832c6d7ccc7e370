"""Other convex regressors. Each takes scaled training data and queries, and gives predictions.

This file imports nothing of cnfjax, so that klax can run it in an environment of its own:
`python peers.py data.npz predictions.npy`.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax

STEPS, BATCH = 6000, 128


def adam(rate):
    return optax.adam(optax.cosine_decay_schedule(rate, STEPS))


def maxout(x, y, queries, networks=4, depth=4, width=48):
    """The average of deep networks of paired maxima with input skips, each stopped early."""
    optimizer, dim, rng = adam(0.02), x.shape[1], np.random.default_rng(0)

    def draw():
        hidden = [
            {
                "skip": rng.normal(size=(2 * width, dim)) / dim**0.5 / (2 if layer else 1),
                "bias": 0.3 * rng.normal(size=(2 * width, 1)) - (0.5 if layer else 0),
                "mix": rng.normal(size=(2 * width, width if layer else 0)) - np.log(width) - 0.5,
            }
            for layer in range(depth)
        ]
        return hidden, (np.full(width, -np.log(width)), np.zeros(dim), -1.0)

    def predict(params, points):
        hidden, (mix, skip, bias) = jnp.zeros((0, len(points))), params[1]
        for layer in params[0]:
            units = jax.nn.softplus(layer["mix"]) @ hidden + layer["skip"] @ points.T
            hidden = jnp.maximum(*jnp.split(units + layer["bias"], 2))
        return jax.nn.softplus(mix) @ hidden + points @ skip + bias

    def error(params, rows):
        return jnp.square(predict(params, jnp.asarray(x)[rows]) - jnp.asarray(y)[rows]).mean()

    @jax.jit
    def train(params, state, batches, held_out):
        def step(carry, rows):
            updates, state = optimizer.update(jax.grad(error)(carry[0], rows), carry[1])
            return (optax.apply_updates(carry[0], updates), state), None

        params, state = jax.lax.scan(step, (params, state), batches)[0]
        return params, state, error(params, held_out)

    predictions = []
    for fold in range(networks):
        params, held_out = jax.tree.map(np.float32, draw()), np.arange(len(x) // 10) * 10 + fold
        state, least, rows = optimizer.init(params), np.inf, np.delete(np.arange(len(x)), held_out)
        for batches in rng.choice(rows, (STEPS // 100, 100, BATCH)):
            params, state, loss = train(params, state, batches, held_out)
            if loss < least:
                best, least = params, loss
        predictions.append(jax.jit(predict)(best, queries))
    return np.mean(predictions, 0)


def klax_network(x, y, queries):
    """klax's input-convex network, with two layers of 64 and its own trainer."""
    import klax

    network = klax.nn.FICNN(x.shape[1], "scalar", [64, 64], key=jax.random.key(0))
    options = {"batch_size": BATCH, "steps": STEPS, "optimizer": adam(0.01), "verbose": 0}
    network, _ = klax.fit(network, (x, y), make_logger=False, key=jax.random.key(1), **options)
    return np.asarray(jax.vmap(klax.finalize(network))(queries))


if __name__ == "__main__":
    np.save(sys.argv[2], klax_network(**np.load(sys.argv[1])))
