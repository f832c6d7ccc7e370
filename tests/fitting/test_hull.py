"""`convex_hull` against linear and conic programs."""

import runpy

import cvxpy as cp
import jax
import numpy as np
import pytest
from scipy.optimize import linprog

import cnfjax
from cnfjax import convex_hull, spaces

pytestmark = pytest.mark.quick_compile


def by_highs(queries, x, y):
    rows = np.vstack([x.T, np.ones(len(x))])
    return np.array([linprog(y, A_eq=rows, b_eq=np.append(z, 1)).fun for z in queries])


def by_clarabel(queries, x, y, rate, signs, matrix):
    weights = cp.Variable(len(x), nonneg=True)
    free = cp.Variable(x.shape[1], nonneg=True)
    z = cp.Parameter(x.shape[1])
    cost = y @ weights + rate * cp.norm(matrix @ (z - x.T @ weights + cp.multiply(signs, free)))
    problem = cp.Problem(cp.Minimize(cost), [cp.sum(weights) == 1])
    return np.array([problem.solve(cp.CLARABEL) for z.value in queries])


def table(dim, count=40, seed=0):
    """Not convex; and mixtures of its rows, some near the edge."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, dim))
    return x, np.square(x).mean(1) + rng.random(count), rng.dirichlet([0.1] * count, 30) @ x


def test_a_table_is_joined_by_chords():
    model, report = convex_hull([-8, -3, 0, -1], [9, 0, 4, 5])
    found = cnfjax.minimize(model)
    assert (found.x, found.value) == pytest.approx((-3, 0), abs=1e-6)
    assert report.lipschitz == pytest.approx(1.8, 1e-4)
    np.testing.assert_allclose(model([-8.001, -8, -5.5, 0, 1e-9]), [np.inf, 9, 4.5, 4, np.inf])
    rising = convex_hull([-8, -3, 0], [9, 0, 4], monotone=1)[0]
    np.testing.assert_allclose(rising([-99, 0, 1]), [0, 4, np.inf], atol=1e-9)
    cone = convex_hull([1, 2], [3, 4], homogeneous=True)[0]
    np.testing.assert_allclose(cone([-1, 0, 9]), [np.inf, 0, 18])
    np.testing.assert_allclose(report.gaps, [0, 0, 0, 7 / 3], atol=1e-5)
    flat = convex_hull([-8, -3, 0], [9, 0, 4], lipschitz=1, monotone=1)[0]
    np.testing.assert_allclose(flat([-9, -3, 0]), [0, 0, 3], atol=1e-5)


@pytest.mark.parametrize("dim", [1, 2, 4, 20])
def test_between_the_samples_it_is_the_linear_programs(dim, tmp_path):
    x, y, queries = table(dim, 40 + 3 * dim)
    units = np.geomspace(1, 100, dim)
    model, report = convex_hull(x * units + 500, y + 30)
    expected = by_highs(queries, x, y) + 30
    np.testing.assert_allclose(model(queries * units + 500), expected, atol=2e-4)
    np.testing.assert_allclose(report.gaps, y - by_highs(x, x, y), atol=2e-4)
    cnfjax.save(tmp_path / "hull", model)
    np.testing.assert_array_equal(cnfjax.load(tmp_path / "hull")(queries), model(queries))

    cost = np.cos(np.arange(dim)) / 20 / units
    found, totals = cnfjax.minimize(model, cost=cost), y + 30 + (x * units + 500) @ cost
    assert (found.value, found.status) == (pytest.approx(totals.min(), abs=1e-4), "optimal")
    if dim == 20:
        with pytest.raises(ValueError, match="simplify"):
            cnfjax.planes(model)
        return
    slopes, intercepts = cnfjax.planes(model)
    heights = (queries * units + 500) @ slopes.reshape(-1, dim).T + intercepts
    np.testing.assert_allclose(heights.max(1), expected, atol=2e-4)


@pytest.mark.parametrize("seed", range(6))
def test_everywhere_it_is_the_conic_programs(seed):
    x, y, _ = table(3, seed=seed)
    rng, sign = np.random.default_rng(seed), (-1) ** seed
    x = x if seed % 3 else x - x.mean(1, keepdims=True)
    signs, queries = rng.integers(-1, 2, 3) * (seed > 1), 2 * rng.normal(size=(30, 3))
    space = spaces.Sobolev([0, 0.5, 2]) if seed > 3 else spaces.Euclidean(3)
    options = {"monotone": sign * signs, "concave": sign < 0, "space": space}
    model, _ = convex_hull(x, sign * y, lipschitz=1.5, **options)
    expected = by_clarabel(queries, x, y, 1.5, signs, space.to_coordinates(np.eye(3)).T)
    np.testing.assert_allclose(sign * model(queries), expected, atol=1e-5)
    assert 1.499 < cnfjax.lipschitz_bound(model) <= 1.5


def test_a_frontier_has_the_efficiencies_of_dea():
    rng = np.random.default_rng(0)
    inputs = rng.uniform(1, 9, (30, 2)) * [1, 1e4]
    outputs = inputs.prod(1) ** 0.3 * rng.uniform(0.6, 1, 30)
    model, report = convex_hull(inputs, outputs, concave=True, monotone=1)
    best = [-linprog(-outputs, inputs.T, row, np.ones((1, 30)), [1]).fun for row in inputs]
    np.testing.assert_allclose(outputs + report.gaps, best, 1e-4)
    slopes, intercepts = cnfjax.planes(model)
    np.testing.assert_allclose((inputs @ slopes.T + intercepts).min(1), best, 1e-4)
    assert model([99, 1e6]) == pytest.approx(outputs.max(), 1e-5)
    assert model([0, 0]) == model([99, 9e3]) == -np.inf


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("dim", "on_simplex"), [(1, 0), (2, 0), (3, 1), (5, 0), (12, 1)])
def test_it_ends_where_its_samples_end(dim, on_simplex, dtype):
    x, y, inside = table(dim, 60)
    if on_simplex:
        x, inside = (a - a.mean(1, keepdims=True) + 1 / dim for a in (x, inside))
    units = np.geomspace(1, 1e4, dim)
    model, report = convex_hull(dtype(x * units), y)
    assert np.isfinite(report.gaps).all()
    for queries in x, inside:
        expected = by_highs(queries, x, y)
        np.testing.assert_allclose(model(queries * units), expected, atol=1e-3)
        np.testing.assert_allclose(jax.jit(model)(np.float32(queries * units)), expected, atol=1e-2)
    directions = np.random.default_rng(1).normal(size=(30, dim))
    directions -= on_simplex * directions.mean(1, keepdims=True)
    beyond = x[(directions @ x.T).argmax(1)] + 1e-3 * directions
    beyond = np.vstack([beyond, inside[: 9 * on_simplex] + 1e-3]) * units
    assert np.isposinf(model(beyond)).all()
    assert np.isposinf(jax.jit(model)(np.float32(beyond))).all()
    assert np.isfinite(convex_hull(x * units, y, lipschitz=9)[0](beyond)).all()

    cost = 99 * directions[0] / units
    found = cnfjax.minimize(model, cost=cost)
    assert found.converged
    assert found.value == pytest.approx((y + x * units @ cost).min(), abs=1e-2)
    point = cp.Variable(dim)
    total = cnfjax.to_cvxpy(model, cp.multiply(units, point)) + cost * units @ point
    assert cp.Problem(cp.Minimize(total)).solve(cp.CLARABEL) == pytest.approx(found.value, abs=1e-2)


def test_a_limit_on_the_hull_of_a_risk_is_never_breached():
    rng = np.random.default_rng(0)
    losses, gains = rng.standard_t(4, (200, 20)) * np.linspace(1, 3, 20), np.linspace(1, 2, 20)
    x = np.vstack([np.eye(20), rng.dirichlet(np.ones(20), 200)])

    def cvar(weights):
        return np.sort(weights @ losses.T)[..., -10:].mean(-1)

    model, _ = convex_hull(x, cvar(x))
    others = rng.dirichlet(np.full(20, 0.5), 30)
    assert (model(others) >= cvar(others)).all()
    np.testing.assert_allclose(model(others), by_highs(others, x, cvar(x)), 1e-4)
    weights = cp.Variable(20, nonneg=True)
    risk = cnfjax.to_cvxpy(model, weights)
    cp.Problem(cp.Maximize(gains @ weights), [risk <= 2.4, cp.sum(weights) == 1]).solve(cp.CLARABEL)
    assert cvar(weights.value) <= risk.value == pytest.approx(2.4, 1e-4)


@pytest.mark.parametrize("on_simplex", [False, True])
def test_listed_facets_need_no_solver(on_simplex, tmp_path):
    x, y, queries = table(2 + on_simplex)
    x, queries = (a - on_simplex * a.mean(1, keepdims=True) for a in (x, queries))
    model = convex_hull(x, y)[0]
    assert "callback" not in str(jax.make_jaxpr(model)(np.float32(queries)))

    point = np.array([5.0, -1.0, 2.0])[: x.shape[1]]
    weights = cp.Variable(len(x), nonneg=True)
    total = y @ weights + cp.sum_squares(weights @ x - point) / 2
    least = cp.Problem(cp.Minimize(total), [cp.sum(weights) == 1]).solve(cp.CLARABEL)
    found = cnfjax.prox(model, point)
    assert (found.converged, found.value) == (True, pytest.approx(least, 1e-5))

    cnfjax.export(tmp_path / "hull.py", model)
    exported = runpy.run_path(tmp_path / "hull.py")["model"]
    np.testing.assert_allclose(exported(queries), by_highs(queries, x, y), atol=1e-9)
    assert exported(9 * point) == np.inf


def test_with_a_rate_it_has_no_calculus_in_jax_but_its_tangents_have():
    x, y, queries = table(2)
    model = convex_hull(x, y, lipschitz=99)[0]
    with pytest.raises(ValueError, match="simplify"):
        cnfjax.prox(model, queries)
    np.testing.assert_allclose(cnfjax.simplify(model, queries)[0](queries), model(queries), 1e-4)
    assert np.isnan(jax.vmap(model)(np.float32([[0, 0], [np.nan, 0]]))).tolist() == [False, True]


def test_a_value_and_its_gradient_take_one_solve():
    x, y, queries = table(2)
    both = jax.value_and_grad(convex_hull(x, y, lipschitz=99)[0])
    assert str(jax.make_jaxpr(both)(np.float32(queries[0]))).count("pure_callback[") == 1
    around = queries[0] + 1e-6 * np.vstack([np.eye(2), -np.eye(2)])
    expected = np.subtract(*by_highs(around, x, y).reshape(2, 2)) / 2e-6
    np.testing.assert_allclose(both(np.float32(queries[0]))[1], expected, atol=1e-3)


@pytest.mark.parametrize(
    "x", [[[1.0, 2.0]], [[1.0, 2.0]] * 2, [[1.0, 2.0], [3.0, 4.0], [2.0, 3.0]]]
)
def test_degenerate_tables(x):
    model, _ = convex_hull(x, 5 + np.arange(len(x)), lipschitz=2)
    np.testing.assert_allclose(model([[1, 2], [-2, -2]]), [5, 15], 1e-5)
    np.testing.assert_allclose(
        convex_hull(x, np.full(len(x), 5))[0]([[1, 2], [-2, -2]]), [5, np.inf]
    )


def test_columns_that_differ_by_a_hair_keep_the_hull_on_its_samples():
    along, across = np.random.default_rng(0).uniform(-1, 1, (2, 60))
    x = np.c_[along, along + 1e-7 * across]
    model, _ = convex_hull(x, along**2 + across**2)
    np.testing.assert_allclose(model(x), along**2 + across**2, atol=1e-7)


def test_one_composition_alone_has_the_value_that_it_has_in_a_batch():
    counts = np.random.default_rng(0).integers(0, 6, (80, 5)) + np.eye(80, 5)
    x = counts / counts.sum(1, keepdims=True)
    y = np.square(x).sum(1) + np.random.default_rng(1).uniform(0, 0.1, 80)
    model, report = convex_hull(x, y)
    for row in report.gaps.argsort()[-3:]:
        assert model(x[row]) == pytest.approx(linprog(y, A_eq=x.T, b_eq=x[row]).fun, abs=1e-9)


def test_constant_returns_to_scale():
    rng = np.random.default_rng(0)
    x = rng.uniform(1, 3, (25, 2)) * [1e7, 1]
    y = np.sqrt(x.prod(1)) * rng.uniform(0.7, 1, 25)
    model, _ = convex_hull(x, y, concave=True, monotone=1, homogeneous=True)
    best = [-linprog(-y, (x / row).T, [1, 1]).fun for row in x]
    np.testing.assert_allclose(model(5 * x), 5 * np.array(best), rtol=1e-7)


def test_as_an_objective_with_integer_variables():
    x = np.random.default_rng(0).uniform(-2, 2, (30, 2))
    model, _ = convex_hull(x, np.square(x - 0.8).sum(1))
    point = cp.Variable(2, integer=True)
    objective = cp.Minimize(cnfjax.to_cvxpy(model, point))
    point.value = np.ones(2)  # as a solver of integer cone programs leaves it
    assert objective.value == pytest.approx(float(model([1, 1])))
