"""A density summed over the cells of a grid, with its weights held once."""

import math
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from cnfjax.models.affine_map import AffineMap
from cnfjax.models.base import Core
from cnfjax.models.cores.composed import folded
from cnfjax.models.cores.sum import Sum
from cnfjax.models.frame import add
from cnfjax.models.lipschitz.bounds import quick_bound
from cnfjax.models.lipschitz.slope_sets import SlopeSet, slope_set, spectral_norm
from cnfjax.models.ops import Ops, T
from cnfjax.models.ranges import replace
from cnfjax.models.stencil import Stencil
from cnfjax.numerics import contract, namespace, norm_rounding
from cnfjax.spaces import Euclidean, Space


class Integral(Core):
    """`x -> the sum over the cells of weight * density(features of the field)`.

    The field is the element of `space` with the coordinates `x`, plus any `shift`. Once a map has
    mixed its entries, it is `slopes @ x + shift` instead.
    """

    density: Core
    stencil: Stencil
    space: Space = eqx.field(static=True)
    shift: Any = None
    slopes: Any = None

    @property
    def element_shape(self) -> tuple[int, ...]:
        size = math.prod(self.stencil.space.element_shape)
        return (size,) if self.slopes is None else self.slopes.shape[1:]

    @property
    def width(self) -> int:
        return math.prod(self.stencil.cells) * (self.stencil.size + self.density.width)

    def lower(self, ops: Ops[T], x: T) -> T:
        if not isinstance(self.space, Euclidean):
            x = ops.from_coordinates(self.space, x)
        field = ops.affine(self.slopes, self.shift, x)
        weights = self.stencil.weights.ravel().astype(self.planes()[0].dtype)
        return ops.integral(self.stencil, folded(self.density).lower, weights, field)

    def planes(self) -> tuple[Array, Array]:
        """One plane that reads every entry stands in for them, since they are too many to list."""
        like = self.density.planes()[0]
        ones = namespace(like).ones((1, *self.element_shape), like.dtype)
        return ones, 0 * ones[:, 0]

    def precompose(self, change: AffineMap) -> Self:
        made = replace(self, density=self.density.precompose(AffineMap(scale=change.scale)))
        if change.shift is not None:
            made = replace(made, shift=add(self.shift, self._field(change.shift)))
        if change._replace(shift=None).only_scales:
            return made
        if self.slopes is not None or change.space is None:
            slopes = change.transpose(self._matrix())
            return replace(made, space=Euclidean(), slopes=slopes)
        if change.carry is None:
            return replace(made, space=change.space)
        shift = None if made.shift is None else change.carry @ made.shift
        stencil = replace(self.stencil, space=change.space)
        return replace(made, space=change.space, stencil=stencil, shift=shift)

    def _field(self, x: Array) -> Array:
        if self.slopes is not None:
            return contract("nd,d->n", self.slopes, x)
        return self.space.from_coordinates(x[None])[0]

    def _matrix(self) -> Any:
        if self.slopes is not None:
            return self.slopes
        like = self.planes()[0]
        return self.space.riesz_map(namespace(like).eye(like.size, dtype=like.dtype))

    def add_affine(self, slope: Array | None, constant: Any = 0.0) -> Sum:
        return Sum.of([self]).add_affine(slope, constant)

    def slope_set(self, tight: bool) -> SlopeSet:
        radius = self._bound(quick_bound)
        return slope_set(0 * self.planes()[0][0], None, radius, 0 * radius)

    def lipschitz_bound(self) -> Array:
        return self._bound(lambda core: core.lipschitz_bound())

    def _bound(self, bound_of: Any) -> Array:
        """Over its gain, each feature integrates to a square of at most 1; then Cauchy-Schwarz."""
        dtype = self.planes()[0].dtype
        space = self.space
        if isinstance(space, Euclidean):
            space = Euclidean(self.stencil.space.element_shape)
        gains = self.stencil.gains(space)
        factors = gains.repeat(self.stencil.channels).astype(dtype)
        steepest = bound_of(self.density.precompose(AffineMap(lambda p: p * factors[None])))
        stretch = 1 if self.slopes is None else spectral_norm(self.slopes)
        rounding = norm_rounding(len(factors), dtype) + 64 * float(jnp.finfo(dtype).eps)
        return (
            steepest * stretch * (1 + rounding) * math.sqrt(len(gains) * self.stencil.weights.sum())
        )


def is_integral(node: Any) -> bool:
    return isinstance(node, Integral)


def has_integrals(tree: Any) -> bool:
    return any(map(is_integral, jax.tree.leaves(tree, is_integral)))
