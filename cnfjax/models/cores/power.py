"""A power of a convex function, which grows faster than any plane and can still be monotone."""

import math
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
from jax import Array

from cnfjax.models.affine_map import AffineMap
from cnfjax.models.base import Core
from cnfjax.models.cores.sum import SteepTerm, Sum
from cnfjax.models.ops import Ops, T
from cnfjax.models.ranges import NONNEGATIVE, replace
from cnfjax.numerics import namespace

# The exponent of the conjugate is `p / (p - 1)`.
_LEAST_EXCESS = 1e-3


class Power(SteepTerm):
    """`x -> t softplus(base(x) / t)^p`, for a temperature `t` and the exponent `p = 1 + excess`."""

    base: Core
    temperature: Array = eqx.field(metadata=NONNEGATIVE)
    excess: Array = eqx.field(metadata=NONNEGATIVE)

    @property
    def exponent(self) -> Array:
        return 1 + namespace(self.excess).maximum(self.excess, _LEAST_EXCESS)

    @property
    def element_shape(self) -> tuple[int, ...]:
        return self.base.element_shape

    @property
    def width(self) -> int:
        return 2 + self.base.width

    def lower(self, ops: Ops[T], x: T) -> T:
        return raised(ops, self.base.lower(ops, x), self.temperature, self.exponent)

    def planes(self) -> tuple[Array, Array]:
        return self.base.planes()

    def precompose(self, change: AffineMap) -> Self:
        temperature = change.scale * self.temperature
        return replace(self, base=self.base.precompose(change), temperature=temperature)


def raised(ops: Ops[T], base: T, temperature: Any, exponent: Any) -> T:
    """Return the value of a `Power`, from that of its base."""
    t = namespace(temperature).reshape(temperature, 1)
    with_zero = ops.affine(namespace(t).eye(2, 1, dtype=t.dtype), None, base)
    softplus = ops.affine(None, math.log(2) * t, ops.logsumexp(with_zero, t, 0 * t + 1))
    return ops.power(softplus, t, exponent)


def in_each_base(change: Callable[[Core], Core], core: Core) -> Core:
    """Change the base of each power in a sum, and the rest of the sum.

    That serves to make it monotone, since a power rises wherever its base does.
    """
    terms = core.terms if isinstance(core, Sum) else ()
    powers = [replace(term, base=change(term.base)) for term in terms if isinstance(term, Power)]
    if not powers:
        return change(core)
    rest = replace(core, terms=tuple(term for term in terms if not isinstance(term, Power)))
    return Sum.of([change(rest), *powers])
