"""Sets that hold all of a model's slopes, and how far from zero such a set can reach.

A factor `F` stands for the ellipsoid `{z F : |z| <= 1}`, whose shape is `F^T F`. For any positive
`s_i`, a sum of ellipsoids lies in the one of shape `(sum s_i) (sum Q_i / s_i)`, by Cauchy-Schwarz.
Every search here only picks such free numbers, so stopping it anywhere leaves a valid bound.
"""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cnfjax.numerics import contract, lengths, magnitude, root

_ELLIPSOID_ROUNDS = 12
_TUNING_ROUNDS = 30
_SQUARINGS = 6


class SlopeSet(NamedTuple):
    """The sum of a point, ellipsoids and a ball.

    Attributes:
        centre: Shaped (d,).
        rows: Those of all the ellipsoids' factors, one after another.
        ranks: How many rows each ellipsoid has.
        radius: That of the ball.
        rounding: How far rounding in all the above can have moved the set.
    """

    centre: Array
    rows: Array
    ranks: tuple[int, ...]
    radius: Array
    rounding: Array


def slope_set(centre: Array, factors: Array | None, radius: Array, rounding: Array) -> SlopeSet:
    """`factors` is shaped (ellipsoids, rows, d)."""
    if factors is None:
        return SlopeSet(centre, centre[None][:0], (), radius, rounding)
    count, rank, dim = factors.shape
    return SlopeSet(centre, factors.reshape(-1, dim), (rank,) * count, radius, rounding)


def total(sets: Iterable[SlopeSet]) -> SlopeSet:
    centres, rows, ranks, radii, roundings = zip(*sets, strict=True)
    centre, radius, rounding = (functools.reduce(jnp.add, p) for p in (centres, radii, roundings))
    return SlopeSet(centre, jnp.vstack(rows), sum(ranks, ()), radius, rounding)


def enclosing_ellipsoid(points: Array) -> tuple[Array, Array, Array]:
    """The centre, factor and radius of an ellipsoid plus a tiny ball that hold the points.

    The ellipsoid of least trace has the shape `C^(1/2)`, up to scale, where `C` is the points'
    covariance under some weights. Raising the weights of the outermost points finds those.
    """
    scale, count = magnitude(points), len(points)
    points = points / scale

    def frame(weights: Array) -> tuple[Array, Array]:
        """How to mix the offsets into a factor, and each offset's coordinates in it."""
        offsets = lax.stop_gradient(points - contract("k,kd->d", weights, points)[None])
        roots = jnp.sqrt(weights)[:, None]
        left, spreads, axes = jnp.linalg.svd(roots * offsets, full_matrices=False)
        inverse_roots = (jnp.sqrt(spreads) / (spreads + 1e-5 * magnitude(spreads)))[None]
        return roots * left * inverse_roots, contract("kd,rd->kr", offsets, axes) * inverse_roots

    def improve(state: Any, _: None) -> tuple[Any, None]:
        weights = state[0]
        mixing, coordinates = frame(weights)
        raised = weights * jnp.square(coordinates / magnitude(coordinates)).sum(1) + 1e-4 / count
        return (raised / raised.sum(), weights, mixing, coordinates), None

    even = jnp.full(count, 1 / count, points.dtype)
    blank = jnp.zeros((count, min(points.shape)), points.dtype)
    # Two points need no search.
    rounds = 1 if count <= 2 else _ELLIPSOID_ROUNDS
    (_, weights, mixing, coordinates), _ = lax.scan(
        improve, (even, even, blank, blank), None, rounds
    )
    centre = contract("k,kd->d", weights, points)
    offsets = points - centre[None]
    factor = contract("kr,kd->rd", mixing, offsets)
    missed = lengths(offsets - contract("kr,rd->kd", coordinates, factor)).max()
    return scale * centre, scale * lengths(coordinates).max() * factor, scale * missed


def max_norm(slopes: SlopeSet) -> Array:
    """An upper bound on the length of the set's members, `rounding` aside."""
    if not slopes.ranks:
        return lengths(slopes.centre) + slopes.radius
    rows, ranks, scale = _all_rows(slopes)
    factor = rows * _stretches(rows, rows, ranks)
    return scale * spectral_norm(factor, _by_squaring) + slopes.radius


def tuned_max_norm(slopes: SlopeSet) -> tuple[Array, Array]:
    """A tighter `max_norm`, and a matrix of unit trace that weighs the directions that decide it.

    The best `s_i` are the ellipsoids' widths under that matrix, which a power iteration finds.
    """
    rows, ranks, scale = _all_rows(slopes)
    frozen, dim = lax.stop_gradient(rows), rows.shape[1]
    identity = np.eye(dim, dtype=rows.dtype)

    def improve(_: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        emphasis = state[0]
        weighed = contract("nd,de->ne", frozen, emphasis + 1e-3 / dim * identity)
        stretches = _stretches(frozen, weighed, ranks)
        shape = contract("nd,ne->de", frozen * stretches, frozen * stretches)
        emphasis = contract("ab,bc,cd->ad", shape, emphasis, shape) + 1e-12 * identity
        return emphasis / jnp.trace(emphasis), stretches

    start = identity / dim, jnp.ones_like(frozen[:, :1])
    emphasis, stretches = lax.fori_loop(0, _TUNING_ROUNDS, improve, start)
    return scale * spectral_norm(rows * stretches) + slopes.radius, emphasis


def _by_eigenvector(gram: Array) -> tuple[Array, Array]:
    top = jnp.linalg.eigh(gram, symmetrize_input=False)[1][:, -1]
    return contract("d,de,e->", top, gram, top), top[:, None] * top[None]


def _by_squaring(gram: Array) -> tuple[Array, Array]:
    """`|G^m|_F^(1/m)` for `m = 64`: at most `d^(1/128)` times too large, and far cheaper."""
    power, log_bound = gram, jnp.zeros((), gram.dtype)
    for index in range(_SQUARINGS + 1):
        power = contract("ab,bc->ac", power, power) if index else power
        size = jnp.sqrt(jnp.square(power).sum()) + 1e-30
        power, log_bound = power / size, log_bound + jnp.log(size) / 2**index
    return jnp.where(power.any(), jnp.exp(log_bound), 0), power / (jnp.trace(power) + 1e-30)


def spectral_norm(
    matrix: Array, top: Callable[[Array], tuple[Array, Array]] = _by_eigenvector
) -> Array:
    """Rounded up. Its gradient is finite even where singular values coincide.

    `top` bounds the largest eigenvalue of a Gram matrix, and gives the gradient of that.
    """
    scale = magnitude(matrix)
    tall = (matrix if matrix.shape[0] >= matrix.shape[1] else matrix.T) / scale
    frozen = lax.stop_gradient(tall)
    gram = contract("nd,ne->de", frozen, frozen)
    square, gradient = top(gram)
    rounding = (len(tall) + 8 * len(gram) + 16) * float(jnp.finfo(gram.dtype).eps)
    # This is zero, and carries the derivative.
    change = 2 * (contract("nd,de->ne", frozen, gradient) * (tall - frozen)).sum()
    return scale * root(square + rounding * jnp.trace(gram) + change)


def _all_rows(slopes: SlopeSet) -> tuple[Array, tuple[int, ...], Array]:
    """The rows over their scale, how many each ellipsoid has, and that scale."""
    # The ellipsoids are symmetric, so the centre reaches as far as the segment through it and zero.
    rows = jnp.vstack([slopes.centre[None], slopes.rows])
    scale = magnitude(rows)
    return rows / scale, (1, *slopes.ranks), scale


def _stretches(rows: Array, weighed: Array, ranks: tuple[int, ...]) -> Array:
    """For each row, the root of `(sum s) / s_i`, which makes the rows one factor for the sum."""
    shapes = [(len(list(run)), rank) for rank, run in itertools.groupby(ranks)]
    parts = lax.split((rows * weighed).sum(1), [count * rank for count, rank in shapes])
    squares = (part.reshape(shape).sum(1) for part, shape in zip(parts, shapes, strict=True))
    widths = [jnp.sqrt(jnp.maximum(part, 0) + 1e-24) for part in squares]
    by_row = [part.repeat(rank) for part, (_, rank) in zip(widths, shapes, strict=True)]
    return jnp.sqrt(jnp.concatenate(widths).sum() / jnp.concatenate(by_row))[:, None]
