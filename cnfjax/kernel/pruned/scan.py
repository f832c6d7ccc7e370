"""Scoring of each tile against its candidate leaves, a batch of tiles in step."""

from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from cnfjax.kernel import blocks
from cnfjax.kernel.blocks import Winner
from cnfjax.kernel.pruned.bounds import WORD_BITS

# Each row keeps a running best in every vector lane. A block has one plane for each lane.
_LANES = 16
_BLOCKS_PER_STEP = 16
_STEPS_PER_ROUND = 4  # finding the next candidates is slow, so it is done for several steps
_BATCH_ROWS = 2048


class Plan(NamedTuple):
    tiles: Array  # row indices, (tiles, rows in a tile)
    leaves: Array  # plane indices, (leaves, planes in a leaf); the latter is 16 times a power of 2
    candidates: Array  # see `candidate_leaves`
    batches: Array  # tile indices, (batches, tiles in a batch)
    counts: Array  # the most candidates of any tile, for each batch

    def share_scanned(self) -> Array:
        return self.counts.mean() / len(self.leaves)


def schedule(tiles: Array, leaves: Array, candidates: Array) -> Plan:
    """Batch tiles that have about as many candidates, so that few wait for the others."""
    counts = lax.population_count(candidates).sum(1, dtype=jnp.int32)
    size = min(len(tiles), blocks.ceil_div(_BATCH_ROWS, tiles.shape[1]))
    order = jnp.argsort(counts).astype(jnp.int32)
    batches = jnp.concatenate([order[: -len(order) % size], order]).reshape(-1, size)
    return Plan(tiles, leaves, candidates, batches, counts[batches].max(1))


def scan_candidates(x: Array, slopes: Array, intercepts: Array, locate: bool, plan: Plan) -> Winner:
    """Scores come from the caller's own numbers; the plan only chooses which to compute."""
    indices = plan.leaves.reshape(-1, _LANES)
    planes = (
        jnp.column_stack([slopes, intercepts])[indices].swapaxes(1, 2).reshape(len(indices), -1)
    )
    blocks_per_leaf = plan.leaves.shape[1] // _LANES
    per_round = _STEPS_PER_ROUND * _BLOCKS_PER_STEP

    def scan_batch(batch: tuple[Array, Array]) -> Winner:
        tiles, count = batch
        rows, words = x[plan.tiles[tiles]], plan.candidates[tiles]
        totals = jnp.cumsum(lax.population_count(words).astype(jnp.int32), axis=1)
        steps = -(-count * blocks_per_leaf // _BLOCKS_PER_STEP)

        def fold_round(number: Array, best: Winner) -> Winner:
            ranks, parts = jnp.divmod(
                number * per_round + jnp.arange(per_round, dtype=jnp.int32), blocks_per_leaf
            )
            leaves = jax.vmap(_set_bits, (0, 0, None))(words, totals, ranks[::blocks_per_leaf])
            leaves = jnp.repeat(leaves, per_round // leaves.shape[1], axis=1)
            chosen = jnp.minimum(leaves * blocks_per_leaf + parts[None], len(indices) - 1)
            chosen = chosen.reshape(len(tiles), _STEPS_PER_ROUND, -1).swapaxes(0, 1)

            def fold_step(step: Array, best: Winner) -> Winner:
                scores = _scores(rows, _take(planes, chosen[step]))
                return _fold(best, scores, _take(indices, chosen[step]))

            remaining = jnp.minimum(_STEPS_PER_ROUND, steps - number * _STEPS_PER_ROUND)
            return lax.fori_loop(jnp.int32(0), remaining, fold_step, best)

        nothing = blocks.no_winner((*rows.shape[:2], _LANES), x, locate)
        rounds = -(-steps // _STEPS_PER_ROUND)
        return _join_lanes(lax.fori_loop(jnp.int32(0), rounds, fold_round, nothing))

    found = lax.map(scan_batch, (plan.batches, plan.counts))
    destinations = plan.tiles[plan.batches]
    nothing = blocks.no_winner((len(x),), x, locate)
    return jax.tree.map(lambda whole, part: whole.at[destinations].set(part), nothing, found)


def _set_bits(words: Array, totals: Array, ranks: Array) -> Array:
    """The places of the set bits of these ranks. Past the last, some leaf, which does no harm."""
    word = jnp.searchsorted(totals[:-1], ranks, side="right", method="compare_all")
    bits, from_top = _take(words, word), _take(totals, word) - ranks
    bit = jnp.zeros_like(bits)
    for stride in (16, 8, 4, 2, 1):
        above = lax.population_count(bits >> (bit + stride)).astype(jnp.int32)
        bit = jnp.where(above >= from_top, bit + stride, bit)
    return word * WORD_BITS + bit.astype(jnp.int32)


def _take(array: Array, places: Array) -> Array:
    return array.at[places].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _scores(rows: Array, planes: Array) -> list[Array]:
    """For each block of a step, scores shaped (tiles, rows, lanes)."""
    dim = rows.shape[-1]
    planes = planes.reshape(len(planes), _BLOCKS_PER_STEP, dim + 1, _LANES)
    if dim > blocks.MAX_UNROLLED_DIM:
        products = jnp.einsum("trd,tbdl->trbl", rows, planes[:, :, :-1], precision="highest")
        return list(jnp.unstack(products + planes[:, None, :, -1], axis=2))
    columns = jnp.split(rows, dim, axis=-1)
    return [
        blocks.unrolled_score(columns, jnp.split(block, dim + 1, axis=1))
        for block in jnp.unstack(planes, axis=1)
    ]


def _fold(best: Winner, scores: list[Array], indices: Array) -> Winner:
    value, plane = best
    for score, index in zip(scores, jnp.split(indices, len(scores), axis=1), strict=True):
        if plane is not None:
            plane = jnp.where((score > value) | ((score == value) & (index < plane)), index, plane)
        value = blocks.larger(score, value)
    return Winner(value, plane)


def _join_lanes(lanes: Winner) -> Winner:
    value = reduce(blocks.larger, jnp.unstack(lanes.value, axis=-1))
    if lanes.plane is None:
        return Winner(value, None)
    tied = jnp.where(lanes.value == value[..., None], lanes.plane, jnp.iinfo(jnp.int32).max)
    return Winner(value, reduce(jnp.minimum, jnp.unstack(tied, axis=-1)))
