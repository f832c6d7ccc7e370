"""Functions that are convex in `x` and free in a context. Each gives `x`, the context and `y`."""

import numpy as np
from scipy.linalg import solve_discrete_are

TESTED = 4000


def kink1(rng, count):
    """The context is a kink's two slopes, place and height; after Schaller, Bemporad and Boyd."""
    x, c = rng.uniform(-1, 1, (count, 1)), rng.uniform(-1, 1, (count, 4))
    return x, c, (c[:, :2] * (x - c[:, 2:3])).max(1) + c[:, 3]


def pendulum4(rng, count):
    """The least cost of balancing a pole on a cart. The context is its length and mass."""
    x, c = rng.normal(size=(count, 4)), rng.uniform([0.3, 0.1], [1.5, 1.0], (count, 2))

    def cost(state, length, mass):
        fall = 9.81 * (1 + mass) / length
        drift = np.array([[0, 1, 0, 0], [0, 0, -9.81 * mass, 0], [0, 0, 0, 1], [0, 0, fall, 0]])
        push = 0.05 * np.array([[0], [1], [0], [-1 / length]])
        return state @ solve_discrete_are(np.eye(4) + 0.05 * drift, push, np.eye(4), [[1]]) @ state

    return x, c, np.array([cost(state, *context) for state, context in zip(x, c, strict=True)])


def dispatch6(rng, count):
    """The expected cost of six purchases of power, by hour, temperature and price."""
    x, c = rng.uniform(20, 140, (count, 6)), rng.uniform([0, -5, 30], [24, 35, 120], (count, 3))
    hour, temperature, price = c.T[:, :, None]
    usual = 80 + 30 * np.sin(2 * np.pi * (hour / 24 + np.arange(6) / 9))
    demand = (usual + 0.08 * (temperature - 15) ** 2)[:, None] * rng.lognormal(0, 0.15, (40, 6))
    lacking = ((demand - x[:, None]) @ (np.eye(6) + 0.3 * rng.random((6, 6)))).clip(0)
    return x, c, 25 * x.sum(1) + price[:, 0] * lacking.sum(2).mean(1)


def shortfall10(rng, count):
    """The expected shortfall of ten assets, by level and correlation."""
    x, c = 0.1 + 0.2 * rng.normal(size=(count, 10)), rng.uniform([0.02, 0], [0.3, 0.9], (count, 2))
    level, correlation = c.T[:, :, None]
    market = rng.standard_t(5, (500, 1)) * rng.uniform(0.5, 1.5, 10)
    own = rng.standard_t(5, (500, 10))
    gains = np.sort(correlation**0.5 * (x @ market.T) + (1 - correlation) ** 0.5 * (x @ own.T))
    return x, c, -np.average(gains, 1, np.clip(500 * level - np.arange(500), 0, 1))


def turning3(rng, count):
    """A maximum of four planes, whose slopes turn with two angles."""
    x, c = rng.normal(size=(count, 3)), rng.uniform(0, 3, (count, 2))
    (u, v, w), (a, b) = x.T, c.T
    planes = np.cos(a) * u + np.sin(a) * v, np.sin(b) * w - np.cos(2 * a) * u, b * v / 2 - 1, -w
    return x, c, np.max(planes, 0)


# The rows to train on, and the noise in their values as a share of the spread.
TASKS = {kink1: (4000, 0), pendulum4: (3000, 0), dispatch6: (4000, 0)}
TASKS |= {shortfall10: (4000, 0.05), turning3: (4000, 0)}


def draw(task, seed=0):
    """The rows to train on, and those to test on, which have no noise."""
    rng, (count, noise) = np.random.default_rng(seed), TASKS[task]
    x, c, y = task(rng, count + TESTED)
    noisy = y[:count] + noise * y.std() * rng.normal(size=count)
    return (x[:count], c[:count], noisy), (x[count:], c[count:], y[count:])
