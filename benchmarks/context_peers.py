"""Other partly convex regressors, on scaled data.

This file imports nothing of cnfjax, so that lpcf can run it in an environment of its own:
`python context_peers.py data.npz predictions.npy`.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np


def picnn(x, c, y, queries, contexts, width=48, steps=8000):
    """The average of two partially input-convex networks (Amos, Xu and Kolter), of two layers."""
    import optax

    rng, optimizer = np.random.default_rng(0), optax.adam(optax.cosine_decay_schedule(0.01, steps))

    def layer(free, convex, units):
        def dense(inputs, outputs):
            return rng.normal(size=(inputs + 1, outputs)) / (inputs + 1) ** 0.5

        shapes = {"next": width, "gate": convex, "scale": x.shape[1], "shift": units}
        mix = rng.normal(size=(convex, units)) - np.log(convex + 1)
        return {k: dense(free, n) for k, n in shapes.items()}, mix, dense(x.shape[1] - 1, units)

    def predict(layers, x, u):
        z = x[:, :0]
        for heads, mix, skip in layers:
            made = {name: u @ matrix[:-1] + matrix[-1] for name, matrix in heads.items()}
            total = (z * jax.nn.softplus(made["gate"])) @ jax.nn.softplus(mix) + made["shift"]
            total += (x * (1 + made["scale"])) @ skip
            z, u = jax.nn.softplus(total), jax.nn.silu(made["next"])
        return total[:, 0]

    def step(carry, batch):
        gradient = jax.grad(lambda p: jnp.square(predict(p, *batch[:2]) - batch[2]).mean())(
            carry[0]
        )
        updates, state = optimizer.update(gradient, carry[1])
        return (optax.apply_updates(carry[0], updates), state), None

    predictions = []
    for _ in range(2):
        sizes = (c.shape[1], 0, width), (width, width, width), (width, width, 1)
        layers = jax.tree.map(np.float32, [layer(*size) for size in sizes])
        rows = rng.integers(len(x), size=(steps, 128))
        start = layers, optimizer.init(layers)
        layers = jax.lax.scan(step, start, (x[rows], c[rows], y[rows]))[0][0]
        predictions.append(predict(layers, queries, contexts))
    return np.mean(predictions, 0)


def lpcf(x, c, y, queries, contexts):
    """With its quadratic term, one start, and otherwise its defaults."""
    from lpcf.pcf import PCF

    model = PCF(activation="logistic", quadratic=True)
    model.fit(y[:, None], x, c, seeds=[0], cores=1)
    return np.ravel(model.predict(queries, contexts))


if __name__ == "__main__":
    np.save(sys.argv[2], lpcf(**np.load(sys.argv[1])))
