"""A convex core placed in the user's space."""

import dataclasses
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from cnfjax.models.base import Core, Maximum, Model
from cnfjax.numerics import contract
from cnfjax.spaces import Euclidean, Space
from cnfjax.spaces.base import read_space


class Functional(Model):
    """`x -> offset + core(coordinates of (x - origin))`, or `offset - core(...)` if concave.

    Drivers return these, to be evaluated; `to_params` makes one trainable. Keeping the origin and
    the offset apart spares the core's products from cancelling when the data lies far from zero.

    Attributes:
        core: A convex model, or raw parameters.
        space: The core takes its coordinates; `None` for the Euclidean space.
        origin: Shaped like an input; `None` for zero.
        offset: A scalar; `None` for zero.
        concave: Whether the core is negated.
        basis: If not `None`, the core takes `basis @ coordinates`. Its rows span V_d. They must be
            orthonormal, which `lipschitz_bound` takes on trust.
        columns: The names of the input's entries, if the samples came as a frame. A frame with
            these names is read by name, in any order.
    """

    core: Model
    _: dataclasses.KW_ONLY
    space: Space | None = eqx.field(default=None, static=True)
    origin: Array | None = None
    offset: Array | None = None
    concave: bool = eqx.field(default=False, static=True)
    basis: Array | None = None
    columns: tuple[str, ...] | None = eqx.field(default=None, static=True)

    @property
    def element_shape(self) -> tuple[int, ...]:
        if self.origin is not None:
            return jnp.shape(self.origin)
        if (shape := getattr(self.space, "element_shape", None)) is not None:
            return shape
        return self.core.element_shape if self.basis is None else self.basis.shape[1:]

    @property
    def _space(self) -> Space | None:
        inner = self.core._space
        if isinstance(read_space(self.space, self.element_shape), Euclidean) and self.basis is None:
            return inner
        if inner is not None:
            raise ValueError("core has a space already, and a model has only one. See `regrid`.")
        return None if self.space is Euclidean or isinstance(self.space, Euclidean) else self.space

    @property
    def _keeps_entries(self) -> bool:
        """Whether the core takes the input's own entries."""
        is_plain = self.space in (None, Euclidean) or isinstance(self.space, Euclidean)
        return is_plain and self.basis is None

    @property
    def _columns(self) -> tuple[str, ...] | None:
        if self.columns is None and self._keeps_entries:
            return self.core._columns
        return self.columns

    @property
    def _is_concave(self) -> bool:
        return self.concave != self.core._is_concave

    def _centred(self) -> tuple[Model, tuple[ArrayLike, ...]]:
        is_aligned = self._keeps_entries and self.core.element_shape == self.element_shape
        core, origins = self.core._centred() if is_aligned else (self.core, ())
        if self.origin is None:
            return dataclasses.replace(self, core=core), origins
        # Zeros, and not None, so that one compiled program serves every kind of input.
        zeros: Any = np.zeros(self.element_shape, jnp.result_type(self.origin))
        return dataclasses.replace(self, core=core, origin=zeros), (self.origin, *origins)

    @property
    def _is_table(self) -> bool:
        return self.core._is_table

    def _evaluate(self, x: Array, maximum: Maximum) -> Array:
        rows = x.reshape(-1, x.shape[-1])
        if self.origin is not None:
            rows = rows - self.origin.reshape(1, -1)
        with jax.default_matmul_precision("highest"):
            rows = read_space(self.space, self.element_shape).to_coordinates(rows)
        if self.basis is not None:
            rows = contract("bn,dn->bd", rows, self.basis)
        if rows.shape[1] != math.prod(taken := self.core.element_shape):
            raise ValueError(
                f"core takes elements shaped {taken}, but it is given {rows.shape[1]} coordinates."
            )
        value = self.core._evaluate(rows, maximum).reshape(x.shape[:-1])
        value = -value if self.concave else value
        return value if self.offset is None else value + self.offset

    def _core(self) -> Core:
        return self.core._core()

    def _coordinates(self, directions: Array) -> Array:
        directions = self.core._coordinates(directions)
        return directions if self.basis is None else contract("bd,dn->bn", directions, self.basis)
