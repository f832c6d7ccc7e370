"""A model as cuts, or as a CVXPY expression."""

from typing import TYPE_CHECKING

import numpy as np

from cnfjax.arrays import Floats
from cnfjax.interop.program import Program, product
from cnfjax.models import Model
from cnfjax.models.base import require_model
from cnfjax.models.frame import Frame
from cnfjax.models.on_host import split_on_host

if TYPE_CHECKING:
    import cvxpy


def planes(model: Model) -> tuple[Floats, Floats]:
    """The planes of a piecewise-linear model in your units, as cuts for any solver.

    The model is `max_k (sum(slopes[k] * x) + intercepts[k])`; if it is concave, the minimum.

    Returns:
        The slopes, each shaped like an input, and the intercepts, as NumPy arrays in float64.

    Example:
        >>> from cnfjax import planes, reconstruct
        >>> slopes, intercepts = planes(reconstruct([1, 2, 3], [1, 4, 9], gradients=[2, 4, 6])[0])
        >>> slopes.tolist(), intercepts.round(4).tolist()
        ([2.0, 4.0, 6.0], [-1.0, -4.0, -9.0])
    """
    require_model(model)
    frame, core = split_on_host(model)
    program = Program.of(core.precompose(frame.map_from(Frame.identity(frame.element_shape))))
    output = program.output.matrix.toarray()
    slopes, intercepts = output[:, : frame.size], program.output.constants
    if not program.is_linear or output.size > frame.size + 1:
        raise ValueError(
            "model is a network, and not one maximum of planes. Use `to_cvxpy`; or for cuts, take "
            "its value and `jax.grad` at any points."
        )
    for stage in program.stages:
        slopes = slopes + output[0, -1] * stage.matrix.toarray()
        intercepts = intercepts + output[0, -1] * stage.constants
    return frame.sign * slopes.reshape(-1, *frame.element_shape), frame.from_core(intercepts)


def to_cvxpy(model: Model, variable: "cvxpy.Expression") -> "cvxpy.Expression":
    """The model as a scalar expression that follows CVXPY's rules: convex, or concave if it is.

    A maximum of planes or a CNF gives a linear program. The smooth terms of `fit` take exponential
    and second-order cones. This needs the extra `cnfjax[cvxpy]`.

    Args:
        model: Any model or raw parameters.
        variable: A variable or an affine expression, shaped like an input or flattened by rows.
    """
    import cvxpy as cp

    require_model(model)
    frame, core = split_on_host(model)
    if not (isinstance(variable, cp.Expression) and variable.is_affine()):
        raise ValueError(
            f"variable must be a CVXPY variable or affine expression, not {variable!r}."
        )
    if variable.shape not in (model.element_shape, (frame.size,)) and not (
        variable.size == frame.size == 1
    ):
        raise ValueError(
            f"variable is shaped {variable.shape}, but the model takes {model.element_shape}."
        )
    x = cp.vec(variable, order="C") - frame.origin.ravel()
    if frame.basis is None:
        core = core.precompose(frame.map_from(frame.in_entries()))
    else:
        x = frame.space.to_partials(frame.basis) @ x
    program, parts = Program.of(core), [x]
    for stage in program.stages:
        flat = product(stage.matrix, parts) + stage.constants
        sizes = np.abs(stage.constants.reshape(stage.runs, -1).max(1))
        heights = cp.reshape(flat, (stage.runs, -1), order="C")
        parts.append(stage.expression(heights, stage.temperatures, sizes))
    return frame.from_core((product(program.output.matrix, parts) + program.output.constants)[0])
