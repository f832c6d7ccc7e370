"""`fit` with a symmetry, and with gradients that are seen through Jacobians."""

import functools

import jax
import numpy as np
import pandas as pd
import pytest

import cnfjax
from benchmarks import structure
from cnfjax import fit, spaces
from cnfjax.data.reading import read_given
from cnfjax.fitting.fit.symmetry import Group

pytestmark = pytest.mark.quick_compile

SMALL = functools.partial(cnfjax.init_smooth, hinges=8, norms=2, logsumexps=1, planes=4)
SWAP = np.array([[0.0, 1], [1, 0]])
TURN = np.array([[-0.5, -(0.75**0.5)], [0.75**0.5, -0.5]])
RNG = np.random.default_rng(0)
X, FAR = RNG.normal(size=(60, 2)), 5 * RNG.normal(size=(50, 2))
quick = functools.partial(fit, architecture=SMALL, steps=800)


def bowl(x):
    return np.sqrt(1 + np.square(x).sum(1))


def slopes_of(model, x, *context):
    steps = 1e-5 * np.eye(x.shape[1])
    return np.transpose([model(x + s, *context) - model(x - s, *context) for s in steps]) / 2e-5


@pytest.mark.parametrize("generators", [[TURN, SWAP], -np.eye(2), np.float32([TURN])])
def test_it_is_invariant_and_learns_from_one_sector(generators):
    x = abs(X) if np.ndim(generators) == 3 else X
    x = np.vstack([x, x @ TURN]) if len(generators) == 1 else x
    model, report = quick(x, bowl(x), symmetry=generators)
    for matrix in np.reshape(generators, (-1, 2, 2)):
        np.testing.assert_allclose(
            model(FAR @ matrix.T), model(FAR), 8 * np.finfo(matrix.dtype).eps
        )
    assert np.std(model(X) - bowl(X)) < 0.03
    assert report.distinct_samples <= len(x)
    assert report.rmse == pytest.approx(np.sqrt(np.mean((model(x) - bowl(x)) ** 2)), 1e-4)
    assert report.lipschitz == pytest.approx(cnfjax.lipschitz_bound(model))


def test_gradients_alone_turn_with_their_points():
    x = abs(X)
    model, _ = quick(x, gradients=x / bowl(x)[:, None], symmetry=[TURN, SWAP])
    assert model(x.mean(0)) == pytest.approx(0, abs=1e-12)
    assert np.std(model(X) - bowl(X)) < 0.03


def test_images_are_held_out_together_even_if_the_user_passed_them():
    noise = np.random.default_rng(1).normal(size=60)
    x = np.float32(np.vstack([X, X @ TURN, X @ TURN.T]))
    given = read_given(x, np.tile(noise, 3), None, None, None)
    group = Group.generated_by(TURN, given)
    labels = group.orbits(group.images(given, RNG).x.nearest).reshape(9, 60)
    assert (labels == labels[0]).all()
    assert len(set(labels[0])) == 60


@pytest.mark.slow
def test_the_held_out_error_of_noise_is_not_flattered():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(100, 20)), rng.normal(size=100)
    _, report = fit(np.vstack([x, -x]), np.tile(y, 2), symmetry=-np.eye(20), steps=1000)
    assert report.held_out_rmse > 0.75


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"symmetry": [[np.cos(1), -np.sin(1)], [np.sin(1), np.cos(1)]]}, "more than 1,024"),
        ({"symmetry": 2 * SWAP}, "more than 1,024"),
        ({"symmetry": [[1, 0], [0, 0]]}, "no inverse"),
        ({"symmetry": np.eye(3)}, r"needs matrices shaped \(2, 2\)"),
        ({"symmetry": -np.eye(2), "monotone": 1}, "contradicts monotone"),
        ({"symmetry": SWAP, "monotone": [1, -1]}, "contradicts monotone"),
        ({"symmetry": SWAP, "slope_bounds": ([0, 2], [1, 3])}, "contradicts monotone"),
        ({"symmetry": TURN, "monotone": 1}, "contradicts monotone"),
        ({"jacobians": np.ones((60, 2, 3))}, "pass both"),
        ({"jacobians": np.ones((60, 3, 2)), "gradients": np.ones((60, 3))}, r"\(60, 2, k\)"),
        ({"jacobians": np.full((60, 2), np.nan), "gradients": np.ones(60)}, "jacobians has a NaN"),
    ],
)
def test_what_cannot_hold_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        fit(X, bowl(X), **options)


@pytest.mark.slow
def test_units_offsets_labels_and_a_space():
    units = np.array([1e-3, 1e3])
    x = (1e4 + X) * units
    swap = pd.DataFrame(units[:, None] * SWAP / units, ["a", "b"], ["a", "b"]).iloc[::-1, ::-1]
    space = spaces.Weighted(units**-2 * [1, 4])
    options = {
        "symmetry": swap,
        "space": space,
        "lipschitz": 1.5,
        "slope_bounds": (None, [900, None]),
    }
    model, report = quick(pd.DataFrame(x, columns=["a", "b"]), bowl(X), **options)
    assert (model.columns, model.frame.space) == (("a", "b"), space)
    far = (1e4 + FAR) * units
    np.testing.assert_allclose(model(far), model((1e4 + FAR[:, ::-1]) * units), 1e-9)
    assert report.rmse < 0.05
    assert report.lipschitz <= 1.5
    assert (model(far + units * [0, 1]) - model(far)).max() <= 0.9 + 1e-9


@pytest.mark.slow
@pytest.mark.parametrize("has_context", [False, True])
def test_it_trains_on_and_stays_one_mean(has_context, tmp_path):
    context = [np.cos(np.arange(60.0))[:, None]] * has_context
    y = bowl(X) * (2 + context[0][:, 0] if has_context else 1)
    options = {"symmetry": SWAP, "context": next(iter(context), None), "steps": 600}
    architecture = functools.partial(SMALL, context=int(has_context))
    model, _ = fit(X, y, architecture=architecture, **options)
    again, report = fit(X, 1.2 * y, start=model, **options)
    assert report.rmse < 0.1 * y.std()
    sizes = [sum(leaf.size for leaf in jax.tree.leaves(m)) for m in (model, again)]
    assert sizes[1] <= 1.2 * sizes[0]
    cnfjax.save(tmp_path / "model.npz", again)
    for each in again, cnfjax.load(tmp_path / "model.npz"), cnfjax.to_params(again):
        np.testing.assert_allclose(each(X, *context), each(X[:, ::-1], *context), 1e-5)


@pytest.mark.slow
def test_a_local_functional_of_curves_is_even():
    grid = np.linspace(0, 1, 12)
    u = np.random.default_rng(0).normal(size=(80, 12))
    y = np.trapezoid(np.sqrt(1 + u**2), grid)
    model, report = fit(u, y, space=spaces.L2(grid), symmetry=-np.eye(12), local=True, steps=15)
    np.testing.assert_allclose(model(u), model(-u), 1e-12)
    assert report.local
    assert report.rmse < 0.1 * y.std()


@pytest.mark.parametrize("has_values", [False, True])
def test_one_direction_a_row_gives_the_whole_gradient(has_values):
    rng = np.random.default_rng(0)
    x, directions = rng.normal(size=(2, 200, 2))
    units = np.array([1e4, 1e-2])
    seen = -(directions * x).sum(1) / bowl(x)
    options = {"gradients": seen, "jacobians": directions * units, "concave": True}
    model, report = quick(x * units, -bowl(x) if has_values else None, **options)
    slopes = slopes_of(lambda z: model(z * units), x)
    assert abs(slopes + x / bowl(x)[:, None]).mean() < 0.02
    if not has_values:
        assert report.rmse == pytest.approx(
            np.sqrt(np.mean(((slopes * directions).sum(1) - seen) ** 2)), 0.01
        )
        assert 0.3 < report.held_out_rmse / report.rmse < 3


@pytest.mark.slow
def test_jacobians_go_with_a_symmetry_and_a_context():
    rng = np.random.default_rng(0)
    x, jacobians, context = (
        rng.normal(size=(300, 2)),
        rng.normal(size=(300, 2, 3)),
        rng.random((300, 1)),
    )
    truth = (1 + context) * x / bowl(x)[:, None]
    options = {"gradients": np.einsum("nd,ndk->nk", truth, jacobians), "jacobians": jacobians}
    architecture = functools.partial(SMALL, context=1)
    model, _ = fit(
        x, **options, context=context, symmetry=TURN, architecture=architecture, steps=1500
    )
    assert abs(slopes_of(model, x, context) - truth).mean() < 0.03


@pytest.mark.slow
def test_stresses_give_an_energy_of_invariants():
    assert structure.stress_error(0) < 0.004
