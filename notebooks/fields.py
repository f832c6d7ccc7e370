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
# # An energy of fields: learned on a coarse grid, used on a fine one
#
# We know only the total energy of 300 fields on a grid of 17 x 17. `fit` finds that it is the
# integral of a density, and learns that density. So the model moves to a grid of 65 x 65, where
# steps of `prox` follow its gradient flow.

# %%
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import cnfjax
from cnfjax import spaces


def energy(u):
    """A surface that resists slopes along the rows more, and that is held near zero."""
    down = (u[1:, :-1] - u[:-1, :-1]) * (len(u) - 1)
    across = (u[:-1, 1:] - u[:-1, :-1]) * (len(u) - 1)
    centre = (u[1:, :-1] + u[:-1, 1:]) / 2
    return (jnp.sqrt(1 + down**2 + 4 * across**2) + jnp.logaddexp(3 * centre, -3 * centre)).mean()


def fields(count, grid, seed):
    k = np.arange(8)
    rng = np.random.default_rng(seed)
    amplitudes = rng.normal(size=(count, 8, 8)) / (1 + k**2 + k[:, None] ** 2)
    modes = np.cos(np.pi * np.outer(k, grid))
    return modes.T @ (amplitudes * rng.uniform(0.05, 0.8, (count, 1, 1))) @ modes


# %% [markdown]
# ## Learn it from total values

# %%
coarse, fine = np.linspace(0, 1, 17), np.linspace(0, 1, 65)
x = fields(300, coarse, 0)
model, report = cnfjax.fit(x, jax.vmap(energy)(x), space=spaces.L2((coarse, coarse)))
print(report)

space = spaces.L2((fine, fine))
moved = cnfjax.regrid(model, space)
new = fields(100, fine, 1)
truth = jax.vmap(energy)(new)
miss = np.sqrt(np.mean(np.square(moved(new) - truth))) / truth.std()
print(f"Error on new fields on the fine grid: {miss:.2%} of their spread")
assert miss < 0.01

# %% [markdown]
# ## Follow the gradient flow
#
# Each `prox` is an implicit step, and so is stable at any length. The true flow, for comparison,
# takes 400 explicit steps for each.

# %%
STEP, COUNT = 0.001, 20
rows, columns = np.meshgrid(fine, fine, indexing="ij")
start = 0.4 * np.tanh(15 * (0.3 - np.hypot(rows - 0.5, columns - 0.5)))


def implicit(u, _):
    found = cnfjax.prox(moved, u, STEP)
    return found.x, found.converged


def explicit(_, u):
    return u - STEP / 400 * jax.grad(energy)(u) / space.weights


learned, converged = jax.lax.scan(implicit, jnp.array(start), length=COUNT)
exact = jax.lax.fori_loop(0, 400 * COUNT, explicit, jnp.array(start))
share = space.norm(learned - exact) / space.norm(start - exact)
print(f"The learned flow ends {share:.1%} of the way travelled from the true one")
assert converged.all()
assert share < 0.1

figure, axes = plt.subplots(1, 4, figsize=(12, 3.3), layout="constrained")
panels = {"a sample": x[0], "the start": start, "learned flow": learned, "true flow": exact}
for panel, (name, field) in zip(axes, panels.items(), strict=True):
    panel.imshow(field, cmap="RdBu_r", vmin=-0.45, vmax=0.45)
    panel.set(title=f"{name}, {len(field)} x {len(field)}", xticks=[], yticks=[])

plot = Path("build/fields.png")
plot.parent.mkdir(exist_ok=True)
figure.savefig(plot, dpi=90)
print(f"Saved {plot}")
