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
# # A regulariser of images, learned through its prox
#
# A denoiser `prox(f, noisy)` solves a convex problem, so it is unique and never moves two inputs
# farther apart. We learn `f`, an `integral` over windows, from two photographs by differentiating
# the solution. Then we compare it on a third with total variation at its best weight.
#
# The first two come with scikit-learn: from Flickr, under CC BY 2.0, with credits in their `DESCR`.
# The third, of Grace Hopper by the US Navy, comes with Matplotlib.

# %%
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from matplotlib.cbook import get_sample_data
from sklearn.datasets import load_sample_images

import cnfjax
from cnfjax import spaces

NOISE, STEPS, BATCH, PATCH = 0.1, 400, 8, 28
rng = np.random.default_rng(0)
photographs = np.float32(np.mean(load_sample_images().images, -1) / 255)
patches = np.lib.stride_tricks.sliding_window_view(photographs, (PATCH, PATCH), (1, 2))


def with_noise(clean):
    return clean + np.float32(NOISE * rng.normal(size=clean.shape))


# %% [markdown]
# ## The model
#
# The density is a sum of smooth norms of pairs of filters. The filters have mean zero, so
# brightness is free. Their total size is fixed, which limits the curvature and so the time of a
# prox. The same parameters serve for an image of any size.


# %%
def regulariser(params, shape):
    filters = params["filters"] - params["filters"].mean(-1, keepdims=True)
    filters *= 8 / jnp.linalg.norm(filters)
    terms = zip(filters, jnp.exp(params["log_widths"]), strict=True)
    density = sum(width * cnfjax.norm(pair, smoothing=width) for pair, width in terms)
    return cnfjax.integral(density, spaces.Euclidean(shape), window=(5, 5))


def error(params, clean, noisy):
    found = cnfjax.prox(regulariser(params, (PATCH, PATCH)), noisy).x
    return jnp.square(found - clean)[:, 3:-3, 3:-3].mean()  # few windows cover the edge


# %% [markdown]
# ## Train

# %%
params = {"filters": np.float32(rng.normal(size=(6, 2, 25)) / 5), "log_widths": jnp.full(6, -4.5)}
optimizer = optax.adam(optax.cosine_decay_schedule(0.03, STEPS))


def step(carry, batch):
    params, state = carry
    updates, state = optimizer.update(jax.grad(error)(params, *batch), state)
    return (optax.apply_updates(params, updates), state), None


clean = patches[tuple(rng.integers(patches.shape[:3], size=(BATCH, STEPS, 3)).T)]
(params, _), _ = jax.lax.scan(step, (params, optimizer.init(params)), (clean, with_noise(clean)))

# %% [markdown]
# ## Compare with total variation
#
# That is the integral of the gradient's length. Weights to try go on a batch axis of `step`.

# %%
portrait = plt.imread(get_sample_data("grace_hopper.jpg", asfileobj=False))
clean = np.float32(portrait[120:340, 160:380].mean(-1) / 255)
noisy = jnp.array(with_noise(clean))
padded = jnp.pad(noisy, 4, "reflect")
learned = cnfjax.prox(jax.jit(regulariser, static_argnums=1)(params, padded.shape), padded)

length = cnfjax.norm([[0, 1, 0], [0, 0, 1]], smoothing=0.002)
variation = cnfjax.integral(length, spaces.Euclidean(clean.shape))
tried = cnfjax.prox(variation, noisy, np.float32([0.05, 0.06, 0.07, 0.08, 0.09, 0.1]))
assert learned.converged
assert tried.converged.all()


def psnr(image):
    return -10 * np.log10(np.mean(np.square(image - clean)))


images = {
    "noisy": noisy,
    "total variation": max(tried.x, key=psnr),
    "learned": learned.x[4:-4, 4:-4],
}
figure, axes = plt.subplots(1, 3, figsize=(11, 4), layout="constrained")
for panel, (name, image) in zip(axes, images.items(), strict=True):
    print(f"{name:16} {psnr(image):.2f} dB")
    panel.imshow(image, cmap="gray", vmin=0, vmax=1)
    panel.set(title=f"{name}: {psnr(image):.1f} dB", xticks=[], yticks=[])
assert psnr(images["learned"]) > psnr(images["total variation"])

plot = Path("build/regulariser.png")
plot.parent.mkdir(exist_ok=True)
figure.savefig(plot, dpi=120)
print(f"Saved {plot}")
