"""A model of an affine image of its input, and a model on a polyhedron."""

import math
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from cnfjax.labels import column_names, in_column_order, is_pandas_dataframe
from cnfjax.models.affine_map import AffineMap
from cnfjax.models.base import Model, require_model, split
from cnfjax.models.constraints import read_array, read_domain
from cnfjax.models.cores.composed import Composed
from cnfjax.models.cores.hull import Hull
from cnfjax.models.cores.integral import Integral
from cnfjax.models.cores.max_affine import MaxAffine
from cnfjax.models.cores.quadratic import Quadratic
from cnfjax.models.cores.smooth_norm import SmoothNorm
from cnfjax.models.domain import Domain, intersection
from cnfjax.models.frame import Frame, add
from cnfjax.models.functional import Functional
from cnfjax.models.ranges import Shared, replace
from cnfjax.models.stencil import Stencil
from cnfjax.models.template_params import TemplateParams
from cnfjax.notices import brief
from cnfjax.numerics import contract, in_one_precision, namespace
from cnfjax.precision import in_float64, is_on_host


def compose(model: Model, matrix: ArrayLike, shift: ArrayLike | None = None) -> Model:
    """The model `x -> model(matrix @ x + shift)`, which shares the weights of `model`.

    A sum of compositions of one model holds it once, and evaluates them in one batch. This is a
    pure function. Any context and any domain carry over.

    Args:
        model: Any model or raw parameters.
        matrix: A row for each entry of the model's input; it may be a `scipy.sparse` matrix. Or
            shaped like that input, followed by the shape of `x`. A data frame's columns name `x`.
        shift: Shaped like the model's input, or one number for every entry.

    Examples:
        >>> from cnfjax import MaxAffine, compose
        >>> absolute = MaxAffine([-1.0, 1.0], [0.0, 0.0])
        >>> float(compose(absolute, [[1.0, -1.0]], 0.5)([1.0, 4.0]))
        2.5
    """
    require_model(model)
    inner = (in_float64(model) if is_on_host(model) else model).frame
    outer, matrix, shift = _read_map(inner, matrix, shift)
    if model.context_frame is not None:
        shifted = Functional(model, origin=-shift.reshape(inner.element_shape))
        return Functional.of(outer._replace(basis=matrix), shifted)

    # The origin is subtracted before a JAX matrix can round it.
    start = add(shift, None if inner.origin is None else -inner.origin.ravel())
    basis, matrix, start = in_one_precision((inner.basis, matrix, start))
    slopes = inner._replace(basis=basis).to_core(matrix.T).T
    intercepts = inner._replace(basis=basis).to_core(start[None])
    core: Any = Composed(Shared(model), slopes[None], intercepts, np.ones(1, slopes.dtype))
    plain = model.core if isinstance(model, Functional) else model
    if isinstance(plain, MaxAffine) and len(plain.slopes) == 1:
        # One plane has nothing to share, and stays both convex and concave.
        change = AffineMap(lambda p: contract("nm,md->nd", p, slopes), intercepts[0])
        core = in_one_precision((plain, slopes))[0].precompose(change)
    frame = outer._replace(
        offset=inner.offset,
        concave=inner.concave,
        domain=inner.domain and inner.domain.pulled_back(matrix, shift),
    )
    return Functional.of(frame, core)


def sum_squares(matrix: ArrayLike, shift: ArrayLike | None = None) -> Model:
    """The model `x -> |matrix @ x + shift|^2`. The arguments are those of `compose`.

    Examples:
        >>> from cnfjax import sum_squares
        >>> round(float(sum_squares([[1.0, 0.0], [0.0, 2.0]], [0.0, -1.0])([3.0, 2.0])), 9)
        18.0
    """
    frame, matrix, shift = _read_rows(matrix, shift)
    matrix, shift = in_one_precision((matrix, shift))
    return Functional.of(frame, Quadratic(2**0.5 * matrix, 2**0.5 * shift))


def norm(matrix: ArrayLike, shift: ArrayLike | None = None, *, smoothing: ArrayLike = 0.0) -> Model:
    """The model `x -> |matrix @ x + shift|`. The arguments are those of `compose`.

    With a `smoothing` of `t` it is `sqrt(|matrix @ x + shift|^2 + t^2) - t`, which has no kink.

    Examples:
        >>> from cnfjax import norm
        >>> round(float(norm([[1.0, 0.0], [0.0, 2.0]])([3.0, 2.0])), 9)
        5.0
    """
    frame, matrix, shift = _read_rows(matrix, shift)
    t = read_array("smoothing", smoothing)
    if t.shape or (not isinstance(t, jax.core.Tracer) and t < 0):
        raise ValueError(f"smoothing must be one number, and not negative, not {brief(smoothing)}.")
    matrix, shift, t = in_one_precision((matrix, shift, t[None]))
    return Functional.of(frame, SmoothNorm(matrix[None], shift[None], abs(t), 0 * t + 1))


def restrict(
    model: Model,
    *,
    lower: ArrayLike | None = None,
    upper: ArrayLike | None = None,
    A_ub: ArrayLike | None = None,
    b_ub: ArrayLike | None = None,
    A_eq: ArrayLike | None = None,
    b_eq: ArrayLike | None = None,
) -> Model:
    """The model on a polyhedron. Outside it is `inf`, or `-inf` if it is concave.

    The arguments are those of `minimize`, and any domain that the model has is kept. A constraint
    holds if it misses by no more than rounding. This is a pure function.

    Examples:
        >>> from cnfjax import MaxAffine, restrict
        >>> restrict(MaxAffine([-1.0, 2.0], [0.0, 0.0]), upper=3)([3.0, 3.5]).tolist()
        [6.0, inf]
    """
    require_model(model)
    domain = read_domain(model.frame, (lower, upper), (A_ub, b_ub), (A_eq, b_eq))
    if not jax.tree.leaves(domain):
        return model
    if isinstance(model, Functional):
        return replace(model, domain=intersection(model.domain, domain))
    return Functional(model, domain=domain)


def without_domain(model: Model) -> Model:
    """Extend a model by its own formula, so that it is finite everywhere."""

    def is_bounded(node: Any) -> bool:
        return isinstance(node, Domain | Hull | TemplateParams)

    def extended(node: Any) -> Any:
        if isinstance(node, TemplateParams):
            return without_domain(node.constrained())
        if isinstance(node, Hull):
            return replace(node, edge=None)
        return None if isinstance(node, Domain) else node

    return jax.tree.map(extended, model, is_leaf=is_bounded)


def _read_rows(matrix: Any, shift: Any) -> tuple[Frame, Any, Any]:
    rows = np.shape(matrix)[:1] if np.ndim(matrix) > 1 else ()
    return _read_map(Frame.identity(rows), matrix, shift)


def _read_map(inner: Frame, matrix: Any, shift: Any) -> tuple[Frame, Any, Any]:
    """Return the frame of `x`, a matrix from its flat entries to the inner ones, and the shift."""
    columns = column_names(matrix)
    if is_pandas_dataframe(matrix):
        matrix = in_column_order("the index of matrix", matrix.T, inner.columns)
        matrix = read_array("matrix", matrix).T
    matrix = read_array("matrix", matrix)
    axes = len(inner.element_shape)
    if matrix.ndim == 2 and len(matrix) == inner.size:
        shape = matrix.shape[1:]
    elif matrix.shape[:axes] == inner.element_shape:
        shape = matrix.shape[axes:]
    else:
        shape = matrix.shape if matrix.ndim == inner.size == 1 else (0,)
    if not math.prod(shape):
        raise ValueError(
            f"matrix is shaped {matrix.shape}, but needs a row for each of the {inner.size} "
            "entries that the model takes, and a column for each entry of x."
        )
    shift = read_array("shift", 0.0 if shift is None else shift, inner.columns)
    if shift.shape not in ((), inner.element_shape, (inner.size,)):
        raise ValueError(
            f"shift is shaped {shift.shape}, but matrix @ x is shaped {inner.element_shape}. For "
            "a batch of shifts, use `jax.vmap`."
        )
    shift = namespace(shift).broadcast_to(shift.ravel(), (inner.size,))
    frame = Frame.identity(shape)._replace(origin=np.zeros(shape, matrix.dtype), columns=columns)
    return frame, matrix.reshape(inner.size, -1), shift


def integrated(density: Model, stencil: Stencil) -> Model:
    """The integral of a density that has neither a context nor a domain."""
    frame, core = split(compose(density, np.eye(stencil.size)))
    if frame.offset is not None:
        core = core.add_affine(None, frame.sign * frame.offset)
    space = stencil.space
    origin = np.zeros(space.element_shape, core.planes()[0].dtype)
    frame = Frame(space.element_shape, space, origin, concave=frame.concave)
    return Functional.of(frame, Integral(core, stencil, space))
