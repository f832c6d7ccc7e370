"""A model as cuts, or as a CVXPY expression."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import sparse

from cnfjax.arguments import in_column_order, real_array
from cnfjax.arrays import Floats
from cnfjax.interop.parameters import following
from cnfjax.interop.program import Affine, Program, product, split_in_entries
from cnfjax.interop.stages import Stage
from cnfjax.models import Model
from cnfjax.models.base import require_model
from cnfjax.models.frame import Frame
from cnfjax.models.on_host import split_on_host

if TYPE_CHECKING:
    import cvxpy


def planes(model: Model) -> tuple[Floats, Floats]:
    """The planes of a piecewise-linear model in your units, as cuts for any solver.

    The model is `max_k (sum(slopes[k] * x) + intercepts[k])`; if it is concave, the minimum. For a
    `convex_hull` they are its facets, which equal it between its samples.

    Returns:
        The slopes, each shaped like an input, and the intercepts, as NumPy arrays in float64.

    Examples:
        >>> from cnfjax import planes, reconstruct
        >>> slopes, intercepts = planes(reconstruct([1, 2, 3], [1, 4, 9], gradients=[2, 4, 6])[0])
        >>> slopes.tolist(), intercepts.round(4).tolist()
        ([2.0, 4.0, 6.0], [-1.0, -4.0, -9.0])
    """
    require_model(model)
    frame, core = split_on_host(model)
    program = Program.of(core.precompose(frame.map_from(Frame.identity(frame.element_shape))))
    program = program._replace(stages=[stage.as_planes() for stage in program.stages])
    output = program.output.matrix.toarray()
    slopes, intercepts = output[:, : frame.size], program.output.constants
    if not program.is_linear or output.size > frame.size + 1:
        raise ValueError(
            "model is a network, and not one maximum of planes. Use `to_cvxpy`, or take its "
            "tangents with `simplify`."
        )
    for stage in program.stages:
        slopes = slopes + output[0, -1] * stage.matrix.toarray()
        intercepts = intercepts + output[0, -1] * stage.constants
    return frame.sign * slopes.reshape(-1, *frame.element_shape), frame.from_core(intercepts)


def to_cvxpy(model: Model, variable: "cvxpy.Expression", context: Any = None) -> "cvxpy.Expression":
    """The model as an expression that follows CVXPY's rules: convex, or concave if it is.

    A maximum of planes or a CNF gives a linear program. The smooth terms of `fit` take exponential
    and second-order cones. This needs the extra `cnfjax[cvxpy]`.

    Args:
        model: Any model or raw parameters.
        variable: A variable or an affine expression, shaped like an input or flattened by rows.
            With one more axis in front, it gives a vector with a value for each row.
        context: For a partly convex model: numbers, or a `cvxpy.Parameter`. With a parameter the
            expression is DPP, so a problem compiles once, if `variable` holds no parameter itself.

    Examples:
        >>> import cvxpy as cp
        >>> from cnfjax import MaxAffine, to_cvxpy
        >>> hours = cp.Variable(24)
        >>> costs = to_cvxpy(MaxAffine([-1.0, 2.0], [0.0, 0.0]), hours)
        >>> print(round(cp.Problem(cp.Minimize(cp.sum(costs)), [hours >= 1]).solve(), 4))
        48.0
    """
    import cvxpy as cp

    require_model(model)
    if not (isinstance(variable, cp.Expression) and variable.is_affine()):
        raise ValueError(
            f"variable must be a CVXPY variable or affine expression, not {variable!r}."
        )
    element, size = model.element_shape, math.prod(model.element_shape)
    is_one = variable.shape in (element, (size,)) or variable.size == size == 1
    if not (is_one or variable.shape[1:] in (element, (size,)) or variable.ndim == size == 1):
        raise ValueError(
            f"variable is shaped {variable.shape}, but the model takes {element}, or rows of those."
        )
    x, count = cp.vec(variable, order="C"), variable.size // size
    if context is None or is_one:
        values = _values(model, x, context, count)
        return values[0] if is_one else values
    contexts, frame = context, model.context_frame
    if not isinstance(context, cp.Expression):
        contexts = real_array(
            "context", in_column_order("context", context, frame and frame.columns)
        )
    is_shared = frame is None or contexts.size == frame.size
    if not is_shared and contexts.shape[:1] != (count,):
        raise ValueError(f"variable has {count} rows, but context is shaped {contexts.shape}.")
    return cp.hstack(
        [
            _values(
                model, x[row * size : (row + 1) * size], contexts if is_shared else contexts[row], 1
            )
            for row in range(count)
        ]
    )


def _values(model: Model, x: Any, context: Any, count: int) -> Any:
    """A vector, for `count` inputs that lie end to end."""
    import cvxpy as cp

    moving = None
    if isinstance(context, cp.Expression):
        if context.variables():
            raise ValueError("context must be a CVXPY parameter: the model is not convex in it.")
        moving, context = following(model, context), np.zeros(context.shape)
    frame, core = split_in_entries(model if context is None else model.at(context))
    program, parts = Program.of(core), [x - np.tile(frame.origin.ravel(), count)]
    if frame.basis is not None:
        parts = [product(sparse.csr_array(frame.space.to_partials(frame.basis)), parts, rows=count)]

    def affine(part: Stage | Affine, index: int) -> Any:
        first, constants = (
            (None, np.tile(part.constants, count)) if moving is None else moving[index][:2]
        )
        return product(part.matrix, parts, first, count) + constants

    for index, stage in enumerate(program.stages):
        heights = cp.reshape(affine(stage, index), (count * stage.runs, -1), order="C")
        sizes = np.tile(abs(stage.constants.reshape(stage.runs, -1).max(1)), count)
        temperatures = np.tile(stage.temperatures, count)
        if moving is not None and not stage.is_maximum:
            temperatures = moving[index][2][:: heights.shape[1]]
        parts.append(stage.expression(heights, temperatures, sizes))
    return frame.from_core(affine(program.output, -1))
