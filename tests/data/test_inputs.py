"""Input as users bring it: the same model as from clean input, or a message with the cause."""

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given

from cnfjax import reconstruct
from tests.references import random_convex, relative_rmse, seeds

X, QUERIES = np.random.default_rng(0).uniform(-1, 1, (2, 60, 2))


def bowl(x):
    return np.exp(x[:, 0] + x[:, 1] / 2) + x[:, 1] ** 2


def error_of(x, y, queries, truth, **options):
    return relative_rmse(reconstruct(x, y, **options)[0](queries), truth)


@pytest.mark.parametrize(
    "convert",
    [
        lambda a: a.tolist(),
        lambda a: a.astype(np.int16),
        lambda a: a.astype(np.uint8),
        lambda a: a.astype(object),
        lambda a: jax.numpy.asarray(a),
        lambda a: np.asfortranarray(a),
        lambda a: pd.DataFrame(a),
        lambda a: pd.DataFrame(a).astype("Int64"),
        lambda a: pd.Series(a) if a.ndim == 1 else a,
        lambda a: a.reshape(len(a), -1),
    ],
)
def test_containers_and_types(convert):
    x = np.stack(np.meshgrid(range(5), range(4)), -1).reshape(-1, 2).astype(float)
    y = np.square(x).sum(1)
    clean = reconstruct(x, y)[0](QUERIES)
    np.testing.assert_array_equal(reconstruct(convert(x), convert(y))[0](QUERIES), clean)


def test_scalar_samples_give_a_model_of_scalars():
    x = np.linspace(-1, 1, 9)
    model = reconstruct(x, x**2, gradients=2 * x[:, None])[0]
    assert model(0.25).shape == jax.grad(model)(0.25).shape == ()
    np.testing.assert_array_equal(
        model(x), reconstruct(x[:, None], x**2, gradients=2 * x)[0](x[:, None])
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": X.T}, r"\(2, 60\) and y \(60,\).*transposed"),
        ({"y": np.ones(59)}, r"\(60, 2\) and y \(59,\)"),
        ({"y": np.ones((60, 2))}, r"\(60, 2\) and y \(60, 2\)"),
        ({"x": np.ones((0, 2)), "y": []}, "empty"),
        ({"x": 1.0, "y": 1.0}, "one row for each sample"),
        ({"x": X.astype(str)}, "x has the text .* row 0"),
        ({"x": pd.DataFrame({"name": ["a"] * 60, "size": X[:, 0]})}, "x has the text 'a' in row 0"),
        ({"x": [[1, 2], [3]]}, "x must be a rectangular"),
        ({"x": np.arange(60).astype("datetime64[D]")}, "x must .* datetime64"),
        ({"y": 1j * bowl(X)}, "y must .* complex"),
        ({"y": 1e200 * bowl(X)}, "Change its units"),
        ({"gradients": X[:, :1]}, r"gradients is shaped \(60, 1\).*\(2,\)"),
        ({"gradients": X[:5]}, "gradients has 5 rows and x 60"),
        ({"directions": np.ones((0, 2))}, r"directions is shaped \(0, 2\)"),
        ({"lipschitz": 0}, "lipschitz must be a positive"),
        ({"lipschitz": np.nan}, "lipschitz must be a positive"),
        ({"lipschitz": [1, 2]}, "lipschitz must be a positive"),
        ({"tolerance": -1}, "tolerance must be"),
        ({"tolerance": "0.1"}, "tolerance must be"),
        ({"implementation": "fast"}, "implementation must be"),
    ],
)
def test_malformed_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        reconstruct(**{"x": X, "y": bowl(X), **arguments})


@pytest.mark.parametrize("name", ["x", "y", "gradients"])
@pytest.mark.parametrize("poison", [np.nan, -np.inf, None, pd.NA, np.ma.masked])
def test_missing_values_are_named_by_argument_and_row(name, poison):
    arguments = {"x": X, "y": bowl(X), "gradients": X}
    spoiled = (
        np.ma.array(arguments[name], copy=True)
        if poison is np.ma.masked
        else arguments[name].astype(object)
    )
    spoiled[[7, 30]] = poison
    with pytest.raises(ValueError, match=f"^{name} has .* row 7"):
        reconstruct(**{**arguments, name: spoiled})


def test_the_arguments_are_left_as_they_were():
    x, y = X.copy(), -bowl(X)
    reconstruct(x, y, concave=True, tolerance=0.1)
    np.testing.assert_array_equal(np.column_stack([x, y]), np.column_stack([X, -bowl(X)]))


@pytest.mark.parametrize("lipschitz", [None, 50.0])
@pytest.mark.parametrize(
    ("x", "y"),
    [
        (X, np.full(60, 0.1)),
        (X, X @ [0.3, -0.7]),
        (np.column_stack([X, np.full(60, 0.1)]), bowl(X)),
        (X[:, [0, 1, 0]], bowl(X)),
        (X[:, :1] * [1, 2, -3] + 0.7, X[:, 0] ** 2),
        (np.vstack([X, X[:9] + 1e-13]), bowl(np.vstack([X, X[:9] + 1e-13]))),
    ],
    ids=["constant y", "affine y", "constant column", "repeated column", "line", "near twins"],
)
def test_degenerate_data(x, y, lipschitz):
    model, report = reconstruct(x, y, lipschitz=lipschitz)
    np.testing.assert_allclose(model(x), y, atol=1e-5)
    assert report.lipschitz < 10
    assert np.isfinite(jax.vmap(jax.grad(model))(10 * x)).all()


@pytest.mark.parametrize("shape", [(1, 3), (3, 2), (5, 40)])
def test_affinely_independent_points_warn(shape):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=shape), rng.normal(size=shape[0])
    with pytest.warns(UserWarning, match="any values look convex") as caught:
        model, _ = reconstruct(x, y)
    assert caught[0].filename == __file__
    np.testing.assert_allclose(model(x), y, atol=1e-5)
    assert np.isfinite(jax.grad(model)(x[0])).all()


def test_duplicates_merge_unless_they_disagree():
    with pytest.warns(UserWarning, match="affinely independent"):
        model, report = reconstruct([0, 0, 1], [0, 0, 1])
    assert report.distinct_samples == 2
    np.testing.assert_allclose(model([0, 0.5, 1]), [0, 0.5, 1], atol=1e-6)
    with pytest.raises(ValueError, match=r"rows 0 and 1\b.*regress"):
        reconstruct([0, 0, 1], [0, 2, 3])
    with pytest.raises(ValueError, match=r"rows 0 and 2\b"):
        reconstruct([5, 1, 5], [2, 3, 0], gradients=[0, 0, 0], concave=True)


@pytest.mark.parametrize("options", [{}, {"tolerance": 0.05}, {"lipschitz": 6}])
def test_order_and_repetition_of_rows_change_nothing(options):
    rows = np.random.default_rng(1).permutation(np.r_[:60, :20])
    np.testing.assert_array_equal(
        reconstruct(X[rows], bowl(X)[rows], **options)[0](QUERIES),
        reconstruct(X, bowl(X), **options)[0](QUERIES),
    )


def test_a_concave_function_is_refused_with_the_remedy():
    x = np.linspace(0, 4, 30)
    with pytest.raises(ValueError, match=r"rows \[\d+, \d+\].*concave=True"):
        reconstruct(x, np.sqrt(x))
    np.testing.assert_allclose(
        reconstruct(x, np.sqrt(x), concave=True)[0](x), np.sqrt(x), atol=1e-6
    )


@pytest.mark.parametrize(
    ("units", "factor", "shift"),
    [([1, 1], 1, -100), ([1, 1], 1e6, 0), ([1, 1], 1e-6, 0), ([1e-6, 1e6], 1, 0)],
)
def test_units_do_not_change_the_accuracy(units, factor, shift):
    y, truth = factor * bowl(X) + shift, factor * bowl(QUERIES) + shift
    assert error_of(X * units, y, QUERIES * units, truth) == pytest.approx(
        error_of(X, bowl(X), QUERIES, bowl(QUERIES)), rel=1e-3
    )


@pytest.mark.parametrize(("x_shift", "y_shift"), [(1e4, 0), (0, 1e6)])
def test_large_offsets_keep_full_accuracy(x_shift, y_shift):
    shifted = reconstruct(X + x_shift, bowl(X) + y_shift)[0](QUERIES + x_shift) - y_shift
    np.testing.assert_allclose(shifted, reconstruct(X, bowl(X))[0](QUERIES), atol=1e-7)


def test_only_an_evaluation_in_float32_says_that_it_is_too_coarse():
    model, _ = reconstruct(X + 1e4, bowl(X))
    with pytest.warns(UserWarning, match="float32 cannot resolve x") as caught:
        model(jax.numpy.asarray(QUERIES + 1e4))
    assert caught[0].filename == __file__


@pytest.mark.parametrize("domain", ["box", "simplex", "line"])
@given(seed=seeds)
def test_data_rounded_to_float32_keeps_its_constant(domain, seed):
    rng = np.random.default_rng(seed)
    x = {
        "box": rng.uniform(-1, 1, (60, 3)),
        "simplex": rng.dirichlet(np.ones(3), 60),
        "line": rng.uniform(-1, 1, (60, 1)) * rng.normal(size=3) + rng.normal(size=3),
    }[domain]
    y, gradients = random_convex(rng, 3)(x)
    exact = reconstruct(x, y)[1]
    x, y, gradients = (a.astype(np.float32).tolist() for a in (x, y, gradients))
    rounded = reconstruct(x, y)[1]
    assert rounded.lipschitz == pytest.approx(exact.lipschitz, rel=1e-2)
    assert rounded.converged
    assert reconstruct(x, y, gradients=gradients)[1].converged


def test_rounded_collinear_samples_of_a_grid_force_no_steep_slope():
    grid = np.stack(np.meshgrid(*2 * [np.linspace(-1, 1, 14)]), -1).reshape(-1, 2)
    turn = np.array([[np.cos(0.4), np.sin(0.4)], [-np.sin(0.4), np.cos(0.4)]])
    x, y = grid @ turn, np.abs(grid - 0.1) @ [1, 3]
    _, report = reconstruct(x.astype(np.float32), y.astype(np.float32))
    assert report.least_lipschitz == pytest.approx(10**0.5, rel=1e-3)


def test_the_smallest_constant_can_exceed_every_pairwise_slope():
    with pytest.raises(ValueError, match=r"smallest feasible constant is 100,.*row 2.*\[0, 1\]"):
        reconstruct([(-1, 0), (1, 0), (0, 0.01)], [0, 0, 1], lipschitz=1)


def test_too_many_values_are_refused_with_the_alternative():
    x = np.random.default_rng(0).random((2**18, 4))
    with pytest.raises(ValueError, match=r"262,144 distinct rows.*Pass gradients"):
        reconstruct(x, np.square(x).sum(1))


@pytest.mark.parametrize("digits", [5, 8, 12])
def test_points_rounded_off_a_simplex_give_no_wild_slope(digits):
    x = np.random.default_rng(0).dirichlet(np.ones(3), 60).round(digits)
    y = np.square(x).sum(1)
    model, report = reconstruct(x, y)
    assert report.lipschitz < 20
    np.testing.assert_allclose(model(x), y, atol=1e-5)


def test_a_long_constant_column_is_not_taken_for_a_blurred_one():
    x = np.column_stack([np.linspace(-1, 1, 300), np.full(300, 0.7)])
    assert reconstruct(x, x[:, 0] ** 2)[1].converged


def test_a_column_that_is_zero_but_for_rounding_counts_as_constant():
    x = np.column_stack([X, 1e-16 * np.random.default_rng(1).normal(size=60)])
    report, clean = reconstruct(x, bowl(X))[1], reconstruct(X, bowl(X))[1]
    assert report.least_lipschitz == pytest.approx(clean.least_lipschitz)
    assert report.lipschitz == pytest.approx(clean.lipschitz, rel=1e-5)


@pytest.mark.filterwarnings("ignore:float32 cannot resolve")
def test_an_offset_does_not_excuse_a_wrong_gradient():
    x = np.linspace(0.1, 0.3, 5)
    with pytest.raises(ValueError, match="tangent plane of row 0"):
        reconstruct(x, 1e6 + x**2, gradients=2 * x + [0.1, 0, 0, 0, 0])
