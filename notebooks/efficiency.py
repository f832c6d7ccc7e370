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
# # Efficiency scores, with bootstrap intervals
#
# Eighty made-up utilities deliver energy over a network. Their costs are
# `log cost = log f(outputs) + b z + inefficiency + noise`, where `f` is convex, increasing and has
# constant returns to scale, and `z` is the share of underground cables. This is StoNED.

# %%
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy.stats import norm

import cnfjax

rng = np.random.default_rng(0)
count = 80
sizes = rng.lognormal(3, 0.8, (count, 1))
outputs = pd.DataFrame(sizes * rng.uniform(0.2, 1, (count, 2)), columns=["energy", "length"])
z = pd.DataFrame({"underground": rng.uniform(0, 1, count)})
inefficiency = abs(rng.normal(0, 0.25, count))
frontier = np.hypot(outputs.energy, 2 * outputs.length)
cost = frontier * np.exp(0.35 * z.underground + inefficiency + rng.normal(0, 0.06, count))


def stoned(cost):
    """The coefficient, and the residuals in logarithms."""
    model, report = cnfjax.regress(
        outputs,
        cost,
        covariates=z,
        loss="log",
        monotone=1,
        homogeneous=True,
        ridge=0,
        progress=False,
    )
    b = report.coefficients["underground"]
    return b, np.log(cost / model(outputs)).to_numpy() - b * z.underground.to_numpy()


b, residuals = stoned(cost)

# %% [markdown]
# ## From residuals to scores
#
# If inefficiency is half-normal and noise is normal, the residuals' third moment gives the size of
# the first, and their variance that of the second. A firm's score is `exp(-u)`, for the mean `u` of
# its inefficiency given its residual (Jondrow and others).


# %%
def scores(residuals, of):
    centred = residuals - residuals.mean()
    half_mean = np.sqrt(2 / np.pi)
    u = np.cbrt(max(np.mean(centred**3), 1e-9) / (half_mean * (4 / np.pi - 1)))
    noise = max(centred.var() - (1 - half_mean**2) * u**2, 1e-6)
    mean = (of - residuals.mean() + half_mean * u) * u**2 / (u**2 + noise)
    spread = np.sqrt(u**2 * noise / (u**2 + noise))
    ratio = np.exp(norm.logpdf(mean / spread) - norm.logcdf(mean / spread))
    return np.exp(-mean - spread * ratio)


# %% [markdown]
# Each bootstrap draw deals the residuals out anew, which keeps their skew, and fits again. Each
# firm's own cost is then scored against that fit. The intervals show how uncertain the frontier and
# the two variances are, but not the luck of the firm itself.

# %%
draws = []
for _ in range(39):
    dealt = rng.choice(residuals - residuals.mean(), count)
    drawn_b, drawn = stoned(cost * np.exp(dealt - residuals))
    draws.append([drawn_b, *scores(drawn, drawn + residuals - dealt)])
low, high = np.quantile(draws, [0.05, 0.95], axis=0)
print(f"Underground cables: {b:.3f}, with 90% between {low[0]:.3f} and {high[0]:.3f}; truly 0.35")

# %% [markdown]
# ## Beside DEA
#
# Data envelopment analysis takes the hull under the costs as the frontier. So it counts all noise,
# and the cost of the cables, as inefficiency. With variable returns, it also calls the largest and
# the smallest firms efficient.

# %%
table = pd.DataFrame({"true": np.exp(-inefficiency), "StoNED": scores(residuals, residuals)})
for name, constant in ("DEA, variable returns", False), ("DEA, constant returns", True):
    hull, _ = cnfjax.convex_hull(outputs, cost, monotone=1, homogeneous=constant)
    table[name] = hull(outputs) / cost
summary = pd.DataFrame({"mean": table.mean(), "correlation with the truth": table.corr().true})
print(summary.round(3))
assert summary.iloc[1, 1] > summary.iloc[2:, 1].max()

figure, axes = plt.subplots(1, 3, figsize=(12, 4), sharey=True, layout="constrained")
axes[0].vlines(table.true, low[1:], high[1:], alpha=0.4)
for ax, name in zip(axes, table.columns[1:], strict=True):
    ax.plot(table.true, table[name], ".")
    ax.axline((1, 1), slope=1, color="gray")
    ax.set(xlabel="true efficiency", title=name)

plot = Path("build/efficiency.png")
plot.parent.mkdir(exist_ok=True)
figure.savefig(plot, dpi=120)
print(f"Saved {plot}")
