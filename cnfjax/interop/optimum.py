"""The best point of a model under linear constraints."""

import warnings
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from cnfjax.arguments import finite_array, for_each_entry
from cnfjax.arrays import Floats
from cnfjax.interop.expressions import convex_part
from cnfjax.models import Model
from cnfjax.models.base import require_model
from cnfjax.models.conversions import natural_units
from cnfjax.models.parts import unwrap

# Exponential cones can stall an interior-point method. Shorter steps, or no scaling, get past it.
_SETTINGS: tuple[dict[str, Any], ...] = (
    {},
    {"max_step_fraction": 0.8},
    {"max_step_fraction": 0.7, "equilibrate_enable": False},
)


class Optimum(NamedTuple):
    """What `minimize` and `maximize` return.

    Attributes:
        x: Shaped like an input, in float64; `None` if the problem is infeasible or unbounded.
        value: The model's value there, in float64; otherwise an infinity.
        status: `"optimal"`, `"infeasible"`, `"unbounded"`, or `"inaccurate"`, with a warning.
    """

    x: Floats | None
    value: float
    status: Literal["optimal", "inaccurate", "infeasible", "unbounded"]


def minimize(
    model: Model,
    *,
    lower: ArrayLike | None = None,
    upper: ArrayLike | None = None,
    A_ub: ArrayLike | None = None,
    b_ub: ArrayLike | None = None,
    A_eq: ArrayLike | None = None,
    b_eq: ArrayLike | None = None,
) -> Optimum:
    """The global minimum of a convex model. This needs the extra `cnfjax[cvxpy]`.

    A model knows little beyond its samples, so keep the constraints to where they lie.

    Args:
        model: Any convex model or raw parameters.
        lower: A bound on `x`; one number, or one for each entry.
        upper: Likewise.
        A_ub: With `b_ub`, the constraints `A_ub @ x <= b_ub`. A row is shaped like `x`, or flat.
        b_ub: One number for each row.
        A_eq: With `b_eq`, the constraints `A_eq @ x == b_eq`.
        b_eq: One number for each row.

    Example:
        >>> from cnfjax import MaxAffine, minimize
        >>> found = minimize(MaxAffine([-1.0, 2.0], [0.0, 0.0]), lower=3)
        >>> found.status, round(found.value, 5)
        ('optimal', 6.0)
    """
    return _optimum(model, False, (lower, upper), (A_ub, b_ub), (A_eq, b_eq))


def maximize(
    model: Model,
    *,
    lower: ArrayLike | None = None,
    upper: ArrayLike | None = None,
    A_ub: ArrayLike | None = None,
    b_ub: ArrayLike | None = None,
    A_eq: ArrayLike | None = None,
    b_eq: ArrayLike | None = None,
) -> Optimum:
    """The global maximum of a concave model. The arguments are those of `minimize`."""
    return _optimum(model, True, (lower, upper), (A_ub, b_ub), (A_eq, b_eq))


def _optimum(model: Model, concave: bool, box: Any, below: Any, equal: Any) -> Optimum:
    import cvxpy as cp

    require_model(model)
    parts, element, sign = unwrap(model), model.element_shape, -1 if concave else 1
    if parts.concave != concave:
        kind, call = ("concave", "maximize") if parts.concave else ("convex", "minimize")
        raise ValueError(f"model is {kind}, so only `{call}` is a convex problem.")
    low = for_each_entry("lower", box[0], -np.inf, element)
    high = for_each_entry("upper", box[1], np.inf, element)
    below, equal = _read_rows("ub", below, element), _read_rows("eq", equal, element)
    if ((low > high) | (low == np.inf) | (high == -np.inf)).any():
        return Optimum(None, sign * np.inf, "infeasible")

    # Solvers' tolerances are absolute, so they get the problem in units of order one.
    with jax.enable_x64(True):
        scales, gain = natural_units(parts.in_entries().core)
    widths = np.where(high > low, high - low, np.inf)
    scales, step = np.minimum(scales, widths), cp.Variable(len(scales))
    scaled = parts.changed(lambda slopes: slopes / gain, 1 / gain)
    objective = convex_part(scaled, cp.multiply(scales, step))

    def in_units(matrix: Any, limits: Floats) -> tuple[Any, Floats]:
        rows = matrix @ sparse.diags_array(scales)
        sizes = np.where((lengths := np.sqrt((rows**2).sum(1))) > 0, lengths, 1)
        return sparse.diags_array(1 / sizes) @ rows @ step, (limits - matrix @ parts.origin) / sizes

    identity, constraints = sparse.eye_array(len(scales), format="csr"), []
    for matrix, limits in (identity, high), (-identity, -low), below:
        if len(rows := np.flatnonzero(np.isfinite(limits))):
            left, right = in_units(matrix[rows], limits[rows])
            constraints.append(left <= right)
    if len(equal[1]):
        left, right = in_units(*equal)
        constraints.append(left == right)

    status = _solve(cp.Problem(cp.Minimize(objective), constraints))
    if status.startswith("unbounded"):
        # A solver may stop at a direction of descent before it has found any feasible point.
        if _solve(cp.Problem(cp.Minimize(0 * step[0]), constraints)).startswith("optimal"):
            return Optimum(None, -sign * np.inf, "unbounded")
        status = "infeasible"
    if status.startswith("infeasible"):
        return Optimum(None, sign * np.inf, "infeasible")
    if status != "optimal":
        warnings.warn("The solver stopped short of its tolerances; x may be off.", stacklevel=3)
    x = (parts.origin + scales * step.value).clip(low, high)
    step.value = (x - parts.origin) / scales
    value = parts.offset + sign * gain * float(objective.value)
    return Optimum(x.reshape(element), value, "optimal" if status == "optimal" else "inaccurate")


def _solve(problem: Any) -> str:
    import cvxpy as cp

    for settings in _SETTINGS:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            try:
                problem.solve(cp.CLARABEL, warm_start=False, **settings)
            except cp.SolverError:
                continue
        if problem.status in ("optimal", "infeasible", "unbounded"):
            break
    if problem.status is None:
        raise RuntimeError("Clarabel failed on this model. Give `to_cvxpy` to another solver.")
    return problem.status


def _read_rows(kind: str, given: Any, element: tuple[int, ...]) -> tuple[Any, Floats]:
    (matrix, limits), size = given, int(np.prod(element))
    if (matrix is None) != (limits is None):
        raise ValueError(f"A_{kind} and b_{kind} go together; pass both or neither.")
    if matrix is None:
        return np.empty((0, size)), np.empty(0)
    matrix = finite_array(f"A_{kind}", matrix.toarray() if sparse.issparse(matrix) else matrix)
    limits = finite_array(f"b_{kind}", limits).ravel()
    rows = [(len(limits),)] + [()] * (len(limits) == 1)
    if matrix.shape not in [count + row for count in rows for row in (element, (size,))]:
        raise ValueError(
            f"A_{kind} is shaped {matrix.shape}, but needs a row shaped {element} for each of the "
            f"{len(limits)} numbers in b_{kind}."
        )
    return matrix.reshape(-1, size), limits
