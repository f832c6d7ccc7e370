"""A model as cuts, or as a CVXPY expression."""

from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import sparse

from cnfjax.arrays import Floats
from cnfjax.models import CNF, Core, MaxAffine, Model, partitions
from cnfjax.models.base import require_model
from cnfjax.models.cores.sum import LogSumExp, SmoothTerms, Sum
from cnfjax.models.on_host import Parts, unwrap

if TYPE_CHECKING:
    import cvxpy

# A pool this cold, against the size of its planes, is their maximum to within rounding.
_COLD = 1e-9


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
    parts = unwrap(model).around_zero()
    core, sign = parts.core, -1 if parts.concave else 1
    if isinstance(core, MaxAffine):
        slopes, intercepts = core.slopes, core.intercepts
    elif isinstance(core, CNF) and core._starts_with_maximum and len(core.layers) == 2:
        first, last = core.layers
        weight = 1.0 if last.weights is None else last.weights.item()
        slopes = weight * core.slopes + (0 if last.skips is None else last.skips)
        slopes = slopes if core.basis is None else slopes @ core.basis
        intercepts = weight * (core.intercepts + first.biases) + last.biases
    else:
        raise ValueError(
            "model is a network, and not one maximum of planes. Use `to_cvxpy`; or for cuts, take "
            "its value and `jax.grad` at any points."
        )
    shaped = np.asarray(slopes).reshape(-1, *model.element_shape)
    return sign * shaped, parts.offset + sign * np.asarray(intercepts)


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
    parts = unwrap(model)
    if not (isinstance(variable, cp.Expression) and variable.is_affine()):
        raise ValueError(
            f"variable must be a CVXPY variable or affine expression, not {variable!r}."
        )
    if variable.shape not in (model.element_shape, parts.origin.shape) and not (
        variable.size == parts.origin.size == 1
    ):
        raise ValueError(
            f"variable is shaped {variable.shape}, but the model takes {model.element_shape}."
        )
    value = _convex_part(parts, cp.vec(variable, order="C") - parts.origin)
    return parts.offset - value if parts.concave else parts.offset + value


def _convex_part(parts: Parts, step: Any) -> Any:
    """The core's value, at a flat step from the origin."""
    if parts.basis is None:
        return _expression(parts.in_entries().core, step)
    return _expression(parts.core, parts.basis @ parts.space.coordinate_matrix @ step)


def _expression(core: Core, x: Any) -> Any:
    import cvxpy as cp

    if isinstance(core, MaxAffine):
        return cp.max(core.slopes @ x + core.intercepts)
    if isinstance(core, Sum):
        return sum((_terms(terms, x) for terms in core.terms), core.slope @ x + core.intercept)
    assert isinstance(core, CNF)
    x = x if core.basis is None else core.basis @ x
    hidden = core.slopes @ x + core.intercepts
    for layer in core.layers:
        units = (hidden if layer.weights is None else layer.weights @ hidden) + layer.biases
        units = units if layer.skips is None else units + layer.skips @ x
        # Each layer is named once. CVXPY would expand it again for every mention.
        members = partitions.members(layer.groups, units.size)
        choices = sparse.eye_array(units.size, format="csr")[members.T.ravel()]
        if layer.gates is not None:
            gates = np.broadcast_to(layer.gates, units.size)
            choices = sparse.vstack([choices, choices @ sparse.diags_array(gates)], format="csr")
        hidden = cp.max(cp.reshape(choices @ units, (-1, len(members)), order="C"), axis=0)
    return hidden[0]


def _terms(terms: SmoothTerms, x: Any) -> Any:
    import cvxpy as cp

    slopes, intercepts, temperatures, weights = map(
        np.asarray, (terms.slopes, terms.intercepts, terms.temperatures, terms.weights)
    )
    # With the weights inside, a solver sees each term at the size that it has in the sum.
    slopes, intercepts = weights[:, None, None] * slopes, weights[:, None] * intercepts
    flat = slopes.reshape(-1, x.size) @ x + intercepts.ravel()
    planes = cp.reshape(flat, intercepts.shape, order="C")
    sizes = np.abs(intercepts.max(1))
    return smooth_terms(isinstance(terms, LogSumExp), planes, weights * temperatures, sizes)


def smooth_terms(is_pool: bool, planes: Any, temperatures: Floats, sizes: Floats) -> Any:
    """The sum of pools or norms, each over a row of `planes`, whose values have about this size."""
    import cvxpy as cp

    if not is_pool:
        columns = cp.hstack([planes, temperatures[:, None]])
        return cp.sum(cp.norm(columns, 2, axis=1)) - temperatures.sum()
    is_warm, total = temperatures > _COLD * sizes, 0
    if len(warm := temperatures[is_warm]):
        divisors = np.broadcast_to(warm[:, None], (len(warm), planes.shape[1]))
        pools = cp.log_sum_exp(cp.multiply(1 / divisors, planes[is_warm]), axis=1)
        total = warm @ (pools - np.log(planes.shape[1]))
    if not is_warm.all():
        total += cp.sum(cp.max(planes[~is_warm], axis=1))
    return total
