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
# # A functional of curves
#
# The input is a whole yield curve. The output is the price of a 30-year bond plus a cap at 4%,
# which is convex in the curve. The curves here are simulated.

# %%
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import cnfjax
from cnfjax import representer, spaces

rng = np.random.default_rng(0)
factors = rng.uniform([3, -2, -2], [5, 1, 2], (500, 3))  # level, slope and hump


def rates(factors, years):
    decay = np.exp(-years / 6)
    return factors @ np.array([1 + 0 * years, decay, years / 6 * decay])


def value(factors):
    years = np.linspace(0, 30, 3001)
    curves = rates(factors, years)
    discounts = np.exp(-years * curves / 100)
    return np.trapezoid(4 * discounts + np.maximum(curves - 4, 0), years) + 100 * discounts[:, -1]


y = value(factors)
train, test = slice(400), slice(400, None)


def print_error(name, predicted):
    error = np.sqrt(np.mean((predicted - y[test]) ** 2))
    print(f"{name}: test RMSE {error / y.std():.2%} of the spread")


# %% [markdown]
# ## On a grid
#
# The space makes the Lipschitz constant a property of the functional, and not of the grid.

# %%
grid = 30 * np.linspace(0, 1, 200) ** 2
x = rates(factors, grid)
model, report = cnfjax.reconstruct(x[train], y[train], space=spaces.L2(grid))
print(report)
print_error("200 uneven points", model(x[test]))

yearly = np.arange(31.0)
moved = cnfjax.regrid(model, spaces.L2(yearly))
print_error("moved to 31 points", moved(rates(factors[test], yearly)))
print(f"Lipschitz constant after the move: at most {cnfjax.lipschitz_bound(moved):.4g}")

# %% [markdown]
# ## From scattered quotes
#
# Each curve is now seen at a few maturities of its own, with noise. The representer theorem makes
# each an element of one reproducing kernel Hilbert space. An element is only an estimate of its
# curve, so the values count as noisy, and `fit` takes the place of `reconstruct`.

# %%
maturities = [np.linspace(0, 29, count) + rng.random(count) for count in rng.integers(15, 25, 500)]
quotes = [
    rates(f, t) + rng.normal(0, 0.01, len(t)) for f, t in zip(factors, maturities, strict=True)
]
space = spaces.RKHS(representer.Gaussian(12), np.linspace(0, 30, 10))
elements = representer.embed(space, maturities, quotes, regularizer=1e-4)
scattered, report = cnfjax.fit(elements[train], y[train], space=space, strict=True)
print(report)
print_error("scattered quotes", scattered(elements[test]))

# %%
figure, axes = plt.subplots(1, 3, figsize=(14, 4), layout="constrained")
for curve in range(4):
    axes[0].plot(grid, space.evaluate(elements[curve], grid))
    axes[0].scatter(maturities[curve], quotes[curve], 12)
axes[0].set(title="Quotes, and their elements of the RKHS", xlabel="years", ylabel="rate, %")
ends = x[y.argmax()], x[factors[:, 0].argmax()]
cnfjax.plot.slice(model, *ends, samples=(x[train], y[train]), lipschitz=8, ax=axes[1])
axes[1].set_title("The model between two curves")
axes[2].plot(y[test], scattered(elements[test]), ".", label="scattered quotes")
axes[2].plot(y[test], model(x[test]), ".", label="grid")
axes[2].set(title="New curves", xlabel="true value", ylabel="model")
axes[2].legend()

plot = Path("build/curves.png")
plot.parent.mkdir(exist_ok=True)
figure.savefig(plot, dpi=120)
print(f"Saved {plot}")
