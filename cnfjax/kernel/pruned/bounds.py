"""Which leaves of planes can hold a winner for which tiles of rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from cnfjax.kernel import blocks, dense
from cnfjax.kernel.pruned.frame import Columns, Frame

WORD_BITS = 32
_FIT_SIZE = 32  # planes of a leaf from which its tilt is fitted


class _Interval(NamedTuple):
    centre: Array
    half_width: Array


class _Leaves(NamedTuple):
    """Each plane of a leaf has its slope in `box`, and an intercept of at most
    `height + tilt . (slope - the box's centre)`."""

    box: list[_Interval]
    height: Array
    tilt: Columns
    error: Array


def candidate_leaves(frame: Frame, tiles: Array, leaves: Array) -> Array:
    """A bit for each tile and leaf, in words shaped (tiles, ceil(leaves / 32)).

    A bit is clear only if one plane, the tile's incumbent, beats the whole leaf on the whole tile.
    With the incumbent (b, c), no plane of a leaf (centre m, half-width h, tilt g, height r) is
    ahead at x by more than `r - c + sum_k x_k (m_k - b_k) + |x_k + g_k| h_k`. Each term is convex
    in `x_k`, so over the tile's box it is largest at an end.
    """
    tile_box = [_enclose(column[tiles]) for column in frame.rows]
    tile_error = frame.row_error[tiles].max(1)
    enclosures, tops = _enclose_leaves(frame, leaves)
    incumbent = _incumbents(frame, [side.centre for side in tile_box], leaves, tops)
    incumbent_slope = [column[incumbent] for column in frame.slopes]
    floor = (frame.intercepts - frame.intercept_error)[incumbent]
    floor -= tile_error * frame.plane_error[incumbent]

    def beaten(leaf: _Leaves) -> Array:
        ceiling = leaf.height + tile_error * leaf.error
        for x, slope, tilt, rival in zip(
            tile_box, leaf.box, leaf.tilt, incumbent_slope, strict=True
        ):
            lead, lift = slope.centre - rival, (x.centre + tilt) * slope.half_width
            ceiling += x.centre * lead + blocks.larger(
                x.half_width * jnp.abs(lead + slope.half_width) + lift,
                x.half_width * jnp.abs(lead - slope.half_width) - lift,
            )
        return ceiling < floor  # false for NaN, so a bound that overflows prunes nothing

    def set_bit(words: Array, item: tuple[Array, _Leaves]) -> tuple[Array, None]:
        bit, leaf = item
        return words | jnp.where(jax.vmap(beaten)(leaf), 0, bit[:, None]), None

    def by_bit(field: Array) -> Array:
        return blocks.pad_to_multiple(field, WORD_BITS).reshape(-1, WORD_BITS).T

    bits = jnp.uint32(1) << jnp.arange(len(leaves), dtype=jnp.uint32) % WORD_BITS
    empty = jnp.zeros((blocks.ceil_div(len(leaves), WORD_BITS), len(tiles)), jnp.uint32)
    return lax.scan(set_bit, empty, jax.tree.map(by_bit, (bits, enclosures)))[0].T


def _enclose(members: Array) -> _Interval:
    low, high = members.min(1), members.max(1)
    return _Interval((low + high) / 2, (high - low) / 2)


def _enclose_leaves(frame: Frame, leaves: Array) -> tuple[_Leaves, Array]:
    """The enclosures, and for each leaf the plane that touches its enclosure."""
    slopes = [column[leaves] for column in frame.slopes]
    heights = (frame.intercepts + frame.intercept_error)[leaves]
    box = [_enclose(column) for column in slopes]
    offsets = [column - side.centre[:, None] for column, side in zip(slopes, box, strict=True)]
    step = blocks.ceil_div(leaves.shape[1], _FIT_SIZE)
    tilt = _least_squares_tilt(jnp.stack([a[:, ::step] for a in (*offsets, heights)], axis=1))
    rounding = 8 * float(jnp.finfo(heights.dtype).eps)
    for offset, side, slant in zip(offsets, box, tilt, strict=True):
        heights += (rounding * jnp.abs(slant) * side.half_width)[:, None] - offset * slant[:, None]
    enclosures = _Leaves(box, heights.max(1), tilt, frame.plane_error[leaves].max(1))
    return enclosures, _best_members(leaves, heights)


def _least_squares_tilt(variables: Array) -> Columns:
    """Regress the last variable of each leaf on the others. Any finite tilt gives a valid bound."""
    live = jnp.isfinite(variables[:, -1:])
    variables = jnp.where(live, variables - variables.mean(-1, keepdims=True, where=live), 0)
    moments = jnp.einsum("lip,ljp->lij", variables, variables, precision="highest")
    gram, target = moments[:, :-1, :-1], moments[:, :-1, -1:]
    ridge = 1e-5 * jnp.trace(gram, axis1=1, axis2=2)[:, None, None]
    tilt = jnp.linalg.solve(gram + ridge * jnp.eye(gram.shape[1], dtype=gram.dtype)[None], target)
    return list(jnp.where(jnp.isfinite(tilt), tilt, 0)[..., 0].T)


def _incumbents(frame: Frame, centres: Columns, leaves: Array, tops: Array) -> Array:
    """At each centre, the best plane of the leaf whose top plane is best."""
    top_slopes = jnp.column_stack([column[tops] for column in frame.slopes])
    best_top = dense.search(jnp.column_stack(centres), top_slopes, frame.intercepts[tops], True)
    home = leaves[best_top.plane]
    home_planes = [column[home] for column in (*frame.slopes, frame.intercepts)]
    scores = blocks.unrolled_score([centre[:, None] for centre in centres], home_planes)
    return _best_members(home, scores)


def _best_members(cells: Array, scores: Array) -> Array:
    return jnp.take_along_axis(cells, blocks.first_best(scores)[:, None], 1, mode="clip")[:, 0]
