"""An affine function plus other cores: what `fit` makes by default."""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from cnfjax.models.affine_map import AffineMap
from cnfjax.models.base import Core
from cnfjax.models.frame import add
from cnfjax.models.lipschitz import slope_sets
from cnfjax.models.lipschitz.bounds import tight_bound
from cnfjax.models.lipschitz.slope_sets import SlopeSet, slope_set
from cnfjax.models.ops import Ops, T
from cnfjax.models.ranges import replace
from cnfjax.numerics import lengths, namespace, underflow


class Sum(Core):
    """`x -> slope . x + intercept + the sum of the terms at x`.

    Attributes:
        slope: Shaped (d,).
        intercept: A scalar.
    """

    slope: Array
    intercept: Array
    terms: tuple[Core, ...]

    @classmethod
    def of(cls, cores: Sequence[Core]) -> "Sum":
        """With no sums inside it."""
        sums = list(map(_as_sum, cores))
        affine = ((s.slope, s.intercept) for s in sums)
        slope, intercept = jax.tree.map(lambda *parts: sum(parts), *affine)
        return cls(slope, intercept, tuple(term for s in sums for term in s.terms))

    @property
    def element_shape(self) -> tuple[int, ...]:
        return self.slope.shape

    @property
    def width(self) -> int:
        return 1 + sum(term.width for term in self.terms)

    def lower(self, ops: Ops[T], x: T) -> T:
        affine = ops.affine(self.slope[None], self.intercept[None], x)
        return functools.reduce(ops.add, (term.lower(ops, x) for term in self.terms), affine)

    def planes(self) -> tuple[Array, Array]:
        return join_planes(
            [(self.slope[None], self.intercept[None]), *(term.planes() for term in self.terms)]
        )

    def precompose(self, change: AffineMap) -> Self:
        terms = tuple(term.precompose(change) for term in self.terms)
        return type(self)(*change.planes(self.slope, self.intercept), terms)

    def add_affine(self, slope: Array | None, constant: Any = 0.0) -> Self:
        return replace(self, slope=add(self.slope, slope), intercept=self.intercept + constant)

    def slope_set(self, tight: bool) -> SlopeSet:
        size = lengths(self.slope)
        epsilon = float(jnp.finfo(self.slope.dtype).eps)
        rounding = (len(self.slope) + 16) * epsilon * size + underflow(self.slope, len(self.slope))
        affine = slope_set(self.slope, None, 0 * size, rounding)
        return slope_sets.total([affine, *(term.slope_set(tight) for term in self.terms)])

    def lipschitz_bound(self) -> Array:
        """Terms are enclosed together. Other kinds do better by their own methods."""
        terms = tuple(term for term in self.terms if isinstance(term, Term))
        others = [term.lipschitz_bound() for term in self.terms if not isinstance(term, Term)]
        total = sum(others, tight_bound(replace(self, terms=terms)))
        return total * (1 + len(others) * float(jnp.finfo(total.dtype).eps))


class Term(Core):
    """A core with no affine part of its own, which it gets by joining a `Sum`."""

    @property
    def batch(self) -> Hashable:
        """Terms that agree in this, unless it is `None`, add up when their arrays are joined."""
        return None

    def add_affine(self, slope: Array | None, constant: Any = 0.0) -> Sum:
        return _as_sum(self).add_affine(slope, constant)


class SteepTerm(Term):
    """A term whose slopes have no bound."""

    def slope_set(self, tight: bool) -> SlopeSet:
        slopes = self.planes()[0]
        zeros = namespace(slopes).zeros_like(slopes[0])
        return slope_set(zeros, None, zeros[0] + math.inf, zeros[0])

    def lipschitz_bound(self) -> Array:
        return self.slope_set(tight=False).radius


def _as_sum(core: Core) -> Sum:
    if isinstance(core, Sum):
        return core
    slopes, intercepts = core.planes()
    zeros = namespace(slopes).zeros_like
    return Sum(zeros(slopes[0]), zeros(intercepts[0]), (core,))


def merged(core: Any) -> Sum:
    """The sum, with its smooth terms of one kind and size in one array."""
    alike: dict[Any, list[Core]] = {}
    for index, term in enumerate(core.terms):
        batch = term.batch if isinstance(term, Term) else None
        alike.setdefault(batch or index, []).append(term)

    def joined(terms: list[Core]) -> Core:
        join = namespace(*jax.tree.leaves(terms)).concatenate
        return jax.tree.map(lambda *arrays: join(arrays), *terms) if terms[1:] else terms[0]

    return replace(core, terms=tuple(map(joined, alike.values())))


def join_planes(planes: Sequence[tuple[Array, Array]]) -> tuple[Array, Array]:
    slopes, intercepts = zip(*planes, strict=True)
    xp = namespace(*slopes, *intercepts)
    return xp.concatenate(slopes), xp.concatenate(intercepts)
