"""Columns that enter a regression linearly. Text and categories become indicators."""

from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
from numpy.typing import NDArray

from cnfjax.arguments import finite_array
from cnfjax.arrays import Floats
from cnfjax.labels import as_columns
from cnfjax.notices import brief

_MAX_COLUMNS = 1024
# A column depends on earlier ones if they leave less than this share of its length.
_DEPENDENT = 1e-7


class Covariates(NamedTuple):
    """How to read them.

    Attributes:
        names: One for each of the user's columns; `None` for an array.
        levels: For each, its categories, of which the first is the baseline; `None` for numbers.
    """

    names: tuple[str, ...] | None
    levels: list[list[Any] | None]

    @classmethod
    def of(cls, value: Any, is_used: NDArray[np.bool_]) -> "Covariates":
        """Categories that only unused rows have get no indicator."""
        names, columns, orders = _columns(value)
        if {column.shape for column in columns} != {is_used.shape}:
            raise ValueError(f"covariates needs a row for each of the {len(is_used)} samples.")
        parts = zip(names or range(len(columns)), columns, orders, strict=True)
        found = cls(names, [_levels(name, column[is_used], order) for name, column, order in parts])
        if len(found.labels) > _MAX_COLUMNS:
            raise ValueError(
                f"covariates makes {len(found.labels):,} columns, and `regress` takes "
                f"{_MAX_COLUMNS:,}. Each text becomes a category, so convert any that are numbers."
            )
        return found

    @property
    def labels(self) -> list[str]:
        names = self.names or map(str, range(len(self.levels)))
        return [
            f"{name}{suffix}"
            for name, levels in zip(names, self.levels, strict=True)
            for suffix in ([""] if levels is None else [f"={level}" for level in levels[1:]])
        ]

    def design(self, value: Any, is_used: Any = np.s_[:]) -> Floats:
        parts = []
        for column, levels in zip(_columns(value)[1], self.levels, strict=True):
            if levels is None:
                parts.append(finite_array("covariates", column)[:, None])
                continue
            matches = column.astype(object)[:, None] == np.array(levels, object)
            unknown = column[is_used][~matches[is_used].any(1)]
            if len(unknown):
                raise ValueError(
                    f"covariates has {brief(unknown[0])}, which is none of {brief(levels)}."
                )
            parts.append(matches[:, 1:])
        return np.hstack(parts).astype(np.float64)

    def labelled(self, coefficients: Floats) -> dict[str, float] | Floats:
        if self.names is None and not any(self.levels):
            return coefficients
        return dict(zip(self.labels, coefficients.tolist(), strict=True))

    def check_independent(self, design: Floats, absorbed: Floats) -> None:
        """Refuse a column that the earlier ones, or the `absorbed` ones of the model, explain."""
        lengths = np.linalg.norm(absorbed, axis=0)
        absorbed = absorbed[:, lengths > 0] / lengths[lengths > 0]
        rest = design - absorbed @ np.linalg.lstsq(absorbed, design, _DEPENDENT)[0]
        left = abs(np.linalg.qr(rest).R.diagonal())
        left = np.pad(left, (0, design.shape[1] - len(left)))
        is_explained = left <= _DEPENDENT * np.linalg.norm(design, axis=0)
        if is_explained.any():
            raise ValueError(
                f"The covariate {self.labels[is_explained.argmax()]!r} is constant, or a linear "
                "function of x or of the covariates before it. It has no coefficient of its own: "
                "drop it."
            )


def _levels(name: object, column: np.ndarray, order: list[Any] | None) -> list[Any] | None:
    if order is None and column.dtype.kind not in "OUST":
        return None
    present = set(column.tolist())
    if order is not None:
        return [level for level in order if level in present]
    is_text = [isinstance(item, str | bytes) for item in present]
    if any(is_text) and not all(is_text):
        raise ValueError(f"covariates has text and other or missing values in column {name!r}.")
    return sorted(present) if any(is_text) else None


def _columns(value: Any) -> tuple[tuple[str, ...] | None, list[np.ndarray], list[Any]]:
    """Return the names, the columns, and the categories of each that declares some."""
    frame = nw.from_native(value, eager_only=True, allow_series=True, pass_through=True)
    if isinstance(frame, nw.Series | nw.DataFrame):
        series = [frame] if isinstance(frame, nw.Series) else list(frame.iter_columns())
        for column in series:
            if column.null_count():
                raise ValueError(f"covariates has a missing value in column {column.name!r}.")
        is_named = not isinstance(frame, nw.Series) or frame.name not in (None, "")
        orders = [
            column.cat.get_categories().to_list()
            if column.dtype in (nw.Categorical, nw.Enum)
            else None
            for column in series
        ]
        names = tuple(str(column.name) for column in series) if is_named else None
        return names, [column.to_numpy() for column in series], orders
    if table := as_columns(value):
        return table.names, table.arrays, [None] * len(table.arrays)
    # As objects, the numbers in a list stay numbers beside its text.
    array = np.asanyarray(value, object if isinstance(value, list | tuple) else None)
    if array.ndim not in (1, 2) or not array.size:
        raise ValueError(f"covariates is shaped {array.shape}; pass a row for each sample.")
    columns = list(array.reshape(len(array), -1).T)
    return None, columns, [None] * len(columns)
