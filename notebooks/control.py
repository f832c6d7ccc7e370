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
# # Model-predictive control with a learned terminal cost
#
# Two batteries serve a building whose load is uncertain. Each hour, the full program plans the next
# day for twelve scenarios. Its cost from the second hour on is convex in the batteries' charge, and
# depends in some other way on the hour and on how much the price swings. We learn that cost, and
# then plan only one hour.

# %%
import time
from pathlib import Path

import cvxpy as cp
import matplotlib.pyplot as plt
import numpy as np

import cnfjax

HOURS, SCENARIOS = 24, 12
CAPACITY, POWER, WEAR = np.array([10.0, 4.0]), np.array([2.0, 3.0]), np.array([0.02, 0.06])
rng = np.random.default_rng(0)
surprises = rng.normal(0, 1, (HOURS, SCENARIOS))
surprises[0] = 0


def outlook(hour, swing):
    """The price, and each scenario's load, from now on."""
    phase = 2 * np.pi * (hour + np.arange(HOURS))[:, None] / 24
    return 1 + swing * np.sin(phase) * np.ones(SCENARIOS), 3 + 2 * np.sin(phase - 1) + surprises


def running_cost(flows, price, load):
    """Power is bought but never sold, and each flow wears its battery."""
    wear = sum(rate * cp.sum_squares(flow) for rate, flow in zip(WEAR, flows, strict=True))
    bought = cp.Variable(price.shape, nonneg=True)
    limits = [cp.abs(flow) <= most for flow, most in zip(flows, POWER, strict=True)]
    return cp.sum(cp.multiply(price, bought)) + wear, [bought >= load + sum(flows), *limits]


# %% [markdown]
# ## The full program, and samples of its cost from the second hour on

# %%
price, load = cp.Parameter((HOURS, SCENARIOS)), cp.Parameter((HOURS, SCENARIOS))
charge, after = cp.Parameter(2), cp.Variable(2)
now, limits_now = running_cost(list(after - charge), price[0, 0], load[0, 0])
limits_now += [after >= 0, after <= CAPACITY]

flows = [cp.Variable((HOURS - 1, SCENARIOS)) for _ in CAPACITY]
later, limits = running_cost(flows, price[1:], load[1:])
for battery, flow in enumerate(flows):
    level = after[battery] + cp.cumsum(flow, axis=0)
    limits += [level >= 0, level <= CAPACITY[battery]]
full = cp.Problem(cp.Minimize(now + later / SCENARIOS), limits_now + limits)

start = cp.Parameter(2)
rest = cp.Problem(cp.Minimize(later / SCENARIOS), [after == start, *limits])


def cost_to_go(state, hour, swing):
    start.value, (price.value, load.value) = state, outlook(hour, swing)
    return rest.solve(cp.CLARABEL), -rest.constraints[0].dual_value


def draw(count):
    return rng.uniform(0, CAPACITY, (count, 2)), rng.uniform([0, 0.1], [24, 0.8], (count, 2))


states, contexts = draw(600)
answers = [cost_to_go(state, *context) for state, context in zip(states, contexts, strict=True)]
costs, slopes = map(np.array, zip(*answers, strict=True))
model, report = cnfjax.fit(states, costs, context=contexts, gradients=slopes, steps=4000)
print(report)

# %% [markdown]
# ## A controller that compiles once
#
# Its regret is the true cost of its decision, less the full program's.

# %%
context = cp.Parameter(2)
learned = cp.Problem(cp.Minimize(now + cnfjax.to_cvxpy(model, after, context=context)), limits_now)
assert learned.is_dpp()
controllers = {
    "full horizon": lambda: full,
    "learned terminal cost": lambda: learned,
    "the same, rebuilt each time": lambda: cp.Problem(
        cp.Minimize(now + cnfjax.to_cvxpy(model.at(context.value), after)), limits_now
    ),
    "no terminal cost": lambda: cp.Problem(cp.Minimize(now), limits_now),
}

totals, seconds = {name: [] for name in controllers}, {name: [] for name in controllers}
for charge.value, context.value in zip(*draw(40), strict=True):
    price.value, load.value = outlook(*context.value)
    for name, problem in controllers.items():
        began = time.perf_counter()
        problem().solve(cp.CLARABEL)
        seconds[name].append(time.perf_counter() - began)
        totals[name].append(
            now.value + cost_to_go(after.value.clip(0, CAPACITY), *context.value)[0]
        )

regrets = {name: np.subtract(totals[name], totals["full horizon"]).mean() for name in controllers}
for name in controllers:
    print(f"{name:28} regret {regrets[name]:.4f}, {1e3 * np.median(seconds[name]):.1f} ms a solve")
assert regrets["learned terminal cost"] < 0.02 * regrets["no terminal cost"]

# %%
figure, panel = plt.subplots(layout="constrained")
levels = np.linspace(0, CAPACITY, 50)
for hour in range(0, 24, 6):
    values = model(levels, [hour, 0.5])
    panel.plot(levels.sum(1), values - values[0], label=f"hour {hour}")
panel.set(xlabel="charge of both batteries", ylabel="terminal cost, less that of empty batteries")
panel.legend()

plot = Path("build/control.png")
plot.parent.mkdir(exist_ok=True)
figure.savefig(plot, dpi=120)
print(f"Saved {plot}")
