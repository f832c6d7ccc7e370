"""The geometry around a convex core: a space, an origin, an offset, a sign, a basis, a domain."""

import math
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from cnfjax.models.affine_map import AffineMap
from cnfjax.models.domain import Domain
from cnfjax.models.shape import Shape
from cnfjax.numerics import contract
from cnfjax.spaces import Euclidean, Space


class Frame(NamedTuple):
    """A model is `x -> offset + sign * core(basis @ space.coordinates(x - origin))`.

    The fields are those of `Functional`. The methods take JAX arrays, or NumPy's on the host.
    """

    element_shape: tuple[int, ...]
    space: Space
    origin: Any = None
    offset: Any = None
    concave: bool = False
    basis: Any = None
    columns: tuple[str, ...] | None = None
    outgrows: tuple[str, ...] = ()
    stated: Shape | None = None
    domain: Domain | None = None

    @classmethod
    def identity(cls, element_shape: tuple[int, ...]) -> Self:
        return cls(element_shape, Euclidean(element_shape))

    @property
    def sign(self) -> int:
        return -1 if self.concave else 1

    @property
    def size(self) -> int:
        return math.prod(self.element_shape)

    @property
    def keeps_entries(self) -> bool:
        """Whether the core takes the entries of `x - origin` as they are."""
        return isinstance(self.space, Euclidean) and self.basis is None

    def in_entries(self) -> Self:
        """With no space and no basis, so that a core's slopes are partial derivatives."""
        return self._replace(space=Euclidean(self.element_shape), basis=None)

    def origin_in_order(self, columns: tuple[str, ...] | None) -> Any:
        """Return the origin with its entries in the order of these names, if it has the same."""
        if self.origin is None or not (self.columns and columns) or self.columns == columns:
            return self.origin
        return self.origin[np.array([self.columns.index(name) for name in columns])]

    def domain_in_order(self, columns: tuple[str, ...] | None) -> Domain | None:
        if self.domain is None or not (self.columns and columns) or self.columns == columns:
            return self.domain
        return self.domain.in_order(np.array([self.columns.index(name) for name in columns]))

    def to_core(self, steps: Any) -> Any:
        """The core's inputs, for rows `x - origin` shaped (n, size)."""
        if self.keeps_entries:
            return steps
        with jax.default_matmul_precision("highest"):
            rows = self.space.to_coordinates(steps)
        return rows if self.basis is None else contract("bn,dn->bd", rows, self.basis)

    def from_core(self, values: Any) -> Any:
        return add(-values if self.concave else values, self.offset)

    def without_basis(self, rows: Any) -> Any:
        """From the coordinates of the core to those of the space."""
        return rows if self.basis is None else contract("bd,dn->bn", rows, self.basis)

    def map_from(self, other: "Frame") -> AffineMap:
        """The change that lets this frame's core take the inputs of the other's.

        The other has this basis or none. If both name their columns, they have the same names.
        """
        order = slice(None)
        if self.columns and other.columns and self.columns != other.columns:
            order = np.array([self.columns.index(name) for name in other.columns])  # type: ignore[assignment]

        def transpose(slopes: Any) -> Any:
            if self.space == other.space and isinstance(order, slice):
                return slopes if self.basis is other.basis else self.without_basis(slopes)
            with jax.default_matmul_precision("highest"):
                partials = self.space.to_partials(self.without_basis(slopes))
                return other.space.riesz_map(partials[:, order])

        is_restated = isinstance(order, slice) and self.basis is None and other.basis is None
        change = AffineMap(transpose, space=other.space if is_restated else None)
        if self.origin is other.origin and isinstance(order, slice):
            return change
        start = None if self.origin is None else -self.origin.ravel()
        end = other.origin_in_order(self.columns)
        step = add(start, None if end is None else end.ravel())
        return change._replace(shift=None if step is None else self.to_core(step[None])[0])


def add(a: Any, b: Any) -> Any:
    """`a + b`, where `None` stands for zero."""
    if isinstance(a, float) and isinstance(b, float):
        return a + b
    with jax.numpy_dtype_promotion("standard"):
        return b if a is None else a if b is None else a + b
