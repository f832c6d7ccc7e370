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
# # The portfolio of least CVaR, and one within a limit
#
# CVaR is the mean of the worst 5% of daily losses. Pretend that it is costly. The prices of the 20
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


def cvar_and_gradient(weights):
    gradients = losses[np.argsort(weights @ losses.T)[:, -worst_days:]].mean(1)
    return (gradients * weights).sum(1), gradients


# %% [markdown]
# ## The least CVaR
#
# With gradients, `optimize` proves how near it is. With values alone it takes many more calls, and
# proves nothing. The true minimum is a linear program over all 3,269 days, which a user of a costly
# function would not have.

# %%
simplex = {"lower": 0, "upper": 1, "A_eq": np.ones((1, stocks)), "b_eq": [1]}
proved = cnfjax.optimize(cvar_and_gradient, **simplex)
searched = cnfjax.optimize(cvar, **simplex, budget=500)
print(proved, searched, sep="\n")

weights = cp.Variable(stocks, nonneg=True)
true_risk, budget = cp.sum_largest(losses @ weights, worst_days) / worst_days, cp.sum(weights) == 1
least = cp.Problem(cp.Minimize(true_risk), [budget]).solve(cp.CLARABEL)
print(f"The true minimum is {least:.6f}")
assert proved.bound <= least <= proved.value <= least * (1 + 1e-4)
assert proved.calls <= 60
assert searched.value - least < 0.01

# %% [markdown]
# ## The best return within a limit
#
# Cuts lie below the risk, so a limit on them can be breached. The hull of the same samples lies
# above it, so a limit on that is safe, but gives up return. Both come from 500 random portfolios.

# %%
LIMIT, returns = 2.4, -252 * losses.mean(0)


def best_within(risk):
    cp.Problem(cp.Maximize(returns @ weights), [risk <= LIMIT, budget]).solve(cp.CLARABEL)
    return weights.value.clip(0) / weights.value.clip(0).sum()


x = np.random.default_rng(0).dirichlet(np.full(stocks, 0.3), 500)
cuts, _ = cnfjax.reconstruct(x, cvar(x))
hull, _ = cnfjax.convex_hull(x, cvar(x))
chosen = {
    "cuts": best_within(cnfjax.to_cvxpy(cuts, weights)),
    "hull": best_within(cnfjax.to_cvxpy(hull, weights)),
    "the LP": best_within(true_risk),
}

# %% [markdown]
# The cure is to spend the 500 values where the decision lies. `optimize` returns a portfolio that
# it has evaluated, which keeps the limit and reaches the return of the whole linear program.

# %%
found = cnfjax.optimize(
    None, cost=returns, concave=True, constraint=lambda w: cvar(w) - LIMIT, budget=500, **simplex
)
chosen["optimize"] = found.x
for name, portfolio in chosen.items():
    print(f"{name}: return {returns @ portfolio:.2f}% a year, CVaR {cvar(portfolio[None])[0]:.4f}")
assert cvar(found.x[None])[0] <= LIMIT
assert found.value > 0.995 * returns @ chosen["the LP"]

figure, axes = plt.subplots(1, 2, figsize=(12, 4), layout="constrained")
cnfjax.plot.history(proved, ax=axes[0])
pd.DataFrame(chosen, prices.columns).plot.bar(ylabel="weight", ax=axes[1])

plot = Path("build/portfolio.png")
plot.parent.mkdir(exist_ok=True)
figure.savefig(plot, dpi=120)
print(f"Saved {plot}")
