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
# # A price curve from noisy quotes, and error bands that shrink
#
# A call's price is convex and decreasing in its strike, with a slope of at least -1. A curve that
# breaks this allows an arbitrage. The quotes here are simulated, so the true curve is known.

# %%
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from scipy.special import ndtr

import cnfjax


def price(strikes):
    """Black's formula at a forward of 100, in a calm and a wild state. Pretend it is costly."""
    volatilities, odds = np.array([[0.06], [0.3]]), np.array([0.7, 0.3])
    moneyness = np.log(100 / strikes) / volatilities + volatilities / 2
    return odds @ (100 * ndtr(moneyness) - strikes * ndtr(moneyness - volatilities))


rng = np.random.default_rng(0)
strikes, fine = np.arange(70.0, 141), np.linspace(70, 140, 701)
spreads = 0.3 + 0.12 * price(strikes)
quotes = price(strikes) + spreads * rng.uniform(-0.5, 0.5, len(strikes))

# %% [markdown]
# ## Noisy quotes: `regress`
#
# A narrow spread means a precise quote, so it gets more weight.

# %%
curve, report = cnfjax.regress(strikes, quotes, weights=spreads**-2, slope_bounds=(-1, 0))
print(report)
for name, values in ("quotes", quotes), ("curve", np.asarray(curve(strikes))):
    arbitrages, error = (np.diff(values, 2) < -1e-4).sum(), np.std(values - price(strikes))
    print(f"{name}: {arbitrages} butterflies with a negative price, error {error:.3f}")

figure, axes = plt.subplots(1, 3, figsize=(14, 4), layout="constrained")
axes[0].errorbar(strikes, quotes, spreads / 2, fmt=".", color="0.6", label="bid to ask")
axes[0].plot(fine, curve(fine), label="regress", zorder=3)
axes[0].set(title="A convex, decreasing curve", xlabel="strike", ylabel="price")
axes[0].legend()

# %% [markdown]
# ## An exact but costly pricer: `refine`
#
# Each call goes to the strike with the widest certified interval. A round resumes from the last.

# %%
samples = None
for budget in (5, 5, 10):
    model, report = cnfjax.refine(price, fine, budget=budget, samples=samples, slope_bounds=(-1, 0))
    samples = report.samples
    lower, upper = cnfjax.bounds(fine, *samples, lipschitz=1)
    assert np.abs(model(fine) - price(fine)).max() <= report.error_bound
    label = f"{len(samples[0])} calls"
    axes[1].fill_between(fine, lower - price(fine), upper - price(fine), alpha=0.6, label=label)
    axes[2].plot(len(samples[0]), report.error_bound, "o")
print(report)

axes[1].set(title="The certified band, less the true price", xlabel="strike")
axes[1].legend()
axes[2].set(title="Certified largest error", xlabel="calls", yscale="log", xticks=[5, 10, 20])

plot = Path("build/quotes_and_bands.png")
plot.parent.mkdir(exist_ok=True)
figure.savefig(plot, dpi=120)
print(f"Saved {plot}")
