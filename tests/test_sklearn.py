import functools
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from cnfjax import init, spaces
from cnfjax.sklearn import ConvexRegressor

pytestmark = pytest.mark.quick_compile

X, QUERIES = np.random.default_rng(0).uniform(-1, 1, (2, 90, 2))
Y, TRUTH = np.square(X).sum(1), np.square(QUERIES).sum(1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The points are affinely", "ignore:The data does not look")
@parametrize_with_checks([ConvexRegressor()])
def test_estimator_checks(estimator, check):
    check(estimator)


def test_a_grid_search_over_a_pipeline_finds_the_shape():
    pipeline = make_pipeline(StandardScaler(), ConvexRegressor(ridge=1e-3))
    search = GridSearchCV(pipeline, {"convexregressor__monotone": [1, 0]}, cv=2).fit(X, Y)
    assert search.best_params_ == {"convexregressor__monotone": 0}
    assert search.score(QUERIES, TRUTH) > 0.95


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("reconstruct", None),
        ("fit", {"architecture": functools.partial(init, widths=(16,), planes=16), "steps": 600}),
    ],
)
def test_the_other_drivers_with_weights_names_and_pickling(method, options):
    table, is_kept = pd.DataFrame(X, columns=["a", "b"]), np.arange(90) > 0
    estimator = ConvexRegressor(method, concave=True, options=options, random_state=1)
    estimator.fit(table, np.where(is_kept, -Y, -1e3), sample_weight=is_kept)
    assert estimator.score(table, -Y) > 0.95
    copy = pickle.loads(pickle.dumps(estimator))
    np.testing.assert_array_equal(copy.predict(table), estimator.predict(table))
    with pytest.raises(ValueError, match="same order"):
        estimator.predict(table[["b", "a"]])


def test_rows_of_fields_are_flat():
    x = X @ np.random.default_rng(1).normal(size=(2, 6))
    estimator = ConvexRegressor("reconstruct", space=spaces.L2(([0, 1], [0, 1, 3]))).fit(x, Y)
    np.testing.assert_allclose(estimator.predict(x), Y, atol=1e-9)
    with pytest.raises(ValueError, match="ridge is for"):
        estimator.set_params(ridge=0.1).fit(x, Y)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_large_integers_and_flags_reach_the_driver_whole(frame):
    steps = np.arange(-4, 5)
    table = frame({"time": 2**60 + steps, "schema": steps > 0})
    estimator = ConvexRegressor("reconstruct").fit(table, steps**2, sample_weight=steps > -4)
    np.testing.assert_allclose(estimator.predict(table)[1:], steps[1:] ** 2, atol=1e-6)
