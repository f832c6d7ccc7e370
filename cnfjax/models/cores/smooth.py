"""What the smooth terms share: many to an array, each a function of a few planes."""

from collections.abc import Hashable
from typing import Self

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from cnfjax.models.affine_map import AffineMap
from cnfjax.models.cores.sum import Term
from cnfjax.models.ranges import NONNEGATIVE, replace
from cnfjax.numerics import namespace, underflow


class SmoothTerms(Term):
    """A weighted sum of terms. Scaling a term's planes and temperature together scales its value.

    Attributes:
        slopes: Shaped (terms, planes, d).
        intercepts: Shaped (terms, planes).
        temperatures: Shaped (terms,). At zero the term is not smoothed.
        weights: Shaped (terms,).
    """

    slopes: Array
    intercepts: Array
    temperatures: Array = eqx.field(metadata=NONNEGATIVE)
    weights: Array = eqx.field(metadata=NONNEGATIVE)

    @property
    def element_shape(self) -> tuple[int, ...]:
        return self.slopes.shape[2:]

    @property
    def width(self) -> int:
        return self.intercepts.size

    @property
    def batch(self) -> Hashable:
        return type(self), self.slopes.shape[1]

    def planes(self) -> tuple[Array, Array]:
        return self.slopes.reshape(-1, self.slopes.shape[2]), self.intercepts.ravel()

    def precompose(self, change: AffineMap) -> Self:
        if change.only_scales:
            return replace(self, weights=change.scale * self.weights)
        planes = change.planes(self.slopes, self.intercepts)
        return type(self)(*planes, change.scale * self.temperatures, self.weights)

    def rounding_error(self, size: Array) -> Array:
        """Bound the rounding in a set of slopes of this size."""
        rounding = (sum(self.slopes.shape) + 16) * float(jnp.finfo(size.dtype).eps) * size
        # A weight, a slope or their product may each be flushed.
        factors = 1 + namespace(size).maximum(self.weights.max(), abs(self.slopes).max())
        return rounding + underflow(self.slopes, factors) * (2 * self.slopes.size)
