"""Which precision work is done in, and how finely the data was rounded.

Work on NumPy arrays is done in float64. As soon as a JAX array takes part, it is done in JAX's.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from cnfjax.arrays import Floats, by_column

SINGLE = float(np.finfo(np.float32).eps)
DOUBLE = float(np.finfo(np.float64).eps)

# A type resolves a column if its spacing is at most this share of the column's spread.
_BLUR = 1e-4

Tree = TypeVar("Tree")


def is_on_host(tree: Any) -> bool:
    """Whether a pytree holds no JAX array or tracer, so that work on it is done in float64."""
    return not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(tree))


def in_float64(tree: Tree) -> Tree:
    """The pytree with float64 NumPy arrays as its leaves."""
    return jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), tree)


def unseen(tree: Tree) -> Tree:
    """The pytree with new views of its NumPy arrays, to be used in another precision.

    JAX remembers, by identity, the type to which it converted an array that a function closed over,
    and does not ask again when x64 is switched.
    """
    arrays = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, np.ndarray)]
    views = {id(array): array.view() for array in arrays}
    return jax.tree.map(lambda leaf: views.get(id(leaf), leaf), tree)


def run_in_float64(function: Callable[..., Tree], *arguments: Any) -> Tree:
    """Call a JAX function with x64 on, outside any enclosing trace, and return NumPy arrays."""
    with jax.enable_x64(True), jax.core.eval_context():
        return jax.device_get(function(*unseen(arguments)))


def relative_rounding(value: Any) -> float:
    """The machine epsilon of an array's type; 0 for integers."""
    dtype = np.asarray(value).dtype
    if jnp.issubdtype(dtype, jnp.floating):
        return max(float(jnp.finfo(dtype).eps), DOUBLE)
    return 0.0 if dtype.kind in "iub" else DOUBLE


def check_resolution(name: str, array: Floats) -> None:
    """Refuse numbers whose squares leave the range of float64."""
    if not _has_squares_in(np.float64, array):
        raise ValueError(
            f"{name} has values of size {np.abs(array).max():.3g}, whose products float64 cannot "
            "hold. Change its units."
        )


def too_narrow_for(x: Floats, y: Floats) -> tuple[str, ...]:
    """Name what JAX's 32-bit types cannot hold of a model of these flat samples."""
    size = by_column(np.max, abs(x))
    spread = by_column(np.std, x - x[0])  # exactly zero for a constant, however its mean rounds
    is_blurred = (SINGLE * size > _BLUR * spread) & (spread > 16 * DOUBLE * size)
    found = {
        "float32 inputs": is_blurred.any(),
        "float32 weights": not (_has_squares_in(np.float32, x) and _has_squares_in(np.float32, y)),
        "int32 inputs": size.max() >= 2**31,
    }
    return tuple(name for name, is_narrow in found.items() if is_narrow)


def _has_squares_in(dtype: type, array: Floats) -> bool:
    size = np.abs(array).max()
    limits = np.finfo(dtype)
    return size == 0 or float(limits.tiny) ** 0.5 <= size <= float(limits.max) ** 0.5
