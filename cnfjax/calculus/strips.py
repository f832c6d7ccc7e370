"""A core's value and gradient at large fields, with little memory."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from cnfjax.calculus.problem import dot
from cnfjax.models.stencil import Stencil
from cnfjax.models.values import Values
from cnfjax.spaces import Euclidean

# A strip of so many numbers stays in a CPU's cache.
_STRIP = 2**19


class ValuesByProblem(Values):
    """A shift may have a column for each problem."""

    def affine(self, matrix: Array | None, constants: Array | None, h: Array) -> Array:
        if constants is not None and constants.ndim == 2:
            return super().affine(matrix, None, h) + constants
        return super().affine(matrix, constants, h)


@dataclass(frozen=True)
class InStrips(ValuesByProblem):
    """Windows hold a field many times over, so they go a few rows at a time.

    Only the first derivative in the field is right. If `absolute`, each term counts by its size.
    """

    absolute: bool = False

    def affine(self, matrix: Array | None, constants: Array | None, h: Array) -> Array:
        if self.absolute:
            matrix, constants = jax.tree.map(abs, (matrix, constants))
        return super().affine(matrix, constants, h)

    def read(self, stencil: Stencil, h: Array) -> Array:
        return stencil.read(h, self.absolute)

    def integral(
        self, stencil: Stencil, lower: Callable[..., Array], weights: Any, h: Array
    ) -> Array:
        rows, *others = stencil.cells
        most = _STRIP // (2 * stencil.size * math.prod(others) * h.shape[1])
        if stencil.window is None or most >= rows or jax.default_backend() != "cpu":
            return super().integral(stencil, lower, weights, h)
        count = -(-rows // max(most, 1))
        height = -(-rows // count)
        shape = height + stencil.window[0] - 1, *stencil.space.element_shape[1:]
        strip = Stencil(Euclidean(shape), None, stencil.window)
        row = math.prod(shape[1:])
        extra = count * height - rows
        field = jnp.pad(lax.stop_gradient(h), ((0, extra * row), (0, 0)))
        weights = jnp.pad(weights, (0, extra * math.prod(others))).reshape(count, -1)

        def add(index: Array, totals: tuple[Array, Array]) -> tuple[Array, Array]:
            def part(array: Array) -> Array:
                return lax.dynamic_slice_in_dim(array, index * height * row, shape[0] * row)

            value, pullback = jax.vjp(
                lambda h: self.sum_of_copies(lower, weights[index], strip.read(h)), part(field)
            )
            slopes = part(totals[1]) + pullback(jnp.ones_like(value))[0]
            slopes = lax.dynamic_update_slice_in_dim(totals[1], slopes, index * height * row, 0)
            return totals[0] + value, slopes

        value, slopes = lax.fori_loop(0, count, add, (0 * field[:1], 0 * field))
        return value + dot(slopes[: len(h)], h - lax.stop_gradient(h))
