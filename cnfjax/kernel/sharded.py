"""One table on many devices: each searches its block, and the blocks of a row meet in a maximum."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as Spec

from cnfjax.kernel import blocks
from cnfjax.kernel.blocks import Winner

_PLANES = "planes"


def winner(search: Callable[..., Winner], mesh: Mesh, *table: Array) -> Winner:
    """The kernel's result, from a `search` that gives it for one block."""

    def across_blocks(x: Array, slopes: Array, intercepts: Array) -> Winner:
        value, plane = search(x, slopes, intercepts)
        if _PLANES not in mesh.axis_names:
            return Winner(value, plane)
        keys = _ordered(value)
        best = lax.pmax(keys, _PLANES)
        if plane is not None:
            plane = lax.axis_index(_PLANES) * len(slopes) + plane
            plane = lax.pmin(jnp.where(keys == best, plane, jnp.iinfo(plane.dtype).max), _PLANES)
        return Winner(lax.bitcast_convert_type(_flipped(best), value.dtype), plane)

    return _on_blocks(across_blocks, mesh, *lax.stop_gradient(table))


def scores_of(mesh: Mesh, x: Array, slopes: Array, intercepts: Array, planes: Array) -> Array:
    """`blocks.scores_of`, where only the device that holds a plane reads it."""

    def own_scores(x: Array, slopes: Array, intercepts: Array, planes: Array) -> Array:
        if _PLANES not in mesh.axis_names:
            return blocks.scores_of(x, slopes, intercepts, planes)
        places = planes - lax.axis_index(_PLANES) * len(slopes)
        own = places.clip(0, len(slopes) - 1)
        scores = jnp.where(places == own, blocks.scores_of(x, slopes, intercepts, own), 0)
        return lax.psum(scores, _PLANES)

    return _on_blocks(own_scores, mesh, x, slopes, intercepts, planes)


def map_rows(evaluate: Callable[[Array, Any], Array], mesh: Mesh, x: Array, shared: Any) -> Array:
    """`evaluate(rows, shared)`, with the rows of `x` split over every device."""
    split = Spec(_axis_names(mesh))

    def mapped(x: Array, shared: Any) -> Array:
        rows = _as_rows(x, x.ndim - 1, mesh.size)
        values = _shard_map(evaluate, (split, Spec()), split)(rows, shared)
        return _as_batch(values, x.shape[:-1])

    return _with_automatic_layout(mapped, mesh, split, mesh.size, x, shared)


def _on_blocks(function: Callable[..., Any], mesh: Mesh, x: Array, *others: Array) -> Any:
    """Pad `x`, the slopes, the intercepts and any more arrays of rows, and map over the blocks."""
    by_row = Spec(tuple(name for name in _axis_names(mesh) if name != _PLANES))
    by_plane = Spec(_PLANES) if _PLANES in mesh.axis_names else Spec()
    plane_blocks = mesh.shape.get(_PLANES, 1)
    row_blocks = mesh.size // plane_blocks

    def mapped(x: Array, slopes: Array, intercepts: Array, *more: Array) -> Any:
        rows, *extras = (_as_rows(array, x.ndim - 1, row_blocks) for array in (x, *more))
        slopes = blocks.pad_to_multiple(slopes, plane_blocks)
        intercepts = blocks.pad_to_multiple(intercepts, plane_blocks, -jnp.inf)
        specs = by_row, by_plane, by_plane, *[by_row] * len(more)
        found = _shard_map(function, specs, by_row)(rows, slopes, intercepts, *extras)
        return jax.tree.map(lambda array: _as_batch(array, x.shape[:-1]), found)

    return _with_automatic_layout(mapped, mesh, by_row, row_blocks, x, *others)


def _with_automatic_layout(
    function: Callable[..., Any], mesh: Mesh, split: Spec, parts: int, x: Array, *others: Any
) -> Any:
    """Explicit axes, which `jax.make_mesh` gives, would forbid padding and uneven results."""
    is_even = x.ndim > 1 and len(x) % parts == 0
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        if AxisType.Explicit in mesh.axis_types:
            function = jax.sharding.auto_axes(function, out_sharding=split if is_even else Spec())
        return function(x, *others)


def _shard_map(function: Callable[..., Any], inputs: Any, output: Spec) -> Callable[..., Any]:
    return jax.shard_map(function, in_specs=inputs, out_specs=output, check_vma=False)


def _axis_names(mesh: Mesh) -> tuple[str, ...]:
    if not isinstance(mesh, Mesh):
        raise ValueError(f"mesh must be a jax.sharding.Mesh, not a {type(mesh).__name__}.")
    return mesh.axis_names


def _as_rows(array: Array, batch_axes: int, parts: int) -> Array:
    count = math.prod(array.shape[:batch_axes])
    return blocks.pad_to_multiple(array.reshape(count, *array.shape[batch_axes:]), parts)


def _as_batch(values: Array, batch: tuple[int, ...]) -> Array:
    return values[: math.prod(batch)].reshape(batch)


def _ordered(values: Array) -> Array:
    """Integers in the order of the values, with NaN on top: a reduction of floats may drop it."""
    values = jnp.where(jnp.isnan(values), jnp.nan, jnp.where(values == 0, 0, values))
    return _flipped(lax.bitcast_convert_type(values, f"int{8 * values.dtype.itemsize}"))


def _flipped(bits: Array) -> Array:
    return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)
