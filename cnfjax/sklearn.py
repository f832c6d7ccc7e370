"""The drivers as a scikit-learn estimator. This needs the extra `cnfjax[sklearn]`."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any, Literal, Self

import jax
import narwhals.stable.v2 as nw
import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import check_is_fitted, check_random_state, validate_data

from cnfjax.arguments import real_array
from cnfjax.arrays import Floats
from cnfjax.data.reading import read_weights
from cnfjax.fitting.fit.driver import fit
from cnfjax.fitting.reconstruct.driver import reconstruct
from cnfjax.fitting.regress.covariates import Covariates
from cnfjax.fitting.regress.driver import regress
from cnfjax.labels import Columns, as_columns, require_same_rows
from cnfjax.models.shape import SlopeBounds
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
        ridge: For `"regress"`: the penalty on slopes. `"auto"` chooses it, and 0 is none.
        max_planes: For `"regress"`: the most planes that the model may have, or `"auto"`.
        homogeneous: Give the model `f(t x) = t f(x)` for `t >= 0`.
        interval: For `"regress"`: `(low, high)` for the model's value at every row. Pass one for
            each row to `.fit`.
        context: For `"fit"`: the columns, by index or by name, in which the function need not be
            convex. `space`, `monotone` and `slope_bounds` are about the other columns.
        covariates: For `"regress"`: the columns, likewise, that enter linearly. They may hold text
            or categories. Predictions include their terms.
        options: Any further arguments of the driver, such as `{"loss": "huber"}`.
        random_state: For `"fit"`. With `None` it has its fixed default key.

    Attributes:
        model_: The driver's model.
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
        ridge: float | Literal["auto"] = "auto",
        max_planes: int | Literal["auto"] | None = None,
        homogeneous: bool = False,
        interval: tuple[float | None, float | None] | None = None,
        context: Sequence[int | str] | None = None,
        covariates: Sequence[int | str] | None = None,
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
        self.covariates = covariates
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
        """Fit the model. For `"reconstruct"`, a weight only says whether its row is used."""
        interval = self.interval if interval is None else interval
        options = self._driver_options(interval)
        labelled = {"X": X, "y": y, "sample_weight": sample_weight}
        if isinstance(interval, tuple | list):
            labelled |= {f"interval[{index}]": end for index, end in enumerate(interval)}
        require_same_rows(**labelled)
        _refuse_masks(X=X, y=y)
        checked, values = validate_data(self, X, y, dtype=self._dtype, y_numeric=True)
        # A frame keeps its columns, since the driver reads their names and types.
        table = as_columns(X) or checked
        if self.method != "reconstruct":
            options["weights"] = sample_weight
        elif sample_weight is not None:
            is_used = read_weights(sample_weight, len(values)) > 0
            table = _take(table, is_used, range(self.n_features_in_))
            values = values[is_used]
        x, context = self._split(table)
        if self.method == "fit":
            options |= {"key": self._key(), "context": context}
        elif context is not None:
            options["covariates"] = self._with_categories(X, context)
            weights = np.ones(len(values)) if sample_weight is None else sample_weight
            is_used = read_weights(weights, len(values)) > 0
            self._reader = Covariates.of(options["covariates"], is_used)
        driver = _DRIVERS[self.method]
        self.model_, self.report_ = driver(x, values, **options | (self.options or {}))
        return self

    def predict(self, X: ArrayLike) -> Floats:
        """Return the model's values. Named columns must be in the order that they had in `fit`."""
        check_is_fitted(self)
        _refuse_masks(X=X)
        checked = validate_data(self, X, dtype=self._dtype, reset=False)
        x, context = self._split(as_columns(X) or checked)
        if self.covariates is None or context is None:
            return np.asarray(self.model_(x, context), np.float64).ravel()
        found = self.report_.coefficients
        terms = self._reader.design(context) @ list(
            found.values() if isinstance(found, dict) else found
        )
        values = np.asarray(self.model_(x), np.float64).ravel()
        return np.asarray(values * np.exp(terms) if self.report_.loss == "log" else values + terms)

    @property
    def _dtype(self) -> str | None:
        return "numeric" if self.covariates is None else None

    def _with_categories(self, X: Any, covariates: Any) -> Any:
        """Return those columns of a frame itself, since their arrays do not show categories."""
        frame = nw.from_native(X, eager_only=True, pass_through=True)
        return (
            frame[:, self._other_columns()].to_native()
            if isinstance(frame, nw.DataFrame)
            else covariates
        )

    def _driver_options(self, interval: Any) -> dict[str, Any]:
        """Return the arguments that the estimator's own parameters give the driver."""
        if self.method not in _DRIVERS:
            raise ValueError(f"method must be one of {list(_DRIVERS)}, not {self.method!r}.")
        for name, is_set, methods in (
            ("ridge", self.ridge not in ("auto", 0), ["regress"]),
            ("max_planes", self.max_planes is not None, ["regress"]),
            ("interval", interval is not None, ["regress"]),
            ("covariates", self.covariates is not None, ["regress"]),
            ("context", self.context is not None, ["fit"]),
        ):
            if is_set and self.method not in methods:
                raise ValueError(f'{name} is for method="{methods[0]}", not for {self.method!r}.')
        shared = "space", "alpha", "lipschitz", "monotone", "slope_bounds", "concave", "homogeneous"
        options = {name: getattr(self, name) for name in shared} | {"progress": False}
        if self.method == "regress":
            options |= {"ridge": self.ridge, "max_planes": self.max_planes, "interval": interval}
        return options

    def _split(self, table: Columns | Floats) -> tuple[Any, Any]:
        """Return the columns in which the model is convex, as elements, and the others."""
        context = self._other_columns()
        others = [index for index in range(self.n_features_in_) if index not in context]
        if not others:
            raise ValueError(
                f"{self._others[0]} takes every column of X. Leave at least one to be convex in."
            )
        x = _take(table, np.s_[:], others)
        element = self.space.element_shape if isinstance(self.space, Space) else None
        if element and len(element) > 1 and np.prod(element) == len(others):
            x = real_array("X", x).reshape(-1, *element)
        return x, _take(table, np.s_[:], context) if context else None

    @property
    def _others(self) -> tuple[str, Any]:
        return (
            ("context", self.context)
            if self.covariates is None
            else ("covariates", self.covariates)
        )

    def _other_columns(self) -> list[int]:
        name, given = self._others
        chosen = np.ravel(np.array([] if given is None else given, object))
        count = self.n_features_in_
        names = list(getattr(self, "feature_names_in_", ()))
        indices = [names.index(entry) if entry in names else entry for entry in chosen]
        for index in indices:
            is_integer = isinstance(index, numbers.Integral) and not isinstance(index, bool)
            if not (is_integer and -count <= index < count):
                raise ValueError(f"{name} has {index!r}, which is no column of X.")
        return sorted({int(index) % count for index in indices})

    def _key(self) -> jax.Array | None:
        if self.random_state is None:
            return None
        return jax.random.key(check_random_state(self.random_state).randint(2**31 - 1))


def _refuse_masks(**arrays: Any) -> None:
    """scikit-learn would drop a mask, and use the numbers under it."""
    for name, array in arrays.items():
        if isinstance(array, np.ma.MaskedArray):
            real_array(name, array)


def _take(table: Columns | Floats, rows: Any, columns: Sequence[int]) -> Columns | Floats:
    if isinstance(table, Columns):
        names = tuple(table.names[index] for index in columns)
        return Columns(names, [table.arrays[index][rows] for index in columns])
    return table[rows][:, columns]
