"""Scoring of tiles against their candidate leaves, a batch of words of candidates in step."""

from functools import reduce
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from cnfjax.kernel import blocks
from cnfjax.kernel.blocks import Winner
from cnfjax.kernel.pruned.reductions import UNCHECKED, take
from cnfjax.kernel.pruned.words import Words, fold_words

_BLOCK = 16  # planes in one step
# By dimension. A larger batch wakes the threads less often, but more of its words run out early.
_BATCH_ROWS = {1: 2**14, 2: 2**14, 3: 2**15, 4: 2**15, 5: 2**16, 6: 2**16}


class Plan(NamedTuple):
    tiles: Array  # row indices, (tiles, rows in a tile)
    leaves: Array  # plane indices, (leaves, planes in a leaf); the latter is a multiple of 16
    candidates: Array  # see `candidate_leaves`

    def share_scanned(self) -> Array:
        counts = lax.population_count(self.candidates).astype(jnp.float32)
        return counts.sum() / float(len(self.tiles) * len(self.leaves))


def scan_candidates(x: Array, slopes: Array, intercepts: Array, locate: bool, plan: Plan) -> Winner:
    """Scores come from the caller's own numbers; the plan only chooses which to compute."""
    tile_size = plan.tiles.shape[1]
    dim = x.shape[1]
    blocks_per_leaf = plan.leaves.shape[1] // _BLOCK
    # Of two tied planes in a block, the first is then the one with the lower index.
    indices = (
        lax.sort(plan.leaves.reshape(-1, _BLOCK)) if locate else plan.leaves.reshape(-1, _BLOCK)
    )
    planes = take(jnp.column_stack([slopes, intercepts]), indices).reshape(len(indices), -1)

    def scan_batch(found: Winner, words: Words) -> Winner:
        members = take(plan.tiles, words.tiles)
        rows = take(x.ravel(), members[:, None] * dim + lax.iota(jnp.int32, dim)[None, :, None])

        def fold_block(step: Array, state: tuple[Array, Winner]) -> tuple[Array, Winner]:
            bits, best = state
            part = lax.rem(step, jnp.uint32(blocks_per_leaf))
            chosen = jnp.minimum(words.next_leaves(bits) * blocks_per_leaf + part, len(indices) - 1)
            best = _fold(best, _scores(rows, take(planes, chosen)), take(indices, chosen))
            return jnp.where(part == blocks_per_leaf - 1, bits & (bits - 1), bits), best

        nothing = blocks.no_winner(members.shape, x, locate)
        steps = words.most_bits * blocks_per_leaf
        _, best = lax.fori_loop(jnp.uint32(0), steps, fold_block, (words.bits, nothing))
        return _merge(found, best, members)

    size = blocks.ceil_div(_BATCH_ROWS.get(dim, 2**13), tile_size)
    return fold_words(scan_batch, blocks.no_winner((len(x),), x, locate), plan.candidates, size)


def _scores(rows: Array, planes: Array) -> list[Array]:
    """For each plane of a block, scores shaped (words, rows in a tile)."""
    dim = rows.shape[1]
    if dim > blocks.MAX_UNROLLED_DIM:
        planes = planes.reshape(len(planes), _BLOCK, dim + 1)
        products = jnp.einsum("wdr,wpd->wpr", rows, planes[..., :-1], precision="highest")
        return list(jnp.unstack(products + planes[..., -1:], axis=1))
    columns = jnp.unstack(rows, axis=1)
    entries = lax.split(planes, [1] * planes.shape[1], axis=1)
    return [
        blocks.unrolled_score(columns, entries[first : first + dim + 1])
        for first in range(0, len(entries), dim + 1)
    ]


def _fold(best: Winner, scores: list[Array], indices: Array) -> Winner:
    """Take in a block, whose indices rise."""
    if best.plane is None:
        return Winner(
            reduce(lambda top, score: blocks.larger(score, top), scores, best.value), None
        )
    first, *others = (jnp.broadcast_to(i, scores[0].shape) for i in jnp.split(indices, _BLOCK, 1))
    top = scores[0]
    for score, index in zip(scores[1:], others, strict=True):
        first = lax.select(score > top, index, first)
        top = blocks.larger(score, top)
    wins = (top > best.value) | ((top == best.value) & (first < best.plane))
    return Winner(blocks.larger(top, best.value), lax.select(wins, first, best.plane))


def _merge(found: Winner, batch: Winner, rows: Array) -> Winner:
    """Take in a batch, in which a row may come several times."""
    value = found.value.at[rows].max(batch.value, **UNCHECKED)
    if found.plane is None or batch.plane is None:
        return Winner(value, None)
    top = take(value, rows)
    last = jnp.iinfo(jnp.int32).max
    kept = jnp.where(take(found.value, rows) < top, last, take(found.plane, rows))
    added = jnp.where(batch.value < top, last, batch.plane)
    return Winner(
        value, found.plane.at[rows].set(kept, **UNCHECKED).at[rows].min(added, **UNCHECKED)
    )
