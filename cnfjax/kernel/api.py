"""The kernel's contract, the same for every implementation: shapes, NaN, derivatives, batching."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.sharding import Mesh
from jax.typing import ArrayLike

from cnfjax.kernel import auto, blocks, dense, gpu, pruned, sharded
from cnfjax.kernel.blocks import Search, Winner
from cnfjax.numerics import as_floats

Implementation = Literal["auto", "dense", "pruned", "gpu"]
_SEARCHES: dict[str, Search] = {
    "auto": auto.search,
    "dense": dense.search,
    "pruned": pruned.search,
    "gpu": gpu.search,
}


def max_affine(
    x: ArrayLike,
    slopes: ArrayLike,
    intercepts: ArrayLike,
    *,
    implementation: Implementation = "auto",
    mesh: Mesh | None = None,
) -> Array:
    """`max_j (x . slopes[j] + intercepts[j])`, without ever holding the table of scores.

    Derivatives in all three arguments are those of the plane that `argmax_affine` names, so at a
    tie they are a true subgradient. An intercept of minus infinity switches its plane off. NaN
    anywhere, or an infinite coordinate or slope, gives NaN in each result that it enters.

    Args:
        x: Points, shaped `(..., d)`.
        slopes: Shaped `(K, d)`.
        intercepts: Shaped `(K,)`.
        implementation: `"dense"` scores every pair. `"pruned"` skips the planes that provably
            lose. `"gpu"` needs a GPU, and uses a kernel on tensor cores where the card and the
            table allow it. `"auto"` chooses.
        mesh: Devices to share the table. An axis named `"planes"` splits the planes, and all
            others split the rows. Each device runs `implementation` on its block.

    Returns:
        The maxima, shaped `(...)`.

    Examples:
        >>> from cnfjax import max_affine
        >>> max_affine([[-2.0], [0.5]], [[1.0], [-1.0]], [0.0, 0.0]).tolist()
        [2.0, 0.5]
    """
    return _run(_max_affine, implementation, mesh, x, slopes, intercepts)


def argmax_affine(
    x: ArrayLike,
    slopes: ArrayLike,
    intercepts: ArrayLike,
    *,
    implementation: Implementation = "auto",
    mesh: Mesh | None = None,
) -> Array:
    """The index of a plane that attains `max_affine`: the lowest, at exact ties.

    Planes whose scores differ only by rounding may win in either order. Where `max_affine` is
    NaN, the index is that of the first undefined score, as in NumPy.

    Examples:
        >>> from cnfjax import argmax_affine
        >>> argmax_affine([[-2.0], [0.0]], [[1.0], [-1.0]], [0.0, 0.0]).tolist()
        [1, 0]
    """
    return _run(_argmax_affine, implementation, mesh, x, slopes, intercepts)


def search_named(implementation: str) -> Search:
    if implementation not in _SEARCHES:
        raise ValueError(
            f"implementation must be one of {list(_SEARCHES)}, not {implementation!r}."
        )
    return _SEARCHES[implementation]


def _as_table(x: ArrayLike, slopes: ArrayLike, intercepts: ArrayLike) -> list[Array]:
    x, slopes, intercepts = as_floats(x=x, slopes=slopes, intercepts=intercepts)
    if slopes.ndim != 2 or x.shape[-1:] != slopes.shape[1:] or intercepts.shape != slopes.shape[:1]:
        raise ValueError(
            "x, slopes and intercepts must be shaped (..., d), (K, d) and (K,), "
            f"not {x.shape}, {slopes.shape} and {intercepts.shape}."
        )
    if slopes.size == 0:
        raise ValueError(f"slopes is empty, shaped {slopes.shape}; pass at least one plane.")
    return [x, slopes, intercepts]


def _run(
    function: Callable[..., Array], implementation: str, mesh: Mesh | None, *arguments: ArrayLike
) -> Array:
    table = _as_table(*arguments)
    mesh = sharded.read_mesh(mesh, table)
    is_traced = any(isinstance(array, jax.core.Tracer) for array in table)
    if is_traced or mesh is not None or jax.default_backend() != "cpu":
        return _compiled(function, search_named(implementation), mesh, *table)
    # Only an outermost `jit` takes options.
    with jax.core.eval_context():
        return _with_wide_vectors(function, search_named(implementation), mesh, *table)


def _dispatch(
    function: Callable[..., Array], search: Search, mesh: Mesh | None, x: Array, *planes: Array
) -> Array:
    if mesh is not None:
        return function(search, mesh, x, *planes)
    return sharded.on_explicit_rows(
        lambda rows, planes: function(search, None, rows, *planes), x, planes, x.ndim - 1
    )


_compiled = jax.jit(_dispatch, static_argnums=(0, 1, 2))
# XLA keeps to 256 bits by default, which halves the speed of a CPU with AVX-512.
_with_wide_vectors = jax.jit(
    _dispatch, static_argnums=(0, 1, 2), compiler_options={"xla_cpu_prefer_vector_width": 512}
)


def _argmax_affine(search: Search, mesh: Mesh | None, *table: Array) -> Any:
    return _winner(search, True, mesh, *table).plane


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _max_affine(
    search: Search, mesh: Mesh | None, x: Array, slopes: Array, intercepts: Array
) -> Array:
    return _winner(search, False, mesh, x, slopes, intercepts).value


@_max_affine.defjvp
def _max_affine_jvp(
    search: Search, mesh: Mesh | None, table: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    value, plane = _winner(search, True, mesh, *table)

    def winning_score(x: Array, slopes: Array, intercepts: Array) -> Array:
        score = blocks.scores_of if mesh is None else partial(sharded.scores_of, mesh)
        return score(x, slopes, intercepts, plane) * jnp.where(jnp.isnan(value), value, 1)

    return jax.jvp(winning_score, table, tangents)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _winner(search: Search, locate: bool, mesh: Mesh | None, *table: Array) -> Winner:
    on_one_device = partial(_local_winner, search, locate)
    return on_one_device(*table) if mesh is None else sharded.winner(on_one_device, mesh, *table)


def _local_winner(
    search: Search, locate: bool, x: Array, slopes: Array, intercepts: Array
) -> Winner:
    """Search so that `vmap` over points makes more rows, and never a batch of tables."""

    @custom_vmap
    def search_points(x: Array, slopes: Array, intercepts: Array) -> Winner:
        if x.size == 0:
            return blocks.no_winner(x.shape[:-1], x, locate)
        rows = x.reshape(-1, x.shape[-1])
        # XLA would spend many seconds on folding planes that are constants, as in `jit(model)`.
        slopes, intercepts = lax.optimization_barrier((slopes, intercepts))
        found = _mark_undefined(search(rows, slopes, intercepts, locate), rows, slopes, intercepts)
        return jax.tree.map(lambda a: a.reshape(x.shape[:-1]), found)

    @search_points.def_vmap
    def search_batch(size: int, batched: list[bool], *table: Array) -> tuple[Winner, Winner]:
        def search_one(members: list[Array | None]) -> Winner:
            return search_points(
                *(w if m is None else m for m, w in zip(members, table, strict=True))
            )

        if any(batched[1:]):
            members = [
                a if is_batched else None for a, is_batched in zip(table, batched, strict=True)
            ]
            found = lax.map(search_one, members)
        else:
            found = search_points(*table)
        return found, jax.tree.map(lambda _: True, found)

    table = lax.stop_gradient((x, slopes, intercepts))
    return search_points(*blocks.varying_like(table, *table))


def _mark_undefined(found: Winner, x: Array, slopes: Array, intercepts: Array) -> Winner:
    bad_rows = ~jnp.isfinite(x).all(1)
    bad_planes = ~jnp.isfinite(slopes).all(1) | jnp.isnan(intercepts)
    value = jnp.where(bad_rows | bad_planes.any(), jnp.nan, found.value)
    if found.plane is None:
        return Winner(value, None)
    plane = jnp.where(bad_planes.any(), blocks.first_best(bad_planes), found.plane)
    return Winner(value, jnp.where(bad_rows, 0, plane))
