"""A model's values: in NumPy and float64 if no JAX array takes part, and otherwise in JAX."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from cnfjax.arrays import Floats
from cnfjax.kernel import Implementation, max_affine, search_named, sharded
from cnfjax.kernel.host import HostKernel, max_at_one_row
from cnfjax.models import inputs
from cnfjax.models.base import Model, Operators, require_model
from cnfjax.models.frame import Frame
from cnfjax.models.on_host import remembered_split, split_on_host
from cnfjax.models.ranges import admissible
from cnfjax.numerics import frozen, in_batches, in_one_precision, namespace
from cnfjax.precision import in_float64, is_on_host, relative_rounding, run_in_float64, unseen
from cnfjax.spaces.base import batch_shape


def apply(
    model: Model,
    x: ArrayLike,
    *,
    context: ArrayLike | None = None,
    implementation: Implementation = "auto",
    mesh: Mesh | None = None,
) -> Any:
    """Evaluate a model or raw parameters; `model(x)` is the same.

    Args:
        model: Any model, or what `init` or `to_params` returned.
        x: Shaped `(..., *model.element_shape)`. A data frame is read by the names of its columns,
            if the model has them.
        context: For a partly convex model: one context, or one for each element.
        implementation: For a maximum of planes; see `max_affine`.
        mesh: Devices to share the work. A maximum of planes is split as in `max_affine`; any other
            model is copied to each device, and the rows are split.

    Returns:
        One value for each element, shaped `(...)`. They are NumPy's, in float64, unless the model
        or an argument holds a JAX array.

    Examples:
        >>> from cnfjax import MaxAffine, apply
        >>> apply(MaxAffine([-1.0, 2.0], [0.0, 0.0]), [-3.0, 3.0]).tolist()
        [3.0, 6.0]
    """
    require_model(model)
    search_named(implementation)
    is_plain = context is None and mesh is None and implementation == "auto"
    if is_plain and (value := _at_one_element(model, x)) is not None:
        return value
    # Nested frames add their origins, which float32 would round.
    frame = (in_float64(model) if is_on_host(model) else model).frame
    points = inputs.gather("x", x, frame.columns)
    values = _evaluate(model, frame, points, context, implementation, mesh)
    return values if frame.domain is None else _on_domain(values, frame, points)


def _at_one_element(model: Model, x: Any) -> Any:
    """The short way for a loop that asks one point at a time; `None` if it does not apply."""
    if type(x) not in (np.ndarray, np.float64, float):
        return None
    x = np.asarray(x)
    split = x.dtype == float and x.shape == model.element_shape and remembered_split(model)
    if not split:
        return None
    frame, core = split
    with np.errstate(all="ignore"):
        row = frame.to_core((x - frame.origin).reshape(1, -1))
        value = frame.from_core(core.evaluate(row, max_at_one_row)[0])
    return value if frame.domain is None else _on_domain(value, frame, x)


def _on_domain(values: Any, frame: Frame, points: Any) -> Any:
    """Put an infinity at each point outside the domain. NaN in the domain gives NaN."""
    assert frame.domain is not None
    xp = namespace(values)
    batch = points.shape[: points.ndim - len(frame.element_shape)]
    epsilon = max(relative_rounding(np.zeros(0, array.dtype)) for array in (points, values))
    flat = xp.asarray(inputs.read_points("x", points)).reshape(-1, frame.size)
    with np.errstate(invalid="ignore"):
        excess = frame.domain.excess(frozen(flat), epsilon)
    excess = xp.broadcast_to(frozen(excess).reshape(batch), values.shape)
    beyond = xp.where(excess > 0, frame.sign * np.inf, np.nan).astype(values.dtype)
    return xp.where(excess <= 0, values, beyond)[()]


def _evaluate(
    model: Model,
    frame: Frame,
    points: Any,
    context: Any,
    implementation: Implementation,
    mesh: Mesh | None,
) -> Any:
    """Choose where to work."""
    batch = batch_shape("x", points.shape, frame.element_shape, "the model takes")
    contexts = None if context is None else inputs.gather_context(model.context_frame, context)
    mesh = sharded.read_mesh(mesh, [a for a in jax.tree.leaves((model, points)) if _is_jax(a)])

    if is_on_host((model, points, contexts)):
        steps = inputs.difference("x", points, frame.origin).reshape(*batch, frame.size)
        if contexts is not None:
            contexts = inputs.context_steps(model.context_frame, contexts, on_host=True)
            steps, contexts = _broadcast(steps, contexts)
            batch = steps.shape[:-1]
            contexts = contexts.reshape(-1, contexts.shape[-1])
        kernel = HostKernel(implementation, mesh=mesh)
        values = values_on_host(model, steps.reshape(-1, frame.size), contexts, kernel)
        return values.reshape(batch)[()]

    frame = model.frame
    inputs.check_types(frame, points)
    centre = frame.origin if inputs.needs_rounding(points) else None
    points = inputs.rounded("x", points, centre)
    if centre is None and frame.origin is not None:
        # Zeros, and not None, so that one compiled program serves every kind of input.
        centre = np.zeros(frame.origin.shape, frame.origin.dtype)
    if contexts is None:
        return _values(model, points, centre, implementation, mesh)
    contexts = inputs.context_steps(model.context_frame, contexts, on_host=False)
    return _values_in_context(model, points, centre, contexts, mesh)


def values_at(
    model: Model,
    kernel: HostKernel,
    x: Floats,
    remainders: Floats | float = 0.0,
    contexts: Floats | None = None,
) -> Floats:
    """Evaluate in float64 at the rows `x + remainders`, which have been read and checked.

    A domain in the model's frame is left out.
    """
    steps = x.reshape(len(x), -1)
    origin = model.frame.origin
    if origin is not None:
        steps = steps - np.asarray(origin, float).ravel() + remainders
    if contexts is not None:
        flat = contexts.reshape(len(x), -1)
        contexts = inputs.context_steps(model.context_frame, flat, on_host=True)
    return values_on_host(model, steps, contexts, kernel)


def values_on_host(
    model: Model, steps: Floats, contexts: Floats | None, kernel: HostKernel
) -> Floats:
    """Evaluate in float64, at flat rows of `x` and of the context, each less its origin."""
    if contexts is None:
        frame, core = split_on_host(model)
        if core.is_one_table or kernel.suits_numpy(len(steps), core.width):
            with np.errstate(all="ignore"):  # as in JAX, NaN and infinity are values
                return frame.from_core(core.evaluate(frame.to_core(steps), kernel.max_affine))
    model = unseen(in_float64(model))

    def at_rows(rows: np.ndarray, model: Model) -> Array:
        x = steps[rows].reshape(len(rows), *model.element_shape)
        if contexts is None:
            return _values(model, x, model.frame.origin, kernel.implementation, kernel.mesh)
        return _values_in_context(model, x, model.frame.origin, contexts[rows], kernel.mesh)

    if len(steps) == 0:
        return np.empty(0)
    return kernel.in_parts(at_rows, model, np.arange(len(steps)), "evaluating")


def _is_jax(leaf: Any) -> bool:
    return isinstance(leaf, Array)


@eqx.filter_jit
def _values(
    model: Model,
    x: Array,
    centre: Array | None,
    implementation: Implementation,
    mesh: Mesh | None,
) -> Array:
    """Evaluate the model at `x + centre`."""
    model, x, centre = in_one_precision((model, x, centre))
    batch_axes = x.ndim - len(model.element_shape)

    def at_rows(x: Array, shared: tuple[Model, Array | None], mesh: Mesh | None = None) -> Array:
        model, centre = shared
        frame = model.frame
        steps = _from_origin(x.reshape(-1, frame.size), frame.origin, centre)
        search = functools.partial(max_affine, implementation=implementation, mesh=mesh)
        values = model.convex_core.evaluate(frame.to_core(steps), search)
        return frame.from_core(values).reshape(x.shape[: x.ndim - len(frame.element_shape)])

    if mesh is None:
        return sharded.on_explicit_rows(at_rows, x, (model, centre), batch_axes)
    if model.convex_core.is_one_table:
        return at_rows(x, (model, centre), mesh)
    return sharded.map_rows(at_rows, mesh, x, (model, centre), batch_axes)


@eqx.filter_jit
def _values_in_context(
    model: Model, x: Array, centre: Array | None, contexts: Array, mesh: Mesh | None
) -> Array:
    """Evaluate the model at `x + centre`. The batch axes of `x` and of the contexts broadcast."""
    model, x, centre, contexts = in_one_precision((admissible(model), x, centre, contexts))
    size = model.frame.size
    flat = x.reshape(*x.shape[: x.ndim - len(model.element_shape)], size)
    rows = jnp.concatenate(_broadcast(flat, contexts), -1)

    def at_rows(rows: Array, shared: tuple[Model, Array | None]) -> Array:
        model, centre = shared
        frame = model.frame

        def in_one_batch(rows: Array) -> Array:
            steps = _from_origin(rows[:, :size], frame.origin, centre)
            return frame.from_core(model.core_values(frame.to_core(steps), rows[:, size:]))

        one_context = jnp.zeros(rows.shape[-1] - size, rows.dtype)
        made = jax.eval_shape(type(model).given, model, one_context)
        return in_batches(in_one_batch, rows, sum(leaf.size for leaf in jax.tree.leaves(made)))

    if mesh is None:
        return sharded.on_explicit_rows(at_rows, rows, (model, centre), rows.ndim - 1)
    return sharded.map_rows(at_rows, mesh, rows, (model, centre), rows.ndim - 1)


def _from_origin(steps: Array, origin: Any, centre: Array | None) -> Array:
    """Turn rows that are measured from `centre` into rows that are measured from `origin`."""
    return steps if centre is None else steps - (origin - centre).reshape(1, -1)


def _broadcast(x: Any, contexts: Any) -> list[Any]:
    """Give flat points and flat contexts the same batch axes."""
    xp = namespace(x, contexts)
    try:
        batch = xp.broadcast_shapes(x.shape[:-1], contexts.shape[:-1])
    except ValueError:
        raise ValueError(
            f"x has the batch axes {x.shape[:-1]} and context {contexts.shape[:-1]}. Pass one "
            "context, or one for each row."
        ) from None
    return [xp.broadcast_to(part, (*batch, part.shape[-1])) for part in (x, contexts)]


def at_context(model: Model, context: Any) -> Model:
    """Do the work of `Model.at`."""
    frame = model.context_frame
    given = inputs.gather_context(frame, context)
    on_host = is_on_host((model, given))
    steps = inputs.context_steps(frame, given, on_host)
    if steps.size != steps.shape[-1]:
        raise ValueError(
            f"`at` takes one context, not a batch shaped {steps.shape[:-1]}. Use `jax.vmap`, or "
            "`model(x, context)`."
        )
    if not isinstance(steps, jax.core.Tracer) and np.isnan(steps).any():
        raise ValueError(f"context has a NaN in entry {np.isnan(steps).argmax()}.")
    if on_host:
        return run_in_float64(_at, in_float64(model), steps.ravel())
    return _at(model, steps.ravel())


@jax.jit
def _at(model: Model, context: Array) -> Model:
    model, context = in_one_precision((admissible(model), context))
    return model.given(context)


Operators.apply = apply
Operators.at = at_context
