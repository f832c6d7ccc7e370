"""The algebra of models without a context: their cores are moved into one frame, and joined."""

import functools
import numbers
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from cnfjax.models.affine_map import AffineMap
from cnfjax.models.base import Core, Model, split
from cnfjax.models.cores.composed import gathered, has_compositions
from cnfjax.models.cores.max_affine import MaxAffine
from cnfjax.models.cores.maximum import Maximum
from cnfjax.models.cores.quadratic import Quadratic
from cnfjax.models.cores.sum import Sum, join_planes, merged
from cnfjax.models.domain import intersection
from cnfjax.models.frame import Frame, add
from cnfjax.models.functional import Functional
from cnfjax.models.inputs import read_element
from cnfjax.models.ranges import Shared, replace
from cnfjax.notices import brief
from cnfjax.numerics import in_one_precision, namespace
from cnfjax.precision import in_float64, is_on_host, run_in_float64
from cnfjax.spaces import Euclidean

Part = tuple[Frame, Core]


def anchor(model: Model, at: ArrayLike) -> Model:
    model, point = in_one_precision((model, read_element("at", at, model.frame)))
    frame, core = split(model)
    if is_on_host((model, point)) and np.isinf(model(point)):
        raise ValueError("at is outside the model's domain, where it has no tangent plane.")
    centred = frame._replace(origin=point, offset=None, stated=None)
    core = core.precompose(frame.map_from(centred))
    zero = np.zeros((1, *core.element_shape), point.dtype)
    is_numpy = is_on_host(core)
    value, slope = run_in_float64(_tangent, core, zero) if is_numpy else _tangent(core, zero)
    return _joined(centred, core.add_affine(-slope[0], -value))


@jax.jit
def _tangent(core: Core, x: Array) -> tuple[Array, Array]:
    return jax.value_and_grad(lambda x: core.evaluate(x)[0])(x)


def plus(model: Model, other: Any) -> Model:
    if not isinstance(other, Model):
        model, (constant,) = with_numbers(model, [other])
        frame, core = split(model)
        return _joined(frame._replace(offset=add(frame.offset, constant)), core)
    parts = [split(term) for term in _around_shared(in_one_precision, [model, other])]
    curved = [(frame, core) for frame, core in parts if not _is_affine(core)]
    curvatures = {frame.concave for frame, _ in curved}
    if len(curvatures) > 1:
        raise ValueError(
            "The sum of a convex model and a concave one, like the difference of two convex ones, "
            "is neither. Evaluate them apart, as in `f(x) - g(x)`."
        )
    frame, cores = _in_one_frame(parts, any(curvatures), voters=curved or parts)
    frame = frame._replace(offset=add(*(own.offset for own, _ in parts)))
    first, second = sorted(cores, key=_is_affine)
    if not _is_affine(second):
        total = Sum.of(cores)
        return _joined(frame, merged(replace(total, terms=gathered(total.terms))))
    slope, intercept = (array[0] for array in second.planes())
    if frame.origin is None:
        return _joined(frame, first.add_affine(slope, intercept))
    # At a distant origin the plane's value is large, and would swamp the core's own intercepts.
    frame = frame._replace(offset=add(frame.offset, frame.sign * intercept))
    return _joined(frame, first.add_affine(slope))


def times(model: Model, factor: Any) -> Model:
    if isinstance(factor, Model):
        raise ValueError("The product of two models need not be convex or concave.")
    model, (number,) = with_numbers(model, [factor])
    frame, core = split(model)
    if not isinstance(factor, jax.core.Tracer):
        scale = abs(number)
        frame = frame._replace(concave=frame.concave != bool(np.less(factor, 0)))
    elif _is_affine(core):
        scale = number
    else:
        # The curvature is static, so it cannot follow a traced sign. As a factor, the NaN reaches
        # the derivatives too.
        scale = number * jnp.where(number < 0, jnp.nan, 1).astype(number.dtype)
    offset = None if frame.offset is None else number * frame.offset
    is_known = not isinstance(factor, jax.core.Tracer) and factor != 0
    stated = frame.stated.times(abs(float(factor))) if frame.stated and is_known else None
    return _joined(
        frame._replace(offset=offset, stated=stated), core.precompose(AffineMap(scale=scale))
    )


def extremum(terms: tuple[Any, ...], concave: bool) -> Model:
    name, shape, other = (
        ("minimum", "concave", "maximum") if concave else ("maximum", "convex", "minimum")
    )
    models, limits = with_numbers(
        [term for term in terms if isinstance(term, Model)],
        [term for term in terms if not isinstance(term, Model)],
    )
    if not models:
        raise ValueError(f"{name} needs at least one model.")
    parts = list(map(split, models))
    if any(frame.concave != concave and not _is_affine(core) for frame, core in parts):
        raise ValueError(f"{name} takes {shape} models and numbers. For the others, use `{other}`.")
    frame, cores = _in_one_frame(parts, concave, voters=parts)
    offsets = [own.offset for own, _ in parts]
    frame = frame._replace(offset=_common_offset(offsets, limits, frame.sign))

    def above_offset(level: Any) -> Any:
        return frame.sign * (add(level, 0.0) - add(frame.offset, 0.0))

    cores = [c.add_affine(None, above_offset(o)) for c, o in zip(cores, offsets, strict=True)]
    for limit in limits:
        flat = namespace(limit).zeros((1, *cores[0].element_shape), limit.dtype)
        cores.append(MaxAffine(flat, above_offset(limit)[None]))

    members = [m for core in cores for m in (core.members if isinstance(core, Maximum) else [core])]
    tables = [member.planes() for member in members if isinstance(member, MaxAffine)]
    members = [member for member in members if not isinstance(member, MaxAffine)]
    if tables:
        members.append(MaxAffine(*join_planes(tables)))
    return _joined(frame, Maximum(tuple(members)) if len(members) > 1 else members[0])


def _common_offset(offsets: list[Any], limits: list[Any], sign: int) -> Any:
    """Choose the offset of a maximum, so that no part is rounded more coarsely than it was."""
    if any(offset is None for offset in offsets):
        return None
    xp = namespace(*offsets, *limits)
    offset = _nearest_zero(xp.stack(offsets), True)
    if not limits:
        return offset
    # From an offset of zero or of the limit itself, the limit comes back exactly in any precision.
    limit = sign * (sign * xp.stack(limits)).max()
    return xp.where(abs(limit - offset) < abs(offset), limit, 0)


def with_numbers(models: Any, given: list[Any]) -> tuple[Any, list[Any]]:
    """Put models and scalars in one precision. Of JAX's types, the models alone choose."""
    for number in given:
        is_real = isinstance(number, numbers.Real) or (
            isinstance(number, Array | np.ndarray | np.generic) and number.dtype.kind in "fiub"
        )
        is_traced = isinstance(number, jax.core.Tracer)
        if not is_real or np.ndim(number) or not (is_traced or np.isfinite(float(number))):
            raise ValueError(
                f"A model combines with models and finite numbers, not with {brief(number)}."
            )
    floats = [number if isinstance(number, Array) else float(number) for number in given]
    if is_on_host((models, floats)):
        return _around_shared(in_float64, (models, floats))
    models = _around_shared(lambda tree: in_one_precision(jax.tree.map(jnp.asarray, tree)), models)
    dtype = jnp.result_type(*jax.tree.leaves(models), float)
    return models, [jnp.asarray(number, dtype) for number in floats]


def _around_shared(convert: Callable[[Any], Any], tree: Any) -> Any:
    """Convert all arrays but those of composed models, which `gathered` knows by their identity."""

    def is_shared(node: Any) -> bool:
        return isinstance(node, Shared)

    shared, others = eqx.partition(tree, is_shared, is_leaf=is_shared)
    return eqx.combine(shared, convert(others), is_leaf=is_shared)


def _is_affine(core: Core) -> bool:
    return isinstance(core, MaxAffine) and len(core.slopes) == 1


def _in_one_frame(parts: list[Part], concave: bool, voters: list[Part]) -> tuple[Frame, list[Core]]:
    """Find a frame for all, and each one's core in it without its offset. Planes can turn over."""
    common = functools.reduce(_common_frame, [frame for frame, _ in parts])
    common = common._replace(concave=concave, origin=_common_origin(voters, common), stated=None)
    domains = (frame.domain_in_order(common.columns) for frame, _ in parts)
    common = common._replace(domain=functools.reduce(intersection, domains))
    cores = [
        core.precompose(frame.map_from(common)._replace(scale=float(frame.sign * common.sign)))
        for frame, core in parts
    ]
    return common, cores


def _common_frame(a: Frame, b: Frame) -> Frame:
    if a.element_shape != b.element_shape:
        raise ValueError(
            f"The models take elements shaped {a.element_shape} and {b.element_shape}; they must "
            "match."
        )
    if a.columns and b.columns and sorted(a.columns) != sorted(b.columns):
        raise ValueError(f"The models take the columns {brief(a.columns)} and {brief(b.columns)}.")
    space = a.space
    if a.space != b.space:
        if not (isinstance(a.space, Euclidean) or isinstance(b.space, Euclidean)):
            raise ValueError(
                f"The models are on different spaces, {a.space!r} and {b.space!r}. See `regrid`."
            )
        plain, space = (a.space, b.space) if isinstance(a.space, Euclidean) else (b.space, a.space)
        # A singular space cannot hold slopes along its elements of length zero.
        space = plain if space.is_singular else space
    a = a._replace(outgrows=tuple(sorted({*a.outgrows, *b.outgrows})))
    if a.columns and b.columns and a.columns != b.columns:
        return a.in_entries()
    basis = a.basis if a.basis is b.basis and a.space == b.space else None
    return a._replace(space=space, basis=basis, columns=a.columns or b.columns)


def _common_origin(parts: list[Part], common: Frame) -> Any:
    """Choose, entry by entry, an origin that costs no part its digits.

    A part that is moved by `m` is rounded at the size of `slope * m`. Moved toward zero, that is no
    worse than the rounding of its own inputs. A part has no say if its intercepts are that large
    already, as they are if it ignores the entry.
    """
    origins = [frame.origin_in_order(common.columns) for frame, _ in parts]
    if all(origin is origins[0] for origin in origins):
        return origins[0]
    xp = namespace(*jax.tree.leaves((origins, [core for _, core in parts])))
    zeros = xp.zeros_like(next(origin for origin in origins if origin is not None))
    table = xp.stack([(zeros if origin is None else origin).ravel() for origin in origins])
    reach = xp.ptp(table, axis=0)

    def has_say(frame: Frame, core: Core) -> Array:
        slopes, intercepts = core.planes()
        # A shift often comes through `vmap`, and must not give each problem its own origin.
        is_shifted = has_compositions(core) or isinstance(core, Quadratic)
        sizes = 0 if is_shifted else abs(intercepts)[:, None]
        partials = frame.map_from(common.in_entries()).transpose(slopes)
        return (abs(partials) * reach[None] > 2 * sizes).any(0)

    votes = xp.stack([has_say(*part) for part in parts])
    return _nearest_zero(table, votes | ~votes.any(0, keepdims=True)).reshape(zeros.shape)


def _nearest_zero(table: Array, counts: Any) -> Array:
    """Return the number nearest zero in the range of those that count, along the first axis."""
    xp = namespace(table)
    low = xp.where(counts, table, xp.inf).min(0)
    high = xp.where(counts, table, -xp.inf).max(0)
    return xp.minimum(xp.maximum(low, 0), high)


def _joined(frame: Frame, core: Core) -> Model:
    """Undo `split`. Planes with no frame to speak of stay a plain `MaxAffine`."""
    is_bare = frame.origin is None and frame.offset is None and frame.keeps_entries
    is_bare &= not (frame.concave or frame.columns or frame.domain)
    if is_bare and isinstance(core, MaxAffine):
        return replace(core, slopes=core.slopes.reshape(-1, *frame.element_shape))
    if frame.origin is None:
        # It is the origin that gives a `Functional` its shape.
        dtype = core.planes()[0].dtype
        frame = frame._replace(origin=np.zeros(frame.element_shape, dtype))
    return _around_shared(in_one_precision, Functional.of(frame, core))
