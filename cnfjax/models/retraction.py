"""Differentiable maps that turn any core into one of the stated shape, and leave those alone.

The range of each partial derivative of a convex function is known exactly: it is the function's
rate far out along that axis. Stretching a column scales that range, and a linear term shifts it.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cnfjax.arrays import Floats
from cnfjax.models.affine_map import AffineMap
from cnfjax.models.base import Core, row_by_row
from cnfjax.models.cores.power import in_each_base
from cnfjax.models.cores.quadratic import Quadratic
from cnfjax.models.cores.sum import Sum
from cnfjax.models.lipschitz.bounds import quick_bound
from cnfjax.models.ranges import without_constants
from cnfjax.models.shape import Shape
from cnfjax.numerics import contract, lengths

# In place of infinity, which a file cannot hold and a derivative would turn to NaN.
_UNBOUNDED = 1e30
# How many roundings the slopes stay inside their bounds.
MARGIN = 32


class Box(eqx.Module):
    """Bounds on `slopes @ to_entries`, which `from_entries` undoes, and their shortest slope."""

    low: Array
    high: Array
    to_entries: Array
    from_entries: Array
    least_norm: Array

    @classmethod
    def of(cls, shape: Shape, encoder: Floats, decoder: Floats, y_scale: float) -> "Box":
        """Return the stated box for a core that takes `x @ encoder`, and gives `y / y_scale`."""
        entries = shape.bounded
        to_entries = shape.space.to_partials(encoder.T)[:, entries]
        sizes = np.linalg.norm(to_entries, axis=0)
        units = np.zeros((entries.sum(), len(entries)))
        units[:, entries] = np.diag(sizes)
        arrays: Any = (
            (shape.low[entries] / y_scale / sizes).clip(-_UNBOUNDED),
            (shape.high[entries] / y_scale / sizes).clip(None, _UNBOUNDED),
            to_entries / sizes,
            shape.space.riesz_map(units) @ decoder.T,
            decoder @ shape.least_norm_slope / y_scale,
        )
        return cls(*arrays)

    def around(self, core: Core, room: float = 0.0) -> Core:
        """The slopes stay inside the bounds by `room` times the size of their terms."""
        return in_each_base(lambda part: self._around(part, room), core)

    def _around(self, core: Core, room: float) -> Core:
        low = self.low
        high = self.high
        if room:
            sizes = contract("d,de->e", sum(map(abs, core.slope_range())), abs(self.to_entries))
            margin = jnp.minimum(room * sizes, (high - low) / 2)
            low = low + margin
            high = high - margin
        ranges = core.precompose(AffineMap(lambda p: contract("nd,de->ne", p, self.to_entries)))
        stretches, shifts = _fitted_ranges(*ranges.slope_range(), low, high)
        losses = contract("de,e,ef->df", self.to_entries, 1 - stretches, self.from_entries)
        core = core.precompose(AffineMap(lambda p: p - contract("nd,df->nf", p, losses)))
        return core.add_affine(contract("e,ef->f", shifts, self.from_entries))


class Limits(eqx.Module):
    """A box, the ball `|slope @ metric| <= 1`, and homogeneity. `metric` may be a number."""

    box: Box | None
    metric: Array | None
    homogeneous: bool = eqx.field(default=False, static=True)

    @classmethod
    def of(cls, shape: Shape) -> "Limits":
        """Return the stated limits, in the coordinates of the space."""
        box = None
        if shape.bounded.any():
            identity = np.eye(len(shape.low))
            box = Box.of(shape, identity, identity, 1)
        metric: Any = shape.lipschitz and np.array(1 / shape.lipschitz)
        return cls(box, metric, shape.homogeneous)

    @property
    def are_stated(self) -> bool:
        return self.box is not None or self.metric is not None or self.homogeneous

    def boxed(self, core: Core, room: float = 0.0) -> Core:
        core = without_constants(core) if self.homogeneous else core
        return core if self.box is None else self.box.around(core, room)

    def measured(self, core: Core) -> Core:
        return core.precompose(AffineMap(self._in_metric))

    def around(
        self, core: Core, bound_ratio: Any = 1, room: float = 0.0, by_stretching: bool = False
    ) -> Core:
        """The core, moved into the box and then flattened until it is in the ball.

        What a context has made of a partly convex model must be flattened `by_stretching`.
        """
        core = self.boxed(core, room)
        if self.metric is None:
            return core
        bound = quick_bound(self.measured(core)) / bound_ratio
        return flattened(core, bound, 1 - room, *self.centre, by_stretching)

    def evaluate_at(self, network: Any, x: Array, contexts: Array, columns: Array) -> Array:
        """Each row of `x`, at its own context."""
        raw = network.unconstrained
        architecture = network.architecture
        if not self.are_stated:
            return architecture.evaluate_at(raw, x, contexts, columns)

        def core_at(context: Array) -> Core:
            return self.around(architecture.build_at(raw, context, columns), by_stretching=True)

        return row_by_row(core_at, x, contexts)

    def _in_metric(self, slopes: Array) -> Array:
        metric: Any = self.metric
        return contract("...d,de->...e", slopes, metric) if metric.ndim else metric * slopes

    @property
    def centre(self) -> tuple[Any, Any]:
        """The shortest slope in the box, and its length in the metric."""
        if self.box is None:
            return None, 0.0
        return self.box.least_norm, lengths(self._in_metric(self.box.least_norm))


def in_shape(core: Core, shape: Shape, is_tight: bool) -> Core:
    """Return a core of that shape: this one if it has it, but for the term of strong convexity.

    If `is_tight`, the Lipschitz constant is measured by the slower and smaller bound.
    """
    slopes = core.planes()[0]
    if shape.strong_convexity:
        return Sum.of([core, Quadratic.of_curvature(shape.strong_convexity, slopes[0])])
    room = MARGIN * float(jnp.finfo(slopes.dtype).eps)
    limits = jax.tree.map(lambda array: array.astype(slopes.dtype), Limits.of(shape))
    if not is_tight:
        return limits.around(core, room=room)
    core = limits.boxed(core, room)
    return flattened(core, limits.measured(core).lipschitz_bound(), 1 - room, *limits.centre)


def flattened(
    core: Core,
    bound: Any,
    limit: float,
    least_norm: Any = None,
    its_length: Any = 0.0,
    by_stretching: bool = False,
) -> Core:
    """A mixture of the core and `x -> least_norm . x`, whose `bound` is within `limit`.

    `f(s x)` has the same slopes as `s f(x)`, and keeps its weights and temperatures.
    """
    factor = (limit - its_length) / (jnp.maximum(bound, limit) - its_length)
    change = AffineMap(lambda p: factor * p) if by_stretching else AffineMap(scale=factor)
    core = core.precompose(change)
    return core if least_norm is None else core.add_affine((1 - factor) * least_norm)


def _fitted_ranges(least: Array, greatest: Array, low: Array, high: Array) -> tuple[Array, Array]:
    """The largest stretches up to 1, and then the smallest shifts, that put ranges in bounds."""
    is_wide = greatest - least > high - low
    stretches = jnp.where(is_wide, high - low, 1) / jnp.where(is_wide, greatest - least, 1)
    return stretches, jnp.maximum(
        low - stretches * least, jnp.minimum(high - stretches * greatest, 0)
    )
