"""What every implementation shares: the result type and the arithmetic on one block."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from cnfjax.batches import resized

Tree = TypeVar("Tree")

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


def no_winner(shape: tuple[int, ...], x: Array, locate: bool) -> Winner:
    """The start of a search of the rows `x`."""
    plane = jnp.zeros(shape, jnp.int32) if locate else None
    return varying_like(Winner(jnp.full(shape, -jnp.inf, x.dtype), plane), x)


def varying_like(tree: Tree, *others: Array) -> Tree:
    """Inside `shard_map`, the state of a loop must be typed to vary between the same devices."""

    def axes(array: Array) -> frozenset[str]:
        return jax.typeof(array).manual_axis_type.varying

    wanted = frozenset().union(*map(axes, others))
    return jax.tree.map(lambda a: lax.pcast(a, tuple(wanted - axes(a)), to="varying"), tree)


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def pad_to_multiple(array: Array, multiple: int, fill: float = 0) -> Array:
    """Lengthen the first axis with `fill`."""
    return resized(array, ceil_div(array.shape[0], multiple) * multiple, fill=fill)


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
        score = lax.add(score, lax.mul(column, entry))
    return score


def larger(a: Array, b: Array) -> Array:
    """One vector instruction, where `jnp.maximum` spends three on NaN."""
    return lax.select(lax.gt(a, b), a, b)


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


def even_share(total: int, most: int) -> int:
    """The size of the fewest equal blocks of at most `most` that cover `total`."""
    return ceil_div(total, ceil_div(total, most))
