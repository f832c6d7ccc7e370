"""Names for the NumPy arrays that host code passes around."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
# An array of a model: NumPy's on the host, and JAX's once it is moved or traced.
Leaf: TypeAlias = Any


def by_column(reduce: Callable[..., Any], table: Any) -> Any:
    """`reduce(table, axis=0)`, at which NumPy is slow for a long table of few columns."""
    if table.ndim == 2 and len(table) > 1000 and 0 < table.shape[1] <= 8:
        return np.array([reduce(column) for column in table.T])
    return reduce(table, axis=0)
