"""Coordinates in which boxes fit the data, and what changing to them can cost a score."""

from functools import reduce
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from cnfjax.kernel.blocks import ceil_div

# Beyond this many dimensions boxes overlap too much to prune, so no more are kept.
MAX_RANK = 6
_SAMPLE_SIZE = 4096

# Points as one array for each coordinate: XLA does not vectorise along a short last axis.
Columns = list[Array]


class Frame(NamedTuple):
    """The table in few coordinates.

    Up to a term that is the same for all planes, the score of row i and plane j lies within
    `row_error[i] * plane_error[j] + intercept_error[j]` of
    `rows[i] . slopes[j] + intercepts[j]`. The margin also covers rounding in the bounds.
    """

    rows: Columns
    slopes: Columns
    intercepts: Array
    row_error: Array
    plane_error: Array
    intercept_error: Array


def balanced_frame(x: Array, slopes: Array, intercepts: Array) -> Frame:
    """Centre rows and slopes, give them one covariance, and keep its leading directions.

    For tangent planes of a quadratic this maps each slope onto its own point, however the data
    is rotated, stretched or embedded. With `u = x P` and `v = s Q` for any P and Q,
    `x . s - u . v` equals both `(x - u Q^T) . s` and `x . (s - v P^T)`, so a poor choice of the
    two maps widens the margin and never breaks it.
    """
    rounding = (x.shape[1] + 8) * float(jnp.finfo(x.dtype).eps) / 2
    x_sample, slope_sample = _sample(x), _sample(slopes)
    x_centre, slope_centre = x_sample.mean(0, keepdims=True), slope_sample.mean(0, keepdims=True)
    x_sample, slope_sample = x_sample - x_centre, slope_sample - slope_centre
    # Equal spreads, coordinate by coordinate, make the norms below independent of the units.
    units = jnp.sqrt(jnp.abs(slope_sample).mean(0)) / jnp.sqrt(jnp.abs(x_sample).mean(0))
    units = jnp.where(jnp.isfinite(units) & (units > 0), units, 1)[None]
    row_map, slope_map = _balancing_maps(x_sample * units, slope_sample / units)

    rows = _project((x - x_centre) * units, row_map, slope_map, rounding)
    planes = _project((slopes - slope_centre) / units, slope_map, row_map, rounding)
    rows_fit_better = rows.rest.sum() * planes.size.sum() < rows.size.sum() * planes.rest.sum()
    shift = _transform(slopes, x_centre.T)[0]
    magnitude = _transform(jnp.abs(slopes), jnp.abs(x_centre.T))[0]
    magnitude += jnp.where(jnp.isfinite(intercepts), jnp.abs(intercepts), 0)
    return Frame(
        rows=rows.coordinates,
        slopes=planes.coordinates,
        intercepts=intercepts + shift,
        row_error=jnp.where(rows_fit_better, rows.rest, rows.size),
        plane_error=jnp.where(rows_fit_better, planes.size, planes.rest),
        intercept_error=rounding * magnitude,
    )


def _balancing_maps(x: Array, slopes: Array) -> tuple[Array, Array]:
    """The square-root method of balanced truncation."""
    dim = x.shape[1]
    if dim == 1:
        return jnp.ones((1, 1), x.dtype), jnp.ones((1, 1), x.dtype)
    x_root, slope_root = _covariance_root(x), _covariance_root(slopes)
    left, weights, right = jnp.linalg.svd(_product(x_root.T, slope_root))
    scaling = 1 / jnp.sqrt(weights[None, :MAX_RANK])
    row_map = _product(slope_root, right.T[:, :MAX_RANK] * scaling)
    slope_map = _product(x_root, left[:, :MAX_RANK] * scaling)
    if dim <= MAX_RANK:
        # Any rotation of both is balanced too; this one stays nearest to the data's own axes.
        left, _, right = jnp.linalg.svd(row_map)
        rotation = _product(left, right).T
        row_map, slope_map = _product(row_map, rotation), _product(slope_map, rotation)
    return row_map, slope_map


def _covariance_root(points: Array) -> Array:
    covariance = _product(points.T, points) / len(points)
    ridge = 1e-5 * jnp.trace(covariance) + float(jnp.finfo(points.dtype).tiny) ** 0.25
    return jnp.linalg.cholesky(covariance + ridge * jnp.eye(len(covariance), dtype=points.dtype))


class _Projection(NamedTuple):
    coordinates: Columns
    size: Array  # at least the length of each point
    rest: Array  # at least the length of what its coordinates miss


def _project(points: Array, forward: Array, back: Array, rounding: float) -> _Projection:
    coordinates = _transform(points, forward)
    # A round trip of magnitudes bounds every term of every sum, so it bounds their rounding.
    round_trip = _product(jnp.abs(forward), jnp.abs(back.T))
    lost = jnp.eye(len(forward), dtype=points.dtype) - _product(forward, back.T)
    missed = _image_lengths(points, lost)
    size = _image_lengths(jnp.abs(points), round_trip) + missed
    return _Projection(coordinates, size, missed + rounding * size)


def _transform(points: Array, matrix: Array) -> Columns:
    """`points @ matrix`, written out when narrow: XLA's CPU product is then ten times slower."""
    if len(matrix) > MAX_RANK:
        return list(_product(matrix.T, points.T))
    columns = jnp.unstack(points, axis=1)
    return [reduce(jnp.add, map(jnp.multiply, columns, weights)) for weights in matrix.T]


def _image_lengths(points: Array, matrix: Array) -> Array:
    if len(matrix) > MAX_RANK:
        return jnp.linalg.norm(_product(points, matrix), axis=1)
    return jnp.sqrt(reduce(jnp.add, map(jnp.square, _transform(points, matrix))))


def _sample(points: Array) -> Array:
    return points[:: ceil_div(len(points), _SAMPLE_SIZE) | 1]  # an odd step avoids a grid's period


def _product(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision="highest")
