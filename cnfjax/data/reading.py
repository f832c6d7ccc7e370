"""From what users pass to `Samples`, with errors that name the argument and the row."""

from typing import Any

import numpy as np

from cnfjax.arguments import finite_array
from cnfjax.arrays import Floats
from cnfjax.data.samples import Samples, distinct_rows
from cnfjax.precision import check_resolution, rounding_step
from cnfjax.spaces import Space
from cnfjax.spaces.base import read_space


def read_samples(
    x: Any,
    y: Any,
    gradients: Any,
    weights: Any = None,
    *,
    concave: bool,
    dtype: np.dtype,
    space: Any = None,
) -> Samples:
    x, y = finite_array("x", x), finite_array("y", y)
    if x.ndim == 0 or y.shape not in ((len(x),), (len(x), 1)):
        transposed = x.ndim == 2 and x.shape[1] == y.size
        raise ValueError(
            f"x is shaped {x.shape} and y {y.shape}, but they need one row for each sample, and "
            f"y one value a row.{' x looks transposed; pass x.T.' if transposed else ''}"
        )
    if x.size == 0:
        raise ValueError(
            f"x is empty, shaped {x.shape}, with y {y.shape}; pass at least one sample."
        )
    space = read_space(space, x.shape[1:])
    weights = np.ones(len(x)) if weights is None else read_weights(weights, len(x))
    used = np.flatnonzero(weights)
    points, values = x.reshape(len(x), -1), y.reshape(-1, 1)
    check_resolution("x", points[used], dtype)
    check_resolution("y", values[used], dtype)

    table = np.hstack([points, values])
    if gradients is not None:
        gradients = read_slopes("gradients", gradients, x.shape[1:], space)
        if len(gradients) != len(x):
            raise ValueError(
                f"gradients has {len(gradients)} rows and x {len(x)}; they must match."
            )
        table = np.hstack([table, gradients])
    firsts, places = distinct_rows(table[used])
    rows = used[firsts]
    points, values = points[rows], values[rows]

    sign = -1 if concave else 1
    origin, offset = (a.mean(0).astype(dtype).astype(np.float64) for a in (points, values))
    magnitudes = abs(space._matrix)
    return Samples(
        elements=points,
        points=space._place(points - origin),
        values=sign * (values - offset)[:, 0],
        partials=None if gradients is None else sign * gradients[rows],
        rows=rows,
        weights=np.bincount(places, weights[used]).astype(np.float64),
        origin=origin.reshape(x.shape[1:]),
        offset=float(offset[0]),
        concave=bool(concave),
        dtype=dtype,
        point_step=magnitudes @ rounding_step(points),
        point_size=magnitudes @ np.abs(points).max(0),
        space=space,
        value_step=float(rounding_step(values)[0]),
        gradient_step=np.zeros_like(origin) if gradients is None else rounding_step(gradients),
    )


def read_weights(weights: Any, count: int) -> Floats:
    weights = finite_array("weights", weights)
    if weights.shape not in ((count,), (count, 1)):
        raise ValueError(f"weights is shaped {weights.shape}, but there are {count} samples.")
    if weights.min() < 0:
        raise ValueError(f"weights is negative, first in row {np.argmax(weights < 0)}.")
    if weights.max() == 0:
        raise ValueError("weights is zero in every row, which leaves no samples.")
    return weights.ravel()


def read_slopes(
    name: str, slopes: Any, element_shape: tuple[int, ...], space: Space | None = None
) -> Floats:
    """One flat row for each slope. Each may be shaped like an element, or be flat already."""
    array = finite_array(name, slopes)
    size = int(np.prod(element_shape))
    shapes = [element_shape, (size,)] + [()] * (size == 1)
    if array.ndim == 0 or array.size == 0 or array.shape[1:] not in shapes:
        raise ValueError(
            f"{name} is shaped {array.shape}, but the rows of x are shaped {element_shape}."
        )
    array = array.reshape(-1, size)
    if space is not None and space._is_singular:
        unseen = np.linalg.norm(array - space._lift(array) @ space._matrix, axis=1)
        if unseen.max() > 1e-4 * np.linalg.norm(array, axis=1).max():
            raise ValueError(
                f"Row {unseen.argmax()} of {name} has a slope along an element of length zero, so "
                "no Lipschitz function on this space has it. Remove that part, or change the space."
            )
    return array
