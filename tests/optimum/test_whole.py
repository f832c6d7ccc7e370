"""`minimize(integrality=)` against trying every whole point."""

import itertools

import jax
import numpy as np
import pytest

import cnfjax
from cnfjax import MaxAffine, minimize

GRID = np.array(list(itertools.product(range(-3, 5), repeat=3)), float)


def model_of(kind, rng):
    if kind == "planes":
        return MaxAffine(rng.normal(size=(12, 3)), rng.normal(size=12))
    if kind == "network":
        return cnfjax.init(jax.random.key(0), 3)
    if kind == "squares":
        return cnfjax.sum_squares(rng.normal(size=(4, 3)), rng.normal(size=4))
    x = rng.uniform(-3, 4, (40, 3))
    return cnfjax.convex_hull(x, np.square(x - 0.4).sum(1))[0]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", ["planes", "network", "squares", "hull"])
def test_the_best_whole_point(kind, seed):
    rng = np.random.default_rng(seed)
    scale = 10.0 ** (6 * seed - 6)
    model = scale * model_of(kind, rng)
    cost, row = scale * rng.normal(size=3) / 4, rng.normal(size=3)
    found = minimize(model, cost=cost, lower=-3.5, upper=4.2, A_ub=row, b_ub=0.3, integrality=1)
    points = GRID[GRID @ row <= 0.3]
    least = (np.asarray(model(points)) + points @ cost).min()
    assert found.converged
    assert (found.x == points).all(1).any()
    assert (found.value, found.bound) == pytest.approx((least, least), 1e-5, 1e-6 * scale)
    assert ("rests on HiGHS" in str(found)) == (kind != "squares") != found.certified
    assert found.duals is None


@pytest.mark.parametrize("kind", ["planes", "squares"])
@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_mixed_entries_in_any_units_and_far_from_zero(kind, unit):
    plain = model_of(kind, np.random.default_rng(4))
    values = [
        minimize(plain, lower=[a, b, -9], upper=[a, b, 9]).value
        for a, b in itertools.product(range(-2, 3), repeat=2)
    ]
    model = cnfjax.compose(plain, np.diag([1, 1, 1 / unit]), [-1e6, 0, 0])
    box = {"lower": [1e6 - 2, -2, -9 * unit], "upper": [1e6 + 2, 2, 9 * unit]}
    found = cnfjax.maximize(-model, **box, integrality=[1, 1, 0])
    assert (found.status, -found.value) == ("optimal", pytest.approx(min(values), 1e-5, 1e-6))


@pytest.mark.parametrize("model", [MaxAffine([[1.0, 1]], [0.0]), cnfjax.sum_squares([[1.0, 1]])])
def test_no_whole_point_and_no_least_one(model):
    odd = {"A_eq": [2, -2], "b_eq": 1}
    assert minimize(model, lower=-3, upper=3, integrality=1, **odd).status == "infeasible"
    assert minimize(model, lower=0.2, upper=0.8, integrality=1).status == "infeasible"
    assert minimize(model, cost=[1, -1], integrality=1).status == "unbounded"
