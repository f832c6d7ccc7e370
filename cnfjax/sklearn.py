"""The drivers as a scikit-learn estimator. This needs the extra `cnfjax[sklearn]`."""

import dataclasses
import numbers
from collections.abc import Callable, Sequence
from typing import Any, Literal, Self

import jax
import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import check_is_fitted, check_random_state, validate_data

from cnfjax.arguments import column_names, in_column_order, real_array
from cnfjax.arrays import Floats
from cnfjax.data.constraints import SlopeBounds
from cnfjax.data.reading import read_weights
from cnfjax.fitting.fit import fit
from cnfjax.fitting.reconstruct import reconstruct
from cnfjax.fitting.regress import regress
from cnfjax.host.kernel import HostKernel
from cnfjax.host.progress import tracker
from cnfjax.models.inputs import difference
from cnfjax.spaces import Space

__all__ = ["ConvexRegressor"]

_DRIVERS: dict[str, Callable[..., Any]] = {
    "regress": regress,
    "reconstruct": reconstruct,
    "fit": fit,
}


class ConvexRegressor(RegressorMixin, BaseEstimator):
    """A convex or concave function of the columns. `.fit` and `.predict` work in float64.

    Args:
        method: The driver: `"regress"`, `"reconstruct"` or `"fit"`.
        space: As in the drivers, like the next five. Rows of fields are flat.
        alpha: The distance from the samples' subspace; not a penalty, which is `ridge`.
        lipschitz: A bound on the Lipschitz constant.
        monotone: +1, -1 or 0; one for all columns or one for each.
        slope_bounds: `(low, high)` for the partial derivatives.
        concave: Fit a concave function.
        ridge: That of `regress`: a number or `"auto"`. The other drivers take only 0.
        max_planes: That of `regress`.
        homogeneous: That of `regress` and `reconstruct`.
        interval: That of `regress`, for all rows alike. Pass one for each row to `fit`.
        context: For `"fit"`: the columns, by index or by name, in which the function need not be
            convex. `space`, `monotone` and `slope_bounds` are about the other columns.
        options: Any further arguments of the driver, such as `{"loss": "huber"}`.
        random_state: For `"fit"`. With `None` it has its fixed default key.

    Attributes:
        model_: The driver's model, with NumPy leaves so that pickling keeps their precision.
        report_: The driver's report.
    """

    def __init__(
        self,
        method: Literal["regress", "reconstruct", "fit"] = "regress",
        *,
        space: Space | None = None,
        alpha: float | None = None,
        lipschitz: float | None = None,
        monotone: ArrayLike | None = None,
        slope_bounds: SlopeBounds | None = None,
        concave: bool = False,
        ridge: float | Literal["auto"] = 0.0,
        max_planes: int | Literal["auto"] | None = None,
        homogeneous: bool = False,
        interval: tuple[float | None, float | None] | None = None,
        context: Sequence[int | str] | None = None,
        options: dict[str, Any] | None = None,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.method = method
        self.space = space
        self.alpha = alpha
        self.lipschitz = lipschitz
        self.monotone = monotone
        self.slope_bounds = slope_bounds
        self.concave = concave
        self.ridge = ridge
        self.max_planes = max_planes
        self.homogeneous = homogeneous
        self.interval = interval
        self.context = context
        self.options = options
        self.random_state = random_state

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        interval: tuple[ArrayLike | None, ArrayLike | None] | None = None,
    ) -> Self:
        """For `"reconstruct"`, a weight only says whether its row is used."""
        if self.method not in _DRIVERS:
            raise ValueError(f"method must be one of {list(_DRIVERS)}, not {self.method!r}.")
        interval = self.interval if interval is None else interval
        for name, is_set, methods in (
            ("ridge", self.ridge, ["regress"]),
            ("max_planes", self.max_planes is not None, ["regress"]),
            ("interval", interval is not None, ["regress"]),
            ("homogeneous", self.homogeneous, ["regress", "reconstruct"]),
            ("context", self.context is not None, ["fit"]),
        ):
            if is_set and self.method not in methods:
                raise ValueError(f'{name} is for method="{methods[0]}", not for {self.method!r}.')
        checked, values = validate_data(self, X, y, dtype="numeric", y_numeric=True)
        # A frame goes on as it is, since the driver reads its names and each column's type.
        x, context = self._split(checked if column_names(X) is None else X)
        shared = "space", "alpha", "lipschitz", "monotone", "slope_bounds", "concave"
        options = {name: getattr(self, name) for name in shared} | {"progress": False}
        options |= {"homogeneous": True} if self.homogeneous else {}
        if self.method == "regress":
            options |= {
                "weights": sample_weight,
                "ridge": self.ridge,
                "max_planes": self.max_planes,
            }
            options["interval"] = interval
        elif self.method == "fit":
            options |= {"weights": sample_weight, "key": self._key(), "context": context}
        elif sample_weight is not None:
            is_used = read_weights(sample_weight, len(x)) > 0
            x = x.filter(is_used) if hasattr(type(x), "schema") else x[is_used]
            values = values[is_used]
        element = getattr(self.space, "element_shape", None) or ()
        if len(element) > 1 and np.prod(element) == x.shape[1]:
            x = real_array("X", x).reshape(-1, *element)
        with jax.enable_x64(True):
            model, self.report_ = _DRIVERS[self.method](x, values, **options | (self.options or {}))
        self.model_ = jax.device_get(model)
        return self

    def predict(self, X: ArrayLike) -> Floats:
        """The model's values. Columns with names must come in the order that they had in `fit`."""
        check_is_fitted(self)
        checked = validate_data(self, X, dtype="numeric", reset=False)
        x, context = self._split(checked if column_names(X) is None else X)
        x = in_column_order("X", x, self.model_.columns)
        contexts = None if context is None else real_array("X", context)
        origin = np.asarray(self.model_.origin)
        model = dataclasses.replace(self.model_, origin=0 * origin)
        with jax.enable_x64(True):
            steps = difference("X", x, origin.ravel())
            return HostKernel("auto", tracker(False)).values(model, steps, contexts=contexts)

    def _split(self, table: Any) -> tuple[Any, Any]:
        """The columns in which it is convex, and those of the context."""
        chosen = np.ravel(np.array([] if self.context is None else self.context, object))
        if not len(chosen):
            return table, None
        count, names = self.n_features_in_, list(getattr(self, "feature_names_in_", ()))
        indices = [names.index(entry) if entry in names else entry for entry in chosen]
        for index in indices:
            is_integer = isinstance(index, numbers.Integral) and not isinstance(index, bool)
            if not (is_integer and -count <= index < count):
                raise ValueError(f"context has {index!r}, which is no column of X.")
        context = sorted({int(index) % count for index in indices})
        if not (others := [index for index in range(count) if index not in context]):
            raise ValueError("context takes every column of X. Leave at least one to be convex in.")
        table = getattr(table, "iloc", table)
        return table[:, others], table[:, context]

    def _key(self) -> jax.Array | None:
        if self.random_state is None:
            return None
        return jax.random.key(check_random_state(self.random_state).randint(2**31 - 1))
