import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cnfjax import bounds, reconstruct, refine
from tests.references import random_convex, seeds

pytestmark = pytest.mark.quick_compile

CANDIDATES = np.random.default_rng(0).uniform(-1, 1, (256, 2))


def kinked(x):
    return np.linalg.norm(x - 0.2, axis=1) + np.abs(x[:, 0])


def widest(x):
    return np.diff(bounds(CANDIDATES, x, kinked(x), lipschitz=2), axis=0).max()


def failing(calls, failure):
    """An oracle that works so many times, and the points that it answered."""
    answered = []

    def oracle(points):
        if len(answered) == calls:
            if isinstance(failure, BaseException):
                raise failure
            return failure
        answered.append(points[0])
        return kinked(points)

    return oracle, answered


@settings(max_examples=10)
@given(seed=seeds, with_gradients=st.booleans(), sign=st.sampled_from([1, -1]))
def test_the_certified_error_holds(seed, with_gradients, sign):
    function = random_convex(np.random.default_rng(seed), 2)
    truth, gradients = function(CANDIDATES)

    def oracle(points):
        values, slopes = function(points)
        return (sign * values, sign * slopes) if with_gradients else sign * values

    lipschitz = np.linalg.norm(gradients, axis=1).max()
    model, report = refine(oracle, CANDIDATES, budget=10, lipschitz=lipschitz, concave=sign < 0)
    assert np.abs(np.float64(model(CANDIDATES)) - sign * truth).max() <= report.error_bound
    assert report.certified
    assert len(report.samples) == 2 + with_gradients
    assert len(report.samples[0]) == report.calls <= 10
    assert (np.diff(report.widths) <= 0).all()


def test_it_needs_under_half_the_calls_of_uniform_draws():
    _, report = refine(kinked, CANDIDATES, budget=200, tolerance=0.12, lipschitz=2)
    assert report.converged
    assert report.calls >= 30
    assert report.widths[-2] > 0.12 >= report.error_bound
    assert report.error_bound == pytest.approx(widest(report.samples[0]), rel=1e-3)
    draws = (np.random.default_rng(seed).permutation(CANDIDATES) for seed in range(5))
    assert np.median([widest(x[: 2 * report.calls]) for x in draws]) > 0.12


@pytest.mark.parametrize(
    "failure", [RuntimeError("no licence"), KeyboardInterrupt(), [np.nan], np.ones(3)]
)
def test_a_failure_loses_nothing_and_the_run_can_go_on(failure):
    oracle, answered = failing(5, failure)
    with pytest.warns(UserWarning, match="stopped after 5 calls"):
        model, report = refine(oracle, CANDIDATES, budget=8, lipschitz=2)
    assert not report.converged
    assert report.exception is failure or isinstance(report.exception, ValueError)
    np.testing.assert_array_equal(report.samples[0], answered)
    np.testing.assert_allclose(model(np.array(answered)), report.samples[1], atol=1e-5)

    resumed = refine(kinked, CANDIDATES, budget=3, samples=report.samples, lipschitz=2)[1]
    whole = refine(kinked, CANDIDATES, budget=8, lipschitz=2)[1]
    assert resumed.calls == 3
    np.testing.assert_array_equal(resumed.samples[0], whole.samples[0])


def test_an_error_that_leaves_no_model_carries_the_samples():
    oracle, answered = failing(4, [50.0])
    with pytest.raises(ValueError, match=r"lipschitz=2|not convex") as caught:
        refine(oracle, CANDIDATES, budget=9, lipschitz=2)
    np.testing.assert_array_equal(caught.value.samples[1], [*kinked(np.array(answered)), 50])
    with pytest.raises(ZeroDivisionError):
        refine(lambda points: 1 / 0, CANDIDATES, budget=9, lipschitz=2)


def test_a_jax_oracle_in_single_precision_and_a_box_in_place_of_a_constant():
    oracle = jax.jit(jax.vmap(jax.value_and_grad(lambda x: jnp.maximum(20.3 - x, 0) * 0.7)))
    strikes = np.linspace(19, 23, 256)
    model, report = refine(oracle, strikes, budget=30, slope_bounds=(-0.7, 0))
    assert report.certified
    assert report.calls < 6
    assert report.error_bound < 1e-4
    assert -0.7 <= model.core.slopes.min() <= model.core.slopes.max() <= 0


def test_without_a_constant_the_error_is_only_estimated():
    model, report = refine(kinked, CANDIDATES, budget=15)
    assert not report.certified
    assert "estimated" in str(report)
    assert np.abs(model(CANDIDATES) - kinked(CANDIDATES)).max() < report.error_bound < 3
    # The two ends have the same value, which suggests a constant.
    model, _ = refine(np.square, np.linspace(-1, 1, 256), budget=30, tolerance=0.1)
    assert abs(model(0.0)) < 0.1


def test_no_candidate_is_asked_twice():
    _, report = refine(kinked, CANDIDATES[[0, 1, 2, 1]], budget=9, lipschitz=2)
    assert report.calls == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"oracle": 3}, "oracle must be a function"),
        ({"budget": 0}, "budget must be"),
        ({"candidates": []}, "candidates is shaped"),
        ({"samples": CANDIDATES}, "samples must be"),
        ({"samples": ([1, 2], [1, 2])}, r"shaped \(\), and the others \(2,\)"),
        ({"monotone": [1, 1, 1]}, "monotone has a part shaped"),
    ],
)
def test_bad_arguments_cost_no_call(arguments, message):
    oracle, answered = failing(9, None)
    with pytest.raises(ValueError, match=message):
        refine(**{"oracle": oracle, "candidates": CANDIDATES, "budget": 3, **arguments})
    assert not answered


def test_without_a_tolerance_it_has_not_converged():
    _, report = refine(kinked, CANDIDATES, budget=5, lipschitz=2)
    assert not report.converged
    assert "converged" not in str(report)
    assert "0.001, NOT met" in str(refine(kinked, CANDIDATES, budget=5, tolerance=1e-3)[1])


@pytest.mark.slow
def test_in_many_dimensions_its_tangents_beat_random_ones():
    rng = np.random.default_rng(0)
    candidates, queries = rng.uniform(-1, 1, (2, 1000, 15))
    weights = rng.normal(size=(15, 20)) / 4

    def oracle(x):
        terms = np.exp(x @ weights)
        return terms.sum(1), terms @ weights.T

    def error(model):
        return np.square(model(queries) - np.exp(queries @ weights).sum(1)).mean()

    def at_random(x):
        y, gradients = oracle(x)
        return error(reconstruct(x, y, gradients=gradients)[0])

    draws = [at_random(rng.permutation(candidates)[:150]) for _ in range(5)]
    assert error(refine(oracle, candidates, budget=150)[0]) < np.median(draws)
