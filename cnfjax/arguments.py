"""Conversion of single arguments, with errors that name the argument and the row."""

import numbers
from typing import Any, SupportsFloat

import numpy as np

from cnfjax.arrays import Floats
from cnfjax.notices import warn


def real_array(name: str, value: Any) -> Floats:
    """A float64 copy of an array, list or table of real numbers."""
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None
    if array.dtype.kind in "cMm":
        raise ValueError(f"{name} must hold real numbers, not {array.dtype} values.")
    if array.dtype.kind in "OUS":
        _require_numbers(name, np.atleast_1d(array))
    return array.astype(np.float64, order="C")


def _require_numbers(name: str, array: np.ndarray) -> None:
    kinds = set(map(type, array.flat))
    wrong = {k for k in kinds if issubclass(k, str | bytes) or not issubclass(k, SupportsFloat)}
    if wrong:
        place, item = next(pair for pair in np.ndenumerate(array) if type(pair[1]) in wrong)
        is_text = isinstance(item, str | bytes)
        found = f"the text {brief(str(item))}" if is_text else f"a {type(item).__name__}"
        raise ValueError(f"{name} has {found} in row {place[0]}, where a number belongs.")


def integer_remainders(value: Any, rounded: Floats) -> Floats:
    """`value - rounded`, exactly: what `real_array` lost of any integers beyond 2^53."""
    # Unlike `zeros_like` and `abs`, these take next to no memory.
    remainders, is_large = np.zeros(rounded.shape), (rounded >= 2**53) | (rounded <= -(2**53))
    if not is_large.any():
        return remainders
    if column_names(value) is not None:
        # As one array, a frame's integers would take the type of its other columns.
        for index in np.flatnonzero(is_large.any(0)):
            column = value.iloc[:, index] if hasattr(value, "iloc") else value[:, int(index)]
            remainders[:, index] = integer_remainders(column, rounded[:, index])
        return remainders
    array = np.asarray(value, object if isinstance(value, list | tuple) else None)
    if array.dtype.kind in "iu":
        low = array % 2**11
        return ((array - low).astype(np.float64) - rounded) + low
    if array.dtype.kind == "O":
        remainders[is_large] = [
            int(item) - int(near) if isinstance(item, numbers.Integral) else 0
            for item, near in zip(array[is_large], rounded[is_large], strict=True)
        ]
    return remainders


def column_names(x: Any) -> tuple[str, ...] | None:
    """The labels of a frame's columns, as text; `None` for anything that is no frame."""
    return tuple(map(str, x.columns)) if hasattr(x, "columns") and hasattr(x, "dtypes") else None


def in_column_order(name: str, value: Any, columns: tuple[str, ...] | None) -> Any:
    """A frame, or a row with labels, in the order of `columns`; anything else as it is.

    Labels that say nothing against it are read by position: other names altogether, or 0, 1, 2...
    """
    is_pandas = hasattr(value, "iloc")
    given = tuple(map(str, value.axes[-1])) if is_pandas and columns else column_names(value)
    if columns is None or given is None or given == columns:
        return value
    if sorted(given) == sorted(columns):
        ranks = np.argsort(np.argsort(columns, kind="stable"))
        order = np.argsort(given, kind="stable")[ranks]
        return value.take(order, axis=value.ndim - 1) if is_pandas else value.select(list(columns))
    shared = set(given) & set(columns)
    if not shared or tuple(map(str, range(len(given)))) in (given, columns):
        return value
    message = (
        f"{name} has the columns {brief(given)}, but the samples had {brief(columns)}. "
        "Select those, or pass an array to go by position."
    )
    in_order = [c for c in given if c in shared] == [c for c in columns if c in shared]
    if len(given) != len(columns) or not in_order:
        raise ValueError(message)
    if any(a != b and a in shared for a, b in zip(given, columns, strict=True)):
        # The same names in the same order, shifted: a moving window, or a mistake.
        warn(message)
    return value


def brief(value: Any) -> str:
    """A value on one short line, for a message."""
    if shape := getattr(value, "shape", ()):
        return f"an array shaped {shape}"
    text = " ".join(repr(value).split())
    return text if len(text) <= 80 else f"{text[:60]} ... {text[-15:]}"


def finite_array(name: str, value: Any) -> Floats:
    array = real_array(name, value)
    bad = ~np.isfinite(array) | np.ma.getmask(value)
    if bad.any():
        row = np.argwhere(np.atleast_1d(bad))[0, 0]
        raise ValueError(
            f"{name} has a NaN, an infinity or a missing value, first in row {row}. "
            "Drop or repair such rows."
        )
    return array


def positive_number(name: str, value: Any, *, or_zero: bool = False) -> float:
    array = np.asarray(None if isinstance(value, list | tuple) else value)
    if (
        array.ndim
        or array.dtype.kind not in "fiu"
        or not 0 <= array < np.inf
        or not (or_zero or array)
    ):
        kind = "zero or a positive" if or_zero else "a positive"
        raise ValueError(f"{name} must be {kind} finite number, not {brief(value)}.")
    return float(array)


def positive_integer(name: str, value: Any, *, or_zero: bool = False) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < (0 if or_zero else 1):
        raise ValueError(f"{name} must be a positive integer, not {brief(value)}.")
    return int(value)


def for_each_entry(name: str, value: Any, missing: float, element: tuple[int, ...]) -> Floats:
    size = int(np.prod(element))
    if isinstance(value, list | tuple):
        value = [missing if item is None else item for item in value]
    array = real_array(name, missing if value is None else value)
    if array.shape not in ((), element, (size,)):
        raise ValueError(
            f"{name} has a part shaped {array.shape}, but the rows of x are shaped {element}. "
            "Give one number for all entries, or one for each."
        )
    if np.isnan(array).any():
        raise ValueError(f"{name} has a NaN in entry {np.argmax(np.isnan(array))}.")
    return np.broadcast_to(array.ravel(), size)


def read_monotone(
    monotone: Any, element: tuple[int, ...], columns: tuple[str, ...] | None = None
) -> Floats:
    signs = for_each_entry("monotone", in_column_order("monotone", monotone, columns), 0, element)
    if not np.isin(signs, (-1, 0, 1)).all():
        raise ValueError(
            f"monotone must be +1 (increasing), -1 (decreasing) or 0 (free), not {brief(monotone)}."
        )
    return signs
