"""Independent answers in float64, and data to ask them about."""

import functools
import warnings

import cvxpy as cp
import jax
import numpy as np
import optax
from hypothesis import strategies as st
from scipy.special import expit, logsumexp, softmax

from cnfjax import init, to_cvxpy
from cnfjax.models.cores.logsumexp import LogSumExp
from cnfjax.models.cores.smooth_norm import SmoothNorm
from cnfjax.models.cores.sum import Sum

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


LAYOUTS = {
    "pairs": {"widths": (5, 4, 3)},
    "uneven": {"widths": (3, 2), "groups": [[[0, 4, 5], [2], [1, 3]], [[0, 2], [3, 1]]]},
    "rank two": {"widths": (2, 3), "groups": [5, 1], "rank": 2, "shared_gates": True},
    "no skips": {"widths": (6,), "groups": 1, "skips": False},
}


@functools.cache
def network(layout):
    """Small raw parameters on three inputs."""
    with jax.enable_x64(False):
        return init(jax.random.key(0), 3, planes=7, **LAYOUTS[layout])


def scrambled(params, seed, size=1.0):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda a: (size * rng.normal(size=a.shape)).astype(a.dtype), params)


def definition(params, x):
    """(2.1) to (2.3), one group at a time, from the raw leaves."""
    raw = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), params.unconstrained)
    x = x if raw.basis is None else x @ raw.basis.T
    hidden = x @ raw.slopes.T + raw.intercepts
    for layer in raw.layers:
        units = hidden @ np.logaddexp(0, layer.weights).T + layer.biases
        units = units if layer.skips is None else units + x @ layer.skips.T
        if layer.gates is not None:
            units = np.maximum(units, 0) - expit(layer.gates) * np.maximum(-units, 0)
        groups = layer.groups
        groups = np.arange(units.shape[1]).reshape(-1, groups) if np.isscalar(groups) else groups
        hidden = np.column_stack([units[:, list(group)].max(1) for group in groups])
    return hidden[:, 0]


def assert_convex(model, points, sign=1):
    """Jensen's inequality between neighbouring rows, to float32 rounding."""
    a, b = points, np.roll(points, 1, 0)
    at_a, at_b, between = (np.asarray(model(p), np.float64) for p in (a, b, 0.25 * a + 0.75 * b))
    assert np.isfinite([at_a, between]).all()
    assert (sign * (between - 0.25 * at_a - 0.75 * at_b)).max() <= 1e-5 * np.abs(at_a).max()


def smooth_model(seed, dim=3):
    """A random model of the kind that `fit` makes."""
    rng = np.random.default_rng(seed)

    def terms(kind, count, size):
        planes = rng.normal(size=(count, size, dim)), rng.normal(size=(count, size))
        return kind(*planes, *rng.exponential(size=(2, count)))

    parts = terms(LogSumExp, 2, 5), terms(SmoothNorm, 4, 1), terms(SmoothNorm, 2, 2)
    return jax.tree.map(np.float32, Sum(rng.normal(size=dim), rng.normal(), parts))


def bowl(x):
    return np.exp(x[:, 0] + x[:, 1] / 2) + (x[:, 1] - x[:, 2]) ** 2


def bowl_gradient(x):
    return np.exp(x @ [1, 0.5, 0])[:, None] * [1, 0.5, 0] + (x @ [0, 2, -2])[:, None] * [0, 1, -1]


@jax.numpy_dtype_promotion("standard")  # for optax
def train(params, optimizer, steps, x, y):
    """A user's own loop, on the squared error over the variance."""
    x, y = np.float32(x), np.float32(y)

    def step(carry, _):
        gradient = jax.grad(lambda p: (((p(x) - y) / y.std()) ** 2).mean())(carry[0])
        updates, state = optimizer.update(gradient, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    return jax.jit(lambda p: jax.lax.scan(step, (p, optimizer.init(p)), None, steps)[0][0])(params)


def l1_norm(dim):
    planes = np.eye(dim)[:, None], np.zeros((dim, 1))
    return jax.tree.map(np.float32, SmoothNorm(*planes, np.zeros(dim), np.ones(dim)))


def soft_threshold(x, size):
    return np.sign(x) * np.maximum(np.abs(x) - size, 0)


def by_clarabel(model, *, costs=None, points=None, step=1.0, lower=None, upper=None):
    """The minimisers and the minima, for each cost or for each point of a prox."""
    x, rows = cp.Variable(model.element_shape), points if costs is None else costs
    flat, vector = cp.vec(x, order="C"), cp.Parameter(x.size)
    if costs is None:
        coordinates = model.frame.space.to_coordinates(np.eye(x.size)).T
        extra = cp.sum_squares(coordinates @ (flat - vector)) / (2 * step)
    else:
        extra = vector @ flat
    box = [] if lower is None else [x >= lower, x <= upper]
    problem, found = cp.Problem(cp.Minimize(to_cvxpy(model, x) + extra), box), []
    for row in rows:
        vector.value = np.float64(row).ravel()
        with warnings.catch_warnings(action="ignore"):  # that it met only its usual tolerance
            problem.solve(cp.CLARABEL, tol_gap_abs=1e-12, tol_gap_rel=1e-12, tol_feas=1e-12)
        found.append((x.value, problem.value))
    return tuple(map(np.array, zip(*found, strict=True)))
