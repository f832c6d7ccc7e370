"""Differentiable maps that turn any core into one of the stated shape, and leave those alone.

The range of each partial derivative of a convex function is known exactly: it is the function's
rate far out along that axis. Stretching a column scales that range, and a linear term shifts it.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cnfjax.data.constraints import SlopeConstraints
from cnfjax.data.standard import Standard
from cnfjax.models import AffineMap, Core
from cnfjax.numerics import contract
from cnfjax.spaces import Euclidean

# How many roundings of its terms the finished model's slopes stay inside their bounds.
_MARGIN = 16


class Box(NamedTuple):
    """Bounds on `slopes @ to_entries`, which `from_entries` undoes, and their shortest slope."""

    low: Any
    high: Any
    to_entries: Any
    from_entries: Any
    least_norm: Any

    @classmethod
    def in_standard_coordinates(cls, shape: SlopeConstraints, standard: Standard) -> "Box":
        entries, y_scale = shape.bounded, standard.y_scale or 1
        to_entries = shape.space.to_partials(standard.encoder.T)[:, entries]
        sizes, units = np.linalg.norm(to_entries, axis=0), np.zeros((entries.sum(), len(entries)))
        units[:, entries] = np.diag(sizes)
        return cls(
            (shape.low[entries] / y_scale / sizes).clip(-1e15),
            (shape.high[entries] / y_scale / sizes).clip(None, 1e15),
            to_entries / sizes,
            shape.space.riesz_map(units) @ standard.decoder.T,
            standard.decoder @ shape.least_norm_slope / y_scale,
        )

    def around(self, core: Core) -> Core:
        ranges = core.precompose(AffineMap(lambda p: contract("nd,de->ne", p, self.to_entries)))
        stretches, shifts = _fitted(*ranges.slope_range(), self.low, self.high)
        losses = contract("de,e,ef->df", self.to_entries, 1 - stretches, self.from_entries)
        core = core.precompose(AffineMap(lambda p: p - contract("nd,df->nf", p, losses)))
        return core.add_affine(contract("e,ef->f", shifts, self.from_entries))


def flattened(
    core: Core, bound: Any, limit: float, least_norm: Any = None, its_length: Any = 0.0
) -> Core:
    """A mixture of the core and `x -> least_norm . x`, whose `bound` is within `limit`."""
    factor = (limit - its_length) / (jnp.maximum(bound, limit) - its_length)
    core = core.precompose(AffineMap(scale=factor))
    return core if least_norm is None else core.add_affine((1 - factor) * least_norm)


@jax.jit(static_argnums=3)
def _into_box(core: Core, low: Array, high: Array, epsilon: float) -> Core:
    least, greatest = core.slope_range()
    margin = jnp.minimum(_MARGIN * epsilon * (jnp.abs(least) + jnp.abs(greatest)), (high - low) / 2)
    stretches, shifts = _fitted(least, greatest, low + margin, high - margin)
    return core.precompose(AffineMap(lambda slopes: slopes * stretches[None])).add_affine(shifts)


def into_box(core: Core, shape: SlopeConstraints, dtype: np.dtype) -> Core:
    """In the coordinates of the space, with room for rounding to `dtype`."""

    def changed(core: Core, slopes: Any) -> Core:
        return core.precompose(AffineMap(lambda rows: slopes(np.asarray(rows))))

    if not isinstance(shape.space, Euclidean):
        shape = shape.narrowed(np.abs(core.slope_range()).sum(0), dtype)
    core = _into_box(
        changed(core, shape.space.to_partials), shape.low, shape.high, float(np.finfo(dtype).eps)
    )
    return changed(core, shape.space.riesz_map)


def _fitted(least: Array, greatest: Array, low: Array, high: Array) -> tuple[Array, Array]:
    """The largest stretches up to 1, and then the smallest shifts, that put ranges in bounds."""
    is_wide = greatest - least > high - low
    stretches = jnp.where(is_wide, high - low, 1) / jnp.where(is_wide, greatest - least, 1)
    return stretches, jnp.maximum(
        low - stretches * least, jnp.minimum(high - stretches * greatest, 0)
    )
