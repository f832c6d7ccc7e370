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
# # A regulariser, learned through its prox
#
# A denoiser `prox(f, noisy)` solves a convex problem, so it is unique and never moves two inputs
# farther apart. We learn the regulariser `f` from pairs of clean and noisy signals, by
# differentiating the solution, and compare it with total variation at its best weight.

# %%
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax

import cnfjax

DIM, STEPS, BATCH = 8, 400, 64
rng = np.random.default_rng(0)


def draw(*shape):
    """Signals that jump now and then, mostly upwards; and the same with noise."""
    jumps = (rng.random((*shape, DIM)) < 0.25) * rng.normal(1.2, 0.7, (*shape, DIM))
    clean = jumps.cumsum(-1) - 1.35
    return np.float32(clean), np.float32(clean + 0.5 * rng.normal(size=clean.shape))


def error(model, clean, noisy, step=1.0):
    return ((cnfjax.prox(model, noisy, step).x - clean) ** 2).mean()


# %% [markdown]
# ## Train

# %%
params = cnfjax.init_smooth(jax.random.key(0), DIM)
optimizer = optax.adam(optax.cosine_decay_schedule(0.02, STEPS))


def step(carry, batch):
    params, state = carry
    updates, state = optimizer.update(jax.grad(error)(params, *batch), state)
    return (optax.apply_updates(params, updates), state), None


(params, _), _ = jax.lax.scan(step, (params, optimizer.init(params)), draw(STEPS, BATCH))

# %% [markdown]
# ## Compare with total variation
#
# That is the sum of the absolute differences: a maximum over all their signs. Weights to try go on
# a batch axis of `step`.

# %%
differences = np.diff(np.eye(DIM), axis=0)
signs = np.array(np.meshgrid(*[[-1, 1]] * (DIM - 1))).reshape(DIM - 1, -1).T
variation = cnfjax.MaxAffine(signs @ differences, np.zeros(len(signs)))

clean, noisy = draw(1000)
weights = np.linspace(0.1, 0.6, 6)
tried = cnfjax.prox(variation, noisy, weights[:, None]).x
errors = ((tried - clean[None]) ** 2).mean((1, 2))
learned = cnfjax.prox(params, noisy).x
print(f"RMSE with no denoising    {np.std(noisy - clean):.3f}")
print(f"with total variation      {errors.min() ** 0.5:.3f}")
print(f"with the learned function {np.sqrt(np.mean((learned - clean) ** 2)):.3f}")
assert np.mean((learned - clean) ** 2) < errors.min()

figure, axes = plt.subplots(1, 3, figsize=(11, 3.5), layout="constrained")
for row, panel in enumerate(axes):
    panel.plot(noisy[row], ".", color="0.5", label="noisy")
    panel.plot(clean[row], color="k", drawstyle="steps-mid", label="clean")
    panel.plot(tried[errors.argmin(), row], drawstyle="steps-mid", label="total variation")
    panel.plot(learned[row], drawstyle="steps-mid", label="learned")
axes[0].legend()

plot = Path("build/regulariser.png")
plot.parent.mkdir(exist_ok=True)
figure.savefig(plot, dpi=120)
print(f"Saved {plot}")
