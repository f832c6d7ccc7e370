"""`init_smooth`, and the shapes that raw parameters keep for every value of their leaves."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given, settings

from benchmarks import smooth as benchmark
from cnfjax import (
    MaxAffine,
    fit,
    init,
    init_smooth,
    lipschitz_bound,
    lipschitz_lower_bound,
    minimize,
)
from tests.references import assert_convex, bowl, relative_rmse, scrambled, seeds
from tests.zoo import KEY, specimen

X = np.float32(np.random.default_rng(0).normal(size=(60, 3)))
NEAR_AND_FAR = np.vstack([X, 1e3 * X])


@jax.jit
def slopes_of(params):
    return jax.vmap(jax.grad(params))(NEAR_AND_FAR)


@pytest.mark.quick_compile
@settings(max_examples=20)
@given(seed=seeds)
@pytest.mark.slow
def test_shapes_hold_for_any_leaves(seed):
    size = 10.0 ** (seed % 5 - 2)
    smooth, network = (scrambled(specimen(n), seed, size) for n in ("raw smooth", "raw monotone"))
    slopes = np.float64(slopes_of(smooth))
    assert (slopes * [1, 0, -1]).min() >= 0
    assert np.linalg.norm(slopes, axis=1).max() <= lipschitz_bound(smooth) <= 2
    assert slopes_of(network).min() >= 0
    assert_convex(smooth, NEAR_AND_FAR)


@pytest.mark.quick_compile
@pytest.mark.parametrize("mu", [0, 0.5, 3])
def test_strong_convexity_holds_and_starts_round(mu):
    params = init_smooth(KEY, 3, strong_convexity=mu)
    spectra = jax.jit(lambda p: jax.numpy.linalg.eigvalsh(jax.vmap(jax.hessian(p))(X)))
    np.testing.assert_allclose(spectra(params), max(mu, 1), rtol=0.3)
    for seed in range(5):
        eigenvalues = spectra(scrambled(params, seed, 0.3))
        assert eigenvalues.min() >= mu - 1e-6 * eigenvalues.max()


@pytest.mark.slow
@pytest.mark.quick_compile
def test_a_quadratic_has_no_constant_and_always_a_minimum(x64):
    params = jax.tree.map(np.float64, specimen("strongly convex"))
    assert lipschitz_bound(params) == lipschitz_lower_bound(params).value == np.inf
    tilted = params + MaxAffine([[500.0, 0, -3]], [0.0])
    found = minimize(tilted)
    assert found.status == "optimal"
    assert np.abs(jax.grad(tilted)(found.x)).max() < 0.05

    flat = jax.tree.map(np.array, init_smooth(KEY, 2, strong_convexity=0))
    flat.unconstrained["quadratic"][:, 1] = 0
    core = flat.convex_core
    flat = type(core)(core.slope, core.intercept, core.terms[:-1])  # without the power
    assert minimize(flat + MaxAffine([[9.0, 0]], [0.0])).status == "optimal"
    assert minimize(flat + MaxAffine([[0, 9.0]], [0.0])).status == "unbounded"


@pytest.mark.slow
@jax.numpy_dtype_promotion("standard")  # for optax
@jax.numpy_rank_promotion("allow")
def test_the_default_learns_an_energy_from_its_gradients():
    (x, stress, _), (queries, truth, hessians) = benchmark.stresses(0), benchmark.stresses(1)
    params = benchmark.train(benchmark.gradients_of, init_smooth(KEY, 3), x, stress, 0.01)
    first, second = (jax.jit(jax.vmap(d(params)))(queries) for d in (jax.grad, jax.hessian))
    assert benchmark.relative_error(first, truth) < 0.008
    assert benchmark.relative_error(second, hessians) < 0.08


@pytest.mark.slow
@jax.numpy_dtype_promotion("standard")
@pytest.mark.parametrize("start", [functools.partial(init_smooth, lipschitz=2), init])
def test_a_shape_does_not_stop_training(start):
    x, queries = np.float32(np.random.default_rng(1).normal(size=(2, 1000, 3)))
    y, truth = (np.logaddexp(z[:, 0], z[:, 1]) + z[:, 2] / 2 - 0.9 for z in (x, queries))
    params = benchmark.train(benchmark.values_of, start(KEY, 3, monotone=1), x, y, 0.01)
    assert relative_rmse(params(queries), truth) < 0.03


@pytest.mark.slow
def test_fit_takes_it_as_an_architecture_or_a_start():
    x = np.random.default_rng(0).uniform(-1, 1, (300, 3))
    # The start keeps its least curvature of 0.5, and the bowl has a flat direction.
    y = bowl(x) + (x**2).sum(1) / 4
    for options in {"architecture": init_smooth}, {"start": specimen("strongly convex")}:
        assert fit(x, y, steps=1000, **options)[1].rmse < 0.05 * y.std()
    with pytest.raises(ValueError, match="Pass them to fit"):
        fit(x, bowl(x), architecture=functools.partial(init_smooth, monotone=1))
    with pytest.raises(ValueError, match="quadratic"):
        fit(x, bowl(x), start=specimen("strongly convex"), lipschitz=9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strong_convexity": 0, "lipschitz": 1}, "slopes have no bound"),
        ({"strong_convexity": 1, "monotone": [0, 1, 0]}, "slopes have no bound"),
        ({"strong_convexity": -1}, "strong_convexity must be"),
        ({"lipschitz": 0}, "lipschitz must be"),
        ({"monotone": 2}, "monotone must be"),
        ({"monotone": [1, 1]}, r"shaped \(2,\)"),
        ({"hinges": -1}, "hinges must be"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        init_smooth(KEY, 3, **options)
