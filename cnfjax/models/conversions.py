"""From one kind of model to another that computes the same."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from cnfjax.models.base import Change, Core, Model, require_model
from cnfjax.models.cores.cnf import CNF
from cnfjax.models.cores.max_affine import MaxAffine
from cnfjax.models.functional import Functional
from cnfjax.models.on_host import Parts, unwrap
from cnfjax.models.params import Params, Units, constrain, unconstrain
from cnfjax.spaces import Euclidean


def to_cnf(model: Model) -> Model:
    """Theorem 3.3: a maximum of planes as a CNF with the same values.

    Its one hidden layer has identity weights, which are not stored, gates of 1 and a single group.
    A `Functional` stays one, around that CNF.

    Example:
        >>> from cnfjax import MaxAffine, to_cnf
        >>> float(to_cnf(MaxAffine([-1.0, 1.0], [0.0, 0.0]))(-2.0))
        2.0
    """
    require_model(model)
    model = constrain(model)
    if isinstance(model, Functional):
        return dataclasses.replace(model, core=to_cnf(model.core))
    if isinstance(model, CNF):
        return model
    if not isinstance(model, MaxAffine):
        raise ValueError(
            "Only a maximum of planes equals a CNF, and this model has smooth terms. "
            "`fit(strict=True)` trains a CNF."
        )
    return CNF._of_maximum(
        model.slopes, model.intercepts, jnp.result_type(model.slopes.dtype, float)
    )


def to_params(model: Model) -> Params:
    """Raw parameters that compute the model's values, and from which training can go on.

    They take the model's own inputs. For a driver's model the leaves are of order one in any units,
    so the usual learning rates work. Training keeps the convexity, but no bound on the slopes.

    Example:
        >>> from cnfjax import apply, reconstruct, to_params
        >>> params = to_params(reconstruct([-2, -1, 0, 1, 2], [4, 1, 0, 1, 4])[0])
        >>> round(float(apply(params, 2.0)), 4)
        4.0
    """
    require_model(model)
    if isinstance(model, Params):
        return model
    parts = unwrap(model)
    if isinstance(model, Functional) and isinstance(parts.core, MaxAffine):
        parts = _around_its_planes(parts)
    core = jax.tree.map(lambda leaf: jnp.asarray(leaf, parts.dtype), parts.trainable().core)
    if not isinstance(model, Functional):
        if isinstance(core, CNF) and core.basis is None:
            core = dataclasses.replace(core, slopes=core.slopes.reshape(-1, *model.element_shape))
        return unconstrain(core)
    scales, gain = natural_units(core)
    factors = jnp.asarray(scales[None] / gain, core._planes()[0].dtype)
    units = Units(
        model.element_shape,
        tuple(parts.origin.tolist()),
        tuple(scales.tolist()),
        parts.offset,
        gain,
        parts.concave,
        model._space,
        model._columns,
    )
    standard = unconstrain(core._changed(Change(lambda slopes: slopes * factors, 1 / gain)))
    return Params(standard.unconstrained, units)


def _around_its_planes(parts: Parts) -> Parts:
    """Move an origin of zero to where the planes come nearest to meeting, which suits training."""
    if parts.basis is not None or parts.origin.all() or not isinstance(parts.space, Euclidean):
        return parts
    slopes, intercepts = map(np.asarray, (parts.core.slopes, parts.core.intercepts))  # type: ignore[attr-defined]
    slopes = (slopes - slopes.mean(0)) * (parts.origin == 0)
    sizes = np.abs(slopes).max(0) + 1e-300
    shift = np.linalg.lstsq(slopes / sizes, intercepts.mean() - intercepts, 1e-4)[0] / sizes
    shift = shift.astype(parts.dtype).astype(float) * (parts.origin == 0)
    return parts.changed(lambda p: p, shift=shift)._replace(origin=parts.origin + shift)


def natural_units(core: Core) -> tuple[np.ndarray, float]:
    """Units of the columns and the values in which the planes are of order one.

    They are powers of two, so that changing to them rounds nothing.
    """
    slopes, intercepts = (np.asarray(array, np.float64) for array in core._planes())
    gain = np.sqrt(np.square(intercepts).mean()) or 1.0
    steepness = np.sqrt(np.square(slopes).mean(0) * slopes.shape[1])
    steepness[steepness == 0] = steepness.max() or gain
    # A column that training all but ignored must not vanish from the range of float32.
    exponents = np.log2(np.append(gain / steepness, gain)).round().clip(-60, 60)
    return 2 ** exponents[:-1], float(2 ** exponents[-1])
