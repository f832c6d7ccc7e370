"""`optimize` against programs that see the whole function."""

import cvxpy as cp
import numpy as np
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
