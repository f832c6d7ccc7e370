"""What every implementation shares: the result type and the arithmetic on one block."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

# Up to this dimension a CPU is faster on written-out multiply-adds than on a matrix product.
MAX_UNROLLED_DIM = 8


class Winner(NamedTuple):
    """For each row, the largest score and, if asked for, the lowest plane that reaches it."""

    value: Array
    plane: Array | None


# An implementation: (x, slopes, intercepts, locate) -> Winner, for at least one row, plane and
# coordinate. `locate` asks for the plane, which about doubles the work. The caller overwrites
# the results that NaN or infinite input leaves undefined.
Search = Callable[[Array, Array, Array, bool], Winner]


def no_winner(shape: tuple[int, ...], dtype: jnp.dtype, locate: bool) -> Winner:
    plane = jnp.zeros(shape, jnp.int32) if locate else None
    return Winner(jnp.full(shape, -jnp.inf, dtype), plane)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def count_rows(x: Array) -> int:
    """For choices that affect only speed. A symbolic size, as in `jax.export`, counts as large."""
    return 2**16 if jax.export.is_symbolic_dim(x.shape[0]) else x.shape[0]


def pad_to_multiple(array: Array, multiple: int, fill: float = 0) -> Array:
    """Lengthen the first axis with `fill`."""
    widths = [(0, -array.shape[0] % multiple)] + [(0, 0)] * (array.ndim - 1)
    return jnp.pad(array, widths, constant_values=fill)


def padded_planes(slopes: Array, intercepts: Array, multiple: int) -> Array:
    """Rows of `(slope, intercept)`, filled up with planes that are off."""
    return jnp.column_stack(
        [pad_to_multiple(slopes, multiple), pad_to_multiple(intercepts, multiple, -jnp.inf)]
    )


def score_table(x: Array, slopes: Array, intercepts: Array) -> Array:
    return jnp.matmul(x, slopes.T, precision="highest") + intercepts[None]


def scores_of(x: Array, slopes: Array, intercepts: Array, planes: Array) -> Array:
    """Each row's score under one plane of its own."""
    return (x * slopes[planes]).sum(-1) + intercepts[planes]


def unrolled_score(columns: Sequence[Array], plane: Sequence[Array]) -> Array:
    """A score written out, so that XLA fuses it into one vector loop with whatever uses it.

    `columns` are the coordinates of the rows; `plane` is those of the slope, then the intercept.
    """
    *slope, score = plane
    for column, entry in zip(columns, slope, strict=True):
        score = score + column * entry
    return score


def larger(a: Array, b: Array) -> Array:
    """One vector instruction, where `jnp.maximum` spends three on NaN."""
    return lax.select(a > b, a, b)


def keep_earlier(best: Winner, value: Array, plane: Array) -> Winner:
    """Take in a later block, which wins only where it is strictly better."""
    winner = None if best.plane is None else jnp.where(value > best.value, plane, best.plane)
    return Winner(larger(value, best.value), winner)


def first_best(scores: Array) -> Array:
    return lax.argmax(scores, scores.ndim - 1, jnp.int32)


def rescan(x: Array, slopes: Array, intercepts: Array, best: Winner, count: int) -> Winner:
    """Find each row's winner among the `count` planes from `best.plane` on."""
    if best.plane is None or count == 1:
        return best
    offsets = jnp.arange(count, dtype=jnp.int32)
    candidates = jnp.minimum(best.plane[:, None] + offsets[None], len(slopes) - 1)
    scores = (x[:, None] * slopes[candidates]).sum(-1) + intercepts[candidates]
    return Winner(best.value, jnp.minimum(best.plane + first_best(scores), len(slopes) - 1))


def map_row_tiles(
    search_rows: Callable[[Array], Winner], x: Array, height: int, locate: bool
) -> Winner:
    """Search `height` rows at a time, with no padded copy of `x`."""

    def fill_tile(found: Winner, start: Array) -> tuple[Winner, None]:
        best = search_rows(lax.dynamic_slice_in_dim(x, start, height))
        place = partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
        return jax.tree.map(place, found, best), None

    nothing = no_winner(x.shape[:1], x.dtype, locate)
    return lax.scan(fill_tile, nothing, block_starts(x.shape[0], height))[0]


def even_share(total: int, most: int) -> int:
    """The size of the fewest equal blocks of at most `most` that cover `total`."""
    if jax.export.is_symbolic_dim(total):
        return jax.core.min_dim(total, most)
    return ceil_div(total, ceil_div(total, most))


def block_starts(total: int, size: int) -> Array:
    """The last block overlaps the one before it, which a maximum does not mind."""
    return jnp.minimum(size * lax.iota(jnp.int32, (total - 1) // size + 1), total - size)
