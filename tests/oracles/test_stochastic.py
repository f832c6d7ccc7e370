"""`optimize` with limits, parts, whole units, errors and values alone, against whole programs."""

import itertools

import cvxpy as cp
import numpy as np
import pytest
from scipy import sparse

from benchmarks import oracles
from cnfjax import optimize

BOX = {"lower": [-2, -2], "upper": [2.7, 4.6]}


def bowl(x):
    return 1 + np.square(x - 1).sum(1), 2 * (x - 1)


def disc(x):
    return np.square(x + 1).sum(1) - 0.25, 2 * (x + 1)


def alone(function):
    return lambda x: function(x)[0]


class Problem:
    """Deviations in parts, a ball and two faces of a cube as limits, and a plane, in any units."""

    def __init__(self, seed, whole=(0, 0, 0, 0)):
        rng = np.random.default_rng(seed)
        self.whole = np.array(whole, bool)
        self.units = np.where(whole, 1, 10.0 ** rng.integers(-4, 5, 4))
        self.sign = (-1) ** seed
        self.scale = self.sign * 10.0 ** rng.integers(-5, 6)
        self.matrix = rng.normal(size=(7, 4))
        self.aim = 4 * rng.normal(size=7)
        self.cost = rng.normal(size=4) / 3
        self.options = {
            "lower": -4 * self.units,
            "upper": 6 * self.units,
            "cost": self.scale * self.cost / self.units,
            "A_eq": sparse.csr_array([1 / self.units]),
            "b_eq": [2],
            "integrality": whole,
            "concave": self.sign < 0,
        }

    def parts(self, x):
        np.testing.assert_allclose((x / self.units).sum(1), 2, atol=1e-7)
        residuals = x / self.units @ self.matrix.T - self.aim
        slopes = np.sign(residuals)[..., None] * self.matrix / self.units
        return self.scale * (abs(residuals) + 1), self.scale * slopes

    def total(self, x):
        return tuple(part.sum(1) for part in self.parts(x))

    def ball(self, x):
        z = x / self.units - [2, 0, 0, 0]
        return 1e3 * (np.square(z).sum(1) - 4.5), 2e3 * z / self.units

    def faces(self, x):
        z = x[:, 1:3] / self.units[1:3]
        return abs(z) - 1.2, np.sign(z)[..., None] * np.eye(4)[1:3] / self.units

    def least(self):
        z = cp.Variable(4, bounds=[-4, 6])
        objective = cp.Minimize(cp.norm1(self.matrix @ z - self.aim) + 7 + self.cost @ z)
        rows = [cp.sum(z) == 2, cp.sum_squares(z - [2, 0, 0, 0]) <= 4.5, cp.abs(z[1:3]) <= 1.2]
        if not self.whole.any():
            return cp.Problem(objective, rows).solve(cp.CLARABEL)
        pins = cp.Parameter(self.whole.sum())
        problem = cp.Problem(objective, [*rows, z[self.whole] == pins])
        ranges = np.array([range(5), range(-1, 2), range(-1, 2), range(-2, 3)], object)
        values = []
        for pins.value in map(np.array, itertools.product(*ranges[self.whole])):
            values.append(problem.solve(cp.CLARABEL))
        return min(values)

    def check(self, found, close=1e-4):
        least = self.least()
        point = found.x[None]
        assert self.ball(point)[0] <= 0
        assert (self.faces(point)[0] <= 0).all()
        assert (found.x == found.x.round())[self.whole].all()
        assert (found.samples[0] == point).all(1).any()
        assert found.value == pytest.approx(self.total(point)[0] + self.options["cost"] @ found.x)
        assert found.bound / self.scale - 1e-6 <= least <= found.value / self.scale + 1e-6
        assert found.value / self.scale <= least * (1 + close)
        assert found.history.shape == (found.calls + 1, 2)


WHOLE = (0, 0, 0, 0), (1, 1, 1, 1), (1, 0, 1, 0)


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(i, marks=pytest.mark.slow) for i in range(2, 8))]
)
@pytest.mark.parametrize("whole", WHOLE)
@pytest.mark.parametrize("form", ["parts", "total", "values", "limits' values"])
def test_every_combination_keeps_the_limits_and_is_best(seed, whole, form):
    problem = Problem(seed, whole)
    oracle = {"parts": problem.parts, "values": alone(problem.parts)}.get(form, problem.total)
    ball = alone(problem.ball) if "values" in form else problem.ball
    found = optimize(oracle, constraint=[ball, problem.faces], budget=2000, **problem.options)
    problem.check(found, 1e-3 if "values" in form else 1e-4)
    assert found.status == ("unproved" if "values" in form else "optimal")
    assert found.certified == (found.converged and not any(whole))
    assert ("rests on HiGHS" in str(found)) == (found.converged and any(whole))


@pytest.mark.parametrize("whole", WHOLE)
@pytest.mark.parametrize("by_values", [False, True])
def test_an_interrupt_in_a_constraint_loses_nothing(whole, by_values):
    problem = Problem(3, whole)
    ball = alone(problem.ball) if by_values else problem.ball
    turns = itertools.count()

    def fragile(x):
        if next(turns) == 2:
            raise KeyboardInterrupt
        return ball(x)

    def solve(first, **options):
        limits = [first, problem.faces]
        return optimize(problem.parts, constraint=limits, **problem.options, **options)

    with pytest.warns(UserWarning, match="stopped after"):
        stopped = solve(fragile)
    assert np.isfinite(stopped.samples[1]).all(1).sum() == 3
    found = solve(ball, samples=stopped.samples, budget=2000)
    for earlier, later in zip(stopped.samples, found.samples, strict=True):
        np.testing.assert_array_equal(earlier, later[: len(earlier)])
    problem.check(found, 1e-3)


def test_a_limit_alone_and_one_that_nothing_keeps():
    found = optimize(None, cost=[1, 1], constraint=disc, **BOX)
    assert found.bound <= -2 - 0.5**0.5 <= found.value <= found.bound + 3e-4
    assert found.model([0, 0]) == np.inf
    nowhere = optimize(bowl, constraint=disc, lower=[0, 0], upper=3)
    assert (nowhere.status, nowhere.x) == ("infeasible", None)
    between = optimize(bowl, constraint=lambda x: disc(x - 1.5), integrality=1, **BOX)
    assert (between.status, between.x) == ("infeasible", None)
    with pytest.raises(ValueError, match="oracle must be a function"):
        optimize(None, **BOX)


def test_a_limit_that_is_never_negative():
    def excess(x):
        value, slope = disc(x)
        return value.clip(0), slope * (value > 0)

    found = optimize(bowl, constraint=excess, **BOX)
    assert (found.status, excess(found.x[None])[0]) == ("optimal", 0)
    assert found.bound <= 1 + (8**0.5 - 0.5) ** 2 <= found.value


def test_the_last_call_goes_to_a_feasible_point():
    found = optimize(None, cost=[1, 1], constraint=disc, budget=14, **BOX)
    assert found.calls <= 14
    assert found.value == pytest.approx(-2 - 0.5**0.5, 0.02)


def test_a_thousand_parts_save_calls():
    demand = np.random.default_rng(0).uniform(0, 10, (1000, 5))

    def shortage(x):
        lacking = (demand - x).clip(0)
        return lacking.sum(1)[None] / 250, (lacking > 0)[None] / -250

    options = {"lower": 0, "upper": 30, "cost": np.ones(5)}
    found = optimize(shortage, **options)
    best = np.quantile(demand, 0.75, 0, method="inverted_cdf")
    assert found.bound <= shortage(best)[0].sum() + best.sum() <= found.value
    assert found.converged
    assert found.calls < optimize(lambda x: [p.sum(1) for p in shortage(x)], **options).calls
    assert found.samples[2].shape == (found.calls, 1000, 5)
    assert optimize(shortage, **options, samples=found.samples).calls == 0


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("limited", [False, True])
def test_the_bound_allows_for_errors_within_the_tolerance(seed, limited):
    rng = np.random.default_rng(seed)

    def blurred(function):
        return lambda x: (function(x)[0] + rng.choice([-1e-3, 1e-3]), function(x)[1])

    limit = blurred(disc) if limited else None
    found = optimize(blurred(bowl), constraint=limit, tolerance=1e-3, gap=0, budget=100, **BOX)
    least = 1 + limited * (8**0.5 - 0.5) ** 2
    assert (found.status, found.certified) == ("stalled", True)
    assert (
        found.bound <= least <= bowl(found.x[None])[0] <= found.bound + (0.04 if limited else 5e-3)
    )
    assert not limited or disc(found.x[None])[0] <= 0


def test_errors_name_their_remedy():
    rng = np.random.default_rng(0)
    with pytest.raises(ValueError, match=r"tolerance=.*noisy=True"):
        optimize(lambda x: (bowl(x)[0] + rng.normal(), bowl(x)[1]), **BOX)
    for answer in np.inf, (np.inf, [0, 0]):
        with pytest.raises(ValueError, match=r"an infinity.*\(inf, a, b\)"):
            optimize(lambda x, answer=answer: answer, **BOX)
    with pytest.raises(ValueError, match=r"answers of constraint\[1\] are not those of a convex"):
        optimize(bowl, constraint=[disc, lambda x: [-part for part in bowl(x)]], **BOX)
    with pytest.warns(UserWarning, match=r"shaped \(1, 2, 3\); they must match"):
        optimize(lambda x: (np.ones((1, 3)), np.ones((1, 2, 3))), **BOX)
    with pytest.raises(ValueError, match="integrality must be"):
        optimize(bowl, integrality=2, **BOX)
    with pytest.raises(ValueError, match="noisy=True takes no"):
        optimize(bowl, integrality=1, noisy=True, **BOX)


def newsvendor(rng, by_values=False):
    """The mean cost is `x + 0.2 (10 - x)^2` in each entry: 8.75 at 7.5."""

    def oracle(x):
        lacking = (rng.uniform(0, 10, (len(x), 400 if by_values else 20, 3)) - x[:, None]).clip(0)
        values = 4 * lacking.mean(1).sum(1)
        return values if by_values else (values, -4 * (lacking > 0).mean(1))

    return oracle


def test_a_noisy_value_is_unbiased_and_its_error_is_honest():
    scores, excesses = [], []
    for seed in range(40):
        oracle = newsvendor(np.random.default_rng(seed))
        found = optimize(oracle, lower=0, upper=30, cost=[1, 1, 1], noisy=True, budget=40)
        truth = (found.x + 0.2 * np.square((10 - found.x).clip(0))).sum()
        scores.append((found.value - truth) / found.standard_error)
        excesses.append(truth / 26.25 - 1)
        assert (found.status, found.bound, found.certified) == ("unproved", -np.inf, False)
    assert "certified" not in str(found)
    assert np.median(excesses) < 0.003
    assert abs(np.mean(scores)) < 0.6 < np.std(scores) < 2.5


@pytest.mark.parametrize("by_values", [False, True])
def test_a_noisy_search_resumes(by_values):
    oracle = newsvendor(np.random.default_rng(0), by_values)
    options = {"lower": 0, "upper": 30, "cost": [1, 1, 1], "A_eq": [1, -1, 0], "b_eq": 0}
    first = optimize(oracle, **options, noisy=True, budget=20)
    again = optimize(oracle, **options, noisy=True, samples=first.samples, budget=0)
    assert (again.value, again.standard_error) == (first.value, first.standard_error)
    found = optimize(oracle, **options, noisy=True, samples=first.samples, budget=300)
    assert len(found.samples[0]) == 320
    np.testing.assert_allclose(found.x, 7.5, atol=1.2 if by_values else 0.3)


def test_a_good_start_saves_calls():
    oracle, problem = oracles.least_deviations(8)
    cold = optimize(oracle, **problem)
    warm = optimize(oracle, **problem, start=cold.x + 1e-3)
    np.testing.assert_array_equal(warm.samples[0][0], cold.x + 1e-3)
    assert warm.converged
    assert warm.calls < 0.8 * cold.calls
    assert optimize(bowl, **BOX, start=[9, 0], budget=1).x.tolist() == [2.7, 0]


def test_values_alone_on_maxquad():
    oracle, dim, _ = oracles.classical()["MAXQUAD"]
    sizes = []

    def values(x):
        sizes.append(len(x))
        return [oracle(row[None])[0] for row in x]

    found = optimize(values, **oracles.classical_box(dim))
    assert (found.status, found.calls) == ("budget", 500)
    assert found.value < -0.83
    assert set(sizes[1:-1]) == {dim + 2}


@pytest.mark.parametrize("seed", range(3))
def test_differences_survive_the_kinks_that_the_search_lands_on(seed):
    rng = np.random.default_rng(seed)
    slopes, intercepts = rng.normal(size=(50, 5)), rng.normal(size=50)
    z = cp.Variable(5)
    least = cp.Problem(cp.Minimize(cp.max(slopes @ z + intercepts) + cp.sum_squares(z) / 10))
    found = optimize(
        lambda x: (x @ slopes.T + intercepts).max(1) + np.square(x).sum(1) / 10,
        lower=np.full(5, -3),
        upper=3,
    )
    assert found.value == pytest.approx(least.solve(cp.CLARABEL), 3e-4)


@pytest.mark.parametrize(
    ("spoil", "close"),
    [
        (np.float32, 1e-3),
        (lambda y: y.round(4), 2e-3),
        (lambda y: y + 1e-6 * np.sin(1e9 * y), 1e-3),
        (lambda y: y + 1e6 - 1e6, 1e-3),
    ],
)
def test_differences_find_their_step_in_coarse_values(spoil, close):
    found = optimize(lambda x: spoil(bowl(x)[0] + abs(x[:, 0] - 2)), **BOX)
    assert found.value == pytest.approx(1.75, close)


@pytest.mark.parametrize("take", [lambda x: x[0], lambda x: x.reshape(2), lambda x: x])
def test_a_function_of_one_point_needs_no_batch(take):
    found = optimize(lambda x: 1 + np.square(take(x) - 1).sum(), **BOX)
    assert found.value == pytest.approx(1, 2e-4)
    assert found.calls == len(found.samples[0])


def test_differences_resume_in_the_middle_of_a_stencil():
    found = optimize(alone(bowl), **BOX, budget=3)
    while found.status == "budget":
        found = optimize(alone(bowl), **BOX, budget=3, samples=found.samples)
        assert len(found.samples[0]) < 150
    assert found.value == pytest.approx(1, 2e-4)


def test_whole_points_alone_are_asked_over_a_wide_range():
    rng = np.random.default_rng(0)
    matrix, aim = np.eye(3) + 0.5 * rng.normal(size=(3, 3)), rng.uniform(100, 900, 3)

    def oracle(x):
        assert (x == x.round()).all()
        residual = (x - aim) @ matrix
        return 1 + np.square(residual).sum(1), 2 * residual @ matrix.T

    found = optimize(oracle, lower=-0.5, upper=[1000] * 3, integrality=True)
    near = aim.round() + np.array(list(itertools.product(range(-6, 7), repeat=3)))
    assert (found.status, found.value) == ("optimal", pytest.approx(oracle(near)[0].min()))
    assert found.calls < 100


def test_whole_points_where_a_slope_is_infinite():
    w = np.array([1, 2, 5, 0.1])

    def utility(x):
        with np.errstate(divide="ignore"):
            return np.sqrt(x) @ w, w / 2 / np.sqrt(x)

    budget = {"A_ub": [[1] * 4], "b_ub": [10]}
    found = optimize(utility, concave=True, lower=0, upper=10, **budget, integrality=1)
    assert (found.status, found.x.tolist()) == ("optimal", [1, 1, 8, 0])


def test_a_single_point_takes_a_single_call():
    found = optimize(alone(bowl), lower=[2, 2], upper=2)
    assert (found.status, found.calls, found.value) == ("unproved", 1, 3)
