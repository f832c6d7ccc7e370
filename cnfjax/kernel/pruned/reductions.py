"""Operations that each compile to one kernel.

On a CPU, compiling costs about 25 ms a kernel, whatever it does. XLA makes several kernels of a
plain reduction and its operand, but only one of a reduction with several results.
"""

from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

import numpy as np
from jax import Array, lax

Pair = tuple[Array, Array]

UNCHECKED: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def take(array: Array, places: Array) -> Array:
    return array.at[places].get(**UNCHECKED)


def total(terms: Iterable[Array]) -> Array:
    """A short sum written out, so that it fuses with its neighbours."""
    return reduce(lax.add, terms)


def extremes(array: Array) -> Pair:
    """The least and the greatest along axis 1; NaN if there is one."""
    return _reduce(
        lambda a, b: (lax.min(a[0], b[0]), lax.max(a[1], b[1])), (array, array), (np.inf, -np.inf)
    )


def sums(first: Array, second: Array) -> Pair:
    """Along axis 1."""
    return _reduce(lambda a, b: (a[0] + b[0], a[1] + b[1]), (first, second), (0, 0))


def best_labels(scores: Array, labels: Array) -> Array:
    """The label of a highest score along axis 1, or 0 if there is none."""

    def better(a: Pair, b: Pair) -> Pair:
        wins = b[0] > a[0]
        return lax.select(wins, b[0], a[0]), lax.select(wins, b[1], a[1])

    return _reduce(better, (scores, labels), (-np.inf, 0))[1]


def _reduce(
    combine: Callable[[Pair, Pair], Pair], arrays: Pair, starts: tuple[float, float]
) -> Pair:
    typed = tuple(array.dtype.type(start) for array, start in zip(arrays, starts, strict=True))
    return lax.reduce(arrays, typed, combine, (1,))
