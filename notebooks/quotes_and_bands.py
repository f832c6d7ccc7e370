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
# # A surface of option prices from quotes, and error bands that shrink
#
# A call's price is convex and decreasing in its strike, with a slope of at least -1. It is not
# negative, and rises with the maturity. A surface that breaks any of this allows an arbitrage. The
# quotes here are simulated, so the true surface is known.

# %%
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from scipy.special import ndtr
from scipy.stats import norm

import cnfjax


def price(strikes, years=1.0):
    """Black's formula at a forward of 100, in a calm and a wild state. Pretend it is costly."""
    volatilities, odds = np.array([[0.06], [0.3]]) * years**0.5, np.array([0.7, 0.3])
    moneyness = np.log(100 / strikes) / volatilities + volatilities / 2
    return odds @ (100 * ndtr(moneyness) - strikes * ndtr(moneyness - volatilities))


rng, maturities = np.random.default_rng(0), np.array([1, 2, 3, 4, 6, 9, 12, 18]) / 12
strikes, fine = np.arange(70.0, 141), np.linspace(70, 140, 701)
truth = np.array([price(strikes, years) for years in maturities])
spreads = 0.1 + np.minimum(0.1 * truth, 0.6)
middles = truth + spreads * rng.uniform(-0.45, 0.45, truth.shape)
bids, asks = np.maximum(middles - spreads / 2, 0), middles + spreads / 2

# %% [markdown]
# ## Quotes: `regress` within bid and ask
#
# A narrow spread means a precise quote, so it gets more weight. Each curve is then raised to the
# one before, and the first to zero. It stays within its quotes, as no curve exceeds a later ask.

# %%
ceilings, curves = np.minimum.accumulate(asks[::-1])[::-1], [0.0]
for middle, spread, bid, ceiling in zip(middles, spreads, bids, ceilings, strict=True):
    options = {"weights": spread**-2, "interval": (bid, ceiling), "slope_bounds": (-1, 0)}
    curves.append(cnfjax.maximum(cnfjax.regress(strikes, middle, **options)[0], curves[-1]))
surface = np.array([curve(np.arange(0.0, 300, 0.25)) for curve in curves[1:]])
quoted = np.array([curve(strikes) for curve in curves[1:]])
for name, values in ("middles", middles), ("surface", quoted):
    butterflies = (np.diff(values, 2) < -1e-4).sum()
    calendars = (np.diff(values, axis=0) < -1e-4).sum()
    print(f"{name}: {butterflies} butterflies and {calendars} calendars with a negative price")
    print(f"  error {np.std(values - truth):.3f}")
assert ((bids <= quoted) & (quoted <= asks)).all()
assert surface.min() >= 0
assert np.diff(surface, axis=0).min() >= -1e-4  # rounding

# %% [markdown]
# The density of the price at maturity is a curve's second derivative: a point mass at each kink.
# Spreading each into a narrow normal law gives a smooth density with the same mean.

# %%
figure, axes = plt.subplots(1, 4, figsize=(17, 4), layout="constrained")
for curve, years in zip(curves[1:], maturities, strict=True):
    masses, width = np.diff(np.float64(curve(fine)), 2) / 0.1, 2.5 * years**0.5
    density = norm.pdf(fine[:, None], fine[1:-1], width) @ masses
    axes[0].plot(fine, curve(fine), label=f"{12 * years:.0f} months")
    axes[1].plot(fine, density)
axes[0].set(title="Calls, free of arbitrage", xlabel="strike", ylabel="price")
axes[1].set(title="The density at each maturity", xlabel="price of the asset")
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
    axes[2].fill_between(fine, lower - price(fine), upper - price(fine), alpha=0.6, label=label)
    axes[3].plot(len(samples[0]), report.error_bound, "o")
print(report)

axes[2].set(title="The certified band, less the true price", xlabel="strike")
axes[2].legend()
axes[3].set(title="Certified largest error", xlabel="calls", yscale="log", xticks=[5, 10, 20])

plot = Path("build/quotes_and_bands.png")
plot.parent.mkdir(exist_ok=True)
figure.savefig(plot, dpi=120)
print(f"Saved {plot}")
