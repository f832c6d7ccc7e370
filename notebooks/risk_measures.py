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
# # Learning a risk measure, and a super-hedging price
#
# A position is its loss in each scenario. All that is known of the measure is its value at some
# positions. Here that is the expected shortfall of books of three assets, over 200 scenarios.

# %%
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from scipy.optimize import linprog

import cnfjax
from cnfjax import risk

rng = np.random.default_rng(0)
asset_losses = rng.standard_t(4, (3, 200)) + rng.normal(size=200)
known, new = rng.uniform(-1, 1, (2, 300, 3)) @ asset_losses


def shortfall(losses):
    return np.sort(losses)[..., -20:].mean(-1)


model, report = risk.measure(known, shortfall(known), coherent=True)
print(report)
print(f"test RMSE {np.sqrt(np.mean((model(new) - shortfall(new)) ** 2)):.3f}")

# %% [markdown]
# The axioms hold for any position, even one that is nothing like a book. The slope is the
# weighting of the scenarios under which the position looks worst.

# %%
strange = 50 * rng.normal(size=200)
np.testing.assert_allclose(model(strange + 10), model(strange) + 10, rtol=1e-5)
np.testing.assert_allclose(model(3 * strange), 3 * model(strange), rtol=1e-5)
assert model(strange + rng.exponential(size=200)) >= model(strange)

figure, axes = plt.subplots(1, 3, figsize=(14, 4), layout="constrained")
axes[0].plot(shortfall(new), model(new), ".")
axes[0].set(title="New books", xlabel="expected shortfall", ylabel="model")
axes[1].plot(new[0], risk.scenario_weights(model, new[0]), ".")
axes[1].set(title="One book's worst-case weighting", xlabel="loss", ylabel="weight of the scenario")

# %% [markdown]
# ## Super-hedging
#
# A stock at 100 ends at one of seven prices, so cash and stock cannot replicate a call. The
# seller's price is that of the cheapest portfolio that covers it. We learn it from four calls.

# %%
ends = np.array([60.0, 75, 90, 100, 110, 125, 150])


def calls(strikes):
    return np.maximum(ends - strikes[:, None], 0)


def seller_prices(claims):
    portfolios = np.column_stack([np.ones(7), ends - 100])
    return np.array([linprog([1, 0], -portfolios, -c, bounds=(None, None)).fun for c in claims])


quoted, strikes = np.array([70.0, 90, 110, 135]), np.linspace(60, 150, 46)
claims, prices = calls(quoted), seller_prices(calls(quoted))
pricer, _ = risk.superhedging_price(claims, prices, hedges=ends - 100)
np.testing.assert_allclose(pricer(claims), prices, atol=1e-4)

truth = seller_prices(calls(strikes))
lower, upper = cnfjax.bounds(calls(strikes), claims, prices, lipschitz=1)
assert ((lower <= truth) & (truth <= upper)).all()
axes[2].fill_between(strikes, lower, upper, alpha=0.25, label="certified band")
axes[2].plot(strikes, pricer(calls(strikes)), label="model")
axes[2].plot(strikes, truth, "k:", label="linear program")
axes[2].plot(quoted, prices, "o", label="known")
axes[2].set(title="The seller's price of a call", xlabel="strike")
axes[2].legend()

plot = Path("build/risk_measures.png")
plot.parent.mkdir(exist_ok=True)
figure.savefig(plot, dpi=120)
print(f"Saved {plot}")
