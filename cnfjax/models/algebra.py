"""Sums, multiples, maxima and minima of models, which are models again."""

import functools
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from cnfjax.arguments import brief
from cnfjax.models.affine_map import AffineMap
from cnfjax.models.base import Model, in_one_precision, require_model, split
from cnfjax.models.constraints import replace
from cnfjax.models.core import Core
from cnfjax.models.cores.max_affine import MaxAffine
from cnfjax.models.cores.maximum import Maximum
from cnfjax.models.cores.sum import Sum, join_planes
from cnfjax.models.frame import Frame, add
from cnfjax.models.functional import Functional
from cnfjax.models.inputs import read_element
from cnfjax.numerics import namespace
from cnfjax.spaces import Euclidean


def maximum(*terms: Model | ArrayLike) -> Model:
    """The pointwise maximum of convex models and numbers.

    If every model is a maximum of planes, so is the result. It is never below any of the numbers.

    Examples:
        >>> from cnfjax import MaxAffine, maximum
        >>> call = maximum(MaxAffine([1.0], [-100.0]), 0)
        >>> call([90.0, 130.0]).tolist()
        [0.0, 30.0]
    """
    return _extremum(terms, concave=False)


def minimum(*terms: Model | ArrayLike) -> Model:
    """The pointwise minimum of concave models and numbers, as `maximum` is of convex ones.

    Examples:
        >>> from cnfjax import MaxAffine, minimum
        >>> minimum(MaxAffine([2.0], [0.0]), 5)([1.0, 9.0]).tolist()
        [2.0, 5.0]
    """
    return _extremum(terms, concave=True)


def anchor(model: Model, at: ArrayLike = 0.0) -> Model:
    """The model less its tangent plane at a point, so that its minimum is 0, at that point.

    A concave model has its maximum there. At a kink, the plane is that of `jax.grad(model)`.

    Args:
        model: Any model or raw parameters.
        at: Shaped like an input, or one number for every entry.

    Examples:
        >>> from cnfjax import MaxAffine, anchor
        >>> anchor(MaxAffine([1.0, 3.0], [5.0, 3.0]), at=2.0)([0.0, 2.0, 4.0]).tolist()
        [2.0, 0.0, 0.0]
    """
    require_model(model)
    model, point = in_one_precision((model, read_element("at", at, model.frame)))
    frame, core = split(model)
    centred = frame._replace(origin=point, offset=None)
    core = core.precompose(frame.map_from(centred))
    zero = jnp.zeros((1, *core.element_shape), point.dtype)
    value, slope = jax.jit(jax.value_and_grad(_value, 1))(core, zero)
    return _joined(centred, core.add_affine(-slope[0], -value))


def _value(core: Core, x: Array) -> Array:
    return core.evaluate(x)[0]


def plus(model: Model, other: Any) -> Model:
    if not isinstance(other, Model):
        model, (constant,) = _with_numbers(model, [other])
        frame, core = split(model)
        return _joined(frame._replace(offset=add(frame.offset, constant)), core)
    models = in_one_precision([model, other])
    curvatures = {m.frame.concave for m in models if not _is_affine(m.convex_core)}
    if len(curvatures) > 1:
        raise ValueError(
            "The sum of a convex model and a concave one, like the difference of two convex ones, "
            "is neither. Evaluate them apart, as in `f(x) - g(x)`."
        )
    frame, cores = _in_one_frame(models, concave=any(curvatures))
    frame = frame._replace(offset=add(*(m.frame.offset for m in models)))
    first, second = sorted(cores, key=_is_affine)
    if _is_affine(second):
        return _joined(frame, first.add_affine(*(array[0] for array in second.planes())))
    return _joined(frame, Sum.of(cores))


def times(model: Model, factor: Any) -> Model:
    """The sign of a traced factor cannot be known, so a negative one gives NaN."""
    if isinstance(factor, Model):
        raise ValueError("The product of two models need not be convex or concave.")
    model, (number,) = _with_numbers(model, [factor])
    frame, core = split(model)
    if isinstance(factor, jax.core.Tracer):
        scale = number = jnp.where(number < 0, jnp.nan, number)
    else:
        scale = abs(number)
        frame = frame._replace(concave=frame.concave != bool(np.less(factor, 0)))
    offset = None if frame.offset is None else number * frame.offset
    return _joined(frame._replace(offset=offset), core.precompose(AffineMap(scale=scale)))


def _extremum(terms: tuple[Any, ...], concave: bool) -> Model:
    name, shape, other = (
        ("minimum", "concave", "maximum") if concave else ("maximum", "convex", "minimum")
    )
    models, limits = _with_numbers(
        [term for term in terms if isinstance(term, Model)],
        [term for term in terms if not isinstance(term, Model)],
    )
    if not models:
        raise ValueError(f"{name} needs at least one model.")
    if any(m.frame.concave != concave and not _is_affine(m.convex_core) for m in models):
        raise ValueError(f"{name} takes {shape} models and numbers. For the others, use `{other}`.")
    leaves = jax.tree.leaves((models, limits))
    is_concrete = not any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)
    if is_on_host := is_concrete and all(model.convex_core.is_one_table for model in models):
        # Cuts are added a few at a time, and JAX would compile for each new number of them.
        models, limits = jax.tree.map(np.asarray, (models, limits))
    frame, cores = _in_one_frame(models, concave)

    def above_offset(level: Any) -> Any:
        return frame.sign * (add(level, 0.0) - add(frame.offset, 0.0))

    offsets = (model.frame.offset for model in models)
    cores = [c.add_affine(None, above_offset(o)) for c, o in zip(cores, offsets, strict=True)]
    for limit in limits:
        level = above_offset(limit)
        # Adding the offset back must not round to the wrong side of the number.
        is_short = frame.sign * (frame.from_core(level) - limit) < 0
        level += namespace(level).where(is_short, jnp.finfo(level.dtype).eps * abs(level), 0)
        flat: Any = np.zeros((1, *cores[0].element_shape), level.dtype)
        cores.append(MaxAffine(flat, level[None]))

    members = [m for core in cores for m in (core.members if isinstance(core, Maximum) else [core])]
    tables = [member for member in members if isinstance(member, MaxAffine)]
    if planes := [table.planes() for table in (jax.device_get(tables) if is_on_host else tables)]:
        others = [member for member in members if not isinstance(member, MaxAffine)]
        members = [*others, MaxAffine(*jax.device_put(join_planes(planes)))]
    return _joined(frame, Maximum(tuple(members)) if len(members) > 1 else members[0])


def _with_numbers(models: Any, given: list[Any]) -> tuple[Any, list[Array]]:
    """Models and scalars in one precision, which only the models decide."""
    for number in given:
        is_real = isinstance(number, numbers.Real) or (
            isinstance(number, Array | np.ndarray | np.generic) and number.dtype.kind in "fiub"
        )
        is_traced = isinstance(number, jax.core.Tracer)
        if not is_real or np.ndim(number) or not (is_traced or np.isfinite(float(number))):
            raise ValueError(
                f"A model combines with models and finite numbers, not with {brief(number)}."
            )
    models = in_one_precision(models)
    dtype = jnp.result_type(*jax.tree.leaves(models), float)
    floats = (n if isinstance(n, Array) else float(n) for n in given)
    return models, [jnp.asarray(number, dtype) for number in floats]


def _is_affine(core: Core) -> bool:
    return isinstance(core, MaxAffine) and len(core.slopes) == 1


def _in_one_frame(models: list[Model], concave: bool) -> tuple[Frame, list[Core]]:
    """A frame for all, and each one's core in it, without its offset. Affine ones can turn over."""
    frames = [model.frame for model in models]
    common = functools.reduce(_common_frame, frames)._replace(concave=concave)
    changes = (f.map_from(common)._replace(scale=float(f.sign * common.sign)) for f in frames)
    return common, [m.convex_core.precompose(c) for m, c in zip(models, changes, strict=True)]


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
    if a.columns and b.columns and a.columns != b.columns:
        return a._replace(space=Euclidean(a.element_shape), basis=None)
    basis = a.basis if a.basis is b.basis and a.space == b.space else None
    origin = b.origin if a.origin is None else a.origin
    return a._replace(space=space, basis=basis, origin=origin, columns=a.columns or b.columns)


def _joined(frame: Frame, core: Core) -> Model:
    """Undoes `split`. Planes with no frame to speak of stay a plain `MaxAffine`."""
    is_bare = frame.origin is None and frame.offset is None and frame.keeps_entries
    if is_bare and isinstance(core, MaxAffine) and not (frame.concave or frame.columns):
        return replace(core, slopes=core.slopes.reshape(-1, *frame.element_shape))
    if frame.origin is None:
        # It is the origin that gives a `Functional` its shape.
        dtype = jax.tree.leaves(core)[0].dtype
        frame = frame._replace(origin=jnp.zeros(frame.element_shape, dtype))
    return jax.tree.map(jnp.asarray, Functional.of(frame, core))
