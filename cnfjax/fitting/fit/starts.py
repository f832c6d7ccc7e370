"""The networks that training starts from, where the user chooses them."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cnfjax.arrays import Floats
from cnfjax.data.reading import Given
from cnfjax.data.samples import Samples
from cnfjax.data.standard import Standard
from cnfjax.fitting.fit.objective import Change
from cnfjax.fitting.fit.selection import Growth
from cnfjax.models import AffineMap, Functional, Model, Params
from cnfjax.models.architectures.base import Direct, Unconstrained
from cnfjax.models.architectures.contextual import Contextual
from cnfjax.models.architectures.shaped import Shaped
from cnfjax.models.architectures.smooth import Smooth
from cnfjax.models.conversions import trainable
from cnfjax.models.cores.power import Power
from cnfjax.models.cores.sum import Sum
from cnfjax.models.frame import add
from cnfjax.models.on_host import split_on_host
from cnfjax.models.partly_convex import PartlyConvex
from cnfjax.models.ranges import replace
from cnfjax.models.retraction import Limits
from cnfjax.models.shape import Shape
from cnfjax.models.template_params import TemplateParams
from cnfjax.precision import in_float64

Architecture = Callable[[Array, int], Params]


def check_start(start: Model, given: Given, shape: Shape) -> None:
    frame = start.frame
    element = given.x.nearest.shape[1:]
    if frame.size != math.prod(element):
        raise ValueError(
            f"start takes elements shaped {frame.element_shape}, but the rows of x are shaped "
            f"{element}."
        )
    if frame.concave != shape.concave:
        kind = "concave" if frame.concave else "convex"
        raise ValueError(f"start is {kind}; pass concave={frame.concave}.")
    own = start.context_frame.size if start.context_frame else 0
    passed = given.context.nearest[0].size if given.context else 0
    if own != passed:
        raise ValueError(f"start takes a context of {own} numbers, but the samples have {passed}.")


def read_start(start: Model, samples: Samples, standard: Standard) -> tuple[Params, Change | None]:
    """The variables that `start` was trained in, and the way from them to standard coordinates.

    If the user's units are no part of those variables, they are scaled like the data.
    """
    frame, core = split_on_host(start)
    if samples.stated.strong_convexity and frame.stated and frame.stated.strong_convexity:
        # Training adds that term again.
        assert isinstance(core, Sum)
        core = start = dataclasses.replace(core, terms=core.terms[:-1])
    entries = frame.in_entries()._replace(origin=samples.origin)
    into = frame.map_from(entries)
    scale = 1 / (standard.y_scale or 1)
    constant = scale * samples.sign * (frame.offset - samples.offset)

    def transpose(slopes: Floats) -> Floats:
        return samples.slopes(into.transpose(slopes)) @ standard.decoder.T

    if isinstance(start, Params) and not isinstance(start.architecture, Direct):
        matrix = transpose(np.eye(start.element_shape[0])).T
        return start, Change(matrix, into.shift, scale, constant)
    core = trainable(core).precompose(AffineMap(transpose, into.shift, scale))
    core = core.add_affine(None, constant)
    if not isinstance(start, Params) and (smooth := Smooth.of(jax.device_get(core))):
        return Params(smooth[1], architecture=smooth[0]), None
    with jax.enable_x64(True):
        return jax.device_get(Params(Unconstrained.of(core))), None


def networks_of(start: Model) -> PartlyConvex:
    """Return the networks inside a partly convex model, with the maps that lead to them."""
    start = start.constrained() if isinstance(start, TemplateParams) else start
    core = start.core if isinstance(start, Functional) else start
    if isinstance(core, PartlyConvex):
        return in_float64(core)
    if type(core) is not Params:
        raise ValueError(
            "start combines several models, and the data cannot tell their shares apart. Pass one "
            "of them, or train `to_params(start)` in a loop of your own."
        )
    axes = np.eye(core.element_shape[0])
    factors = np.ones(core.architecture.context_size)
    arrays: Any = np.ones(1), np.ones(()), axes, axes, 0 * factors, factors, Limits(None, None)
    return PartlyConvex((in_float64(core),), *arrays)


def in_coordinates_of(start: Model, samples: Samples) -> tuple[Samples, Standard]:
    """Put the samples in the coordinates in which a partly convex `start` was trained."""
    frame = in_float64(start).frame
    core = networks_of(start)
    if frame.space != samples.space:
        raise ValueError(f"start is a function on {frame.space!r}; pass that as space.")
    origin = add(frame.origin, np.zeros(frame.element_shape)).reshape(samples.origin.shape)
    if frame.basis is not None:
        core = dataclasses.replace(core, encoder=frame.basis.T @ core.encoder)
    offset = float(add(frame.offset, 0.0))
    if samples.stated.homogeneous and (origin.any() or offset):
        raise ValueError("start is not centred on zero, as a homogeneous function must be.")
    samples = dataclasses.replace(
        samples,
        origin=origin,
        offset=offset,
        points=samples.space.to_coordinates(samples.x.minus(origin.ravel())),
        values=samples.sign * samples.y.minus(offset)[:, 0],
    )
    encoder: Any = core.encoder
    units = encoder, np.linalg.pinv(encoder), float(core.gain), core.origin.ravel(), core.factors
    return samples, Standard(samples.points, samples.values, None, *units).at(samples)


def drawn(architecture: Architecture, rng: np.random.Generator, dim: int, context: int) -> Params:
    is_function = callable(architecture) and not isinstance(architecture, Model)
    params = architecture(jax.random.key(rng.integers(2**31)), dim) if is_function else None
    if not isinstance(params, Params) or params.units is not None or params.element_shape != (dim,):
        raise ValueError(
            "architecture must be a function of a key and a dimension that returns raw parameters "
            "for that dimension, such as functools.partial(init, widths=(64, 64)). "
            "Pass existing parameters as start."
        )
    if params.architecture.context_size != context:
        raise ValueError(
            f"architecture takes a context of {params.architecture.context_size} numbers, but the "
            f"samples have {context}. Use functools.partial(init_smooth, context={context})."
        )
    if isinstance(params.architecture, Shaped):
        raise ValueError(
            "architecture sees scaled and rotated data, so its own monotone or lipschitz would "
            "mean nothing. Pass them to fit."
        )
    return params


def _growth(params: Params) -> Growth:
    architecture = params.architecture
    is_stiff = False
    while isinstance(architecture, Shaped | Contextual):
        is_stiff |= isinstance(architecture, Contextual) and bool(architecture.strong_convexity)
        architecture = architecture.inner
    if isinstance(architecture, Smooth):
        return Growth(is_stiff or architecture.strong_convexity is not None, architecture.power)
    core = jax.eval_shape(lambda p: p.convex_core, params)
    has_power = isinstance(core, Sum) and any(isinstance(term, Power) for term in core.terms)

    @jax.jit
    def is_unbounded(params: Params) -> Array:
        core = params.convex_core
        if isinstance(core, Sum):
            core = replace(core, terms=tuple(t for t in core.terms if not isinstance(t, Power)))
        return jnp.isinf(jnp.stack(core.slope_range())).any()

    return Growth(bool(is_unbounded(params)), has_power)


def checked(params: Params, shape: Shape) -> Params:
    if shape.bounds_slopes or shape.homogeneous:
        growth = _growth(params)
        if growth.quadratic or (growth.power and not shape.allows_powers):
            raise ValueError(
                "The network has a quadratic term or a power, whose slopes grow without bound."
            )
    return params
