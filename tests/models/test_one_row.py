"""One NumPy element takes a short way, which must give what a batch gives."""

import gc
import weakref

import numpy as np
import pytest

import cnfjax


def tangents():
    x = np.random.default_rng(0).normal(size=(9, 2))
    return cnfjax.from_cuts(x + 50, np.square(x).sum(1), 2 * x)


@pytest.mark.parametrize("entry", [49.0, 51.0, np.nan, np.inf, 1e200])
def test_it_is_the_value_in_a_batch(entry):
    point = np.array([50.5, entry])
    curved = tangents() + cnfjax.sum_squares(np.eye(2))
    for model in tangents(), -tangents(), cnfjax.restrict(curved, upper=50.5):
        np.testing.assert_allclose(model(point), model(point[None])[0], 1e-14)


def test_a_change_to_an_array_is_seen_and_no_model_is_kept_alive():
    model = cnfjax.MaxAffine(np.float32([[1, 2]]), np.float32([0]))
    assert model(np.ones(2)) == 3
    model.intercepts[0] = 4
    assert model(np.ones(2)) == 7
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None
