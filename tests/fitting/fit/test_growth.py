"""With `strong_convexity=0`, a model may hold a trained power."""

import runpy

import cvxpy as cp
import jax
import numpy as np
import pytest

import cnfjax
from cnfjax.models.cores.power import Power
from cnfjax.models.cores.sum import Sum

RNG = np.random.default_rng(0)
X, NEW = RNG.normal(size=(600, 3)), RNG.normal(size=(400, 3))
SMALL = {"hinges": 2, "norms": 1, "logsumexps": 1, "planes": 3}


def error(found, exact):
    return np.sqrt(np.mean(np.square(found - exact))) / np.std(exact)


def slopes(model, x):
    return np.asarray(jax.jit(jax.vmap(jax.grad(model)))(np.float32(x)))


def cube(slope):
    """`max(slope . x, 0)^3`, with its kink rounded over a width of 0.1."""
    base = Sum(1e-2 * np.array(slope, float), np.zeros(()), ())
    return cnfjax.Functional(Power(base, np.array(1e-3), np.array(2.0)), origin=np.zeros(2))


@pytest.mark.quick_compile
def test_a_power_has_the_closed_forms():
    model = cube([1, 0]) + cube([0, 2])
    np.testing.assert_allclose(model([[2.0, -1.0], [1.0, 1.0]]), [8, 9], 1e-4)
    least = cnfjax.minimize(model + cnfjax.MaxAffine([[-3.0, -24.0]], [0.0]))
    np.testing.assert_allclose([*least.x, least.value], [1, 1, -18], 1e-3)
    assert least.converged
    assert cnfjax.minimize(model + cnfjax.MaxAffine([[1.0, -1.0]], [0.0])).value == -np.inf
    assert cnfjax.lipschitz_bound(model) == np.inf
    np.testing.assert_allclose(
        cnfjax.conjugate(model, [[3, 24], [-1, 1]]).value, [18, np.inf], 1e-4
    )


@pytest.mark.quick_compile
def test_any_leaves_keep_a_power_monotone_and_convex():
    params = cnfjax.init_smooth(
        jax.random.key(0), 3, monotone=[1, 0, -1], strong_convexity=0, **SMALL
    )
    rng = np.random.default_rng(1)
    gradient = jax.jit(jax.vmap(jax.grad(lambda p, x: p(x), 1), (None, 0)))
    for _ in range(20):
        moved = jax.tree.map(lambda leaf: leaf + np.float32(rng.normal(0, 0.3, leaf.shape)), params)
        a, b = (np.float64(gradient(moved, np.float32(x))) for x in (NEW, NEW[::-1]))
        assert a[:, 0].min() >= 0 >= a[:, 2].max()
        assert ((a - b) * (NEW - NEW[::-1])).sum(1).min() > 0


def test_only_monotone_goes_with_growth():
    for options in {"lipschitz": 1}, {"slope_bounds": (0, 1)}, {"homogeneous": True}:
        with pytest.raises(ValueError, match="it does go with monotone"):
            cnfjax.fit(X, X[:, 0], strong_convexity=0, **options)
    with pytest.raises(ValueError, match="adds a quadratic"):
        cnfjax.fit(X, X[:, 0], strong_convexity=1, monotone=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("truth", "monotone"),
    [(lambda x: np.square(x).sum(1) ** 2, None), (lambda x: x.sum(1).clip(0) ** 3, 1)],
)
def test_fit_follows_growth_beyond_its_samples(truth, monotone):
    model, _ = cnfjax.fit(X, truth(X), strong_convexity=0, monotone=monotone)
    assert error(model(NEW), truth(NEW)) < 0.02
    assert error(model(2 * NEW), truth(2 * NEW)) < 0.25
    if monotone:
        again, _ = cnfjax.fit(X, truth(X), start=model, strong_convexity=0, monotone=1, steps=100)
        for each in model, again, cnfjax.to_params(model):
            assert slopes(each, 10 * NEW).min() >= 0


@pytest.mark.slow
def test_a_monotone_power_with_a_context_is_exported_and_solved(tmp_path):
    context = np.random.default_rng(2).uniform(-1, 1, (600, 1))
    y = (X.sum(1) + context[:, 0]).clip(0) ** 3
    model, _ = cnfjax.fit(X, y, context=context, strong_convexity=0, monotone=1, steps=600)
    assert error(model(NEW, [0.5]), (NEW.sum(1) + 0.5).clip(0) ** 3) < 0.1
    assert slopes(model.at([3.0]), 10 * NEW).min() >= 0
    cnfjax.export(tmp_path / "model.py", model)
    exported = runpy.run_path(tmp_path / "model.py")["model"]
    np.testing.assert_allclose(exported(NEW, context[:400]), model(NEW, context[:400]), 1e-5, 1e-5)

    x, parameter = cp.Variable(3), cp.Parameter(1, value=[0.5])
    objective = cnfjax.to_cvxpy(model, x, parameter) - 3 * cp.sum(x)
    problem = cp.Problem(cp.Minimize(objective), [x >= -1, x <= 1])
    assert problem.is_dpp()
    expected = cnfjax.argmin(model.at([0.5]), cost=-3.0, lower=-1, upper=1).value
    assert problem.solve() == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("driver", [cnfjax.regress, cnfjax.reconstruct])
def test_other_drivers_take_the_same_shape(driver):
    x = np.linspace(-1, 1, 9)
    model, _ = driver(x, np.exp(x), strong_convexity=0, monotone=1)
    np.testing.assert_allclose(model(x), np.exp(x), atol=0.05)
