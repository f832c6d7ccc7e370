"""A function of many rows, a batch at a time. The rows may be sharded, or symbolic in number."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array, lax

Result = TypeVar("Result")


def count_rows(x: Array) -> int:
    """For choices that affect only speed. A symbolic size, as in `jax.export`, counts as large."""
    return 2**16 if jax.export.is_symbolic_dim(x.shape[0]) else x.shape[0]


def map_batches(function: Callable[[Array], Result], rows: Array, most: int) -> Result:
    """`function(rows)`, from about `most` rows at a time. It gives one number a row in each leaf.

    Every batch takes as many rows from each device's share, so that XLA moves none of them.
    """
    count, dim = rows.shape
    shares = 1
    if not jax.export.is_symbolic_dim(count):
        if count <= most:
            return function(rows)
        mesh = jax.typeof(rows).sharding.mesh
        devices = jax.device_count() if mesh.empty else math.prod(automatic_axes(rows).values())
        shares = math.gcd(count, devices)
    share = count // shares
    batches = (share - 1) // max(1, most // shares) + 1
    height = (share - 1) // batches + 1
    padded = resized(rows.reshape(shares, share, dim), batches * height, axis=1)
    parts = padded.reshape(shares, batches, height, dim).swapaxes(0, 1)

    def in_order(values: Array) -> Array:
        values = values.reshape(batches, shares, height).swapaxes(0, 1)
        return resized(values.reshape(shares, batches * height), share, axis=1).reshape(count)

    found = lax.map(function, parts.reshape(batches, shares * height, dim))
    return jax.tree.map(in_order, found)


def automatic_axes(x: Array) -> dict[str, int]:
    """The sizes of the mesh axes over which XLA may have sharded `x`."""
    mesh = jax.typeof(x).sharding.mesh
    return {name: mesh.shape[name] for name in mesh.auto_axes}


def resized(array: Array, length: int, axis: int = 0, fill: float = 0) -> Array:
    """Cut short or filled up along one axis. Unlike a slice, this never compares the two sizes."""
    widths = [(0, 0, 0)] * array.ndim
    widths[axis] = (0, length - array.shape[axis], 0)
    return lax.pad(array, array.dtype.type(fill), widths)


def in_blocks(function: Callable[[np.ndarray], Any], rows: np.ndarray, size: int) -> Any:
    """On the host, `function(rows)` in NumPy arrays. Blocks of one size compile once.

    The last block is filled up by wrapping around.
    """
    blocks = np.resize(rows, (max(1, -(-len(rows) // size)), size, *rows.shape[1:]))
    found = [jax.device_get(function(block)) for block in blocks]
    return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(rows)], *found)
