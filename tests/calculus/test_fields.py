"""The prox of a large integral, which tries L-BFGS first."""

import cvxpy as cp
import jax
import numpy as np
import pytest

import cnfjax
from cnfjax import spaces
from cnfjax.calculus import strips

RNG = np.random.default_rng(0)
SHAPE = 15, 12
FILTERS = RNG.normal(size=(2, 2, 6)) / 3
POINTS = RNG.normal(size=(3, *SHAPE))


def regulariser(filters, smoothing):
    density = sum(cnfjax.norm(group, smoothing=smoothing) for group in filters)
    return cnfjax.integral(density, spaces.Euclidean(SHAPE), window=(3, 2))


def by_cvxpy(point, smoothing, filters=FILTERS):
    x = cp.Variable(SHAPE)
    windows = cp.vstack([cp.vec(x[i : i + 13, j : j + 11], "C") for i, j in np.ndindex(3, 2)])
    heights = (cp.vstack([group @ windows, np.full((1, 143), smoothing)]) for group in filters)
    energy = sum(cp.sum(cp.norm(h, axis=0) - smoothing) for h in heights)
    problem = cp.Problem(cp.Minimize(energy + cp.sum_squares(x - point)))
    return problem.solve(tol_gap_abs=1e-10, tol_gap_rel=1e-10), x.value


@pytest.mark.quick_compile
def test_strips_give_the_value_and_the_gradient_of_the_whole(monkeypatch):
    monkeypatch.setattr(strips, "_STRIP", 2000)
    model = regulariser(np.float32(FILTERS), 0.1)
    x = np.float32(POINTS)

    def in_strips(x):
        return model.convex_core.lower(strips.InStrips(), x.reshape(3, -1).T).sum()

    found = jax.jit(jax.value_and_grad(in_strips))(x)
    expected = jax.jit(jax.value_and_grad(lambda x: model(x).sum()))(x)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-5, 1e-5), found, expected)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_it_agrees_with_cvxpy_with_and_without_kinks(dtype):
    points = jax.numpy.array(dtype(POINTS)) if dtype is np.float32 else POINTS
    for smoothing in 0.1, 0.0:
        found = cnfjax.prox(regulariser(FILTERS, smoothing), points, 0.5)
        assert found.converged.all()
        for index, point in enumerate(POINTS):
            value, x = by_cvxpy(point, smoothing)
            np.testing.assert_allclose(
                found.x[index], x, atol=2e-3 if dtype is np.float32 else 1e-4
            )
            assert found.bound[index] <= value + 1e-7
            assert abs(found.value[index] - value) <= found.gap[index] + 1e-7


@pytest.mark.slow
def test_its_derivatives_are_those_of_the_solution():
    moves = RNG.normal(size=FILTERS.shape), RNG.normal(size=SHAPE), 0.3

    def solved(filters, point, smoothing):
        found = cnfjax.prox(regulariser(filters, smoothing), point, 0.5)
        return found.value, found.x

    at = jax.tree.map(np.float32, ((FILTERS, POINTS[0], 0.1), moves))
    changes = jax.jit(lambda *at: jax.jvp(solved, *at)[1])(*at)
    up, down = (
        by_cvxpy(POINTS[0] + h * moves[1], 0.1 + h * moves[2], FILTERS + h * moves[0])
        for h in (1e-3, -1e-3)
    )
    for change, a, b in zip(changes, up, down, strict=True):
        assert np.linalg.norm(change - (a - b) / 2e-3) < 0.01 * np.linalg.norm(change)


@pytest.mark.slow
def test_an_uneven_grid_and_a_shift_for_each_problem():
    grid = np.linspace(0, 1, 140) ** 1.5
    space = spaces.L2(grid)
    weights = np.float32(space.weights)
    shifts = np.float32([[0.0], [3.0]])

    def solved(shift):
        local = cnfjax.integral(cnfjax.sum_squares([1.0]), space, order=0)
        return cnfjax.prox(local + cnfjax.sum_squares(weights[None], shift), np.float32(grid)).x

    matrix = 3 * np.diag(weights) + 2 * np.outer(weights, weights)
    expected = np.linalg.solve(matrix, (weights * (grid - 2 * shifts)).T).T
    np.testing.assert_allclose(jax.vmap(solved)(shifts), expected, atol=2e-3)
