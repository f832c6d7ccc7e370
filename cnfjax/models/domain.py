"""The polyhedron outside which a model is infinite."""

from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from cnfjax.models.ranges import EXTENDED
from cnfjax.numerics import contract, frozen, in_batches, in_one_precision, namespace
from cnfjax.solvers.region import FEASIBLE, Region

# A sum of products is trusted to this many roundings of its terms.
_ROUNDINGS = 8


def row_tolerance(epsilon: float) -> float:
    """Return the share of its terms by which a row may miss, and still hold."""
    return max(_ROUNDINGS * epsilon, 2 * FEASIBLE)


class Domain(eqx.Module):
    """`lower <= x <= upper`, `A_ub @ x <= b_ub` and `A_eq @ x == b_eq`, for the user's flat `x`.

    A part that is `None` is left out. An infinite `b_ub` switches its row off.
    """

    lower: Any = eqx.field(default=None, metadata=EXTENDED)
    upper: Any = eqx.field(default=None, metadata=EXTENDED)
    A_ub: Any = None
    b_ub: Any = eqx.field(default=None, metadata=EXTENDED)
    A_eq: Any = None
    b_eq: Any = None

    def excess(self, x: Any, epsilon: float) -> Any:
        """Return a number that is positive outside, for rows of `x` that were rounded so finely."""
        domain, x = in_one_precision((self, x))
        xp = namespace(x)
        misses = []
        for sign, bound in (-1, domain.lower), (1, domain.upper):
            if bound is not None:
                misses.append(sign * (x - bound[None]) - epsilon * abs(x))
        matrix, limits = domain._rows(with_box=False)

        def beyond_rows(x: Any) -> Any:
            terms = contract("bd,md->bm", abs(x), abs(matrix)) + abs(finite(limits))[None]
            heights = contract("bd,md->bm", x, matrix) - limits[None]
            return (heights - row_tolerance(epsilon) * terms).max(1, initial=-np.inf)

        if matrix is not None:
            misses.append(in_batches(beyond_rows, x, 1 + len(matrix))[:, None])
        return xp.hstack(misses).max(1, initial=-np.inf)

    def pulled_back(self, matrix: Any, shift: Any) -> Self:
        """Return the set of all `z` for which `matrix @ z + shift` is in this one."""
        domain, matrix, shift = in_one_precision((self, matrix, shift))

        def pulled(rows: Any, limits: Any) -> tuple[Any, Any]:
            if rows is None:
                return None, None
            slopes = contract("mn,nd->md", rows, matrix)
            slope_terms = contract("mn,nd->md", abs(rows), abs(matrix))
            room = limits - contract("mn,n->m", rows, shift)
            room_terms = abs(finite(limits)) + contract("mn,n->m", abs(rows), abs(shift))
            return _cancelled(slopes, slope_terms), _cancelled(room, room_terms)

        below = Domain(domain.lower, domain.upper, domain.A_ub, domain.b_ub)._rows(with_box=True)
        return type(self)(None, None, *pulled(*below), *pulled(domain.A_eq, domain.b_eq))

    def in_order(self, order: np.ndarray) -> Self:
        """Return it for `x[order]`."""
        lower, upper, A_ub, A_eq = jax.tree.map(
            lambda array: array[..., order], (self.lower, self.upper, self.A_ub, self.A_eq)
        )
        return type(self)(lower, upper, A_ub, self.b_ub, A_eq, self.b_eq)

    def region(self, size: int) -> Region | None:
        """Return it for the solvers on the host; `None` if an infinity or its box is amiss."""
        low = np.full(size, -np.inf) if self.lower is None else self.lower
        high = np.full(size, np.inf) if self.upper is None else self.upper
        rows = []
        if self.A_ub is not None:
            is_on = self.b_ub < np.inf
            rows.append((self.A_ub[is_on], self.b_ub[is_on], False))
        if self.A_eq is not None:
            rows.append((self.A_eq, self.b_eq, True))
        is_empty = ((low > high) | (low == np.inf) | (high == -np.inf)).any()
        is_empty |= any(np.isinf(limits).any() for _, limits, _ in rows)
        return None if is_empty else Region.of(low, high, *rows)

    def _rows(self, with_box: bool) -> tuple[Any, Any]:
        """Return it as `matrix @ x <= limits`."""
        parts = [] if self.A_ub is None else [(self.A_ub, self.b_ub)]
        if self.A_eq is not None:
            parts += [(self.A_eq, self.b_eq), (-self.A_eq, -self.b_eq)]
        for sign, bound in (-1, self.lower), (1, self.upper):
            if with_box and bound is not None:
                parts.append((sign * np.eye(len(bound), dtype=bound.dtype), sign * bound))
        if not parts:
            return None, None
        xp = namespace(*jax.tree.leaves(parts))
        matrices, limits = zip(*parts, strict=True)
        return xp.vstack(matrices), xp.concatenate(limits)


def intersection(a: Domain | None, b: Domain | None) -> Domain | None:
    """`None` is the whole space."""
    if a is None or b is None or a is b:
        return b if a is None else a
    first, second = in_one_precision((a, b))
    xp = namespace(*jax.tree.leaves(first))

    def joined(name: str, join: Any) -> Any:
        arrays = [getattr(domain, name) for domain in (first, second)]
        given = [array for array in arrays if array is not None]
        return join(given) if len(given) == 2 else next(iter(given), None)

    return Domain(
        lower=joined("lower", lambda pair: xp.maximum(*pair)),
        upper=joined("upper", lambda pair: xp.minimum(*pair)),
        A_ub=joined("A_ub", xp.vstack),
        b_ub=joined("b_ub", xp.concatenate),
        A_eq=joined("A_eq", xp.vstack),
        b_eq=joined("b_eq", xp.concatenate),
    )


def region_of(domain: Domain | None, size: int) -> Region:
    """Return a region for any domain: for `None` the whole space, and for an empty one no point."""
    return (domain or Domain()).region(size) or Region.empty(size)


def finite(array: Any) -> Any:
    """Replace infinities by zero."""
    xp = namespace(array)
    return xp.where(xp.isinf(array), 0, array)


def _cancelled(sums: Any, terms: Any) -> Any:
    """Zero the sums that are only rounding. Such a row would be a wall in a random direction."""
    is_noise = abs(sums) <= _ROUNDINGS * float(jnp.finfo(sums.dtype).eps) * terms
    return sums - frozen(namespace(sums).where(is_noise, sums, 0))
