"""A convex core placed in the user's coordinates."""

import dataclasses

import equinox as eqx
import jax.numpy as jnp
from jax import Array, lax

from cnfjax.kernel import Implementation
from cnfjax.models.base import Core, Model


class Functional(Model):
    """`x -> offset + core(x - origin)`, or `offset - core(x - origin)` if concave.

    Drivers return these, to be evaluated; `to_params` makes one trainable. Keeping the origin and
    the offset apart spares the core's products from cancelling when the data lies far from zero.

    Attributes:
        core: A convex model, or raw parameters.
        origin: Shaped like an input; `None` for zero.
        offset: A scalar; `None` for zero.
        concave: Whether the core is negated.
    """

    core: Model
    _: dataclasses.KW_ONLY
    origin: Array | None = None
    offset: Array | None = None
    concave: bool = eqx.field(default=False, static=True)

    @property
    def element_shape(self) -> tuple[int, ...]:
        return self.core.element_shape if self.origin is None else jnp.shape(self.origin)

    def _evaluate(self, x: Array, implementation: Implementation) -> Array:
        if self.origin is not None:
            x = x - lax.broadcast_to_rank(self.origin.ravel(), x.ndim)
        value = self.core._evaluate(x, implementation)
        value = -value if self.concave else value
        return value if self.offset is None else value + self.offset

    def _core(self) -> Core:
        return self.core._core()
