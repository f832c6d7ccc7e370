"""`fit`. Most tests train one tiny network of one shape, which then compiles only once."""

import functools
import io

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from hypothesis import given, settings

from cnfjax import CNF, MaxAffine, fit, init, init_smooth, lipschitz_bound, to_params
from cnfjax.fitting.fit import stacks
from tests.references import (
    assert_convex,
    bowl,
    bowl_gradient,
    random_convex,
    relative_rmse,
    seeds,
    smooth_model,
)

pytestmark = pytest.mark.quick_compile

X, QUERIES = np.random.default_rng(0).uniform(-1, 1, (2, 300, 3))
TINY = functools.partial(init, widths=(16,), planes=16)
quick_fit = functools.partial(fit, architecture=TINY, steps=1200, progress=False)


Y, TRUTH = bowl(X), bowl(QUERIES)


@functools.cache
def clean():
    return np.asarray(quick_fit(X, Y)[0](QUERIES))


@pytest.mark.slow
def test_the_key_decides_the_model():
    assert relative_rmse(clean(), TRUTH) < 0.1
    same, other = (
        quick_fit(X, Y, key=key)[0] for key in (jax.random.PRNGKey(0), jax.random.key(1))
    )
    np.testing.assert_array_equal(same(QUERIES), clean())
    assert not np.array_equal(other(QUERIES), clean())


@pytest.mark.slow
def test_strict_gives_a_network_of_the_definition():
    model, report = fit(X, Y, strict=True, steps=800, progress=False)
    assert isinstance(model.core, CNF)
    assert all(layer.skips is None and layer.weights.min() >= 0 for layer in model.core.layers)
    assert relative_rmse(model(QUERIES), TRUTH) < 0.1
    assert report.history.steps[-1] == 800


def test_concave_is_the_mirror_image():
    np.testing.assert_array_equal(quick_fit(X, -Y, concave=True)[0](QUERIES), -clean())


@pytest.mark.slow
def test_gradients_help_in_any_units():
    x, units = X[:25], np.array([1e3, 1, 1e-3])
    errors = [
        relative_rmse(
            quick_fit(x * units, -Y[:25], gradients=gradients, concave=True)[0](QUERIES * units),
            -TRUTH,
        )
        for gradients in (None, -bowl_gradient(x) / units)
    ]
    assert errors[1] < 0.6 * errors[0]


@settings(max_examples=6)
@given(seed=seeds)
@pytest.mark.filterwarnings("ignore:The data does not look", "ignore:The data contradicts")
@pytest.mark.slow
def test_lipschitz_is_a_hard_bound(seed):
    rng = np.random.default_rng(seed)
    x = X * 10.0 ** rng.uniform(-1, 1, 3)
    y, gradients = random_convex(rng, 3)(x)
    bound = rng.uniform(0.05, 1) * np.linalg.norm(gradients, axis=1).max()
    model, report = quick_fit(x, y, lipschitz=bound, steps=300)
    assert report.lipschitz == float(lipschitz_bound(model)) <= bound
    assert np.linalg.norm(jax.jit(jax.vmap(jax.grad(model)))(10 * x), axis=1).max() <= bound
    assert report.rmse < y.std()


@pytest.mark.slow
def test_the_true_constant_costs_little_accuracy():
    bound = np.linalg.norm(bowl_gradient(X), axis=1).max()
    model, report = quick_fit(X, Y, lipschitz=bound)
    assert relative_rmse(model(QUERIES), TRUTH) < 1.3 * relative_rmse(clean(), TRUTH)
    assert 0.8 * bound < report.lipschitz <= bound


def test_training_under_a_bound_beats_flattening_afterwards():
    free, report = quick_fit(X, Y)
    flattened = Y.mean() + (np.asarray(free(QUERIES)) - Y.mean()) * 3 / report.lipschitz
    model, _ = quick_fit(X, Y, lipschitz=3)
    assert relative_rmse(model(QUERIES), TRUTH) < 0.6 * relative_rmse(flattened, TRUTH)


def test_weights_are_repeated_rows_and_zero_leaves_a_row_out():
    counts = np.random.default_rng(0).integers(4, size=len(X))
    weighted, report = quick_fit(X, np.where(counts, Y, 1e30), weights=counts)
    repeated, same = quick_fit(X.repeat(counts, 0)[::-1], Y.repeat(counts)[::-1])
    np.testing.assert_array_equal(weighted(QUERIES), repeated(QUERIES))
    assert report.rmse == same.rmse


def test_two_values_at_a_point_meet_at_their_weighted_mean():
    model, _ = quick_fit(
        np.vstack([X, X]), np.r_[Y, Y + 1], weights=np.repeat([3e-9, 1e-9], len(X))
    )
    assert np.mean(np.asarray(model(X)) - Y) == pytest.approx(0.25, abs=0.03)


def test_a_loss_is_in_the_units_of_y():
    def upper_decile(predicted, y):
        return jnp.maximum(0.9 * (y - predicted), 0.1 * (predicted - y))

    noise = np.random.default_rng(0).uniform(0, 2, len(Y))
    model, _ = quick_fit(X, 50 * (noise - Y), loss=upper_decile, concave=True)
    assert np.mean(np.asarray(model(QUERIES)) / 50 + TRUTH) == pytest.approx(1.8, abs=0.15)


def test_training_goes_on_from_a_start_with_the_users_optimizer():
    first, _ = quick_fit(X + 5, -Y, concave=True, steps=150)
    options = {"concave": True, "progress": False, "steps": 400}
    kept, _ = fit(QUERIES + 6, -TRUTH, start=first, optimizer=optax.sgd(0.0), **options)
    np.testing.assert_allclose(kept(X + 5), first(X + 5), atol=1e-4)
    better, _ = fit(X + 5, -Y, start=to_params(first), **options)
    assert relative_rmse(better(QUERIES + 5), -TRUTH) < 0.8 * relative_rmse(
        first(QUERIES + 5), -TRUTH
    )


@pytest.mark.slow
def test_a_start_goes_on_in_its_own_variables():
    params = init_smooth(jax.random.key(0), 3, monotone=[1, 0, 0], lipschitz=0.5)
    frozen = optax.selective_transform(
        optax.adam(0.05),
        freeze_mask=jax.tree.map_with_path(lambda p, _: p[0].key != "affine", params.unconstrained),
    )
    x, y, options = 3 * X + 1, 2 * X[:, 1] - X[:, 0] + 1, {"steps": 200, "progress": False}
    model, report = fit(x, y, start=params, **options)
    assert report.lipschitz_lower <= 0.5
    assert jax.vmap(jax.grad(model))(np.float32(100 * QUERIES))[:, 0].min() > -1e-6
    assert report.rmse < 0.6 * y.std()

    plain = init_smooth(jax.random.key(0), 3)
    model, _ = fit(x, y, start=plain, optimizer=frozen, **options)
    change = np.float64(model(x)) - np.float64(plain(x))
    assert np.linalg.lstsq(np.column_stack([x, np.ones(300)]), change)[1] < 1e-6 < change.std()


@pytest.mark.slow
def test_a_smooth_start_is_unchanged_by_becoming_parameters():
    start = jax.tree.map(lambda leaf: 60 * leaf, smooth_model(0))
    kept, _ = fit(X, Y, start=start, optimizer=optax.sgd(0.0), steps=1, progress=False)
    assert relative_rmse(kept(QUERIES), np.asarray(start(QUERIES))) < 1e-4


def test_training_that_blows_up_or_is_cut_short_says_so():
    with pytest.warns(UserWarning, match="stopped being finite"):
        model, report = quick_fit(X, Y, optimizer=optax.sgd(1e30))
    assert not report.converged
    assert_convex(model, QUERIES)
    assert not quick_fit(X, Y, steps=3)[1].converged


def test_overfitting_stops_early():
    noise = np.random.default_rng(0).normal(size=40)
    _, report = quick_fit(X[:40], noise, optimizer=optax.adam(0.02), steps=4000)
    assert report.history.steps[-1] < 4000


def test_containers_change_nothing():
    model, _ = quick_fit(pd.DataFrame(X), Y[:, None].tolist(), weights=pd.Series([1] * len(X)))
    np.testing.assert_array_equal(model(QUERIES), clean())


@pytest.mark.parametrize(
    ("units", "factor", "shift"),
    [(1, 1, -100), (1, 1e6, 0), (1, 1e-6, 0), ([1e-6, 1, 1e6], 1, 0)],
)
def test_units_do_not_change_the_accuracy(units, factor, shift):
    model, _ = quick_fit(X * units, factor * Y + shift)
    error = relative_rmse(model(QUERIES * units), factor * TRUTH + shift)
    assert error == pytest.approx(relative_rmse(clean(), TRUTH), rel=0.3)


@pytest.mark.slow
def test_large_offsets_cost_nothing():
    model, _ = quick_fit(X + 1e4, Y + 1e9)
    assert relative_rmse(model(QUERIES + 1e4), TRUTH + 1e9) < 0.1


@pytest.mark.parametrize(
    "x", [X * [1, 1, 0] + 0.7, X[:, [0, 1, 0]]], ids=["constant column", "repeated column"]
)
def test_dependent_columns(x):
    model, report = quick_fit(x, bowl(x))
    assert relative_rmse(model(x), bowl(x)) < 0.1
    assert report.lipschitz < 20


def test_constant_values_give_a_constant():
    model, report = quick_fit(X, np.full(len(X), 1e-7))
    np.testing.assert_allclose(model(10 * QUERIES), 1e-7, rtol=1e-15)
    assert report.lipschitz == 0
    assert report.converged


@pytest.mark.parametrize("count", [1, 2])
def test_affinely_independent_points_warn(count):
    with pytest.warns(UserWarning, match="any values look convex"):
        model, report = quick_fit(X[:count], Y[:count])
    np.testing.assert_allclose(model(X[:count]), Y[:count], atol=0.01)
    assert np.isnan(report.held_out_rmse)
    assert np.isfinite(report.lipschitz)


@pytest.mark.parametrize(
    ("y", "concave", "remedy"),
    [
        (np.sqrt(1 + X[:, 0]), False, "pass concave=True"),
        (X[:, 0] ** 2 - X[:, 1] ** 2, False, "pass concave=True"),
        (Y, True, "leave out concave=True"),
    ],
)
def test_the_wrong_curvature_warns(y, concave, remedy):
    with pytest.warns(UserWarning, match=remedy) as caught:
        quick_fit(X, y, concave=concave)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"lipschitz": 0.1}, "lipschitz=0.1"),
        pytest.param({"monotone": -1}, "monotone", marks=pytest.mark.slow),
        pytest.param(
            {"monotone": -1, "loss": optax.huber_loss}, "monotone", marks=pytest.mark.slow
        ),
    ],
)
def test_a_shape_that_the_data_contradicts_warns(options, named):
    with pytest.warns(UserWarning, match=f"contradicts the stated {named}") as caught:
        quick_fit(X, np.exp(X.sum(1) / 2), **options)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("attributes", "is_shown"),
    [({}, False), ({"isatty": lambda _: True}, True), ({"__module__": "ipykernel.iostream"}, True)],
    ids=["file", "terminal", "notebook"],
)
def test_progress_is_shown_only_where_someone_watches(attributes, is_shown, monkeypatch):
    monkeypatch.setattr("cnfjax.progress._QUIET_SECONDS", 0)
    monkeypatch.setattr("sys.stderr", stream := type("Stream", (io.StringIO,), attributes)())
    quick_fit(X, Y, progress=False, steps=40)
    assert not stream.getvalue()
    quick_fit(X, Y, progress=True, steps=40)
    assert ("training" in stream.getvalue()) == is_shown


def test_the_default_device_trains(monkeypatch):
    device, used, take_round = jax.devices("cpu")[2], set(), stacks._Stack._round

    def spy(*arguments):
        found = take_round(*arguments)
        used.update(found[0].flat.devices())
        return found

    monkeypatch.setattr(stacks._Stack, "_round", spy)
    with jax.default_device(device):
        quick_fit(X, Y, steps=40)
    assert used == {device}


def test_gradients_can_be_accumulated():
    optimizer = optax.MultiSteps(optax.adam(0.03), 4)
    model, report = quick_fit(X, Y, optimizer=optimizer)
    assert relative_rmse(model(QUERIES), TRUTH) < 0.15
    # Nothing moves before the fourth batch.
    assert len(set(quick_fit(X, Y, optimizer=optimizer, steps=3)[1].history.held_out)) == 1
    scalars = {name: value for name, value in vars(report).items() if name != "history"}
    assert {type(value) for value in scalars.values()} == {bool, int, float, type(None)}


def test_an_interrupt_returns_the_best_model_so_far(monkeypatch):
    def until(last):
        def rounds(items):
            yield from items[:last]
            raise KeyboardInterrupt

        def track(items, stage):
            return rounds(items) if stage == "training" else items

        monkeypatch.setattr("cnfjax.fitting.fit.driver.tracker", lambda _: track)

    until(21)
    with pytest.warns(UserWarning, match="interrupted"):
        model, report = quick_fit(X, Y)
    assert (report.history.steps[-1], report.converged) == (600, False)
    assert relative_rmse(model(QUERIES), TRUTH) < 0.2
    until(0)
    with pytest.raises(KeyboardInterrupt):
        quick_fit(X, Y)


@pytest.mark.slow
def test_the_batch_and_the_gradients_weight_are_options():
    wrong = {"gradients": 0 * X, "batch_size": 16}
    ignored, heeded = (quick_fit(X, Y, gradient_weight=w, **wrong)[1].rmse for w in (0, 10))
    assert ignored < 0.15 * Y.std() < 0.5 * Y.std() < heeded
    with pytest.warns(UserWarning, match="pass concave=True"):
        quick_fit(X, gradients=-bowl_gradient(X), steps=40)


def spoiled(array, value):
    return np.where((np.arange(len(array)) == 7).reshape(-1, *[1] * (array.ndim - 1)), value, array)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": X.T}, r"\(3, 300\) and y \(300,\).*transposed"),
        ({"x": X[:0], "y": []}, "empty"),
        ({"x": X.astype(str)}, "x has the text"),
        ({"x": spoiled(X, np.nan)}, "^x has .* row 7"),
        ({"y": spoiled(Y, np.inf)}, "^y has .* row 7"),
        ({"gradients": spoiled(X, np.nan)}, "^gradients has .* row 7"),
        ({"weights": spoiled(Y, np.nan)}, "^weights has .* row 7"),
        ({"weights": spoiled(Y, -1)}, "negative, first in row 7"),
        ({"weights": 0 * Y}, "zero in every row"),
        ({"weights": Y[:5]}, r"\(5,\), but there are 300"),
        ({"lipschitz": -1}, "lipschitz must be"),
        ({"lipschitz": X}, r"^lipschitz must be .* not an array shaped \(300, 3\)\.$"),
        ({"steps": X.tolist()}, "^steps must be.{,120}$"),
        ({"y": None}, "pass gradients"),
        ({"y": None, "gradients": X, "loss": optax.huber_loss}, "no loss"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"gradient_weight": -1}, "gradient_weight must be"),
        ({"strong_convexity": 1, "monotone": 1}, "slopes have no bound"),
        ({"steps": 0}, "steps must be"),
        ({"key": 3}, "key must be"),
        ({"key": np.ones((2, 2), np.uint32)}, "key must be"),
        ({"loss": "cubic"}, "loss must be"),
        ({"loss": lambda predicted, y: -((predicted - y) ** 2)}, "least where the two are equal"),
        ({"loss": lambda predicted, y: predicted[:, None] - y[None]}, "one number a sample"),
        ({"optimizer": optax.adam}, "optimizer must be"),
        ({"strict": True, "architecture": TINY}, "only one of"),
        ({"architecture": smooth_model(0)}, "as start"),
        ({"start": (smooth_model(0), None)}, "return a pair"),
        ({"start": MaxAffine(np.eye(2), np.zeros(2))}, r"\(2,\).*\(3,\)"),
        ({"start": smooth_model(0), "concave": True}, "start is convex"),
    ],
)
def test_malformed_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        fit(**{"x": X, "y": Y, **arguments})


def test_too_much_work_is_refused(monkeypatch):
    monkeypatch.setattr("cnfjax.data.whitening._MAX_WORK", 2000)
    with pytest.raises(ValueError, match=r"300 distinct rows of 3 .*fewer rows"):
        fit(X, Y)
