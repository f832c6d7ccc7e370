"""Independent answers in float64, and data to ask them about."""

import numpy as np
from hypothesis import strategies as st
from scipy.special import logsumexp, softmax

seeds = st.integers(0, 2**32 - 1)


def scores(x, slopes, intercepts):
    x, slopes, intercepts = (np.asarray(a, np.float64) for a in (x, slopes, intercepts))
    return x @ slopes.T + intercepts


def assert_is_maximum(table, value, index):
    """Each value is its row's maximum, and each index attains it, to within rounding."""
    x, slopes, intercepts = table
    exact = scores(*table)
    sizes = scores(np.abs(x), np.abs(slopes), np.abs(intercepts))
    rows, best = np.arange(len(x)), exact.argmax(1)
    rounding = 4 * np.finfo(x.dtype).eps * np.maximum(sizes[rows, best], sizes[rows, index])
    np.testing.assert_array_less(np.abs(value - exact[rows, best]), rounding + 1e-300)
    np.testing.assert_array_less(exact[rows, best] - exact[rows, index], rounding + 1e-300)


def tangents(points):
    """The slopes and intercepts of the tangent planes of |x|^2."""
    return 2 * points, -np.square(points).sum(1)


def random_convex(rng, dim):
    """A random convex function, smooth or kinked: points -> (values, subgradients)."""
    slopes, intercepts = rng.normal(size=(6, dim)), rng.normal(size=6) / 2
    root = rng.normal(size=(dim, dim))
    kind = rng.integers(4)

    def evaluate(x):
        planes, image = x @ slopes.T + intercepts, x @ root
        if kind == 0:
            return planes.max(1), slopes[planes.argmax(1)]
        if kind == 1:
            return logsumexp(planes, axis=1), softmax(planes, axis=1) @ slopes
        if kind == 2:
            return np.square(image).sum(1), 2 * image @ root.T
        lengths = np.linalg.norm(image, axis=1)
        return lengths, image / np.maximum(lengths, 1e-300)[:, None] @ root.T

    return evaluate


def relative_rmse(predicted, truth):
    return np.sqrt(np.mean(np.square(np.asarray(predicted, np.float64) - truth))) / truth.std()
