"""Samples in the coordinates that networks train in: the principal axes of the scaled columns."""

from typing import Any, NamedTuple

import numpy as np

from cnfjax.arrays import Floats
from cnfjax.data.box import extend_for_box
from cnfjax.data.samples import Samples
from cnfjax.models.shape import Shape
from cnfjax.notices import warn
from cnfjax.precision import check_resolution

# A network that starts too steep has its extreme planes pinned to the box of slopes, and without
# intercepts training cannot lower them out of the way.
_GENTLE_START = 0.25
_MAX_AXES = 512


class Standard(NamedTuple):
    """Points and values of mean 0 and of variance 1 on average, whatever the user's units.

    Attributes:
        points: `samples.points @ encoder`, shaped (N, rank).
        values: `samples.values / y_scale`.
        gradients: The slopes of `values` in `points`, if given.
        encoder: Shaped (d, rank). `slope @ encoder.T` is the shortest user's slope with its effect.
        decoder: `points @ decoder` gives `samples.points` back.
        y_scale: Zero if the samples show nothing but a constant.
        context_origin, context_factors: These scale a context, if the samples have one.
        jacobians: If not `None`, `gradients` has the slopes times these, row by row.
        jacobian_unit: What they were divided by.
    """

    points: Floats
    values: Floats
    gradients: Floats | None
    encoder: Floats
    decoder: Floats
    y_scale: float
    context_origin: Any = None
    context_factors: Any = None
    jacobians: Floats | None = None
    jacobian_unit: float = 0.0

    def contexts(self, samples: Samples) -> Floats | None:
        if samples.context is None:
            return None
        return samples.context.minus(self.context_origin) * self.context_factors

    def at(self, samples: Samples) -> "Standard":
        """Other samples in these coordinates."""
        scale = self.y_scale or 1
        gradients = samples.gradients
        standard = self._replace(
            points=samples.points @ self.encoder,
            values=samples.values / scale,
            gradients=None if gradients is None else gradients @ self.decoder.T / scale,
        )
        return standard.with_jacobians(samples)

    def with_jacobians(self, samples: Samples) -> "Standard":
        """Scale them so that, on average, each coordinate's slope is seen once."""
        if samples.observed is None:
            return self
        jacobians = samples.partials_of(self.encoder.T) @ samples.observed[:, :-1]
        unit = self.jacobian_unit or float(np.sqrt(np.square(jacobians).sum(2).mean())) or 1.0
        gradients = samples.sign * samples.observed[:, -1] / (self.y_scale or 1) / unit
        return self._replace(gradients=gradients, jacobians=jacobians / unit, jacobian_unit=unit)


def has_too_many_axes(samples: Samples, shape: Shape) -> bool:
    """A box needs all of them."""
    axes = min(samples.whitening.rank + shape.bounded.sum(), samples.points.shape[1])
    return bool(shape.bounded.any() and axes > _MAX_AXES)


def warn_if_axes_are_left_out(samples: Samples) -> None:
    variances = np.square(samples.whitening.standard.scales)
    if variances[_MAX_AXES:].sum() > 0.01 * variances.sum():
        warn(
            f"The model sees only the first {_MAX_AXES} principal axes of x, which leave out "
            f"{variances[_MAX_AXES:].sum() / variances.sum():.0%} of its variance."
        )


def standardise(samples: Samples, shape: Shape) -> Standard:
    """With a box, the coordinates include the directions across the hull that it needs."""
    count, dim = samples.points.shape
    whitening = samples.whitening
    variances = np.square(whitening.standard.scales)
    is_boxed = shape.bounded.any()
    if has_too_many_axes(samples, shape):
        raise ValueError(
            f"x has {dim:,} columns, and with monotone or slope_bounds `fit` takes {_MAX_AXES}. "
            "Pass fewer columns, or call `reconstruct`."
        )
    if len(variances):
        encoder = whitening.to_user.T @ whitening.standard.matrix[:, :_MAX_AXES]
        encoder = encoder / np.sqrt(variances[:_MAX_AXES].mean())
    else:
        encoder = np.zeros((dim, 0 if is_boxed else 1))
    if is_boxed and shape.homogeneous:
        encoder = encoder * _GENTLE_START
    points = samples.points @ encoder
    centred = points - samples.centre @ encoder
    decoder = centred.T @ samples.points / np.maximum(np.square(centred).sum(0), 1e-300)[:, None]

    if is_boxed:
        across = extend_for_box(whitening, samples, shape)[0].to_user[whitening.rank :]
        # A change of width / 3.5 in a column is about one standard deviation.
        encoder = np.hstack([encoder, 3.5 * across.T])
        decoder = np.vstack([decoder, across / np.square(across).sum(1, keepdims=True) / 3.5])
        points = np.pad(points, ((0, 0), (0, len(across))))

    gradients = None if samples.gradients is None else samples.gradients @ decoder.T
    y_scale = float(np.sqrt(np.square(samples.values).mean()))
    if np.ptp(samples.values) == 0 and not (shape.homogeneous and y_scale):
        y_scale = 0.0 if gradients is None else float(np.sqrt(np.square(gradients).sum(1).mean()))
    if is_boxed:
        y_scale = max(y_scale, float(np.abs(shape.least_norm_slope) @ np.abs(decoder).max(0)))
    values = samples.values / y_scale if y_scale else np.zeros(count)
    gradients = None if gradients is None else gradients / (y_scale or 1)
    units: Any = encoder, decoder, y_scale, *_context_units(samples)
    return Standard(points, values, gradients, *units).with_jacobians(samples)


def _context_units(samples: Samples) -> tuple[Floats, ...]:
    """A column that never varies gets a factor of zero."""
    context = samples.context
    if context is None:
        return ()
    check_resolution("context", context.nearest)
    origin = context.centre(exact=False)
    steps = context.minus(origin)
    spreads = (steps - steps[0]).std(0)
    return origin, 1 / np.where(spreads > 4 * context.steps(origin), spreads, np.inf)
