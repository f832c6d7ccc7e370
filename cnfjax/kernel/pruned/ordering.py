"""Grouping of points into compact cells of equal size, by k-d splits."""

import math
from itertools import combinations_with_replacement

import jax.numpy as jnp
from jax import Array, lax

from cnfjax.kernel.blocks import ceil_div
from cnfjax.kernel.pruned.frame import Columns

_KEY_BITS = 32
_SAMPLE_SIZE = 128  # points of a node from which its widest axis is judged


def cells(points: Columns, size: int, levels: int) -> Array:
    """Indices shaped (cells, size). Every point appears; a few repeat to fill the cells.

    Sorting is the cost, so each level cuts a node into several slabs along its widest axis.
    """
    count = len(points[0])
    fan_outs = _fan_outs(count, size, levels)
    order = (jnp.arange(math.prod(fan_outs) * size, dtype=jnp.int32) % count)[None]
    stacked = jnp.stack(points)
    for fan_out in fan_outs:
        order = _sort_along_widest_axis(stacked, order).reshape(len(order) * fan_out, -1)
    return order


def _fan_outs(count: int, size: int, levels: int) -> list[int]:
    """Slabs for each level, with more levels if a sort key has too few bits to tell slabs apart."""
    needed = ceil_div(count, size)
    most_slabs = 2 ** max(1, _KEY_BITS - count.bit_length() - 3)
    levels = max(levels, math.ceil(math.log(needed, most_slabs)))
    even = needed ** (1 / levels)
    choices = range(math.ceil(1.3 * even), max(0, math.floor(even / 1.3) - 1), -1)
    enough = (f for f in combinations_with_replacement(choices, levels) if math.prod(f) >= needed)
    return [slabs for slabs in min(enough, key=lambda f: (math.prod(f), f)) if slabs > 1]


def _sort_along_widest_axis(points: Array, nodes: Array) -> Array:
    length = nodes.shape[1]
    sample = points.at[:, nodes[:, :: ceil_div(length, _SAMPLE_SIZE) | 1]].get(mode="clip")
    centres = sample.mean(-1, keepdims=True)
    spreads = jnp.abs(sample - centres).mean(-1, keepdims=True)
    axis = lax.argmax(spreads, 0, jnp.int32)
    centre = jnp.take_along_axis(centres, axis[None], 0, mode="clip")[0]
    offset = points.at[axis, nodes].get(mode="clip") - centre

    # XLA sorts one integer key several times faster than it does an argsort, so a coarse
    # coordinate is packed above each position. Squashing keeps outliers from using up its range.
    position_bits = (length - 1).bit_length()
    grid = 2 ** min(_KEY_BITS - position_bits, 22) - 1
    squashed = 0.5 + 0.5 * offset / (jnp.abs(offset) + 2 * spreads.max(0))
    coarse = (jnp.where(squashed > 0, squashed, 0) * grid).astype(jnp.uint32)
    keys = lax.sort(coarse << position_bits | jnp.arange(length, dtype=jnp.uint32)[None])
    positions = (keys & (2**position_bits - 1)).astype(jnp.int32)
    return jnp.take_along_axis(nodes, positions, 1, mode="clip")
