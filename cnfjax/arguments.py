"""Conversion of single arguments, with errors that name the argument and the row."""

import numbers
from typing import Any, SupportsFloat

import numpy as np

from cnfjax.arrays import Floats


def real_array(name: str, value: Any) -> Floats:
    """A float64 copy of an array, list or table of real numbers."""
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None
    if array.dtype.kind in "cMm":
        raise ValueError(f"{name} must hold real numbers, not {array.dtype} values.")
    if array.dtype.kind in "OUS":
        for place, item in np.ndenumerate(np.atleast_1d(array)):
            is_text = isinstance(item, str | bytes)
            if is_text or not isinstance(item, SupportsFloat):
                found = f"the text {str(item)!r}" if is_text else f"a {type(item).__name__}"
                raise ValueError(f"{name} has {found} in row {place[0]}, where a number belongs.")
    return array.astype(np.float64, order="C")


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
    array = np.asarray(value)
    if (
        array.ndim
        or array.dtype.kind not in "fiu"
        or not 0 <= array < np.inf
        or not (or_zero or array)
    ):
        kind = "zero or a positive" if or_zero else "a positive"
        raise ValueError(f"{name} must be {kind} finite number, not {value!r}.")
    return float(array)


def positive_integer(name: str, value: Any, *, or_zero: bool = False) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < (0 if or_zero else 1):
        raise ValueError(f"{name} must be a positive integer, not {value!r}.")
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
