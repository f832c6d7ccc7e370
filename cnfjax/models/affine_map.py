"""A change of variables for a convex core."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

from cnfjax.numerics import contract


class AffineMap(NamedTuple):
    """Turns a core `f` into `x -> scale * f(A x + shift)`.

    Attributes:
        transpose: Maps slopes `p`, shaped (n, d), to `p A`.
        shift: Shaped (d,); `None` for zero.
        scale: A number that is not negative.
    """

    transpose: Callable[[Any], Any] = lambda slopes: slopes
    shift: Any = None
    scale: Any = 1.0

    def planes(self, slopes: Array, intercepts: Array) -> tuple[Array, Array]:
        """The new slopes and intercepts, of those shaped (..., d) and (...)."""
        if self.shift is not None:
            intercepts = intercepts + contract("...d,d->...", slopes, self.shift)
        rows = self.transpose(slopes.reshape(-1, slopes.shape[-1]))
        return self.scale * rows.reshape(*slopes.shape[:-1], -1), self.scale * intercepts
