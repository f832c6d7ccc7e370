"""From what users pass to `Samples`, with errors that name the argument and the row."""

from typing import Any, NamedTuple

import numpy as np

from cnfjax.arguments import finite_array
from cnfjax.arrays import Floats
from cnfjax.data.numbers import Numbers, read_numbers, read_values
from cnfjax.data.samples import Samples, distinct_rows
from cnfjax.labels import in_column_order, require_same_rows
from cnfjax.models.shape import Shape, read_shape
from cnfjax.precision import check_resolution
from cnfjax.spaces import Space
from cnfjax.spaces.base import read_space


class Given(NamedTuple):
    """The user's rows, checked and otherwise as they came.

    Attributes:
        observed: For each row, a Jacobian with its observed `J.T @ gradient` as a last row.
            `slopes` then holds only estimates.
    """

    x: Numbers
    y: Numbers
    slopes: Numbers | None
    weights: Floats
    space: Space
    context: Numbers | None = None
    observed: Numbers | None = None


def read_given(
    x: Any, y: Any, gradients: Any, weights: Any, space: Any, context: Any = None
) -> Given:
    require_same_rows(x=x, y=y, gradients=gradients, weights=weights, context=context)
    x = read_numbers("x", x)
    y = read_values("y", y)
    shape = x.nearest.shape[1:]
    count = _row_count(x.nearest, y.nearest)
    space = read_space(space, shape, "x", x.columns)
    weights = np.ones(count) if weights is None else read_weights(weights, count)
    if gradients is not None:
        gradients = read_slopes("gradients", gradients, shape, space, x.columns)
        if len(gradients.nearest) != count:
            raise ValueError(
                f"gradients has {len(gradients.nearest)} rows and x {count}; they must match."
            )
    if context is not None:
        context = read_numbers("context", context)
        if context.nearest.shape[:1] != (count,) or not context.nearest.size:
            raise ValueError(
                f"context is shaped {context.nearest.shape}, but it needs a row of numbers for "
                f"each of the {count} samples."
            )
    return Given(x, y, gradients, weights, space, context)


def read_samples(
    x: Any, y: Any, gradients: Any, *, concave: bool, space: Any = None, exact: bool = False
) -> Samples:
    """Read samples of which no more is stated than their curvature."""
    given = read_given(x, y, gradients, None, space)
    return samples_of(given, read_shape(given.space, None, concave=concave), exact)


def samples_of(given: Given, stated: Shape, exact: bool = False) -> Samples:
    """Merge, sort and centre the rows. If `exact`, centre only where that loses no digits.

    A homogeneous function has its origin at zero, and so is not centred.
    """
    parts = [part for part in given[:3] if part is not None]
    shape = given.x.nearest.shape
    weights = given.weights
    space = given.space
    used = np.flatnonzero(weights)
    keyed = [given.x, *([given.context] if given.context else []), *parts[1:]]
    keyed += [given.observed] if given.observed else []
    firsts, places = distinct_rows(np.hstack([part.take(used).keys for part in keyed]))
    x, y, *slopes = (part.take(used[firsts]) for part in parts)
    check_resolution("x", x.nearest)
    check_resolution("y", y.nearest)

    sign = -1 if stated.concave else 1
    centred = not stated.homogeneous
    origin, offset = (centred * part.centre(exact) + 0.0 for part in (x, y))
    magnitudes = abs(space.coordinate_matrix)
    return Samples(
        x=x,
        y=y,
        points=space.to_coordinates(x.minus(origin)),
        values=sign * y.minus(offset)[:, 0],
        partials=sign * slopes[0].nearest if slopes else None,
        rows=used[firsts],
        weights=np.bincount(places, weights[used]).astype(np.float64),
        origin=origin.reshape(shape[1:]),
        offset=float(offset[0]),
        stated=stated,
        point_step=magnitudes @ x.steps(origin),
        point_size=magnitudes @ x.sizes(origin),
        space=space,
        value_step=float(y.steps(offset)[0]),
        gradient_step=slopes[0].steps(0 * origin) if slopes else 0 * origin,
        context=given.context and given.context.take(used[firsts]),
        observed=given.observed and given.observed.nearest[used[firsts]],
    )


def _row_count(x: Floats, y: Floats) -> int:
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
    return len(x)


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
    name: str,
    slopes: Any,
    element_shape: tuple[int, ...],
    space: Space | None = None,
    columns: tuple[str, ...] | None = None,
) -> Numbers:
    """One flat row for each slope. Each may be shaped like an element, or be flat already."""
    if not isinstance(slopes, Numbers):
        slopes = read_numbers(name, in_column_order(name, slopes, columns, renamed=True))
    array = slopes.nearest
    size = int(np.prod(element_shape))
    shapes = [element_shape, (size,)] + [()] * (size == 1)
    if array.ndim == 0 or array.size == 0 or array.shape[1:] not in shapes:
        raise ValueError(
            f"{name} is shaped {array.shape}, but the rows of x are shaped {element_shape}."
        )
    array = array.reshape(-1, size)
    if space is not None and space.is_singular:
        unseen = np.linalg.norm(array - space.riesz_map(array) @ space.coordinate_matrix, axis=1)
        if unseen.max() > 1e-4 * np.linalg.norm(array, axis=1).max():
            raise ValueError(
                f"Row {unseen.argmax()} of {name} has a slope along an element of length zero, so "
                "no Lipschitz function on this space has it. Remove that part, or change the space."
            )
    return slopes.take(np.s_[:])
