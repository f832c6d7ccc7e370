"""From one kind of model to another that computes the same."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from cnfjax.models.affine_map import AffineMap
from cnfjax.models.architectures.base import Unconstrained
from cnfjax.models.base import Core, Model, require_model
from cnfjax.models.combination import Combination
from cnfjax.models.cores.cnf import CNF
from cnfjax.models.cores.composed import Composed, has_compositions, is_composed
from cnfjax.models.cores.integral import Integral
from cnfjax.models.cores.max_affine import MaxAffine
from cnfjax.models.cores.maximum import Maximum
from cnfjax.models.cores.sum import Sum
from cnfjax.models.frame import Frame
from cnfjax.models.functional import Functional
from cnfjax.models.lipschitz.bounds import quick_bound
from cnfjax.models.on_host import precision_of, split_on_host
from cnfjax.models.params import Params, Units, constrain
from cnfjax.models.ranges import Shared, replace
from cnfjax.models.template_params import TemplateParams
from cnfjax.spaces import Euclidean

# Flattening a model by this factor moves it no more than float32's rounding does.
_CLOSE = 1 + 1e-6


def to_cnf(model: Model) -> Model:
    """A maximum of planes as a CNF with the same values.

    Its one hidden layer has identity weights, which are not stored, gates of 1 and a single group.
    A `Functional` stays one, around that CNF.

    Examples:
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
            "Only a maximum of planes equals a CNF, and this model has other terms. "
            "`fit(strict=True)` trains a CNF."
        )
    return CNF.of_maximum(model.slopes, model.intercepts)


def to_params(model: Model) -> Params:
    """Raw parameters that compute the model's values, and from which training can go on.

    They take the model's own inputs. For a driver's model the leaves are of order one in any units,
    so the usual learning rates work. Training keeps the convexity, any subspace that the model is
    confined to, its domain, the maps of `compose`, and the shape that its driver was given, such
    as `monotone` and `lipschitz`.

    Examples:
        >>> from cnfjax import apply, reconstruct, to_params
        >>> params = to_params(reconstruct([-2, -1, 0, 1, 2], [4, 1, 0, 1, 4])[0])
        >>> round(float(apply(params, 2.0)), 4)
        4.0
    """
    require_model(model)
    if isinstance(model, Params):
        return model
    if model.context_frame is not None or model.frame.domain or has_compositions(model):
        return TemplateParams.of(_with_raw_parts(model), precision_of(model))
    frame, core = split_on_host(model)
    dtype = precision_of(model)

    def raw(core: Core) -> Unconstrained:
        return Unconstrained.of(jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), core))

    if not isinstance(model, Functional):
        return Params(raw(trainable(core)))
    if isinstance(core, MaxAffine) and frame.keeps_entries:
        centred = frame._replace(origin=_where_planes_meet(frame, trainable(core), dtype))
        frame, core = centred, core.precompose(frame.map_from(centred))
    core = trainable(core)
    stated = frame.stated
    if stated and stated.strong_convexity:
        assert isinstance(core, Sum)
        core = replace(core, terms=core.terms[:-1])
    is_tight = bool(stated and stated.lipschitz and quick_bound(core) > _CLOSE * stated.lipschitz)
    scales, gain = _natural_units(core)
    units = Units(
        frame.element_shape,
        tuple(frame.origin.ravel().tolist()),
        tuple(scales.tolist()),
        frame.offset,
        gain,
        frame.concave,
        None if isinstance(frame.space, Euclidean) else frame.space,
        frame.columns,
        None if frame.basis is None else frame.basis.tobytes(),
        frame.outgrows,
        stated,
        is_tight,
    )
    return Params(raw(core.precompose(AffineMap(lambda p: p * scales, scale=1 / gain))), units)


def _with_raw_parts(model: Model) -> Model:
    """Give raw parameters to the parts of a model that are neither a map nor a domain."""
    if isinstance(model, Params):
        return model
    if model.context_frame is None:
        frame, core = split_on_host(model)
        if has_compositions(core) and frame.stated and frame.stated.strong_convexity:
            assert isinstance(core, Sum)
            terms = *map(_with_raw_copies, core.terms[:-1]), core.terms[-1]
            return Functional.of(frame, replace(core, terms=terms))
        if has_compositions(core):
            return Functional.of(frame, _with_raw_copies(core))
        params = to_params(
            Functional.of(frame._replace(domain=None), core) if frame.domain else model
        )
        return params if frame.domain is None else Functional(params, domain=frame.domain)
    if isinstance(model, Combination):
        return replace(model, operands=tuple(map(_with_raw_parts, model.operands)))
    if isinstance(model, Functional):
        return replace(model, core=_with_raw_parts(model.core))
    return model


def _with_raw_copies(core: Core) -> Core:
    """Return a sum or a maximum in which each part is a composition of raw parameters."""
    if not has_compositions(core):
        zeros = np.zeros((1, *core.element_shape))
        whole = Shared(Functional(core, origin=zeros[0]))
        core = Composed(whole, np.eye(zeros.size)[None], zeros, np.ones(1))
    if isinstance(core, Integral):
        return replace(core, density=_with_raw_copies(core.density))
    if isinstance(core, Sum):
        return replace(core, terms=tuple(map(_with_raw_copies, core.terms)))
    if isinstance(core, Maximum):
        return replace(core, members=tuple(map(_with_raw_copies, core.members)))
    assert isinstance(core, Composed)
    raw = _with_raw_parts(core.shared.model)
    old, new = (split_on_host(model)[0] for model in (core.shared.model, raw))
    moved = old.to_core((old.origin - new.origin).reshape(1, -1))
    return replace(core, shared=Shared(raw), intercepts=core.intercepts + moved)


def trainable(core: Core) -> Core:
    """A core on the host, with finite arrays of its own. A maximum of planes becomes a CNF."""
    core = jax.tree.map(
        lambda n: trainable(n.unfolded()) if is_composed(n) else n, core, is_leaf=is_composed
    )

    def as_network(planes: MaxAffine) -> CNF:
        is_on = planes.intercepts != -np.inf
        return CNF.of_maximum(planes.slopes[is_on], planes.intercepts[is_on])

    def is_planes(node: object) -> bool:
        return isinstance(node, MaxAffine)

    return jax.tree.map(lambda n: as_network(n) if is_planes(n) else n, core, is_leaf=is_planes)


def _where_planes_meet(frame: Frame, core: Core, dtype: np.dtype) -> np.ndarray:
    """The origin, with its zeros moved to where the planes come nearest to one another."""
    slopes, intercepts = core.planes()
    is_free = frame.origin.ravel() == 0
    slopes = (slopes - slopes.mean(0)) * is_free
    sizes = np.abs(slopes).max(0) + 1e-300
    shift = np.linalg.lstsq(slopes / sizes, intercepts.mean() - intercepts, 1e-4)[0] / sizes
    return frame.origin + (shift.astype(dtype) * is_free).reshape(frame.element_shape)


def _natural_units(core: Core) -> tuple[np.ndarray, float]:
    """Units of the columns and the values in which the planes are of order one.

    They are powers of two, so that changing to them rounds nothing.
    """
    slopes, intercepts = map(np.asarray, core.planes())
    gain = np.sqrt(np.square(intercepts).mean()) or 1.0
    steepness = np.sqrt(np.square(slopes).mean(0) * slopes.shape[1])
    steepness[steepness == 0] = steepness.max() or gain
    # A column that training all but ignored must not vanish from the range of float32.
    exponents = np.log2(np.append(gain / steepness, gain)).round().clip(-60, 60)
    return 2 ** exponents[:-1], float(2 ** exponents[-1])
