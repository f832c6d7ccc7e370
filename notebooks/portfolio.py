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
# # The portfolio of least CVaR, from 500 evaluations
#
# CVaR is the mean of the worst 5% of daily losses. Pretend that it is costly, with no gradient.
# We learn it, minimise the model, evaluate near that minimiser, and repeat. The prices of the 20
# stocks are those that the skfolio developers ship with their package.

# %%
from importlib.metadata import distribution
from pathlib import Path

import cvxpy as cp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import cnfjax

file = distribution("skfolio").locate_file("skfolio/datasets/data/sp500_dataset.csv.gz")
prices = pd.read_csv(file, index_col=0).loc["2010":]
losses = -100 * prices.pct_change().dropna().to_numpy()
stocks, worst_days = losses.shape[1], 163


def cvar(weights):
    return np.sort(weights @ losses.T)[:, -worst_days:].mean(1)


# %% [markdown]
# Each round minimises the model in a box around the best portfolio so far, since it is too hopeful
# where it has no samples. It then draws portfolios around that minimiser. Both shrink as it goes.

# %%
rng = np.random.default_rng(0)
x = rng.dirichlet(np.ones(stocks), 100)
y = cvar(x)
for radius in np.geomspace(0.4, 0.03, 16):
    model, _ = cnfjax.reconstruct(x, y)
    lower, upper = (x[y.argmin()] - radius / 2).clip(0), x[y.argmin()] + radius / 2
    found = cnfjax.minimize(model, lower=lower, upper=upper, A_eq=np.ones(stocks), b_eq=1)
    centre = found.x / found.x.sum()
    near = centre + radius * (rng.dirichlet(np.full(stocks, 0.3), 24) - centre)
    batch = np.vstack([centre, near])
    x, y = np.vstack([x, batch]), np.append(y, cvar(batch))
    print(f"{len(y)} evaluations: the model promised {found.value:.4f}; the best is {y.min():.4f}")

# %% [markdown]
# The true minimum is a linear program over all 3,269 days, which a user of a costly function would
# not have.

# %%
weights = cp.Variable(stocks, nonneg=True)
objective = cp.sum_largest(losses @ weights, worst_days) / worst_days
least = cp.Problem(cp.Minimize(objective), [cp.sum(weights) == 1]).solve(cp.CLARABEL)
print(f"The true minimum is {least:.4f}, which is {y.min() - least:.4f} less")
assert y.min() - least < 0.01

figure, axes = plt.subplots(1, 2, figsize=(12, 4), layout="constrained")
axes[0].plot(y - least, ".", color="0.7")
axes[0].plot(np.minimum.accumulate(y) - least)
axes[0].set(xlabel="evaluation", ylabel="CVaR above the minimum, %", yscale="log")
chosen = pd.DataFrame({"found": x[y.argmin()], "true": weights.value}, prices.columns)
chosen.plot.bar(ylabel="weight", ax=axes[1])

plot = Path("build/portfolio.png")
plot.parent.mkdir(exist_ok=True)
figure.savefig(plot, dpi=120)
print(f"Saved {plot}")
