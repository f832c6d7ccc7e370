"""`minimize` against minima known by construction, at sizes far apart, and its statuses."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import linprog

from cnfjax import Functional, MaxAffine, from_weights, minimize, to_cnf
from cnfjax.models.cores.logsumexp import LogSumExp
from cnfjax.models.cores.smooth_norm import SmoothNorm
from cnfjax.models.cores.sum import Sum
from cnfjax.optimum import conic
from cnfjax.solvers import linear
from tests.references import smooth_model

pytestmark = [pytest.mark.quick_compile, pytest.mark.usefixtures("x64")]

BOXES = [{}, {"lower": -1e15, "upper": 1e15}]


def outcome(found):
    return found.value, found.status


def tangents(points, values, slopes):
    return MaxAffine(slopes, values - slopes * points)


def planted(rng):
    """Planes whose maximum is least at a known point, where it is 1. Every number is exact."""
    dim, spread = rng.integers(1, 7), rng.choice([0, 10, 20, 40])
    touching = rng.integers(-9, 10, (rng.integers(1, dim + 1), dim))
    others = rng.integers(-9, 10, (rng.integers(30), dim))
    slopes = np.vstack([touching, -touching.sum(0), others]).astype(float)
    sizes = 2.0 ** rng.integers(0, spread + 1, len(slopes))
    sizes[0] = 1
    depths = 2.0 ** rng.integers(0, 50, len(slopes)) * (np.arange(len(slopes)) > len(touching))
    best = rng.integers(-50, 50, dim)
    units = 2.0 ** rng.integers(-spread // 2, spread // 2 + 1, dim)
    slopes *= sizes[:, None]
    return slopes / units, 1 - slopes @ best - depths, best * units


def check_planted(seed, convert=lambda model: model):
    rng = np.random.default_rng(seed)
    slopes, intercepts, best = planted(rng)
    row = rng.integers(-3, 4, len(best)) * np.abs(slopes).max(0)
    options = [*BOXES, {"lower": best}, {"A_eq": row, "b_eq": row @ best}][seed % 4]
    found = minimize(convert(MaxAffine(slopes, intercepts)), **options)
    assert found.status == "optimal"
    heights, sizes = slopes @ found.x + intercepts, np.abs(slopes) @ np.abs(found.x)
    assert found.value == pytest.approx(heights.max(), abs=1e-15 * sizes[heights > -1].max())
    # Only the rounding of planes that touch the minimum may show.
    flattest = (np.abs(slopes) @ np.abs(best))[slopes @ best + intercepts == 1]
    assert found.value == pytest.approx(1, abs=1e-8 + 1e-13 * flattest.max())


def check_statuses(seed):
    """A small program with whole numbers, which any solver gets right, in awkward units."""
    rng = np.random.default_rng(seed)
    dim, count, rows = rng.integers(1, 5), rng.integers(1, 9), rng.integers(1, 5)
    slopes, matrix = rng.integers(-3, 4, (count, dim)), rng.integers(-3, 4, (rows, dim))
    intercepts, limits = rng.integers(-5, 6, count), rng.integers(-5, 6, rows)
    low, equal = rng.choice([-np.inf, -2, 0], dim), rng.integers(2)
    cuts = np.block([[slopes, -np.ones((count, 1))], [matrix, np.zeros((rows, 1))]])
    right, split = np.append(-intercepts, limits), count + rows - equal
    program = cuts[:split], right[:split], cuts[split:], right[split:]
    program += ([(bound, None) for bound in (*low, None)],)
    truth = linprog(np.eye(dim + 1)[-1], *program)
    is_feasible = linprog(np.zeros(dim + 1), *program).success

    gain, units, by_row = (2.0 ** rng.integers(-20, 21, size) for size in (1, dim, rows))
    matrix, limits, split = by_row[:, None] * matrix / units, by_row * limits, rows - equal
    found = minimize(
        MaxAffine(gain * slopes / units, gain * intercepts), lower=low * units,
        A_ub=matrix[:split], b_ub=limits[:split], A_eq=matrix[split:], b_eq=limits[split:],
    )  # fmt: skip
    expected = "optimal" if truth.success else "unbounded" if is_feasible else "infeasible"
    assert found.status == expected
    if truth.success:
        assert found.value / gain[0] == pytest.approx(truth.fun, abs=1e-8)
        assert (matrix @ found.x - limits <= 1e-9 * by_row).all()


@pytest.mark.parametrize("seed", [*range(24), 135, 999])
def test_planes_of_sizes_far_apart(seed):
    check_planted(seed, to_cnf if seed % 5 == 1 else lambda model: model)


@pytest.mark.parametrize("seed", [*range(24), 183, 369])
def test_each_status_is_true(seed):
    check_statuses(seed)


@pytest.mark.parametrize("box", BOXES)
def test_wide_ranges_in_one_dimension(box):
    t = np.geomspace(1e-4, 10, 201)
    found = minimize(tangents(t, t**-2 + t, 1 - 2 * t**-3), **box)
    assert (found.status, found.value) == ("optimal", pytest.approx(1.5 * 2 ** (1 / 3), abs=3e-3))
    t = np.linspace(-25, 28, 213)
    model = tangents(t, np.cosh(t), np.sinh(t))
    far_off = MaxAffine(np.append(model.slopes, 1), np.append(model.intercepts, -1e9))
    assert minimize(model, **box).value == minimize(far_off, **box).value == pytest.approx(1)
    stage = MaxAffine([-(2.0**23), -45, -20, 0], [50 * 2.0**23, 5878, 4128, 2428])
    assert outcome(minimize(stage, **box)) == (2428, "optimal")


def absolute_values(kind):
    """`|a - 1| + 2 |b + 3|`, as each kind of core."""
    slopes, intercepts = np.array([[1.0, 0], [0, 2]]), np.array([-1.0, 6])
    pairs = np.stack([slopes, -slopes], 1), np.stack([intercepts, -intercepts], 1)
    if kind == "planes":
        signs = np.array([[1, 1], [1, -1], [-1, 1], [-1, -1]])
        return MaxAffine(signs @ slopes, signs @ intercepts)
    if kind == "network":
        planes = pairs[0].reshape(4, 2), pairs[1].ravel()
        return from_weights(*planes, [None, np.ones(4)], [np.zeros(4), 0])
    terms = (
        (LogSumExp, *pairs)
        if kind == "pools"
        else (SmoothNorm, slopes[:, None], intercepts[:, None])
    )
    return Sum(np.zeros(2), np.zeros(()), (terms[0](*terms[1:], np.zeros(2), np.ones(2)),))


@pytest.mark.parametrize("kind", ["planes", "network", "pools", "norms"])
def test_far_bounds_for_every_kind(kind):
    model = absolute_values(kind)
    for options, best in [
        (BOXES[1], [1, -3]),
        ({"lower": 1e10}, [1e10, 1e10]),
        ({"A_ub": [1, 1], "b_ub": -1e9}, [3 - 1e9, -3]),
    ]:
        found = minimize(model, **options)
        assert found.status == "optimal"
        assert found.value == pytest.approx(np.abs(np.subtract(best, [1, -3])) @ [1, 2], 1e-6, 1e-6)
    assert minimize(model, lower=1e10, A_ub=[1, 1], b_ub=2e10 - 1).status == "infeasible"


def test_smooth_models_with_far_planes_and_with_no_minimum():
    # The pool is log((e^x + e^-x + 0 + 0) / 4) near its minimum.
    planes = np.array([[[1.0], [-1], [1], [1e12]]]), np.array([[0, 0, -1e9, -1e13]])
    pool = LogSumExp(*planes, np.ones(1), np.ones(1))
    found = minimize(Sum(np.array([0.6]), np.zeros(()), (pool,)))
    assert found.status == "optimal"
    assert found.value == pytest.approx(np.log(1.25 / 2) - 0.6 * np.log(2), abs=1e-6)
    tilted = Sum(np.array([1.5]), np.zeros(()), (pool,))
    assert outcome(minimize(tilted)) == (-np.inf, "unbounded")
    assert outcome(minimize(tilted, **BOXES[1])) == (pytest.approx(-0.5e15), "optimal")


def test_a_slight_slope_is_followed_to_the_end():
    model = MaxAffine([[1e-12, 1], [1e-12, -1]], [1.0, 1.0])
    assert minimize(model).status == "unbounded"
    assert outcome(minimize(model, **BOXES[1])) == (pytest.approx(-999), "optimal")


@pytest.mark.parametrize("solver", [linear, conic])
def test_a_wrong_answer_from_the_solver_is_not_called_optimal(solver, monkeypatch):
    model, solve = absolute_values("planes") if solver is linear else smooth_model(0), solver._solve

    def stops_short(*arguments):
        step, *rest = solve(*arguments)
        return 0.01 * step, *rest

    monkeypatch.setattr(solver, "_solve", stops_short)
    monkeypatch.setattr(linear, "_pivot", stops_short)
    with pytest.warns(UserWarning, match="could not be shown"):
        found = minimize(model, lower=-5, upper=5)
    assert outcome(found) == (pytest.approx(float(model(found.x))), "inaccurate")


def test_bounds_and_rows_are_read_by_name():
    model = Functional(absolute_values("planes"), columns=("a", "b"))
    row = pd.DataFrame({"b": [-1], "a": [0]})
    found = minimize(model, upper=pd.Series({"b": 9, "a": 0}), A_ub=row, b_ub=-2)
    np.testing.assert_allclose(found.x, [0, 2])


def test_a_new_number_of_planes_compiles_nothing(caplog):
    rng = np.random.default_rng(0)
    planes = [MaxAffine(rng.normal(size=(count, 15)), np.zeros(count)) for count in (3, 4, 91)]
    first, *later = (Functional(core, origin=np.ones(15)) for core in planes)
    minimize(first)
    with jax.log_compiles():
        assert [minimize(model).status for model in later] == ["unbounded", "optimal"]
    assert "Compiling" not in caplog.text
