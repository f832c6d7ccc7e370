import functools

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import cnfjax
from cnfjax import spaces

GRID = np.linspace(0, 2, 24) ** 1.3
SPACE = spaces.L2(GRID)
fit = functools.partial(cnfjax.fit, space=SPACE, local=True, progress=False)
slow = pytest.mark.slow


def curves(count, seed=0, grid=GRID):
    k = np.arange(16)
    amplitudes = np.random.default_rng(seed).normal(size=(count, 16)) / (1 + k) ** 1.5
    return amplitudes @ np.cos(np.outer(k, grid))


X, NEW = curves(150), curves(100, 1)


def arc_length(u, grid=GRID):
    return np.hypot(np.diff(u), np.diff(grid)).sum(-1)


def arc_gradient(u):
    sines = np.diff(u) / np.hypot(np.diff(u), np.diff(GRID))
    return -np.diff(sines, prepend=0, append=0)


def softened(u):
    return np.trapezoid(np.logaddexp(0, 2 * u), GRID)


def error(found, exact):
    return np.sqrt(np.mean(np.square(np.asarray(found, float) - exact))) / np.std(exact)


def gradients(model, u):
    return np.float64(jax.jit(jax.vmap(jax.grad(model)))(jnp.array(u, jnp.float32)))


def trained_wildly(model):
    rng = np.random.default_rng(0)
    params = cnfjax.to_params(model)
    return jax.tree.map(lambda leaf: leaf + np.float32(rng.normal(size=leaf.shape)), params)


def test_an_increasing_integral_keeps_its_shape_and_moves_to_another_grid():
    model, report = fit(X, softened(X), monotone=1, lipschitz=3.4, steps=30)
    assert (report.local, report.order, report.has_global_part) == (True, 0, False)
    assert "a density of order 0" in str(report)
    assert error(model(NEW), softened(NEW)) < 0.01
    assert report.rmse == pytest.approx(error(model(X), softened(X)) * softened(X).std(), 1e-6)
    assert report.lipschitz_lower <= cnfjax.lipschitz_bound(model) == report.lipschitz <= 3.4
    fine = np.linspace(0, GRID[-1], 90)
    u = curves(20, 2, fine)
    moved = cnfjax.regrid(model, spaces.L2(fine))
    assert error(moved(u), np.trapezoid(np.logaddexp(0, 2 * u), fine)) < 0.01
    for each in model, trained_wildly(model):
        slopes = gradients(each, 30 * NEW)
        assert slopes.min() >= 0
        assert np.sqrt((slopes**2 / SPACE.weights).sum(1)).max() <= 3.4


@slow
def test_locality_is_found_unasked_and_the_model_works_with_the_rest(tmp_path):
    frame = pd.DataFrame(X + 50, columns=[f"u{i}" for i in range(24)])
    model, report = fit(frame, arc_length(X), local=None)
    assert (report.order, report.has_global_part, report.converged) == (1, False, True)
    assert error(model(NEW + 50), arc_length(NEW)) < 0.003
    assert report.held_out_rmse < 0.003 * arc_length(X).std()
    assert error(gradients(model, NEW + 50), arc_gradient(NEW)) < 0.02
    np.testing.assert_allclose(model(frame[frame.columns[::-1]]), model(frame))
    cnfjax.save(tmp_path / "model.npz", model)
    np.testing.assert_array_equal(cnfjax.load(tmp_path / "model.npz")(NEW), model(NEW))

    ends = {"A_eq": np.eye(24)[[0, -1]], "b_eq": [50, 51]}
    assert cnfjax.minimize(model, **ends).value == pytest.approx(np.hypot(1, GRID[-1]), 0.01)
    again, _ = fit(frame, arc_length(X), local=None, start=model, steps=200)
    assert error(again(NEW + 50), arc_length(NEW)) < 0.05


@slow
def test_a_functional_that_is_not_local_gets_the_same_model_as_without_the_search():
    model, report = fit(X, X.max(1), local=None)
    assert not report.local
    np.testing.assert_array_equal(model(NEW), fit(X, X.max(1), local=False)[0](NEW))


@slow
def test_a_load_is_held_by_a_global_part():
    def truth(u):
        return arc_length(u) - np.trapezoid(u * np.sin(3 * GRID), GRID)

    model, report = fit(X, -truth(X), concave=True)
    assert (report.order, report.has_global_part) == (1, True)
    assert error(-model(NEW), truth(NEW)) < 0.03


@slow
@pytest.mark.parametrize("has_values", [True, False])
def test_a_few_gradients_are_enough(has_values):
    x = X[:12]
    model, report = fit(x, arc_length(x) if has_values else None, gradients=arc_gradient(x))
    assert report.order == 1
    assert error(gradients(model, NEW), arc_gradient(NEW)) < 0.02
    assert has_values or model(x.mean(0)) == pytest.approx(0, abs=1e-9)


@slow
def test_weights_and_a_robust_loss_discount_wrong_values():
    y = softened(X) + 5 * (np.arange(150) % 15 == 0)
    light = np.where(y > softened(X), 1e-8, 1)
    for options in {"weights": light}, {"loss": functools.partial(optax.huber_loss, delta=0.01)}:
        assert error(fit(X, y, monotone=1, **options)[0](NEW), softened(NEW)) < 0.02


@slow
def test_a_context_sets_the_density():
    def truth(u, c):
        return np.trapezoid(np.logaddexp(0, 2 * u - c), GRID)

    x = curves(300)
    c = np.random.default_rng(3).uniform(-1, 1, (400, 1))
    model, report = fit(x, truth(x, c[:300]), context=c[:300], monotone=1)
    assert report.order == 0
    assert error(model(NEW, c[300:]), truth(NEW, c[300:])) < 0.02
    assert gradients(model.at([7.0]), 30 * NEW).min() >= 0
    assert model.at([0.5]).frame.space == SPACE
    variable = cp.Variable(24, value=NEW[0])
    expression = cnfjax.to_cvxpy(model, variable, cp.Parameter(1, value=[0.5]))
    assert expression.value == pytest.approx(model(NEW[0], [0.5]), 1e-6)


@slow
def test_homogeneity_and_strong_convexity_hold():
    variation = abs(np.diff(X)).sum(1)
    model, _ = fit(X, variation, homogeneous=True)
    np.testing.assert_allclose(model(1e3 * NEW), 1e3 * model(NEW), 1e-9)
    assert error(model(NEW), abs(np.diff(NEW)).sum(1)) < 0.01

    def bowl(u):
        return np.trapezoid(u**2, GRID) / 2

    model, _ = fit(X, arc_length(X) + bowl(X), strong_convexity=1)
    assert error(model(NEW), arc_length(NEW) + bowl(NEW)) < 0.01
    for each in model, trained_wildly(model):
        bends = np.float64(each(NEW + 9) + each(NEW - 9) - 2 * each(NEW))
        assert bends.min() > 0.999 * 2 * bowl(np.full(24, 9.0))


@slow
def test_a_monotone_density_grows_as_a_power_on_more_axes_than_a_global_model_takes():
    axis = np.linspace(0, 1, 25)
    space = spaces.L2((axis, axis))
    rng = np.random.default_rng(0)
    x = rng.normal(size=(250, 25, 25)) * rng.uniform(0.2, 1, (250, 1, 1)) + rng.normal(
        size=(250, 1, 1)
    )

    def truth(u):
        return (np.maximum(u, 0) ** 3).reshape(len(u), -1) @ np.ravel(space.weights)

    model, report = fit(x, truth(x), space=space, local=None, monotone=1, strong_convexity=0)
    assert report.order == 0
    assert error(model(2 * x), truth(2 * x)) < 0.05
    assert gradients(model, 30 * x[:5]).min() >= 0


@slow
def test_channels_in_a_sobolev_space():
    def length(u):
        return np.linalg.norm(np.diff(u, axis=1), axis=2).sum(1)

    x = np.stack([curves(300, seed) for seed in (1, 2)], -1)
    model, _ = fit(x[:200], length(x[:200]), space=spaces.Sobolev(GRID, channels=2))
    assert error(model(x[200:]), length(x[200:])) < 0.01


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"local": "yes"}, "local must be"),
        ({"strict": True}, "pass no strict"),
        ({"space": spaces.Weighted(np.ones(24))}, "needs a grid"),
        ({"slope_bounds": (0.1, 0.11)}, "No density"),
    ],
)
def test_what_cannot_be_local_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        fit(X, softened(X), **options)
