"""Products and norms that keep their accuracy on every device and at every scale."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cnfjax.batches import map_batches

State = TypeVar("State")

_UNITS_PER_BATCH = 2**22


def namespace(*arrays: Any) -> Any:
    """NumPy if all the arrays are its own, so that host code compiles nothing; else `jax.numpy`."""
    return np if all(isinstance(a, np.ndarray | np.generic) for a in arrays) else jnp


def frozen(array: Array) -> Array:
    """The same numbers, with no derivative."""
    return array if namespace(array) is np else lax.stop_gradient(array)


def iterate(step: Callable[[State], State], state: State, count: int) -> State:
    """`step(step(...(state)))`: one compiled loop, unless the state is NumPy's."""
    if namespace(*jax.tree.leaves(state)) is np:
        return functools.reduce(lambda state, _: step(state), range(count), state)
    return lax.fori_loop(0, count, lambda _, state: step(state), state)


def contract(subscripts: str, *arrays: Any) -> Array:
    if namespace(*arrays) is np:
        return np.einsum(subscripts, *arrays, optimize=True)
    # GPUs would otherwise multiply in TF32, whose errors look like failures of convexity.
    return jnp.einsum(subscripts, *arrays, precision="highest")


def flatten(elements: Array) -> Array:
    return elements.reshape(elements.shape[0], math.prod(elements.shape[1:]))


def magnitude(array: Array, axis: int | tuple[int, ...] | None = None) -> Array:
    """A positive constant to divide by, so that squares stay in range."""
    xp, largest = namespace(array), frozen(abs(array).max(axis, keepdims=axis is not None))
    # XLA divides by multiplying with the reciprocal, which must not underflow.
    return xp.where(largest == 0, 1, xp.minimum(largest, 0.5 / float(jnp.finfo(array.dtype).tiny)))


def root(squares: Array) -> Array:
    """The square root, with a slope of zero at zero."""
    xp = namespace(squares)
    return xp.where(squares <= 0, 0, xp.sqrt(xp.where(squares <= 0, 1, squares)))


def lengths(vectors: Array) -> Array:
    scale = magnitude(vectors, -1)
    return scale[..., 0] * root(((vectors / scale) ** 2).sum(-1))


def norm_rounding(dim: int, dtype: jnp.dtype) -> float:
    """A bound on the relative rounding error of a Euclidean norm, in any order of summation."""
    return (dim / 4 + 3) * float(jnp.finfo(dtype).eps)


def underflow(slopes: Array, count: Array | float) -> Array:
    """What `count` numbers lose when XLA flushes them to zero; nothing if all slopes are zero."""
    # A comparison would flush them too, so this reads the bits after the sign.
    xp, bits = namespace(slopes), slopes.view(f"uint{8 * slopes.dtype.itemsize}")
    lost = frozen(xp.asarray(count, slopes.dtype)) * float(jnp.finfo(slopes.dtype).tiny)
    return xp.where((bits << 1).any(), lost, 0)


def in_batches(evaluate: Callable[[Array], Array], x: Array, units: int) -> Array:
    """Apply a function of rows, which holds `units` numbers for each, in bounded memory."""
    rows = x.reshape(-1, x.shape[-1])
    return map_batches(evaluate, rows, max(1, _UNITS_PER_BATCH // units)).reshape(x.shape[:-1])


def rounded_basis(basis: np.ndarray, dtype: np.dtype) -> Array:
    """Orthonormal rows, shortened so that even after rounding they lengthen no vector."""
    margin = len(basis) ** 0.5 * float(np.finfo(dtype).eps) + 16 * float(np.finfo(float).eps)
    return jnp.asarray(((1 - margin) * basis).astype(dtype))
