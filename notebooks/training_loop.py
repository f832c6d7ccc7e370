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
# # A CNF in your own training loop
#
# Raw parameters are convex for every value of their leaves, so a plain optax loop needs no
# projection. We train a CNF and an ordinary MLP on the same convex data, keep every step of both,
# and audit all the steps with one `vmap`.

# %%
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

import cnfjax

STEPS = 300
rng, key = np.random.default_rng(0), jax.random.key(0)
x = jnp.asarray(rng.normal(size=(500, 3)))
y = jnp.linalg.norm(x, axis=1) + jax.nn.relu(x[:, 0] - x[:, 1])
y = (y - y.mean()) / y.std()  # the scale that `init` expects

cnf = cnfjax.init(key, 3, widths=(16, 16), planes=32)
mlp = [
    rng.normal(size=(rows + 1, units)) / rows**0.5 for rows, units in [(3, 32), (32, 32), (32, 1)]
]


def apply_mlp(layers, x):
    for index, layer in enumerate(layers):
        x = (jax.nn.relu(x) if index else x) @ layer[:-1] + layer[-1]
    return x[..., 0]


# %% [markdown]
# ## Train, keeping every step

# %%
optimizer = optax.adam(optax.cosine_decay_schedule(0.03, STEPS))


def train(apply, params):
    def step(carry, _):
        params, state = carry
        loss, gradient = jax.value_and_grad(lambda p: jnp.square(apply(p, x) - y).mean())(params)
        updates, state = optimizer.update(gradient, state, params)
        return (optax.apply_updates(params, updates), state), (params, loss)

    return jax.lax.scan(step, (params, optimizer.init(params)), length=STEPS)[1]


# %% [markdown]
# ## Audit every step
#
# The kept parameters are stacked along their first axis, which is what `vmap` takes.

# %%
figure, (errors, gaps) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
for name, apply, params in [("CNF", cnfjax.apply, cnf), ("MLP", apply_mlp, mlp)]:
    every_step, losses = train(apply, params)

    def audit(params, apply=apply):
        return cnfjax.audit(lambda point: apply(params, point), x, key=key, chords=10_000)

    audits = jax.vmap(audit)(every_step)
    print(f"{name}: RMSE {losses[-1] ** 0.5:.3f}; {audits.passed.sum()} of {STEPS} steps passed")
    errors.semilogy(losses**0.5, label=name)
    gaps.semilogy(audits.max_gap / audits.tolerance, label=name)

errors.set(title="Training RMSE", xlabel="step")
gaps.axhline(1, color="0.5", linestyle="--", label="what rounding explains")
gaps.set(title="Largest Jensen gap over the tolerance", xlabel="step")
gaps.legend()

plot = Path("build/training_loop.png")
plot.parent.mkdir(exist_ok=True)
figure.savefig(plot, dpi=120)
print(f"Saved {plot}")
