"""The networks of a local model: a density, and perhaps a small one of the whole field."""

import dataclasses
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jax import Array

from cnfjax.arrays import Floats
from cnfjax.data.samples import Samples
from cnfjax.data.standard import Standard
from cnfjax.fitting.fit.coordinates import in_user_coordinates, partly_convex_model
from cnfjax.fitting.fit.limits import limits_in_training
from cnfjax.fitting.fit.local.fields import Fields, level
from cnfjax.fitting.fit.selection import Growth, average
from cnfjax.models import Model, Params, integral
from cnfjax.models.architectures.contextual import Contextual
from cnfjax.models.architectures.smooth import Smooth
from cnfjax.models.ranges import replace
from cnfjax.models.retraction import Limits
from cnfjax.models.shape import Shape
from cnfjax.models.stencil import Stencil
from cnfjax.models.values import Values
from cnfjax.numerics import contract
from cnfjax.precision import run_in_float64
from cnfjax.spaces import Euclidean, Weighted

# The integral's bound is proven again, with other rounding.
_ROOM = 1e-3
_MOST_AXES = 48
# Taken off the raw log-weights of all terms but the full norm, at the start.
_QUIET = 0.3


class Network(eqx.Module):
    """A function of a field. It reads `matrix @ features + shift`, or the field for features.

    With a stencil, it is `gain` times the mean over the cells.
    """

    architecture: Smooth | Contextual = eqx.field(static=True)
    stencil: Stencil | None
    matrix: Array
    shift: Array
    limits: Limits
    gain: Any

    def start(self, rng: np.random.Generator) -> Any:
        """A density starts near a norm. From a mixture it would be slow to find a sharp one."""
        raw = self.architecture.init(rng.standard_normal, len(self.matrix))
        terms = raw.get("terms", raw)
        for part in terms["norms"] + terms["logsumexps"]:
            part["log_weights"] -= _QUIET
        return jax.tree.map(self.matrix.dtype.type, raw)

    def __call__(self, raw: Any, x: Array, context: Array | None) -> Array:
        if context is None:
            core = self.limits.around(self.architecture.build(raw))
        else:
            core = self.limits.around(self.architecture.build_at(raw, context), by_stretching=True)
        if self.stencil is None:
            return core.evaluate((contract("kn,n->k", self.matrix, x) + self.shift)[None])[0]
        features = self.stencil.read(x).reshape(self.stencil.size, -1)
        densities = core.lower(Values(), self.matrix.diagonal()[:, None] * features)[0]
        shares = self.stencil.weights.ravel() / self.stencil.weights.sum()
        return self.gain * (shares.astype(x.dtype) * densities).sum()


class LocalPart(NamedTuple):
    """A network, and the frame and the units of the model that it makes."""

    network: Network
    samples: Samples
    standard: Standard

    def model(self, raws: list[Any], shares: Floats, context: Any, is_zeroed: bool) -> Model:
        """Return the weighted mean of the networks with these parameters."""
        network, samples, standard = self
        if context is None:
            cores = [run_in_float64(_core, network, raw) for raw in raws]
            made = in_user_coordinates(average(cores, shares), samples, standard, samples.stated)[0]
        else:
            params = [Params(raw, architecture=network.architecture) for raw in raws]
            axes: Any = np.eye(len(network.matrix))
            made = partly_convex_model(
                params, shares, axes, context, samples, standard, samples.stated
            )
            if is_zeroed:
                made = replace(made, core=replace(made.core, zero=np.zeros(len(standard.encoder))))
        stencil = network.stencil
        return made if stencil is None else integral(made, stencil.space, order=stencil.order)


@jax.jit
def _core(network: Network, raw: Any) -> Any:
    network, raw = jax.tree.map(lambda leaf: leaf.astype(float), (network, raw))
    return network.limits.around(network.architecture.build(raw))


def density(
    stencil: Stencil, is_rich: bool, fields: Fields, samples: Samples, standard: Standard
) -> LocalPart | None:
    """Return `None` if no density of this order is sure to have the stated shape."""
    shape = _shape_of_density(stencil, samples.stated)
    if shape is None:
        return None
    size = stencil.size
    some = fields.x[: 1 + 2**20 // fields.x.shape[1]].astype(float)
    features = stencil.read(some.T).reshape(size, -1, len(some))
    spreads = np.sqrt(np.square(features).mean((1, 2)))
    # A feature that is only rounding, as the bend of a straight line is, stays that small.
    noise = stencil.read(abs(some.T), absolute=True).reshape(size, -1).mean(1)
    spreads = np.maximum(spreads, 1e-4 * noise)
    spreads[spreads == 0] = 1
    lengths = shape.space.to_coordinates(spreads[None])[0]
    # A mean over the cells varies much less than a density does.
    norms = np.linalg.norm(features / spreads[:, None, None], axis=0)
    gain = 1 / np.clip(norms.mean(0).std(), 0.02, 1)
    y_scale = gain * standard.y_scale / stencil.weights.sum()
    standard = standard._replace(
        encoder=np.diag(1 / lengths), decoder=np.diag(lengths), y_scale=y_scale
    )
    origin = np.pad(level(samples).ravel()[: stencil.channels], (0, size - stencil.channels))
    growth = Growth.of(samples.stated)
    terms = Smooth(
        ((2, 4),) * is_rich,
        ((6, 1), (2, min(size, 3))) if is_rich else ((4, 1),),
        full_norm=True,
        column_hinges=is_rich,
        accelerated=True,
        strong_convexity=0.0 if growth.quadratic else None,
        power=growth.power,
    )
    limits = limits_in_training(shape, standard)
    arrays = jax.tree.map(fields.x.dtype.type, (np.diag(1 / spreads), 0 * spreads, limits, gain))
    frame: Any = {"origin": origin, "space": shape.space, "x": samples.x._replace(columns=None)}
    samples = dataclasses.replace(samples, offset=0.0, stated=shape, basis=None, **frame)
    return LocalPart(Network(_with_context(terms, fields), stencil, *arrays), samples, standard)


def global_part(fields: Fields, samples: Samples, standard: Standard) -> LocalPart:
    """It reads the first principal axes, and so can hold a load, or a penalty on a mean."""
    count = min(standard.points.shape[1], max(4, len(fields.x) // 16), _MOST_AXES)
    spread = np.sqrt(np.square(standard.points[:, :count]).mean()) or 1
    encoder = standard.encoder[:, :count] / spread
    standard = standard._replace(encoder=encoder, decoder=standard.decoder[:count] * spread)
    slopes = encoder.T if samples.basis is None else encoder.T @ samples.basis
    matrix = samples.space.to_partials(slopes)
    shift = matrix @ (level(samples) - samples.origin).ravel()
    stated = dataclasses.replace(samples.stated, strong_convexity=None)
    limits = Limits(None, None, stated.homogeneous)
    terms = _with_context(Smooth(((1, 4),), ((2, 1), (1, 2)), accelerated=True), fields)
    matrix, shift = jax.tree.map(fields.x.dtype.type, (matrix, shift))
    network = Network(terms, None, matrix, shift, limits, None)
    return LocalPart(network, dataclasses.replace(samples, offset=0.0, stated=stated), standard)


def _with_context(terms: Smooth, fields: Fields) -> Smooth | Contextual:
    if fields.contexts is None:
        return terms
    # Each parameter of a term comes again for each unit, and a step takes their number cubed.
    terms = dataclasses.replace(terms, column_hinges=False)
    return Contextual(terms, fields.contexts.shape[1], width=4, rank=2)


def _shape_of_density(stencil: Stencil, stated: Shape) -> Shape | None:
    """Return a shape that gives the integral the stated one, but for its strong convexity."""
    box = _box_of_density(stencil, stated)
    if box is None:
        return None
    space: Any = Euclidean(stencil.size)
    lipschitz = stated.lipschitz
    if lipschitz is not None:
        # See `Integral.lipschitz_bound`.
        gains = stencil.gains(stated.space)
        space = Weighted(gains.repeat(stencil.channels) ** -2.0)
        lipschitz *= (1 - _ROOM) / math.sqrt(len(gains) * stencil.weights.sum())
    shape = Shape(*box, lipschitz, space, stated.homogeneous, None, stated.concave)
    is_too_steep = lipschitz is not None and np.linalg.norm(shape.least_norm_slope) >= lipschitz
    return None if is_too_steep else shape


def _box_of_density(stencil: Stencil, stated: Shape) -> tuple[Floats, Floats] | None:
    """A derivative pulls a point both ways, so of a bounded channel it reads only the value."""
    channels = stencil.channels
    low, high = (np.full((len(stencil.features), channels), end) for end in (-np.inf, np.inf))
    is_bounded = stated.bounded.reshape(-1, channels).any(0)
    if not is_bounded.any():
        return low.ravel(), high.ravel()
    values = stencil.matrix[: channels * stencil.weights.size]
    masses = values.T @ np.tile(stencil.weights.ravel(), channels)
    if (stencil.order and is_bounded.all()) or values.min() < 0 or masses.min() <= 0:
        return None
    low[1:, is_bounded] = high[1:, is_bounded] = 0
    low[0] = (stated.low / masses).reshape(-1, channels).max(0)
    high[0] = (stated.high / masses).reshape(-1, channels).min(0)
    return None if (low > high).any() else (low.ravel(), high.ravel())
