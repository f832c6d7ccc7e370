"""A core of `x` and of a few linear features of it."""

from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from cnfjax.models.affine_map import AffineMap
from cnfjax.models.core import Core
from cnfjax.models.cores.sum import Sum, Term
from cnfjax.models.lipschitz.slope_sets import SlopeSet
from cnfjax.models.ops import Ops, T
from cnfjax.numerics import contract


class Lifted(Term):
    """`x -> core([x, matrix @ x])`.

    Under `vmap` over contexts only `matrix` differs between rows, so the planes stay one product.
    It is private to evaluation: `expanded` removes it from what users get.
    """

    core: Core
    matrix: Array

    @property
    def element_shape(self) -> tuple[int, ...]:
        return self.matrix.shape[1:]

    @property
    def width(self) -> int:
        return self.core.width + self.matrix.size

    def lower(self, ops: Ops[T], x: T) -> T:
        return self.core.lower(ops, ops.concatenate([x, ops.affine(self.matrix, None, x)]))

    def planes(self) -> tuple[Array, Array]:
        return expanded(self).planes()

    def slope_set(self, tight: bool) -> SlopeSet:
        return expanded(self).slope_set(tight)

    def precompose(self, change: AffineMap) -> Self:
        dim, shift = self.matrix.shape[1], change.shift
        if shift is not None:
            shift = jnp.concatenate([shift, contract("rd,d->r", self.matrix, shift)])
        inner = AffineMap(
            lambda p: jnp.hstack([change.transpose(p[:, :dim]), p[:, dim:]]), shift, change.scale
        )
        return type(self)(self.core.precompose(inner), change.transpose(self.matrix))


def expanded(core: Any) -> Core:
    """The same function, with each feature written into the planes."""
    if isinstance(core, Sum):
        return Sum.of([Sum(core.slope, core.intercept, ()), *map(expanded, core.terms)])
    if not isinstance(core, Lifted):
        return core
    dim = core.matrix.shape[1]
    change = AffineMap(lambda p: p[:, :dim] + contract("nr,rd->nd", p[:, dim:], core.matrix))
    return core.core.precompose(change)
