"""Covariates, expectiles and multiplicative errors, against whole programs."""

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize

from cnfjax import regress
from cnfjax.sklearn import ConvexRegressor


def firms(seed, count=30, dim=2, noise=0.1):
    rng = np.random.default_rng(seed)
    x = rng.uniform(0.5, 3, (count, dim))
    z = np.c_[rng.normal(size=count) + x[:, 0] ** 2 / 2, rng.random(count) < 0.4]
    return x, z, np.linalg.norm(x, axis=1), noise * rng.normal(size=count)


def whole_program(x, y, z, weights, loss, sign, homogeneous):
    values, slopes, b = cp.Variable(len(x)), cp.Variable(x.shape, nonneg=True), cp.Variable(2)
    heights = values - cp.sum(cp.multiply(slopes, x), axis=1)
    rows = [sign * (heights + slopes @ point - values[i]) <= 0 for i, point in enumerate(x)]
    errors = y - values - z @ b
    losses = {
        "squared": cp.square(errors),
        "huber": cp.huber(errors, 0.05) / 2,
        "quantile": 0.8 * cp.pos(errors) + 0.2 * cp.neg(errors),
        "expectile": 0.8 * cp.square(cp.pos(errors)) + 0.2 * cp.square(cp.neg(errors)),
    }[loss]
    problem = cp.Problem(cp.Minimize(weights @ losses), rows + [heights == 0] * homogeneous)
    return problem.solve(cp.CLARABEL, canon_backend="SCIPY")


LOSSES = {"squared": {}, "huber": {"delta": 0.05}, "quantile": {"quantile": 0.8}}
LOSSES["expectile"] = LOSSES["quantile"]


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("has_covariates", [False, True])
def test_the_optimum_is_that_of_the_whole_program(loss, seed, has_covariates):
    sign, homogeneous = (-1) ** seed, seed == 2
    x, z, f, noise = firms(seed, dim=1 if seed == 3 else 2)
    z = has_covariates * z
    y = (f if sign > 0 else np.sqrt(x).sum(1)) + z @ [0.5, -1] + noise
    weights = np.linspace(0.5, 2, len(y))
    given = z * [1e6, 1e-3] + [1e9 * (not homogeneous), 0] if has_covariates else None
    shape = {"monotone": 1, "concave": sign < 0, "homogeneous": homogeneous}
    model, report = regress(
        x, y, covariates=given, weights=weights, loss=loss, ridge=0, **shape, **LOSSES[loss]
    )
    least = whole_program(x, y, z, weights, loss, sign, homogeneous)
    assert (report.converged, report.local) == (True, False)
    assert report.objective == pytest.approx(least, 2e-5)
    assert report.objective * (1 - report.gap) <= least * (1 + 1e-6)
    errors = y - model(x).ravel() - (given @ report.coefficients if has_covariates else 0)
    assert abs(errors).max() == pytest.approx(report.max_error, 1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_no_local_search_improves_the_log_loss(seed):
    x, z, f, noise = firms(seed, 25, 1, 0.2 + 0.3 * seed)
    x = x[:, 0]
    z = z + np.array([200, 0])
    y = 1e-20 * (1 + f**2) * np.exp(z @ [0.03, -0.4] + noise)
    model, report = regress(x, y, covariates=z, loss="log", monotone=1, ridge=0)
    errors = np.log(y / model(x)) - z @ report.coefficients
    assert (report.converged, report.local, np.isnan(report.gap)) == (True, True, True)
    assert report.objective == pytest.approx(errors @ errors)
    assert "local" in str(report)

    # Every increasing convex function of the samples is a sum of hinges.
    hinges = np.c_[np.ones(25), (x[:, None] - x).clip(0)]
    centred = z - z.mean(0)
    logs = np.log(y) - np.log(y).mean()
    found = minimize(
        lambda p: np.square(logs - np.log(hinges @ p[2:]) - centred @ p[:2]).sum(),
        np.r_[0, 0, np.full(26, 0.1)],
        bounds=[(None, None)] * 2 + [(1e-9, None)] * 26,
        method="SLSQP",
        options={"ftol": 1e-12, "maxiter": 1000},
    )
    assert report.objective == pytest.approx(found.fun, 1e-4)
    np.testing.assert_allclose(report.coefficients, found.x[:2], atol=2e-3)


@pytest.mark.parametrize("loss", ["squared", "log"])
def test_exact_data_gives_its_coefficients_by_default(loss):
    x, z, f, _ = firms(0, 60)
    z[:, 0] -= x[:, 0] ** 2 / 2
    x = np.tile(x[:30], (2, 1))
    f = np.tile(f[:30], 2)
    y = f * np.exp(z @ [0.3, -0.2]) if loss == "log" else f + z @ [0.3, -0.2]
    model, report = regress(x, y, covariates=z, loss=loss)
    np.testing.assert_allclose(report.coefficients, [0.3, -0.2], atol=1e-4)
    np.testing.assert_allclose(model(x), f, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["log", "huber", "expectile"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_planes": 4},
        {"max_planes": "auto", "homogeneous": True},
        {"lipschitz": 1.5, "ridge": 0.01},
        {"interval": (0.9, None)},
        {"strong_convexity": 0.01},
        {"alpha": 0.0, "slope_bounds": (0, 2)},
    ],
    ids=str,
)
def test_covariates_go_with_every_option(loss, options):
    x, z, f, noise = firms(1, 120, noise=0.03)
    f = f + 5 * options.get("strong_convexity", 0) * f**2
    terms = z @ [0.2, -0.3] + noise
    y = f * np.exp(terms) if loss == "log" else f + terms
    model, report = regress(x, y, covariates=z, loss=loss, **options)
    assert report.converged
    np.testing.assert_allclose(report.coefficients, [0.2, -0.3], atol=0.02)
    assert np.sqrt(np.square(model(x) / f - 1).mean()) < 0.04
    assert report.held_out_rmse is None or 0.02 < report.held_out_rmse < 0.06
    assert report.lipschitz <= options.get("lipschitz", np.inf)
    assert model(x).min() >= options.get("interval", [0])[0]


def table():
    x, z, f, noise = firms(2, 45, noise=0.01)
    frame = pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "age": z[:, 0]})
    frame["region"] = np.resize(["west", "east", "north"], 45)
    frame["year"] = pd.Categorical(np.arange(45) % 2 + 2020, [2021, 2020, 1999])
    terms = 0.1 * frame.age + 0.3 * (frame.region == "west") - 0.2 * (frame.year == 2020)
    return frame, f * np.exp(terms + noise)


def test_text_and_categories_become_indicators():
    frame, y = table()
    shape = {"loss": "log", "homogeneous": True, "ridge": 0}
    _, report = regress(frame[["a", "b"]], y, covariates=frame[["age", "region", "year"]], **shape)
    truth = {"age": 0.1, "region=north": 0, "region=west": 0.3, "year=2020": -0.2}
    assert report.coefficients == pytest.approx(truth, abs=0.02)
    assert "coefficient of region=west" in str(report)
    rows = frame[["age", "region"]].to_numpy().tolist()
    _, listed = regress(frame[["a", "b"]], y, covariates=rows, **shape)
    assert list(listed.coefficients) == ["0", "1=north", "1=west"]

    options = {"homogeneous": True, "ridge": 0, "options": {"loss": "log"}}
    estimator = ConvexRegressor(covariates=["age", "region", -1], **options).fit(frame, y)
    assert estimator.report_.coefficients == pytest.approx(report.coefficients)
    np.testing.assert_allclose(estimator.predict(frame[5:7]), y[5:7], 0.03)
    with pytest.raises(ValueError, match="'south', which is none of"):
        estimator.predict(frame.assign(region="south"))


def test_bad_covariates_are_named():
    frame, y = table()
    x = frame[["a", "b"]]
    for covariates, message in [
        (frame[["age"]].assign(one=7.1), "'one' is constant"),
        (frame[["age"]].assign(twice=2 * frame.age + frame.a), "'twice' is constant, or a linear"),
        (frame.region.where(frame.a > 1), "missing value in column 'region'"),
        (np.where(frame.a > 1, frame.age, np.nan), "covariates has a NaN"),
        (frame.age[:9], "a row for each of the 45"),
        (frame.age[::-1], "index of covariates"),
    ]:
        with pytest.raises(ValueError, match=message):
            regress(x, y, covariates=covariates)
    with pytest.raises(ValueError, match="needs y above 0, but row 3"):
        regress(x, y * (np.arange(45) != 3), loss="log")


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("ridge", [0, 0.1])
def test_covariates_need_no_slow_solver(loss, ridge, monkeypatch):
    monkeypatch.setattr("cnfjax.fitting.regress.fitter.solve_conic", None)
    x, z, f, noise = firms(0, 200)
    x[100:150] = x[150:]
    f[100:150] = f[150:]
    _, report = regress(
        x, f + z @ [0.5, -1] + noise, covariates=z, loss=loss, ridge=ridge, **LOSSES[loss]
    )
    assert report.converged
    assert report.gap < 2e-5
    assert report.coefficients[1] == pytest.approx(-1, abs=0.05)
