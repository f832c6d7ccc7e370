"""A fused kernel for NVIDIA GPUs: float32 accuracy from tensor cores, and no table in memory.

This is the only module that uses Pallas's Triton back end, and it is imported only on use.
"""

from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from cnfjax.kernel import blocks
from cnfjax.kernel.blocks import Winner, ceil_div

# Tests set this, to run the kernel's own code without a GPU.
INTERPRET = False

# Each number is split into three bfloat16 parts, numbered from the largest. These are the six
# products of parts that matter in float32, in the order in which they are added.
_PRODUCTS = ((1, 1), (0, 2), (2, 0), (0, 1), (1, 0), (0, 0))

_MAX_PACKED_DIM = 10  # up to here the six products and the intercept make one product
_MAX_RESIDENT_DIM = 128  # up to here a tile's rows are loaded once
_MIN_PROGRAMS = 1024  # with fewer tiles of rows than this, the planes are shared out too


class Tiling(NamedTuple):
    rows: int
    planes: int
    columns: int  # at most, in one product
    warps: int
    stages: int


def tiling_for(dim: int) -> Tiling:
    """Tiles that spill no registers on an H100 or an A100. They are not tuned by timing."""
    if dim <= 32:
        return Tiling(128, 128, 64, 8, 3)
    return Tiling(128, 32, 64, 8, 2) if dim <= _MAX_RESIDENT_DIM else Tiling(128, 64, 32, 8, 3)


def search(
    x: Array, slopes: Array, intercepts: Array, locate: bool, tiling: Tiling | None = None
) -> Winner:
    if x.dtype != jnp.float32:
        raise ValueError(f"implementation='gpu' takes float32 only, not {x.dtype}. Use 'auto'.")
    rows, dim = x.shape
    tiling = tiling or tiling_for(dim)
    row_tiles, plane_tiles = ceil_div(rows, tiling.rows), ceil_div(len(slopes), tiling.planes)
    steps = ceil_div(plane_tiles, ceil_div(_MIN_PROGRAMS, row_tiles))
    shares, share = ceil_div(plane_tiles, steps), steps * tiling.planes

    left = _split(blocks.pad_to_multiple(x, tiling.rows))
    right = _split(blocks.pad_to_multiple(slopes, share))
    padded_intercepts = blocks.pad_to_multiple(intercepts, share, -jnp.inf)
    packed = dim <= _MAX_PACKED_DIM
    if packed:
        ones = jnp.ones((len(left[0]), 3), jnp.bfloat16)
        left = [jnp.hstack([*(left[i] for i, _ in _PRODUCTS), ones])]
        right = [
            jnp.hstack([*(right[j] for _, j in _PRODUCTS), *_split(padded_intercepts[:, None])])
        ]
    resident = dim <= _MAX_RESIDENT_DIM
    if resident:
        # The widest power of two that divides the width once it is padded for the tensor cores.
        width = 16 * ceil_div(left[0].shape[1], 16)
        tiling = tiling._replace(columns=min(tiling.columns, width & -width))
    left, right = jax.tree.map(
        lambda a: blocks.pad_to_multiple(a.T, tiling.columns).T, (left, right)
    )

    shape = (shares, row_tiles * tiling.rows)
    values, planes = pl.pallas_call(
        partial(_kernel, tiling=tiling, steps=steps, resident=resident),
        out_shape=jax.eval_shape(lambda: blocks.no_winner(shape, x.dtype, locate)),
        grid=(row_tiles, shares),
        compiler_params=None if INTERPRET else _triton_settings(tiling),
        interpret=INTERPRET,
        name="max_affine",
    )(left, right, None if packed else padded_intercepts)
    if locate:
        planes = jnp.take_along_axis(planes, blocks.first_best(values.T)[None], 0)[0, :rows]
    best = Winner(values.max(0)[:rows], planes)
    return blocks.rescan(x, slopes, intercepts, best, tiling.planes if packed else 1)


def _triton_settings(tiling: Tiling) -> Any:
    from jax.experimental.pallas import triton

    return triton.CompilerParams(num_warps=tiling.warps, num_stages=tiling.stages)


def _kernel(
    left: list[Any],
    right: list[Any],
    intercepts: Any,
    values: Any,
    planes: Any,
    *,
    tiling: Tiling,
    steps: int,
    resident: bool,
) -> None:
    """One tile of rows against `steps` tiles of planes.

    With packed operands the maximum is the main cost, so only the winning tile is recorded.
    Otherwise the products are, and finding the plane itself is cheaper than a second scan.
    """
    packed = intercepts is None
    rows, share = pl.ds(pl.program_id(0) * tiling.rows, tiling.rows), pl.program_id(1)
    chunks = left[0].shape[1] // tiling.columns

    def load(parts: list[Any], span: Any, chunk: Any) -> list[Array]:
        return [part[span, pl.ds(chunk * tiling.columns, tiling.columns)] for part in parts]

    def multiply(pairs: list[tuple[list[Array], list[Array]]]) -> Array:
        products = ((0, 0),) if packed else _PRODUCTS
        return reduce(jnp.add, (_dot(a[i], b[j]) for i, j in products for a, b in pairs))

    loaded = [load(left, rows, chunk) for chunk in range(chunks if resident else 0)]

    def fold_tile(step: Array, best: Winner) -> Winner:
        first = (share * steps + step) * tiling.planes
        span = pl.ds(first, tiling.planes)

        def add_chunk(chunk: Array, total: Array) -> Array:
            return total + multiply([(load(left, rows, chunk), load(right, span, chunk))])

        if resident:
            scores = multiply([(a, load(right, span, chunk)) for chunk, a in enumerate(loaded)])
        else:
            zeros = jnp.zeros((tiling.rows, tiling.planes), jnp.float32)
            scores = lax.fori_loop(jnp.int32(0), jnp.int32(chunks), add_chunk, zeros)
        if not packed:
            scores += intercepts[span][None]
        value = scores.max(1)
        if planes is not None and not packed:
            places = lax.broadcasted_iota(jnp.int32, scores.shape, 1)
            first += jnp.where(scores == value[:, None], places, tiling.planes - 1).min(1)
        return blocks.keep_earlier(best, value, first)

    nothing = blocks.no_winner((tiling.rows,), jnp.dtype("float32"), planes is not None)
    best = lax.fori_loop(jnp.int32(0), jnp.int32(steps), fold_tile, nothing)
    values[share, rows] = best.value
    if planes is not None:
        planes[share, rows] = best.plane


def _dot(a: Array, b: Array) -> Array:
    if INTERPRET:  # XLA's CPU back end lacks this product for some shapes
        a, b = a.astype(jnp.float32), b.astype(jnp.float32)
    over_columns = ((1,), (1,)), ((), ())
    return lax.dot_general(a, b, over_columns, "default", preferred_element_type=jnp.float32)


def _split(array: Array) -> list[Array]:
    """Three bfloat16 arrays that add up to a float32 one, largest first."""
    largest = float(jnp.finfo(jnp.bfloat16).max)
    finite = jnp.isfinite(array)
    rest, parts = jnp.where(finite, array, 0), []
    for _ in range(3):
        # On a GPU, XLA would simplify a round trip through `astype` away.
        parts.append(lax.reduce_precision(rest.clip(-largest, largest), 8, 7))
        rest = rest - parts[-1]
    parts[0] = jnp.where(finite, parts[0], array)
    return [part.astype(jnp.bfloat16) for part in parts]
