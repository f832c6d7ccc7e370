"""Any parameterisation, kept monotone or within a Lipschitz constant whatever its leaves."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from cnfjax.arguments import positive_number, read_monotone
from cnfjax.models.architectures.base import Parameterisation
from cnfjax.models.base import Core
from cnfjax.models.cores.power import in_each_base
from cnfjax.models.lipschitz.bounds import quick_bound
from cnfjax.models.retraction import flattened

# How many roundings the slopes stay inside their bounds.
_MARGIN = 32


@dataclass(frozen=True)
class Shaped(Parameterisation):
    """Files hold its fields, so what `build` makes of them must not change."""

    inner: Parameterisation
    monotone: tuple[int, ...] | None = None
    lipschitz: float | None = None

    def element_shape(self, raw: Any) -> tuple[int, ...]:
        return self.inner.element_shape(raw)

    @property
    def context_size(self) -> int:
        return self.inner.context_size

    def build(self, raw: Any, columns: Array | None = None) -> Core:
        return self._shaped(self.inner.build(raw, columns))

    def build_at(self, raw: Any, context: Array, columns: Array | None = None) -> Core:
        return self._shaped(self.inner.build_at(raw, context, columns))

    def _shaped(self, core: Core) -> Core:
        if self.monotone is not None:
            core = in_each_base(self._reflected, core)
        if self.lipschitz is not None:
            bound = quick_bound(core)
            limit = self.lipschitz * (1 - _MARGIN * float(jnp.finfo(bound.dtype).eps))
            core = flattened(core, bound, limit, by_stretching=self.context_size > 0)
        return core

    def _reflected(self, core: Core) -> Core:
        least, greatest = core.slope_range()
        signs = np.array(self.monotone, least.dtype)
        margin = _MARGIN * float(jnp.finfo(least.dtype).eps) * (abs(least) + abs(greatest))
        # A slope beyond zero is reflected. Clipped, it would get no gradient to come back by.
        excess = jnp.maximum(jnp.where(signs > 0, -least, greatest), 0)
        return core.add_affine(signs * (2 * excess + margin))


def shaped(
    inner: Parameterisation, dim: int, monotone: Any, lipschitz: Any = None
) -> Parameterisation:
    """From the user's arguments."""
    signs = read_monotone(monotone, (dim,))
    if lipschitz is None and not signs.any():
        return inner
    return Shaped(
        inner,
        tuple(map(int, signs)) if signs.any() else None,
        None if lipschitz is None else positive_number("lipschitz", lipschitz),
    )
