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
# # Inside equinox and Flax NNX modules
#
# Raw parameters are a pytree of floating-point arrays, so they can be a part of any module. Here a
# learned linear map feeds a convex network, which keeps the whole convex.

# %%
import tempfile
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from flax import nnx

import cnfjax

STEPS, key = 400, jax.random.key(0)
x = jax.random.normal(key, (512, 6))
y = jnp.hypot(x[:, 0] + x[:, 1], x[:, 2] - x[:, 3]) - 1.8

# %% [markdown]
# ## equinox, with weight decay under a mask
#
# Decay pulls a leaf to zero. That shrinks a slope, but not a weight stored as its logarithm.
# So the mask picks the linear map and the network's planes.


# %%
class Cost(eqx.Module):
    features: eqx.nn.Linear
    convex: cnfjax.Params

    def __call__(self, x):
        return self.convex(jax.vmap(self.features)(x))


def is_decayed(module):
    def is_slope(path, _):
        return jax.tree_util.keystr(path).endswith(("['planes']", ".weight"))

    return jax.tree.map_with_path(is_slope, module)


def make_cost():
    return Cost(eqx.nn.Linear(6, 3, key=key), cnfjax.init_smooth(key, 3))


cost, optimizer = make_cost(), optax.adamw(0.01, weight_decay=1e-2, mask=is_decayed)


@jax.jit
def step(cost, state):
    loss, gradient = jax.value_and_grad(lambda cost: jnp.square(cost(x) - y).mean())(cost)
    updates, state = optimizer.update(gradient, state, cost)
    return optax.apply_updates(cost, updates), state, loss


state, losses = optimizer.init(cost), {"equinox": [], "Flax NNX": []}
for _ in range(STEPS):
    cost, state, loss = step(cost, state)
    losses["equinox"].append(loss)

# %% [markdown]
# ## A checkpoint
#
# It holds only the leaves, so restoring takes a template from the same calls. `cnfjax.save` needs
# none, but holds only the convex part.

# %%
with tempfile.TemporaryDirectory() as folder:
    eqx.tree_serialise_leaves(path := Path(folder, "checkpoint.eqx"), (cost, state))
    restored = eqx.tree_deserialise_leaves(path, (make_cost(), optimizer.init(make_cost())))
np.testing.assert_array_equal(step(*restored)[0](x), step(cost, state)[0](x))

# %% [markdown]
# ## Flax NNX
#
# NNX wants a `Param` for each array, so the module keeps the leaves and their structure.


# %%
class FlaxCost(nnx.Module):
    def __init__(self, rngs):
        self.features = nnx.Linear(6, 3, rngs=rngs)
        leaves, self.structure = jax.tree.flatten(cnfjax.init_smooth(rngs.params(), 3))
        self.leaves = nnx.List(map(nnx.Param, leaves))

    def __call__(self, x):
        convex = self.structure.unflatten(leaf[...] for leaf in self.leaves)
        return convex(self.features(x))


@nnx.jit
def flax_step(module, trainer):
    loss, gradient = nnx.value_and_grad(lambda module: jnp.square(module(x) - y).mean())(module)
    trainer.update(module, gradient)
    return loss


module = FlaxCost(nnx.Rngs(0))
trainer = nnx.Optimizer(module, optax.adam(0.01), wrt=nnx.Param)
losses["Flax NNX"] = [flax_step(module, trainer) for _ in range(STEPS)]

figure, panel = plt.subplots(layout="constrained")
for name, history in losses.items():
    print(f"{name}: RMSE {history[-1] ** 0.5:.3f}")
    assert history[-1] < 0.01
    panel.semilogy(np.sqrt(history), label=name)
panel.set(xlabel="step", ylabel="RMSE")
panel.legend()

plot = Path("build/modules.png")
plot.parent.mkdir(exist_ok=True)
figure.savefig(plot, dpi=120)
print(f"Saved {plot}")
