# ---
# jupyter:
#   jupytext:
#     text_representation:
#       extension: .py
#       format_name: percent
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Optimal transport from unpaired samples
#
# The map that moves a distribution $P$ to $Q$ at the least mean squared distance is the gradient of
# a convex potential $f$ (Brenier). That potential minimises $E_P f(x) + E_Q f^*(y)$, where $f^*$ is
# its conjugate. So an input-convex network and `conjugate` are all that training needs, and the
# same call gives the inverse map.

# %%
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from scipy.special import erf

import cnfjax

# For each dimension: the steps and the batch, the learning rate, and the terms of the network.
SETTINGS = {
    2: ((1500, 512), 0.015, {"hinges": 8, "logsumexps": 8}),
    16: ((1000, 256), 0.03, {"hinges": 64, "logsumexps": 0}),
}


def true_map(dim):
    """The gradient of a convex function, and so the optimal map from N(0, I) to its image."""
    rng = np.random.default_rng(0)
    turn = np.linalg.qr(rng.normal(size=(dim, dim)))[0]
    scale, shift = rng.uniform(0.2, 0.6, dim), rng.uniform(-0.7, 0.7, dim)

    def push(x):
        u = x @ turn.T
        bent = scale * u + 0.8 * erf(2 * (u - shift))
        return bent @ turn + 0.05 * np.square(x).mean(-1, keepdims=True) * x

    return push


# %% [markdown]
# ## Train
#
# Strong convexity keeps the conjugate finite for every `y`. Its derivative in the parameters is
# implicit, so `jax.grad` does not go through the solver's steps.


# %%
def loss(params, x, y):
    return params(x).mean() + cnfjax.conjugate(params, y, start=y).value.mean()


def train(sources, targets, rate, terms):
    key, (steps, _, dim) = jax.random.key(0), sources.shape
    params = cnfjax.init_smooth(key, dim, strong_convexity=0.05, norms=0, planes=0, **terms)
    optimizer = optax.adam(optax.warmup_cosine_decay_schedule(0, rate, steps // 20, steps), b2=0.99)

    def step(carry, batch):
        params, state = carry
        updates, state = optimizer.update(jax.grad(loss)(params, *batch), state)
        return (optax.apply_updates(params, updates), state), None

    return jax.lax.scan(step, (params, optimizer.init(params)), (sources, targets))[0][0]


# %% [markdown]
# ## Check the map and its inverse
#
# The unexplained variance (L2-UVP) is the mean squared error of the map over the variance of $Q$.

# %%
figure, axes = plt.subplots(1, 2, figsize=(9, 4), layout="constrained")
for (dim, (shape, rate, terms)), panel in zip(SETTINGS.items(), axes, strict=True):
    rng, push = np.random.default_rng(1), true_map(dim)
    sources, others = rng.normal(size=(2, *shape, dim))
    params = train(jnp.asarray(sources), jnp.asarray(push(others)), rate, terms)

    x = rng.standard_normal((4000, dim), np.float32)
    mapped = jax.vmap(jax.grad(params))(x)
    unexplained = np.square(mapped - push(x)).sum(1).mean() / push(x).var(0).sum()
    round_trip = abs(cnfjax.conjugate(params, mapped).x - x).max()
    print(f"d = {dim}: L2-UVP {unexplained:.3%}, round trip within {round_trip:.1e}")
    assert unexplained <= 0.0015
    assert round_trip <= 1e-4
    panel.scatter(*push(rng.normal(size=x.shape))[:, :2].T, s=2, label="samples of Q")
    panel.scatter(*mapped[:, :2].T, s=2, label="P, mapped")
    panel.set(title=f"d = {dim}", xlabel="first entry", ylabel="second entry")
axes[0].legend(markerscale=4)

plot = Path("build/transport.png")
plot.parent.mkdir(exist_ok=True)
figure.savefig(plot, dpi=120)
print(f"Saved {plot}")
