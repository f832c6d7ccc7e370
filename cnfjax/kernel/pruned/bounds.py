"""Which leaves of planes can hold a winner for which tiles of rows."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from cnfjax.kernel import blocks, dense
from cnfjax.kernel.pruned.frame import Columns, Frame
from cnfjax.kernel.pruned.leaves import Leaves, best_members, enclose, enclose_leaves

WORD_BITS = 32


def candidate_leaves(frame: Frame, tiles: Array, leaves: Array) -> Array:
    """A bit for each tile and leaf, in words shaped (tiles, ceil(leaves / 32)).

    A bit is clear only if one plane, the tile's incumbent (b, c), beats the whole leaf on the whole
    tile. At x, no plane of the leaf is ahead of it by more than `height - c` plus, for each
    coordinate, `x (centre - b) + max_t ((x + tilt) t - bend t^2 / 2)` with t in the leaf's box.
    Each such term is convex in x, so over the tile's box it is largest at an end.
    """
    tile_box = [enclose(column[tiles]) for column in frame.rows]
    ends = [(side.centre - side.half_width, side.centre + side.half_width) for side in tile_box]
    tile_error = frame.row_error[tiles].max(1)
    enclosures, tops = enclose_leaves(frame, leaves)
    incumbent = _incumbents(frame, [side.centre for side in tile_box], leaves, tops)
    incumbent_slope = [column[incumbent] for column in frame.slopes]
    floor = (frame.intercepts - frame.intercept_error)[incumbent]
    floor -= tile_error * frame.plane_error[incumbent]

    def beaten(leaf: Leaves) -> Array:
        def lead(k: int, x: Array) -> Array:
            pull = jnp.abs(x + leaf.tilt[k])
            free, half_width = pull * leaf.inverse_bend, leaf.box[k].half_width
            offset = jnp.where(free < half_width, free, half_width)
            gain = offset * (pull - leaf.bend / 2 * offset)
            return x * (leaf.box[k].centre - incumbent_slope[k]) + gain

        ceiling = leaf.height + tile_error * leaf.error
        for k, (low, high) in enumerate(ends):
            ceiling += blocks.larger(lead(k, low), lead(k, high))
        return ceiling < floor  # false for NaN, so a bound that overflows prunes nothing

    def set_bit(words: Array, item: tuple[Array, Leaves]) -> tuple[Array, None]:
        bit, leaf = item
        return words | jnp.where(jax.vmap(beaten)(leaf), 0, bit[:, None]), None

    def by_bit(field: Array) -> Array:
        return blocks.pad_to_multiple(field, WORD_BITS).reshape(-1, WORD_BITS).T

    bits = jnp.uint32(1) << jnp.arange(len(leaves), dtype=jnp.uint32) % WORD_BITS
    empty = jnp.zeros((blocks.ceil_div(len(leaves), WORD_BITS), len(tiles)), jnp.uint32)
    return lax.scan(
        set_bit, blocks.varying_like(empty, floor), jax.tree.map(by_bit, (bits, enclosures))
    )[0].T


def _incumbents(frame: Frame, centres: Columns, leaves: Array, tops: Array) -> Array:
    """At each centre, the best plane of the leaf whose top plane is best."""
    top_slopes = jnp.column_stack([column[tops] for column in frame.slopes])
    best_top = dense.search(jnp.column_stack(centres), top_slopes, frame.intercepts[tops], True)
    home = leaves[best_top.plane]
    home_planes = [column[home] for column in (*frame.slopes, frame.intercepts)]
    return best_members(home, blocks.unrolled_score([c[:, None] for c in centres], home_planes))
