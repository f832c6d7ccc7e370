"""One model at several affine images of the input, with its weights held once."""

from collections.abc import Sequence
from typing import Any, Self

import equinox as eqx
import jax
from jax import Array

from cnfjax.models.affine_map import AffineMap
from cnfjax.models.base import Core
from cnfjax.models.cores.sum import Sum
from cnfjax.models.lipschitz.bounds import quick_bound
from cnfjax.models.lipschitz.slope_sets import SlopeSet, slope_set, spectral_norm
from cnfjax.models.on_host import split_on_host
from cnfjax.models.ops import Ops, T
from cnfjax.models.ranges import NONNEGATIVE, Shared, replace
from cnfjax.numerics import contract, flatten, namespace, norm_rounding
from cnfjax.precision import is_on_host


class Composed(Core):
    """`x -> sum_k weights[k] * core(slopes[k] @ x + intercepts[k])`.

    The core is that of the `shared` model, which may be raw parameters. Its frame is part of the
    slopes and the intercepts already.
    """

    shared: Shared
    slopes: Any
    intercepts: Any
    weights: Any = eqx.field(metadata=NONNEGATIVE)

    @property
    def inner(self) -> Core:
        model = self.shared.model
        return split_on_host(model)[1] if is_on_host(model) else model.convex_core

    @property
    def element_shape(self) -> tuple[int, ...]:
        return self.slopes.shape[2:]

    @property
    def width(self) -> int:
        return self.intercepts.size + len(self.weights) * self.inner.width

    def lower(self, ops: Ops[T], x: T) -> T:
        count, size, dim = self.slopes.shape
        shifts = self.intercepts.swapaxes(0, 1).reshape(size * count, *self.intercepts.shape[2:])
        images = ops.affine(self.slopes.swapaxes(0, 1).reshape(-1, dim), shifts, x)
        return ops.sum_of_copies(self.inner.lower, self.weights, images)

    def planes(self) -> tuple[Array, Array]:
        return self.slopes.reshape(-1, *self.element_shape), self.intercepts.ravel()

    def precompose(self, change: AffineMap) -> Self:
        slopes, intercepts = change._replace(scale=1).planes(self.slopes, self.intercepts)
        weights = change.scale * self.weights
        return replace(self, slopes=slopes, intercepts=intercepts, weights=weights)

    def add_affine(self, slope: Array | None, constant: Any = 0.0) -> Sum:
        return Sum.of([self]).add_affine(slope, constant)

    def unfolded(self) -> Core:
        """The same function, with a copy of the weights for each image."""
        inner = self.inner
        copies = [
            inner.precompose(AffineMap(_pullback(matrix), shift, weight))
            for matrix, shift, weight in zip(
                self.slopes, self.intercepts, self.weights, strict=True
            )
        ]
        return copies[0] if len(copies) == 1 else Sum.of(copies)

    def slope_set(self, tight: bool) -> SlopeSet:
        radius = self._bound(quick_bound)
        zeros = namespace(radius).zeros_like
        return slope_set(zeros(self.slopes[0, 0]), None, radius, zeros(radius))

    def lipschitz_bound(self) -> Array:
        return self._bound(lambda core: core.lipschitz_bound())

    def _bound(self, bound_of: Any) -> Array:
        """A slope is `sum_k p_k A_k`: which is no longer than `|A| sqrt(k) max |p_k|`."""
        if len(self.weights) == 1:
            return bound_of(self.unfolded())
        maps = self.weights[:, None, None] * self.slopes
        stretch = len(maps) ** 0.5 * spectral_norm(maps.reshape(-1, maps.shape[-1]))
        rounding = norm_rounding(flatten(maps).shape[1], maps.dtype)
        return stretch * (1 + rounding) * bound_of(self.inner)


def _pullback(matrix: Any) -> Any:
    return lambda slopes: contract("nm,md->nd", slopes, matrix)


def gathered(terms: Sequence[Core]) -> tuple[Core, ...]:
    """Join the compositions of one model, so that a sum holds it once."""
    kept: list[Any] = []
    for term in terms:
        place = next((i for i, other in enumerate(kept) if _have_one_model(term, other)), None)
        if place is None:
            kept.append(term)
            continue
        pair: Any = kept[place], term
        join = namespace(*(part.slopes for part in pair)).concatenate
        names = "slopes", "intercepts", "weights"
        kept[place] = replace(term, **{n: join([getattr(p, n) for p in pair]) for n in names})
    return tuple(kept)


def folded(core: Core) -> Core:
    """Multiply out each composition with one image, which saves a product for every input."""

    def fold(node: Any) -> Any:
        return node.unfolded() if is_composed(node) and len(node.weights) == 1 else node

    made = jax.tree.map(fold, core, is_leaf=is_composed)
    return Sum.of([replace(made, terms=()), *made.terms]) if isinstance(made, Sum) else made


def _have_one_model(a: Core, b: Core) -> bool:
    if not (isinstance(a, Composed) and isinstance(b, Composed)):
        return False
    own, others = (jax.tree.map(id, term.shared) for term in (a, b))
    return bool(eqx.tree_equal(own, others))


def is_composed(node: Any) -> bool:
    return isinstance(node, Composed)


def has_compositions(tree: Any) -> bool:
    return any(map(is_composed, jax.tree.leaves(tree, is_composed)))
