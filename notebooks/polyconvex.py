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
# # A polyconvex energy from stresses
#
# An elastic energy `W(F)` is not convex in the deformation gradient `F`. It is *polyconvex* if it
# is convex in `F`, its cofactor and its determinant together. That holds for any function of the
# invariants `I1 = |F|^2`, `I2 = |cof F|^2` and `J = det F` that is convex, and increasing in the
# first two. Tests measure the stress `dW/dF`, which is the gradient in the invariants times their
# Jacobian.

# %%
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import cnfjax


def invariants(F):
    C = F.T @ F
    second = (jnp.trace(C) ** 2 - jnp.trace(C @ C)) / 2
    return jnp.stack([jnp.trace(C), second, jnp.linalg.det(F)])


def true_energy(F):
    a, b, j = invariants(F) - jnp.array([3, 3, 1])
    return 1.25 * jnp.exp(0.4 * a) + 0.2 * b + 2 * j**2 - 1.8 * jnp.log(1 + j)


def stresses(energy, F):
    return np.asarray(jax.vmap(jax.grad(energy))(F))


rng = np.random.default_rng(0)
F = np.float32(np.eye(3) + 0.15 * rng.normal(size=(4000, 3, 3)))
F, unseen = np.split(F[abs(np.linalg.det(F) - 1) < 0.2], [500])
measured = stresses(true_energy, F)
measured = measured + 0.01 * measured.std() * rng.normal(size=measured.shape)

model, report = cnfjax.fit(
    jax.vmap(invariants)(F),
    gradients=measured,
    jacobians=jax.vmap(jax.jacobian(invariants))(F),
    monotone=[1, 1, 0],
)
print(report)

# %% [markdown]
# ## No stress at rest
#
# At `F = I` the stress is a pressure, `2 dW/dI1 + 4 dW/dI2 + dW/dJ`. A linear term in `J` cancels
# it, and keeps the energy polyconvex. `anchor` would not do: it also subtracts slopes in `I1` and
# `I2`, in which the energy must go on increasing.

# %%
rest = invariants(jnp.eye(3))
pressure = jax.grad(model)(rest) @ jnp.array([2, 4, 1])


def energy(F):
    x = invariants(F)
    return model(x) - model(rest) - pressure * (x[2] - 1)


truth = stresses(true_energy, unseen)
error = np.linalg.norm(stresses(energy, unseen) - truth) / np.linalg.norm(truth)
at_rest = abs(stresses(energy, jnp.eye(3)[None])).max()
print(f"Stress error on new deformations: {error:.2%}. Stress at rest: {at_rest:.1e}")
assert error < 0.01
assert at_rest < 1e-5

# %%
amounts = np.linspace(-0.4, 0.4, 41, dtype=np.float32)
paths = {
    "stretch at constant volume": (
        jnp.exp(amounts[:, None, None] * np.diag([1, -0.5, -0.5])) * np.eye(3),
        0,
    ),
    "simple shear": (np.eye(3) + amounts[:, None, None] * np.eye(3, k=1) * [[1], [0], [0]], 1),
}
figure, axes = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
for ax, (name, (path, column)) in zip(axes, paths.items(), strict=True):
    ax.plot(amounts, stresses(energy, np.float32(path))[:, 0, column], label="learned")
    ax.plot(amounts, stresses(true_energy, np.float32(path))[:, 0, column], ":", label="true")
    ax.set(xlabel=name, ylabel="stress")
    ax.legend()

plot = Path("build/polyconvex.png")
plot.parent.mkdir(exist_ok=True)
figure.savefig(plot, dpi=120)
print(f"Saved {plot}")
