"""The minimum of a costly convex function, from few calls."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from cnfjax.arguments import positive_integer, positive_number
from cnfjax.arrays import Floats
from cnfjax.fitting.refine.evaluations import Oracle, errors_with_samples, require_oracle
from cnfjax.labels import entry_names
from cnfjax.optimum.arguments import read_integrality, read_region, read_vector
from cnfjax.oracles.answers import Answers
from cnfjax.oracles.costly import Costly
from cnfjax.oracles.polytope import Polytope
from cnfjax.oracles.result import Optimization
from cnfjax.oracles.run import Campaign, without_points
from cnfjax.oracles.samples import enter_samples, samples_of


def optimize(
    oracle: Oracle | None,
    *,
    lower: ArrayLike,
    upper: ArrayLike,
    A_ub: ArrayLike | None = None,
    b_ub: ArrayLike | None = None,
    A_eq: ArrayLike | None = None,
    b_eq: ArrayLike | None = None,
    cost: ArrayLike | None = None,
    constraint: Oracle | Sequence[Oracle] | None = None,
    integrality: ArrayLike | None = None,
    start: ArrayLike | None = None,
    gap: float = 1e-4,
    tolerance: float = 0.0,
    noisy: bool = False,
    budget: int = 500,
    samples: tuple[ArrayLike, ...] | None = None,
    concave: bool = False,
    progress: bool = True,
) -> Optimization:
    """Minimise `oracle(x) + cost . x` for a costly convex oracle, under linear and costly limits.

    It is a level bundle method. With subgradients it proves a lower bound. With values alone it
    takes differences, and proves nothing.

    No evaluation is lost. If the oracle raises or you interrupt, there is a warning and the result
    so far is returned. Any error that is raised instead has the evaluations as `error.samples`.

    Args:
        oracle: Takes a NumPy batch of points, and returns their values, or the pair of values and
            subgradients. Only for differences has a batch more than one point. For a sum, as over
            scenarios, it may return `(rows, parts)` and `(rows, parts, d)`. Where it is not defined
            it may return `(inf, a, b)`: every feasible `z` has `a . z <= b`, and this point has
            not. With a `constraint` it may be None.
        lower: A bound on `x`; one number, or one for each entry. It may be infinite where the
            constraints imply a finite one. Some argument must show the shape of `x`.
        upper: An upper bound, in the same form.
        A_ub: With `b_ub`, the constraints `A_ub @ x <= b_ub`. It may be sparse.
        b_ub: One number for each row.
        A_eq: With `b_eq`, the constraints `A_eq @ x == b_eq`.
        b_eq: One number for each row.
        cost: The partial derivatives of a linear term.
        constraint: A costly convex function that must be at most 0, or a list of them. Each answers
            as an oracle does, but each of its parts is a limit.
        integrality: 1 for an entry that must be whole, and 0 otherwise; one for all, or for each.
        start: A first guess. It need not be feasible.
        gap: Stop when `value - bound` is at most this share of `|value|`. For a value near zero, of
            a thousandth of the range of the values seen, or of 1 if that is less.
        tolerance: No value, of the oracle, a part or a constraint, is off by more than this, and no
            cut passes further above its function.
        noisy: The oracle's answers are random, and right on average. The search then takes the
            whole budget, and the last eighth of it estimates `value`.
        budget: The most points to evaluate. Earlier samples do not count.
        samples: Earlier evaluations: `(x, y)`, `(x, y, gradients)`, or a result's `samples`.
        concave: Maximise a concave oracle plus `cost . x`. Then `bound` lies above `value`.
        progress: Show the gap on standard error after a second.

    Raises:
        ValueError: For malformed input, and for answers that contradict convexity.

    Examples:
        >>> import numpy as np
        >>> from cnfjax import optimize
        >>> found = optimize(lambda x: (np.exp(x), np.exp(x)), lower=-5, upper=5, cost=-1)
        >>> found.status, round(found.value, 3), found.bound <= 1
        ('optimal', 1.0, True)
    """
    gap = positive_number("gap", gap, or_zero=True)
    tolerance = positive_number("tolerance", tolerance, or_zero=True)
    budget = positive_integer("budget", budget, or_zero=samples is not None)
    element, columns = _element([lower, upper, cost, start, integrality], [A_ub, A_eq], samples)
    region = read_region(element, columns, (lower, upper), (A_ub, b_ub), (A_eq, b_eq))
    is_whole = read_integrality(integrality, element, columns)
    first = None if start is None else read_vector("start", start, element, columns)
    limits = _limits(constraint, tolerance)
    if noisy and (limits or is_whole.any() or tolerance):
        raise ValueError(
            "noisy=True takes no constraint, integrality or tolerance: random answers cannot show "
            "that a limit holds, or which of two neighbours is better. Fix the scenarios instead."
        )
    if oracle is None and limits:
        oracle = _nothing
    require_oracle(oracle)
    sign = -1 if concave else 1
    linear = sign * read_vector("cost", cost, element, columns)
    error = 0.0 if oracle is _nothing else tolerance
    objective = Costly("the oracle", oracle, sign, linear, error)  # type: ignore[arg-type]
    answers = Answers(element, columns, objective, limits)
    polytope = None if region is None else Polytope.of(region, is_whole)
    with errors_with_samples(lambda: samples_of(answers)):
        if samples is not None:
            enter_samples(answers, samples)
        if polytope is None:
            return without_points(answers)
        return Campaign(answers, polytope, gap, budget, first, bool(noisy)).result(progress)


def _limits(constraint: Any, tolerance: float) -> list[Costly]:
    if isinstance(constraint, list | tuple):
        named = {f"constraint[{index}]": function for index, function in enumerate(constraint)}
    else:
        named = {} if constraint is None else {"constraint": constraint}
    for name, function in named.items():
        require_oracle(function, name)
    return [Costly(name, function, 1, None, tolerance) for name, function in named.items()]


def _nothing(x: Floats) -> tuple[Floats, Floats]:
    return np.zeros(len(x)), np.zeros(x.shape)


def _element(vectors: list[Any], matrices: list[Any], samples: Any) -> tuple[Any, Any]:
    """The shape of a point and the names of its entries, from the first argument to show them."""
    points = list(samples[:1]) if isinstance(samples, tuple | list) else []
    shapes = [np.shape(vector) for vector in vectors] + [np.shape(x)[1:] for x in points]
    for matrix in matrices:
        shape = matrix.shape if sparse.issparse(matrix) else np.shape(matrix)
        shapes.append(shape[1:] or shape)
    columns = next(filter(None, map(entry_names, (*vectors, *points, *matrices))), None)
    return next(filter(None, shapes), ()), columns
