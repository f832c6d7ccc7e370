"""Convex regression tasks with known truth. None of these functions follows the axes."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls
from scipy.special import logsumexp

TEST_SIZE = 4000


class Task(NamedTuple):
    x_train: np.ndarray
    y_train: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray  # free of noise


def task(size, dim, noise=0.0, law="uniform"):
    """Turns `function(rng, x)` into `seed -> Task`."""

    def decorate(function):
        def draw(seed):
            rng = np.random.default_rng(seed)
            shape = size + TEST_SIZE, dim
            x = rng.uniform(-1, 1, shape) if law == "uniform" else rng.normal(size=shape)
            y = function(rng, x)
            noisy = y[:size] + noise * y.std() * rng.normal(size=size)
            return Task(x[:size], noisy, x[size:], y[size:])

        TASKS[f"{function.__name__}{dim}"] = draw
        return draw

    return decorate


TASKS = {}


@task(2000, 6)
def bowls(rng, x):
    """The largest of five quadratics."""
    roots, centres = rng.normal(size=(5, 6, 6)), rng.normal(size=(5, 1, 6)) / 2
    return np.square((x - centres) @ roots).sum(2).max(0)


@task(3000, 12, law="normal")
def planes(rng, x):
    """The largest of 80 planes."""
    return (x @ rng.normal(size=(12, 80)) + rng.normal(size=80)).max(1)


@task(2000, 10)
def eigenvalue(rng, x):
    """The largest eigenvalue of an affine family of symmetric 6 x 6 matrices."""
    family = rng.normal(size=(11, 6, 6))
    family = family + family.swapaxes(1, 2)
    return np.linalg.eigvalsh(family[0] + np.tensordot(x, family[1:], 1))[:, -1]


@task(3000, 16, law="normal")
def deviations(rng, x):
    """The sum of 40 absolute residuals."""
    return np.abs(x @ rng.normal(size=(16, 40)) + rng.normal(size=40)).sum(1)


@task(2000, 8, law="normal")
def cone(rng, x):
    """The distance to a cone with 10 edges: the value of a quadratic program."""
    edges = rng.normal(size=(8, 10))
    return np.array([nnls(edges, point)[1] for point in x])


@task(4000, 16, law="normal")
def network(rng, x):
    """A random convex network with three layers of maxima."""
    hidden = np.zeros((len(x), 1))
    for _ in range(3):
        mixing = rng.exponential(size=(hidden.shape[1], 48)) ** 3
        units = hidden @ (mixing / mixing.sum(0)) + x @ rng.normal(size=(16, 48)) / 8
        hidden = (units - units.mean(0)).reshape(len(x), 12, 4).max(2)
    return hidden.max(1)


@task(1000, 4)
def basket(rng, x):
    """A call on three assets whose log prices mix the inputs, over 200 scenarios."""
    logs = (x @ rng.normal(size=(4, 3)) / 2)[:, None] + rng.normal(size=(200, 3)) / 5
    return np.maximum(np.exp(logs).mean(2) - 1.1, 0).mean(1)


@task(2000, 30, noise=0.2, law="normal")
def entropic(rng, x):
    """Entropic risk over 100 scenarios that four factors drive, with noise."""
    return logsumexp(x @ rng.normal(size=(30, 4)) @ rng.normal(size=(4, 100)) / 8, axis=1)


@task(200, 3, noise=0.1)
def scarce(rng, x):
    """A rotated norm of order 3 and a hinge, from few noisy samples."""
    mixed = x @ rng.normal(size=(3, 5))
    return np.linalg.norm(mixed[:, 1:], 3, axis=1) + np.maximum(mixed[:, 0], 0)


@task(20000, 5)
def nested(rng, x):
    """The square of the largest of four sums of absolute values, from many samples."""
    residuals = x @ rng.normal(size=(5, 24)) + rng.normal(size=24) / 2
    return np.square(np.abs(residuals).reshape(len(x), 4, 6).sum(2).max(1))


@task(3000, 12, law="normal")
def nuclear(rng, x):
    """The sum of the singular values of an affine family of 3 x 3 matrices."""
    matrices = x @ rng.normal(size=(12, 9)) + rng.normal(size=9)
    return np.linalg.svd(matrices.reshape(-1, 3, 3), compute_uv=False).sum(1)


@task(2000, 64, law="normal")
def lookback(rng, x):
    """The highest point of a random walk, plus a call on its mean."""
    path = x.cumsum(1) / 8
    return path.max(1) + np.maximum(path.mean(1) - 0.2, 0)


@task(600, 2)
def valley(rng, x):
    """A smooth function of two variables."""
    along, across = (x @ rng.normal(size=(2, 2))).T
    return np.logaddexp(0, 3 * along) + np.cosh(across - along / 2)
