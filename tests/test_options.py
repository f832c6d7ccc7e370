"""Every shape in every driver, alone and in pairs. What is refused stands in one table."""

import functools
import itertools
import runpy

import jax
import numpy as np
import pytest

import cnfjax
from cnfjax import fit, init_smooth

pytestmark = [pytest.mark.quick_compile, pytest.mark.filterwarnings("ignore:The data contradicts")]

RNG = np.random.default_rng(0)
X = RNG.uniform(0.2, 2, (40, 2))
FAR = RNG.normal(size=(50, 2)) * np.geomspace(0.1, 30, 50)[:, None]
Z = np.sin(99 * X[:, 0])
SMALL = functools.partial(init_smooth, hinges=4, norms=2, logsumexps=1, planes=4)

OPTIONS = {
    "concave": True,
    "monotone": 1,
    "slope_bounds": (-2, 2),
    "lipschitz": 3,
    "homogeneous": True,
    "strong_convexity": 0.2,
}
REFUSED_WITH_STRONG_CONVEXITY = {
    "monotone": "The slopes of a quadratic take both signs.",
    "slope_bounds": "The slopes of a quadratic have no bound.",
    "lipschitz": "The slopes of a quadratic have no bound.",
    "homogeneous": "A homogeneous function is straight along each ray.",
}
DRIVERS = {
    "reconstruct": lambda f, **shape: cnfjax.reconstruct(X, f(X), **shape),
    "regress": lambda f, **shape: cnfjax.regress(X, f(X) + 0.01 * np.sin(99 * X[:, 0]), **shape),
    "convex_hull": lambda f, **shape: cnfjax.convex_hull(X, f(X), **shape),
    "refine": lambda f, **shape: cnfjax.refine(f, X, budget=20, **shape),
    "few planes": lambda f, **shape: cnfjax.regress(X, f(X), max_planes=8, ridge=0, **shape),
    "fit": lambda f, **shape: fit(X, f(X), architecture=SMALL, steps=600, **shape),
    "log loss": lambda f, **shape: cnfjax.regress(X, f(X), loss="log", **shape),
    "expectile": lambda f, **shape: cnfjax.regress(X, f(X) + 0.01 * Z, loss="expectile", **shape),
    "covariates": lambda f, **shape: cnfjax.regress(X, f(X) + Z, covariates=Z, **shape),
    "fit with a symmetry": lambda f, **shape: DRIVERS["fit"](f, symmetry=np.eye(2)[::-1], **shape),
    "fit through Jacobians": lambda f, **shape: DRIVERS["fit"](
        f, gradients=(f(X + 1e-6 * FAR[:40]) - f(X)) / 1e-6, jacobians=FAR[:40], **shape
    ),
}


def function_with(names):
    def function(x):
        curved = np.square(x).sum(-1) / 4 if "strong_convexity" in names else np.hypot(*x.T)
        return 1.5 * x.sum(-1) - curved if "concave" in names else curved

    return function


def assert_shape(model, names, may_end=False):
    sign = -1 if "concave" in names else 1
    steps = 0.5 * np.eye(2)[:, None]
    points = np.vstack([FAR, X])
    before, here, after = (model(points + step) for step in (-steps, 0 * steps, steps))
    is_inside = np.isfinite([before, here, after]).all(0)
    assert is_inside.all() or (may_end and is_inside.sum() > 9)
    before, here, after = (values[is_inside] for values in (before, here, after))
    slopes = (after - here) / 0.5
    bends = sign * (after + before - 2 * here) / 0.25
    assert bends.min() >= ("strong_convexity" in names) * 0.2 - 1e-6
    assert "monotone" not in names or slopes.min() >= -1e-7
    assert "slope_bounds" not in names or abs(slopes).max() <= 2 + 1e-7
    assert "lipschitz" not in names or cnfjax.lipschitz_bound(model) <= 3 + 1e-9
    if "homogeneous" in names:
        np.testing.assert_allclose(model(9 * FAR), 9 * model(FAR), rtol=1e-7, atol=1e-7)


def cases():
    for driver, count in itertools.product(DRIVERS, (1, 2)):
        for names in itertools.combinations(OPTIONS, count):
            is_quick = count == 1 and driver in ("reconstruct", "regress", "convex_hull", "refine")
            marks = () if is_quick else pytest.mark.slow
            yield pytest.param(driver, names, marks=marks, id=f"{driver}-{'-'.join(names)}")


@pytest.mark.parametrize(("driver", "names"), list(cases()))
def test_a_shape_holds_or_is_refused_for_a_reason(driver, names):
    function = function_with(names)
    run = functools.partial(DRIVERS[driver], function, **{name: OPTIONS[name] for name in names})
    if "strong_convexity" in names and set(names) & set(REFUSED_WITH_STRONG_CONVEXITY):
        with pytest.raises(ValueError, match="strong_convexity adds a quadratic"):
            run()
        return
    model, report = run()
    assert np.std(model(X) - function(X)) < 0.1 * function(X).std()
    assert report.lipschitz == pytest.approx(cnfjax.lipschitz_bound(model))
    assert_shape(
        model, names, driver == "convex_hull" and not {"lipschitz", "slope_bounds"} & set(names)
    )


def test_a_homogeneous_fit_takes_alpha_and_few_planes_take_an_interval():
    x = np.c_[X, X.sum(1) + 1e-3 * RNG.normal(size=40)]
    y = np.hypot(*X.T)
    model, report = cnfjax.regress(x, y, homogeneous=True, alpha=0.01, ridge=0)
    assert report.dimension == 2
    np.testing.assert_allclose(model(4 * x), 4 * y, atol=0.02)
    model, report = cnfjax.regress(X, y, interval=(y - 0.02, y + 0.02), max_planes=6)
    assert report.planes <= 6
    assert abs(model(X) - y).max() <= 0.02 + 1e-9


@pytest.mark.slow
def test_strong_convexity_goes_with_a_start():
    y = np.square(X).sum(1)
    model, _ = fit(X, y, architecture=SMALL, steps=800, strong_convexity=0.2)
    refitted, report = fit(X, 1.1 * y, start=model, steps=400, strong_convexity=0.2)
    assert report.rmse < 0.03 * y.std()
    assert_shape(refitted, ["strong_convexity"])


@pytest.mark.slow
@pytest.mark.parametrize("names", [(), ("monotone", "homogeneous"), ("strong_convexity",)])
def test_a_context_goes_with_an_architecture_and_then_a_start(names, tmp_path):
    x, context = RNG.uniform(0.2, 2, (2, 400, 2))
    y = context[:, 0] * function_with(names)(x)
    shape = {name: OPTIONS[name] for name in names} | {"context": context}
    if "strong_convexity" in names:
        y = y + np.square(x).sum(1)
    model, _ = fit(x, y, architecture=functools.partial(SMALL, context=2), steps=500, **shape)
    moved = y + 0.3 * x[:, 1] * context[:, 1]
    refitted, report = fit(x, moved, start=cnfjax.to_params(model), steps=500, **shape)
    assert report.rmse < 0.3 * np.std(model(x, context) - moved)
    assert_shape(refitted.at(context[0]), names)

    trained = jax.tree.map(lambda leaf: leaf - 0.2, cnfjax.to_params(refitted))
    in_float64 = jax.tree.map(np.float64, trained)
    assert_shape(in_float64.at(context[0]), names)
    cnfjax.export(tmp_path / "model.py", refitted)
    exported = runpy.run_path(tmp_path / "model.py")["model"]
    np.testing.assert_allclose(exported(x[:5], context[:5]), refitted(x[:5], context[:5]), 1e-6)


@pytest.mark.slow
def test_a_homogeneous_fit_learns_a_norm_from_its_unit_sphere():
    x = FAR / np.linalg.norm(FAR, axis=1, keepdims=True)
    model, _ = fit(x, np.ones(len(x)), architecture=SMALL, steps=600, homogeneous=True)
    np.testing.assert_allclose(model(X), np.hypot(*X.T), rtol=0.03)
