"""Which leaves of planes can hold a winner for which tiles of rows."""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from cnfjax.kernel import blocks
from cnfjax.kernel.pruned.frame import ErrorFrame
from cnfjax.kernel.pruned.leaves import enclose_leaves
from cnfjax.kernel.pruned.reductions import UNCHECKED, Pair, best_labels, extremes, take, total
from cnfjax.kernel.pruned.words import WORD_BITS, Words, fold_words

# From this rank on, a tile's box is mostly corners that hold no row.
_RANK_FOR_ROWS = 3
# With a larger share of candidates, a second look would not make pruning pay.
_MAX_SHARE_FOR_ROWS = 0.4
_BATCH_ROWS = 2**15
_BLOCK = 8


def candidate_leaves(frame: ErrorFrame, tiles: Array, leaves: Array) -> Array:
    """A bit for each leaf and tile, in words shaped (ceil(leaves / 32), tiles).

    A bit is clear only if one plane, the tile's incumbent (b, c), beats the whole leaf on the whole
    tile. At x, no plane of the leaf is ahead of it by more than `height - c` plus, for each
    coordinate, `x (centre - b) + max_t ((x + tilt) t - bend t^2 / 2)` with t in the leaf's box.
    Each such term is convex in x, so over the tile's box it is largest at an end. What is left
    then gets a second look, row by row.
    """
    rank = frame.rank
    leaves = blocks.pad_to_multiple(leaves, WORD_BITS)
    enclosures, tops = enclose_leaves(frame, leaves)
    by_bit = enclosures.reshape(len(enclosures), -1, WORD_BITS)
    low, high = extremes(take(frame.rows, tiles))
    homes, best = _incumbents(frame, (low + high) / 2, leaves, tops)
    incumbents = take(frame.planes, best)
    by_tile = jnp.stack(
        [column for a in (low, high, incumbents) for column in jnp.unstack(a, axis=1)]
    )

    def set_bit(bit: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        words, by_tile = state  # if it were closed over, each of its rows would be a kernel
        height, bend, error, *vectors = lax.dynamic_slice_in_dim(by_bit, bit, 1, 2)
        centre, half_width, tilt = (vectors[i : i + rank] for i in (0, rank, 2 * rank))
        fields = lax.split(by_tile, [1] * len(by_tile))
        low = fields[:rank]
        *high, tile_error = fields[rank + 1 : 2 * rank + 2]
        *incumbent_slope, incumbent_error, incumbent_intercept, _ = fields[2 * rank + 2 :]

        def lead(k: int, x: Array) -> Array:
            return x * (centre[k] - incumbent_slope[k]) + _gain(x + tilt[k], half_width[k], bend)

        leads = (blocks.larger(lead(k, low[k]), lead(k, high[k])) for k in range(rank))
        ceiling = height + tile_error * (error + incumbent_error) + total(leads)
        # The comparison is false for NaN, so a bound that overflows prunes nothing.
        return words | jnp.where(ceiling < incumbent_intercept, 0, jnp.uint32(1) << bit), by_tile

    empty = blocks.varying_like(jnp.zeros((by_bit.shape[1], len(tiles)), jnp.uint32), by_tile)
    words = lax.fori_loop(jnp.uint32(0), jnp.uint32(WORD_BITS), set_bit, (empty, by_tile))[0]
    if rank < _RANK_FOR_ROWS:
        return words
    share = lax.population_count(words).astype(jnp.float32).mean() / WORD_BITS
    by_rows = partial(_row_by_row, frame, tiles, homes, enclosures.T)
    return lax.cond(share < _MAX_SHARE_FOR_ROWS, by_rows, lambda words: words, words)


def _gain(pull: Array, half_width: Array, bend: Array) -> Array:
    """`max_t (pull t - bend t^2 / 2)`, for `|t| <= half_width`."""
    pull = lax.abs(pull)
    free = pull * (1 / bend)
    offset = jnp.where(free < half_width, free, half_width)
    return offset * (pull - bend / 2 * offset)


def _row_by_row(
    frame: ErrorFrame, tiles: Array, homes: Array, enclosures: Array, candidates: Array
) -> Array:
    """Clear the bit of each leaf that, at every row of the tile, is beaten by the home leaf."""
    rank = frame.rank
    *columns, errors = jnp.unstack(take(frame.rows, tiles), axis=2)
    # These sums are longer than those at a box's corners, and so get a wider margin.
    errors = 2 * errors
    floors = _floors(frame, [*columns, -errors], homes)
    by_tile = jnp.stack([*columns, errors, floors], 1)

    def check_batch(kept: Array, words: Words) -> Array:
        rows = take(by_tile, words.tiles)

        def check_leaf(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            bits, kept = state
            *x, row_error, floor = jnp.unstack(rows, axis=1)
            leaves = take(enclosures, jnp.minimum(words.next_leaves(bits), len(enclosures) - 1))
            height, bend, error, *vectors = lax.split(leaves, [1] * leaves.shape[1], 1)
            centre, half_width, tilt = (vectors[i : i + rank] for i in (0, rank, 2 * rank))
            leads = (
                x[k] * centre[k] + _gain(x[k] + tilt[k], half_width[k], bend) for k in range(rank)
            )
            is_beaten = (height + (row_error * error + total(leads)) < floor).all(1)
            rest = bits & (bits - 1)
            return rest, jnp.where(is_beaten, kept ^ bits ^ rest, kept)

        _, bits = lax.fori_loop(jnp.uint32(0), words.most_bits, check_leaf, (words.bits,) * 2)
        return kept.at[words.places].set(bits, **UNCHECKED)

    kept = fold_words(
        check_batch, candidates.ravel(), candidates, max(1, _BATCH_ROWS // tiles.shape[1])
    )
    return kept.reshape(candidates.shape)


def _floors(frame: ErrorFrame, columns: list[Array], homes: Array) -> Array:
    """For each row of each tile, a score that a plane of the tile's home leaf surely reaches."""
    width = frame.rank + 2
    planes = take(frame.planes[:, :width], homes).reshape(len(homes), -1, _BLOCK * width)

    def fold_block(floors: Array, block: Array) -> tuple[Array, None]:
        entries = lax.split(block, [1] * block.shape[1], 1)
        for first in range(0, len(entries), width):
            score = blocks.unrolled_score(columns, entries[first : first + width])
            floors = blocks.larger(score, floors)
        return floors, None

    lowest = blocks.no_winner(columns[0].shape, columns[0], False).value
    floors, _ = lax.scan(fold_block, lowest, planes.swapaxes(0, 1))
    return floors - width * float(jnp.finfo(floors.dtype).eps) * lax.abs(floors)


def _incumbents(frame: ErrorFrame, centres: Array, leaves: Array, tops: Array) -> Pair:
    """At each centre, the home leaf, whose top plane is best; and the best plane of that leaf."""

    def scores(chosen: Array) -> Array:
        planes = take(frame.planes, chosen)
        return planes[..., -1] + total(
            centres[:, k, None] * planes[..., k] for k in range(frame.rank)
        )

    by_top = scores(tops[None])
    home = take(leaves, best_labels(by_top, lax.broadcasted_iota(jnp.int32, by_top.shape, 1)))
    return home, best_labels(scores(home), home)
