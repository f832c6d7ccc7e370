"""Frames, record arrays and labelled rows: their names, and their order."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from narwhals.dependencies import is_pandas_dataframe, is_pandas_series

from cnfjax.notices import brief

Names = tuple[str, ...]


@dataclass(frozen=True)
class Columns:
    """Named arrays of one shape, each in its own type, which lie along a table's last axis."""

    names: Names
    arrays: list[np.ndarray]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(np.stack(self.arrays, -1), dtype)


def as_columns(value: Any) -> Columns | None:
    """Split a frame, a record array, a mapping or a list of rows with the same labels."""
    if isinstance(value, Columns):
        return value
    if value is None or type(value) in (int, float):
        return None
    if isinstance(value, np.ndarray | np.generic):
        return _columns((name, value[name]) for name in value.dtype.names or ())  # type: ignore[index]
    if is_pandas_dataframe(value) or isinstance(value, Mapping):
        return _columns(value.items())  # pandas allows a name twice, and narwhals does not
    if _is_named_tuple(type(value)):
        return _columns(value._asdict().items())
    if _holds_labelled_rows(value):
        return _stacked([_as_row(row) for row in value])
    frame = nw.from_native(value, eager_only=True, pass_through=True)
    if isinstance(frame, nw.DataFrame):
        return _columns((column.name, column.to_numpy()) for column in frame.iter_columns())
    return None


def column_names(value: Any) -> Names | None:
    """Return the names of a table's columns, or `None` if it has none."""
    table = as_columns(value)
    return table.names if table else None


def entry_names(value: Any) -> Names | None:
    """Return the names along the last axis: a table's columns, or the labels of one row."""
    row = _as_row(value)
    return row.names if row else None


def in_column_order(name: str, value: Any, columns: Names | None, *, renamed: bool = False) -> Any:
    """Put whatever has labels in the order of `columns`, regardless of their letter case.

    The labels 0, 1, 2... say nothing, and are read by position. If `renamed`, so are other names
    altogether, such as "dx" for the derivative in "x".
    """
    if columns is None:
        return value
    if _holds_labelled_rows(value):
        return [_reordered(name, row, columns, renamed) for row in value]
    return _reordered(name, value, columns, renamed)


def require_same_rows(**arguments: Any) -> None:
    """Refuse pandas objects whose rows have the same labels in another order."""
    indexes = [
        (name, value.index)
        for name, value in arguments.items()
        if is_pandas_dataframe(value) or is_pandas_series(value)
    ]
    for place, (name, index) in enumerate(indexes):
        for first, other in indexes[:place]:
            if len(index) != len(other) or index.equals(other):
                continue
            if not (set(index) ^ set(other)):
                raise ValueError(
                    f"The index of {name} has the labels of {first}'s in another order. Use "
                    f"{name}.loc[{first}.index] to go by label, or pass arrays to go by position."
                )


def _reordered(name: str, value: Any, columns: Names, renamed: bool) -> Any:
    row = _as_row(value)
    if row is None or row.names == columns:
        return value
    for spelling in (str, _folded):
        given = list(map(spelling, row.names))
        wanted = list(map(spelling, columns))
        if sorted(given) == sorted(wanted):
            ranks = np.argsort(np.argsort(wanted, kind="stable"))
            order = np.argsort(given, kind="stable")[ranks]
            return Columns(columns, [row.arrays[index] for index in order])
    is_unrelated = not set(given) & set(wanted)
    if _are_positions(row.names) or _are_positions(columns) or (renamed and is_unrelated):
        return value
    raise ValueError(
        f"{name} has the columns {brief(row.names)}, but the samples had {brief(columns)}. "
        "Select those, or pass an array to go by position."
    )


def _as_row(value: Any) -> Columns | None:
    return _columns(value.items()) if is_pandas_series(value) else as_columns(value)


def _columns(items: Any) -> Columns | None:
    pairs = [(str(name), np.asanyarray(array)) for name, array in items]
    return Columns(tuple(name for name, _ in pairs), [a for _, a in pairs]) if pairs else None


def _stacked(rows: list[Columns | None]) -> Columns | None:
    """Rows with different labels, such as windows of one time series, make no table."""
    labelled = [row for row in rows if row is not None]
    if len(labelled) < len(rows) or len({tuple(sorted(row.names)) for row in labelled}) > 1:
        return None
    names = labelled[0].names
    ordered = [_reordered("a row", row, names, False).arrays for row in labelled]
    return _columns(zip(names, zip(*ordered, strict=True), strict=True))


def _holds_labelled_rows(value: Any) -> bool:
    if type(value) not in (list, tuple):
        return False
    examples = {type(row): row for row in value}.values()
    return any(_as_row(row) is not None for row in examples if type(row) not in (list, tuple))


def _is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and "_fields" in dir(kind)


def _folded(name: str) -> str:
    return name.strip().casefold()


def _are_positions(names: Names) -> bool:
    """Whether these are the labels that pandas or polars gives an array."""
    return all(name in (str(index), f"column_{index}") for index, name in enumerate(names))
