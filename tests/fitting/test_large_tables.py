"""The short cuts that `reconstruct` takes for many samples give what the plain way gives."""

import numpy as np
import pytest

from cnfjax import reconstruct
from cnfjax.data.samples import distinct_rows
from cnfjax.fitting.interpolation import bulk
from cnfjax.kernel import host
from cnfjax.solvers.nonnegative import shortest_step


def kinked(x):
    return abs(x).sum(1) + np.linalg.norm(x - 0.3, axis=1)


@pytest.mark.parametrize("dim", [1, 2, 3])
def test_many_shortest_steps_are_each_the_shortest(dim):
    rng = np.random.default_rng(dim)
    normals, room = rng.normal(size=(200, 9, dim)), rng.normal(0.7, 1, (200, 9))
    room[:, 0] = -abs(room[:, 0])
    steps = bulk.shortest_steps(normals, room, np.full(200, 1e-9))
    assert 5 < np.isnan(steps[:, 0]).sum() < 195
    for step, rows, limits in zip(steps, normals, room, strict=True):
        expected, _ = shortest_step(rows.T, limits)
        np.testing.assert_allclose(step, np.nan if expected is None else expected, atol=1e-7)


@pytest.mark.parametrize("shape", [{}, {"lipschitz": 2.8}, {"slope_bounds": (-2, 2)}])
def test_slopes_chosen_in_bulk_are_those_chosen_one_by_one(shape, monkeypatch):
    x, queries = np.random.default_rng(0).uniform(-1, 1, (2, 400, 3))
    model, report = reconstruct(x, kinked(x), **shape)
    monkeypatch.setattr(bulk, "_FEW", np.inf)
    plain, expected = reconstruct(x, kinked(x), **shape)
    np.testing.assert_allclose(model(queries), plain(queries), atol=1e-7)
    assert report.least_lipschitz == pytest.approx(expected.least_lipschitz)


def test_small_patches_find_the_gradients_and_a_dent_is_still_named():
    x = np.random.default_rng(0).uniform(-1, 1, (5000, 2))
    y = np.exp(x).sum(1)
    model, report = reconstruct(x, y)
    tangents, _ = reconstruct(x, y, gradients=np.exp(x))
    queries = 0.9 * x[:999, ::-1]
    errors = [(np.exp(queries).sum(1) - m(queries)).mean() for m in (model, tangents)]
    assert report.converged
    assert 0 < errors[0] < 1.02 * errors[1]
    y[np.square(x).sum(1).argmin()] += 0.01
    with pytest.raises(ValueError, match=str(np.square(x).sum(1).argmin())):
        reconstruct(x, y)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_errors_from_each_samples_own_plane_are_the_models(dtype, monkeypatch):
    monkeypatch.setattr(host, "_SMALL_TABLE", 0)
    x = np.random.default_rng(0).uniform(-1, 1, 3000)
    y = dtype(x**2)
    model, report = reconstruct(x, y, gradients=2 * x)
    errors = abs(model(x) - y)
    assert report.max_error == pytest.approx(errors.max(), abs=1e-14)
    assert report.rmse == pytest.approx(np.sqrt(np.mean(errors**2)), abs=1e-14)


@pytest.mark.parametrize("values", [1, 3, 60, 10**9])
def test_distinct_rows_are_numpys(values):
    table = np.random.default_rng(0).integers(values, size=(99, 3)).astype(float)
    table[:, 1:] %= 2
    _, *expected = np.unique(table, return_index=True, return_inverse=True, axis=0)
    np.testing.assert_array_equal(
        np.concatenate(distinct_rows(table)), np.concatenate(expected, None)
    )
