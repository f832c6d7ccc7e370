"""A change of variables for a convex core."""

from collections.abc import Callable
from typing import Any, NamedTuple

from cnfjax.numerics import contract


def _unchanged(slopes: Any) -> Any:
    return slopes


class AffineMap(NamedTuple):
    """Turns a core `f` into `x -> scale * f(A x + shift)`.

    Attributes:
        transpose: Maps slopes `p`, shaped (n, d), to `p A`.
        shift: Shaped (d,); `None` for zero.
        scale: A number that is not negative.
        space: Given if `A` only restates an element, from its coordinates in this space.
        carry: If that space has another grid, the matrix that takes a field onto it.
    """

    transpose: Callable[[Any], Any] = _unchanged
    shift: Any = None
    scale: Any = 1.0
    space: Any = None
    carry: Any = None

    @property
    def only_scales(self) -> bool:
        return self.transpose is _unchanged and self.shift is None

    def planes(self, slopes: Any, intercepts: Any) -> tuple[Any, Any]:
        """The new slopes and intercepts, of those shaped (..., d) and (...)."""
        if self.shift is not None:
            intercepts = intercepts + contract("...d,d->...", slopes, self.shift)
        rows = self.transpose(slopes.reshape(-1, slopes.shape[-1]))
        return self.scale * rows.reshape(*slopes.shape[:-1], -1), self.scale * intercepts
