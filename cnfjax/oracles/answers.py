"""What the oracle and the constraints have said, point by point."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cnfjax.arguments import finite_array, real_array
from cnfjax.arrays import Floats
from cnfjax.labels import in_column_order
from cnfjax.oracles.costly import Costly
from cnfjax.oracles.polytope import Polytope, Rows

# So many calls in a row that give no cut show a faulty oracle, and not a kink or a boundary.
_PATIENCE = 5
_REFUSAL = (
    "Where it is not defined, return (inf, a, b), such that every feasible z has a . z <= b and "
    "this point has not."
)


class Answers:
    """The evaluations so far.

    Attributes:
        points: Those at which some function gave a value, flat. `x` has them as of the last `read`.
        refusals: Each point that was called infeasible, with its `a` and `b`.
        fruitless: How many of the latest calls gave no cut of either kind.
        may_be_steep: Whether a value or a gradient was not finite, as happens on a boundary.
    """

    def __init__(
        self, element: tuple[int, ...], columns: Any, objective: Costly, limits: list[Costly]
    ) -> None:
        assert objective.cost is not None
        self.element = element
        self.columns = columns
        self.objective = objective
        self.limits = limits
        self.functions = [objective, *limits]
        self.cost = objective.cost
        self.points: list[Floats] = []
        self.refusals: list[tuple[Floats, Floats, float]] = []
        self.calls = 0
        self.fruitless = 0
        self.may_be_steep = False
        self.read(None)

    def read(self, polytope: Polytope | None) -> None:
        self.x = np.reshape(self.points, (-1, len(self.cost)))
        for function in self.functions:
            function.read(self.x, polytope)

    @property
    def lacks_gradients(self) -> bool:
        return any(function.lacks_gradients for function in self.functions)

    @property
    def totals(self) -> Floats:
        return self.objective.values.sum(1) + self.x @ self.cost

    @property
    def violations(self) -> Floats:
        """For each point and limit, the most by which it may be broken."""
        return np.hstack([self.x[:, :0], *(f.values + f.tolerance for f in self.limits)])

    @property
    def is_complete(self) -> NDArray[np.bool_]:
        return np.asarray(np.isfinite(self.totals + self.violations.sum(1)))

    @property
    def has_cuts(self) -> NDArray[np.bool_]:
        return np.asarray(np.all([function.has_cut for function in self.functions], 0))

    def was_asked(self, x: Floats) -> bool:
        return bool((x == self.x[self.is_complete]).all(1).any())

    def best(self, polytope: Polytope, with_cut: bool = False) -> tuple[int | None, float]:
        """Return the best feasible row and its total. Earlier samples need not be feasible."""
        is_kept = self.is_complete & (self.violations <= 0).all(1) & polytope.holds(self.x)
        rows = np.flatnonzero(
            is_kept & polytope.is_integral(self.x) & (self.has_cuts | (not with_cut))
        )
        if not len(rows):
            return None, np.inf
        totals = self.totals[rows]
        return int(rows[totals.argmin()]), float(totals.min())

    @property
    def refused(self) -> tuple[Floats, Rows]:
        """The infeasible points, and the cut that separates each."""
        table = np.reshape([np.r_[row] for row in self.refusals], (-1, 2 * len(self.cost) + 1))
        return table[:, : len(self.cost)], Rows(table[:, len(self.cost) : -1], table[:, -1])

    def feasibility(self, polytope: Polytope, centre: Floats, side: int) -> Rows:
        """Return all cuts of the feasible set, for steps from `centre`.

        With `side` 1 they allow for their errors, so that none cuts off a feasible point. With -1
        they keep the tolerance clear.
        """
        rows = self.refused[1].around(centre)
        for limit in self.limits:
            cuts = limit.cuts(polytope, centre)
            room = (cuts.errors if side > 0 else -2 * limit.tolerance) - cuts.at(centre)
            rows = rows.joined(Rows(cuts.slopes.reshape(-1, len(centre)), room.ravel()))
        return rows

    def ask(self, polytope: Polytope, points: Floats, shared: int) -> None:
        """Evaluate these points. Only a function without gradients gets more than `shared`."""
        if self.fruitless >= _PATIENCE:
            raise ValueError(
                f"The oracle's last {_PATIENCE} answers had a NaN or an infinity. {_REFUSAL}"
            )
        first = len(self.points)
        # `_enter` sets it to 1 if this call gives no cut; the products then continue the count.
        fruitless = self.fruitless
        self.fruitless = 0
        for function in self.functions:
            done = 0
            while done < (len(points) if function.lacks_gradients else min(shared, len(points))):
                is_batch = function.was_called and function.takes_batches is not False
                end = len(points) if is_batch and function.lacks_gradients else done + 1
                answer = self._call(function, points[done:end])
                if answer is NotImplemented:
                    continue
                if not self._enter(function, first + done, points[done:end], answer, polytope):
                    self.calls += first == len(self.points)
                    self.fruitless *= fruitless + 1
                    return
                done = end
        self.fruitless *= fruitless + 1

    def _call(self, function: Costly, points: Floats) -> Any:
        """Return `NotImplemented` if the first batch shows a function written for one point."""
        batch = points.reshape(-1, *self.element).copy()
        function.was_called = True
        if len(batch) == 1 or function.takes_batches:
            return function.function(batch)
        function.takes_batches = False
        try:
            answer = function.function(batch)
        except (ValueError, TypeError):
            return NotImplemented
        shape = np.shape(real_array(f"the values of {function.name}", answer))
        if shape[:1] != (len(batch),) or np.prod(shape) != len(batch) * function.parts:
            return NotImplemented
        function.takes_batches = True
        return answer

    def _enter(
        self, function: Costly, first: int, points: Floats, answer: Any, polytope: Polytope
    ) -> bool:
        """Keep an answer, and say whether the function is defined there."""
        is_single = len(points) == 1
        length = len(answer) if is_single and isinstance(answer, tuple | list) else 1
        if length == 3:
            self._enter_refusal(points[0], *answer)
            return False
        rows = range(first, first + len(points))
        # The values are entered first, so that a bad gradient does not lose them.
        name = f"the values of {function.name}"
        values = function.enter_values(name, rows, answer[0] if length == 2 else answer)
        is_finite = np.isfinite(values).all(1)
        if is_finite.any():
            new = points[len(self.points) - first :]
            self.points.extend(new)
            self.calls += len(new)
        if not is_finite.all():
            if not (is_single and polytope.is_on_boundary(points[0]) and -np.inf not in values):
                found = "a NaN" if np.isnan(values).any() else "an infinity"
                raise ValueError(f"{function.name} returned {found}. {_REFUSAL}")
            # A logarithm has no value on its bound, so the search stays off the boundary from now.
            self.fruitless = 1
            self.may_be_steep = True
            return False
        if length == 2:
            name = f"the gradients of {function.name}"
            slopes = function.enter_slopes(name, rows, answer[1], len(self.cost), self.columns)
            if np.isnan(slopes).any() or np.isinf(slopes[..., polytope.widths > 0]).any():
                self.fruitless = 1
                self.may_be_steep = True
        return True

    def _enter_refusal(self, x: Floats, value: Any, normal: Any, limit: Any) -> None:
        value = real_array("the oracle's value", value)
        normal = finite_array("the oracle's a", in_column_order("a", normal, self.columns))
        limit = finite_array("the oracle's b", limit)
        is_shaped = (normal.size, limit.size) == (len(x), 1)
        if not (is_shaped and np.isinf(value).any() and normal.ravel() @ x > limit.item()):
            raise ValueError(
                "An answer of three parts must be (inf, a, b), with a shaped like the point x and "
                "a . x > b, so that the plane separates it from the feasible points."
            )
        self.refusals.append((x, normal.ravel(), limit.item()))
