"""`optimize` against programs that see the whole function."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest

import cnfjax
from benchmarks import oracles
from cnfjax import optimize

BOX = {"lower": [-2, -2], "upper": [2.7, 4.6]}


def bowl(x):
    return 1 + np.square(x - 1).sum(1), 2 * (x - 1)


@pytest.mark.parametrize("seed", range(8))
def test_the_optimum_lies_between_the_bounds(seed):
    rng, sign = np.random.default_rng(seed), (-1) ** seed
    units, scale = 10.0 ** rng.integers(-4, 5, 5), 10.0 ** rng.integers(-6, 7)
    matrix, aim, cost, row = rng.normal(size=(9, 5)), rng.normal(size=9), *rng.normal(size=(2, 5))

    def oracle(x):
        assert abs((x[0] / units).sum() - 1) < 1e-8
        residual = matrix @ (x[0] / units) - aim
        return sign * scale * abs(residual).sum(), sign * scale * np.sign(residual) @ matrix / units

    z = cp.Variable(5, nonneg=True)
    objective = cp.Minimize(cp.norm1(matrix @ z - aim) + cost @ z)
    best = cp.Problem(objective, [cp.sum(z) == 1, row @ z <= row.mean()]).solve(cp.HIGHS)
    rows = {"A_eq": 1 / units, "b_eq": 1, "A_ub": [row / units], "b_ub": [row.mean()]}
    found = optimize(
        oracle, lower=0, upper=np.inf, cost=sign * scale * cost / units, concave=sign < 0, **rows
    )
    assert found.status == "optimal"
    assert sign * found.bound / scale <= best + 1e-12 <= sign * found.value / scale + 1e-8
    assert abs(found.value - found.bound) <= 1e-4 * abs(found.value)
    z.value = found.x / units
    assert sign * found.value / scale == pytest.approx(objective.value)
    assert found.model(found.x) == pytest.approx(oracle(found.x[None])[0], 1e-5)
    assert found.history.shape == (found.calls + 1, 2)


@pytest.mark.slow
def test_two_stages_take_no_more_calls_than_the_plain_level_method():
    oracle, problem = oracles.two_stage(0)
    found = optimize(oracle, **problem)
    assert found.status == "optimal"
    assert found.calls <= 32


@pytest.mark.parametrize("size", [1e3, 1e5])
def test_a_generous_box_costs_few_more_calls(size):
    found = optimize(bowl, lower=[-size, -2.3 * size], upper=2.9 * size, budget=70)
    assert found.status == "optimal"
    assert found.bound <= 1 <= found.value


def test_a_minimum_of_zero_is_proved():
    found = optimize(lambda x: (np.square(x - 1).sum(1), 2 * (x - 1)), **BOX)
    assert found.status == "optimal"
    assert found.bound <= 0 <= found.value < 1e-5


@pytest.mark.parametrize("failure", [RuntimeError, KeyboardInterrupt])
def test_nothing_is_lost_and_it_resumes(failure):
    asked = []

    def fragile(x):
        if len(asked) == 2:
            raise failure
        asked.append(x[0])
        return bowl(x)

    with pytest.warns(UserWarning, match="stopped after 2 calls"):
        stopped = optimize(fragile, **BOX)
    assert (stopped.status, type(stopped.exception)) == ("stopped", failure)
    np.testing.assert_array_equal(stopped.samples[0], asked)
    resumed = optimize(bowl, **BOX, samples=stopped.samples)
    assert resumed.status == "optimal"
    assert len(resumed.samples[0]) == resumed.calls + 2 <= optimize(bowl, **BOX).calls + 3
    assert optimize(bowl, **BOX, budget=2).status == "budget"


def test_earlier_samples_outside_the_constraints_are_only_cuts():
    x = np.ones((1, 2))
    found = optimize(bowl, lower=-2, upper=0, samples=(x, *bowl(x)))
    assert found.value == pytest.approx(3, 1e-4)


def test_separating_planes_lead_into_a_curved_set():
    def oracle(x):
        if (length := np.linalg.norm(normal := x[0] + 1)) <= 0.5:
            return bowl(x)
        return np.inf, normal, 0.5 * length - normal.sum()

    first = optimize(oracle, **BOX, budget=6)
    found = optimize(oracle, **BOX, samples=first.samples)
    best = 1 + (8**0.5 - 0.5) ** 2
    assert found.status == "optimal"
    assert found.bound <= best <= found.value <= best * (1 + 1e-4)
    assert np.isinf(found.samples[1]).sum() >= np.isinf(first.samples[1]).sum() > 0
    assert found.model(found.x) == pytest.approx(found.value)
    assert found.model([0, 0]) == np.inf

    nowhere = optimize(oracle, lower=[0, 0], upper=2)
    assert (nowhere.status, nowhere.x, nowhere.value) == ("infeasible", None, np.inf)
    assert optimize(oracle, **BOX, A_ub=[1, 1], b_ub=-9).calls == 0


@pytest.mark.parametrize(
    ("signs", "hint"), [((1, -1), "sign of the gradients flipped"), ((-1, -1), "concave=True")]
)
def test_contradictions_are_named(signs, hint):
    with pytest.raises(ValueError, match=rf"cut of sample \d passes .*{hint}") as caught:
        optimize(lambda x: [s * part for s, part in zip(signs, bowl(x), strict=True)], **BOX)
    assert len(caught.value.samples[0]) >= 2


def test_values_alone_prove_nothing():
    found = optimize(lambda x: bowl(x)[0], **BOX, cost=[1, 0], budget=120)
    assert (found.status, found.bound) == ("unproved", -np.inf)
    assert found.value == pytest.approx(1.75, 1e-3)
    assert "nothing is proved" in str(found)


def test_a_box_that_nothing_closes_is_refused():
    with pytest.raises(ValueError, match="upper is infinite in entry 1"):
        optimize(bowl, lower=0, upper=[1, np.inf])


@pytest.mark.parametrize("sign", [1, -1])
def test_a_box_that_the_constraints_imply_cuts_nothing_off(sign):
    # HiGHS ignores an entry this small, and so finds |x[0]| <= 1, where it may be 1.1.
    rows = {"A_ub": [[1, -1e-10], [-1, -1e-10]], "b_ub": [1, 1]}
    box = {"lower": [-np.inf, 0], "upper": [np.inf, 1e9]}
    found = optimize(lambda x: (2 + sign * x[0, 0], [sign, 0]), **box, **rows)
    assert found.status == "optimal"
    assert found.bound <= 0.9 <= found.value + 1e-8 <= 0.901


def test_entries_that_only_the_constraints_pin():
    rows = {"A_eq": [[1, 0, 0], [0, 1, 0]], "b_eq": [0, 3], "A_ub": [[0, 0, 1]], "b_ub": [4]}
    found = optimize(bowl, lower=[-np.inf, -np.inf, -1], upper=np.inf, **rows)
    assert found.status == "optimal"
    assert found.bound <= 6 <= found.value + 1e-8 <= 6.001


def test_the_summary_says_certified_only_of_a_proof():
    assert "inf (certified)" in str(optimize(bowl, **BOX, A_ub=[1, 1], b_ub=-9))
    outside = np.full((1, 2), 9.0)
    unasked = optimize(bowl, **BOX, samples=(outside, *bowl(outside)), budget=0)
    assert "nothing is proved" in str(unasked)


def test_the_history_has_both_bounds():
    found = optimize(bowl, **BOX)
    best, bound = (line.get_ydata() for line in cnfjax.plot.history(found).lines)
    assert (best[-1], bound[-1]) == (found.value, found.bound)


@pytest.mark.parametrize("upper", [200, 1000])
def test_huge_first_values_do_not_spoil_the_last(upper):
    found = optimize(lambda x: (np.exp(x), np.exp(x)), lower=0, upper=upper, cost=-2)
    assert found.converged
    assert found.bound <= 2 - 2 * np.log(2) <= found.value <= found.bound * (1 + 2e-4)
    if upper == 200:
        assert found.model(found.x) == pytest.approx(np.exp(found.x))


@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_a_generous_box_does_not_make_small_values_count_as_zero(scale):
    found = optimize(lambda x: [scale * part for part in bowl(x)], lower=[-1e5, -3e5], upper=2e5)
    assert (found.status, found.value / scale) == ("optimal", pytest.approx(1, 1e-4))


def test_a_constant_in_the_values_does_not_end_the_search():
    found = optimize(lambda x: (bowl(x)[0] + 1e9, bowl(x)[1]), **BOX)
    assert found.converged
    np.testing.assert_allclose(found.x, 1, atol=0.3)


@pytest.mark.parametrize("factor", [1e-10, 1, 1e10])
def test_a_row_limits_x_at_any_size(factor):
    def oracle(x):
        return bowl(x / 1e10)[0], bowl(x / 1e10)[1] / 1e10

    found = optimize(oracle, lower=0, upper=np.inf, A_ub=[[factor, factor]], b_ub=[1e10 * factor])
    assert (found.status, found.value) == ("optimal", pytest.approx(1.5, 1e-4))


@pytest.mark.parametrize("upper", [100, 1000])
def test_benders_with_a_barrier_solver_whose_first_answers_are_noise(upper):
    demand = np.random.default_rng(0).uniform(20, 40, (10, 2))
    z, capacity, short = cp.Variable(2), cp.Parameter(2), cp.Variable((10, 2), nonneg=True)
    link = z == capacity
    recourse = cp.Problem(cp.Minimize(cp.sum(short) / 2), [link, short >= demand - z[None]])

    def oracle(x):
        capacity.value = x[0]
        return recourse.solve(cp.CLARABEL, canon_backend="SCIPY"), -link.dual_value

    # Each capacity is best at one of its demands.
    least = (demand + np.maximum(demand[:, None] - demand, 0).sum(0) / 2).min(0).sum()
    found = optimize(oracle, lower=0, upper=upper, cost=[1, 1])
    assert (found.status, found.value) == ("optimal", pytest.approx(least, 1e-4))
    assert found.bound <= least * (1 + 1e-8)


def test_a_huge_value_does_not_excuse_a_contradiction():
    x, y, slopes = [0, 1, 2, 1e6], [0, 1, 0, 1e12], [0, 0, 0, 2e6]
    with pytest.raises(ValueError, match="cut of sample 1 passes 1 above"):
        optimize(bowl, lower=0, upper=1e6, samples=(x, y, slopes))


def test_an_infinite_slope_on_a_bound_or_a_row():
    w = np.array([1, 2, 5, 0.1, 3])

    def utility(x):
        shares = np.append(x, 1 - x.sum()).clip(0)
        with np.errstate(divide="ignore", invalid="ignore"):
            slopes = w / 2 / np.sqrt(shares)
            return w @ np.sqrt(shares), slopes[:-1] - slopes[-1]

    found = optimize(utility, concave=True, lower=0, upper=1, A_ub=[[1] * 4], b_ub=[1])
    assert found.converged
    assert found.value <= np.linalg.norm(w) <= found.bound
    assert len(found.samples[2]) == found.calls > np.isfinite(found.samples[2]).all(1).sum()


def test_a_nan_gradient_loses_no_other():
    asked = []

    def oracle(x):
        asked.append(x)
        value, slope = bowl(x)
        return value, slope * (np.nan if len(asked) == 3 else 1)

    first = optimize(oracle, **BOX, budget=5)
    x, y, gradients = first.samples
    np.testing.assert_array_equal(np.delete(gradients - bowl(x)[1], 2, 0), np.zeros((4, 2)))
    assert np.isnan(gradients[2]).all()
    assert optimize(oracle, **BOX, samples=first.samples).converged
    # Earlier values without gradients do not stop the later ones from being used.
    assert optimize(bowl, **BOX, samples=(x, y)).converged

    with pytest.warns(UserWarning, match="last 5 answers had a NaN"):
        assert optimize(lambda x: (bowl(x)[0], np.nan * x), **BOX).status == "stopped"


def test_it_never_touches_the_warning_filters(monkeypatch):
    def spied(*arguments, **options):
        filters.append(list(warnings.filters))
        # Another thread is still warned meanwhile.
        with ThreadPoolExecutor(1) as pool, pytest.raises(UserWarning, match="any values"):
            pool.submit(cnfjax.reconstruct, np.eye(3), [0, 1, 2]).result()
        return cnfjax.reconstruct(*arguments, **options)

    filters = []
    monkeypatch.setattr("cnfjax.oracles.samples.reconstruct", spied)
    optimize(lambda x: bowl(x)[0], **BOX, budget=10)
    assert filters == [warnings.filters]


@pytest.mark.parametrize(
    "solve",
    [
        lambda **options: optimize(bowl, **BOX | options),
        lambda **options: cnfjax.minimize(cnfjax.MaxAffine([[1.0, 1]], [0.0]), **options),
    ],
)
def test_shuffled_labels_and_masks_are_refused(solve):
    matrix = pd.DataFrame([[-1, 0], [0, -1]], index=["r1", "r2"])
    limits = pd.Series({"r2": 0.5, "r1": -0.3})
    for kind in "ub", "eq":
        with pytest.raises(ValueError, match=f"A_{kind}.*b_{kind}|b_{kind}.*A_{kind}"):
            solve(**{f"A_{kind}": matrix, f"b_{kind}": limits})
    masked = np.ma.array([9, 0], mask=[1, 0])
    for name in "lower", "upper", "cost":
        with pytest.raises(ValueError, match=f"^{name} "):
            solve(**{name: masked})
    with pytest.raises(ValueError, match=r"^b_ub "):
        solve(A_ub=np.eye(2), b_ub=masked)
