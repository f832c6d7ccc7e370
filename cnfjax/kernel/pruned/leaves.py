"""For each leaf of planes, a box around its slopes and a concave ceiling over its intercepts."""

from functools import reduce
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from cnfjax.kernel import blocks
from cnfjax.kernel.pruned.frame import Columns, Frame

_FIT_SIZE = 32  # planes of a leaf to which the shape of its ceiling is fitted


class Interval(NamedTuple):
    centre: Array
    half_width: Array


class Leaves(NamedTuple):
    """A plane whose slope is at the offset t from the centre of its leaf's box has an intercept of
    at most `height + tilt . t - bend |t|^2 / 2`."""

    box: list[Interval]
    height: Array
    tilt: Columns
    bend: Array
    inverse_bend: Array
    error: Array  # the largest `plane_error`


def enclose(members: Array) -> Interval:
    low, high = members.min(1), members.max(1)
    return Interval((low + high) / 2, (high - low) / 2)


def enclose_leaves(frame: Frame, leaves: Array) -> tuple[Leaves, Array]:
    """The enclosures, and for each leaf a plane that stands high near its middle.

    Least squares shapes the ceiling, which is then raised until it holds. So a poor fit is loose,
    never wrong.
    """
    slopes = [column[leaves] for column in frame.slopes]
    heights = (frame.intercepts + frame.intercept_error)[leaves]
    box = [enclose(column) for column in slopes]
    offsets = [column - side.centre[:, None] for column, side in zip(slopes, box, strict=True)]
    dips = reduce(jnp.add, map(jnp.square, offsets)) / 2
    size = reduce(jnp.add, (side.half_width for side in box))
    *tilt, curve = _regress([*offsets, dips / size[:, None]], heights)
    bend = jnp.where(curve < 0, -curve / size, 0)

    magnitude = bend * size**2
    for offset, side, slant in zip(offsets, box, tilt, strict=True):
        heights -= offset * slant[:, None]
        magnitude += jnp.abs(slant) * side.half_width
    rounding = 8 * float(jnp.finfo(heights.dtype).eps) * magnitude
    height = (heights + bend[:, None] * dips).max(1) + rounding
    error = frame.plane_error[leaves].max(1)
    return Leaves(box, height, tilt, bend, 1 / bend, error), best_members(leaves, heights)


def best_members(cells: Array, scores: Array) -> Array:
    return jnp.take_along_axis(cells, blocks.first_best(scores)[:, None], 1, mode="clip")[:, 0]


def _regress(features: Columns, target: Array) -> Columns:
    """Ridge coefficients for each leaf, from its planes that are on; zero where there are none."""
    step = blocks.ceil_div(target.shape[1], _FIT_SIZE)
    variables = jnp.stack([column[:, ::step] for column in (*features, target)], axis=1)
    live = jnp.isfinite(variables[:, -1:])
    variables = jnp.where(live, variables - variables.mean(-1, keepdims=True, where=live), 0)
    moments = jnp.einsum("lip,ljp->lij", variables, variables, precision="highest")
    gram, products = moments[:, :-1, :-1], moments[:, :-1, -1:]
    ridge = 1e-5 * jnp.trace(gram, axis1=1, axis2=2)[:, None, None]
    fit = jnp.linalg.solve(gram + ridge * jnp.eye(len(features), dtype=gram.dtype)[None], products)
    return list(jnp.where(jnp.isfinite(fit), fit, 0)[..., 0].T)
