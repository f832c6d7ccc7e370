"""The best point of a model under linear constraints."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cnfjax.arrays import Floats
from cnfjax.interop.admissible import check_values
from cnfjax.interop.polyhedra import lifted
from cnfjax.interop.program import Program
from cnfjax.models import Model
from cnfjax.models.base import require_model
from cnfjax.models.domain import intersection
from cnfjax.models.on_host import split_on_host
from cnfjax.notices import warn
from cnfjax.optimum.arguments import read_constraints, read_integrality, read_vector
from cnfjax.optimum.duals import Duals, duals_of
from cnfjax.optimum.search import Status, least
from cnfjax.optimum.whole import least_whole


@dataclass(frozen=True, kw_only=True)
class Optimum:
    """What `minimize` and `maximize` return. It unpacks as `x, value, status`.

    Attributes:
        x: Shaped like an input, in float64; `None` if the problem is infeasible or unbounded.
        value: The model's value there, plus any `cost . x`, in float64; otherwise an infinity.
        bound: No feasible point is better.
        certified: Whether a dual bound was checked for that. For a piecewise-linear model with
            `integrality`, it rests on HiGHS instead.
        status: `"optimal"`, `"infeasible"`, `"unbounded"`, or `"inaccurate"`, with a warning,
            if none of those could be shown.
        duals: The derivatives of `value` in the right-hand sides; `None` unless it is optimal, or
            with `integrality`.
    """

    x: Floats | None
    value: float
    bound: float
    certified: bool
    status: Status
    duals: Duals | None

    @property
    def converged(self) -> bool:
        """Whether `x` was shown to be optimal."""
        return self.status == "optimal"

    def __str__(self) -> str:
        basis = "certified" if self.certified else "rests on HiGHS"
        bound = f"bound {self.bound:.8g} ({basis})"
        return f"{self.status}: value {self.value:.8g}, {bound}, at x = {self.x}"

    def __getitem__(self, index: Any) -> Any:
        return (self.x, self.value, self.status)[index]


def minimize(
    model: Model,
    *,
    cost: ArrayLike | None = None,
    lower: ArrayLike | None = None,
    upper: ArrayLike | None = None,
    A_ub: ArrayLike | None = None,
    b_ub: ArrayLike | None = None,
    A_eq: ArrayLike | None = None,
    b_eq: ArrayLike | None = None,
    integrality: ArrayLike | None = None,
) -> Optimum:
    """The global minimum of a convex model on its domain, checked against a dual bound in float64.

    A model knows little beyond its samples, so keep the constraints to where they lie.

    Args:
        model: Any convex model or raw parameters.
        cost: The partial derivatives of a linear term to add.
        lower: A lower bound on `x`; one number, or one for each entry.
        upper: An upper bound, in the same form.
        A_ub: With `b_ub`, the constraints `A_ub @ x <= b_ub`. A row is shaped like `x`, or flat.
        b_ub: One number for each row.
        A_eq: With `b_eq`, the constraints `A_eq @ x == b_eq`.
        b_eq: One number for each row.
        integrality: 1 for an entry that must be whole, and 0 otherwise; one for all, or for each.

    Examples:
        >>> from cnfjax import MaxAffine, minimize
        >>> found = minimize(MaxAffine([-1.0, 2.0], [0.0, 0.0]), lower=3)
        >>> found.status, round(found.value, 5)
        ('optimal', 6.0)
    """
    return _optimum(model, False, cost, integrality, (lower, upper), (A_ub, b_ub), (A_eq, b_eq))


def maximize(
    model: Model,
    *,
    cost: ArrayLike | None = None,
    lower: ArrayLike | None = None,
    upper: ArrayLike | None = None,
    A_ub: ArrayLike | None = None,
    b_ub: ArrayLike | None = None,
    A_eq: ArrayLike | None = None,
    b_eq: ArrayLike | None = None,
    integrality: ArrayLike | None = None,
) -> Optimum:
    """The global maximum of a concave model. The arguments are those of `minimize`.

    Examples:
        >>> from cnfjax import MaxAffine, maximize
        >>> round(maximize(-MaxAffine([-1.0, 2.0], [0.0, 0.0]), lower=3).value, 5)
        -6.0
    """
    return _optimum(model, True, cost, integrality, (lower, upper), (A_ub, b_ub), (A_eq, b_eq))


def _optimum(
    model: Model, concave: bool, cost: Any, integrality: Any, box: Any, below: Any, equal: Any
) -> Optimum:
    require_model(model)
    frame, core = split_on_host(model)
    if frame.concave != concave:
        kind, call = ("convex", "minimize") if concave else ("concave", "maximize")
        raise ValueError(f"model is {kind}, so only `{call}` is a convex problem.")
    cost = read_vector("cost", cost, frame.element_shape, frame.columns)
    is_whole = read_integrality(integrality, frame.element_shape, frame.columns)
    stated = read_constraints(frame, box, below, equal)
    try:
        check_values(model)
    except ValueError as error:
        raise ValueError(f"model is not admissible, so it has no optimum: {error}.") from None
    region = (intersection(stated, frame.domain) or stated).region(frame.size)
    if region is None:
        return _without_point("infeasible", frame.sign, True)

    core = core.precompose(frame.map_from(frame.in_entries()))
    origin = frame.origin.ravel()
    program = Program.of(core.add_affine(frame.sign * cost) if cost.any() else core)
    problem = lifted(program, origin, region)
    has_weights = len(problem.origin) > frame.size
    if is_whole.any():
        found, status = least_whole(
            *problem, np.pad(is_whole, (0, len(problem.origin) - frame.size))
        )
    else:
        found, status = least(*problem, None if has_weights else frame.space)
    certified = not (is_whole.any() and problem.program.is_linear)
    if found is None:
        return _without_point(status, frame.sign, certified)
    x = found.x[: frame.size]
    least_value = found.value
    if has_weights:
        # A hull's value is that of its best weights, which need not be the solver's.
        least_value = float(core.evaluate((x - origin)[None])[0] + frame.sign * cost @ (x - origin))
        status = status if np.isfinite(least_value) else "inaccurate"
    if status == "inaccurate":
        warn("x could not be shown to be feasible and optimal; it may be off.")
    has_duals = status == "optimal" and not is_whole.any()
    offset = frame.offset + float(cost @ origin)
    return Optimum(
        x=x.reshape(frame.element_shape),
        value=offset + frame.sign * least_value,
        bound=offset + frame.sign * min(found.bound, least_value),
        certified=certified,
        status=status,
        duals=duals_of(found, problem.region, stated, frame) if has_duals else None,
    )


def _without_point(status: Status, sign: int, certified: bool) -> Optimum:
    value = sign * (np.inf if status == "infeasible" else -np.inf)
    return Optimum(x=None, value=value, bound=value, certified=certified, status=status, duals=None)
