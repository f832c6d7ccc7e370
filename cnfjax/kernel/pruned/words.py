"""A loop over the words of candidates that have any bit set, a batch of them in step."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from cnfjax.kernel import blocks
from cnfjax.kernel.pruned.reductions import take

State = TypeVar("State")

WORD_BITS = 32
_PLACE_BITS = 26  # of a sort key, below the count of a word's clear bits


class Words(NamedTuple):
    """Each has a bit for each of 32 leaves from its first, and belongs to one tile."""

    places: Array
    bits: Array
    tiles: Array
    first_leaves: Array
    most_bits: Array

    def next_leaves(self, bits: Array) -> Array:
        """A word that has run out goes on with some other leaf, which does no harm."""
        return self.first_leaves + lax.population_count(~bits & (bits - 1))


def fold_words(
    fold: Callable[[State, Words], State], state: State, candidates: Array, size: int
) -> State:
    """Fullest first, so that the words of a batch take about as long, and empty ones come last."""
    words = candidates.ravel()
    tile_count = jnp.uint32(candidates.shape[1])
    keys = lax.sort(lax.population_count(~words) << _PLACE_BITS | lax.iota(jnp.uint32, len(words)))
    size = min(len(words), size)

    def count_bits(start: Array) -> Array:
        clear_bits = lax.dynamic_index_in_dim(keys, start, keepdims=False) >> _PLACE_BITS
        return jnp.where(start < len(words), WORD_BITS - clear_bits, 0)

    def fold_batch(carry: tuple[Array, State]) -> tuple[Array, State]:
        start, state = carry
        places = lax.dynamic_slice_in_dim(keys, start, size) & (2**_PLACE_BITS - 1)
        owners = lax.rem(places, tile_count), WORD_BITS * lax.div(places, tile_count)
        batch = Words(places, take(words, places), *owners, count_bits(start))
        return start + size, fold(state, batch)

    carry = blocks.varying_like((jnp.uint32(0), state), words)
    return lax.while_loop(lambda carry: count_bits(carry[0]) > 0, fold_batch, carry)[1]
