"""What the oracle has said, as the cuts of a convex function to be minimised."""

import contextlib
import warnings
from typing import Any

import numpy as np

from cnfjax.arguments import finite_array, in_column_order, real_array
from cnfjax.arrays import Floats
from cnfjax.data.numbers import read_numbers
from cnfjax.fitting.cuts import from_cuts
from cnfjax.fitting.reconstruct import reconstruct
from cnfjax.fitting.refine.evaluations import EvaluationLog, Oracle
from cnfjax.models import Functional
from cnfjax.oracles.polytope import Polytope
from cnfjax.oracles.result import Optimization, Status
from cnfjax.precision import DOUBLE

# A solver inside the oracle leaves about this share of the size of a cut's terms.
_NOISE = 1e-6


class Answers:
    """
    Attributes:
        x, y, slopes: Flat, with the sign that makes them convex, and without the cost.
        precision: The coarsest of the answers' types.
        excess: The most that a cut passes above a value, through noise.
        infeasible: A row for each such answer: its point, then `a` and `b` of its feasibility cut.
    """

    def __init__(self, element: tuple[int, ...], columns: Any, cost: Floats, concave: bool) -> None:
        self.log = EvaluationLog(
            read_numbers("x", np.zeros((1, *element)))._replace(columns=columns), None
        )
        self.sign, self.size = -1 if concave else 1, len(cost)
        self.cost, self.calls, self.precision, self.excess = self.sign * cost, 0, DOUBLE, 0.0
        self.x = np.empty((0, len(cost)))
        self.y = np.empty(0)
        self.slopes = np.empty((0, len(cost)))
        self.infeasible = np.empty((0, 2 * len(cost) + 1))

    @property
    def have_gradients(self) -> bool:
        return len(self.slopes) == len(self.y)

    @property
    def totals(self) -> Floats:
        return self.y + self.x @ self.cost

    def best(self, polytope: Polytope) -> tuple[int | None, float]:
        """Earlier samples need not be feasible."""
        totals = np.where(polytope.holds(self.x), self.totals, np.inf)
        if totals.min(initial=np.inf) == np.inf:
            return None, np.inf
        return int(totals.argmin()), float(totals.min())

    def enter_earlier(self, samples: Any) -> None:
        if isinstance(samples, tuple | list) and len(samples) == 4:
            x, y, slopes, limits = map(np.asarray, samples)
            is_infeasible = np.isinf(y)
            parts = (a.reshape(len(a), -1)[is_infeasible] for a in (x, slopes, limits))
            self.infeasible = finite_array("samples", np.hstack(list(parts)))
            samples = x[~is_infeasible], y[~is_infeasible], slopes[~is_infeasible]
        if samples is not None:
            self.log.enter_earlier(samples)
        self.check_convexity()

    def ask(self, oracle: Oracle, x: Floats) -> None:
        answer, before = oracle(x.reshape(1, *self.log.element).copy()), len(self.log.entries)
        if not (isinstance(answer, tuple | list) and len(answer) == 3):
            try:
                return self.log.ask(lambda _: answer, read_numbers("x", x[None]))
            finally:
                self.calls += len(self.log.entries) - before
        value = real_array("the oracle's value", answer[0])
        normal = finite_array("the oracle's a", in_column_order("a", answer[1], self.log.columns))
        limit = finite_array("the oracle's b", answer[2])
        is_shaped = (value.size, normal.size, limit.size) == (1, len(x), 1)
        if not (is_shaped and np.isinf(value).all() and normal.ravel() @ x > limit.item()):
            raise ValueError(
                "An answer of three parts must be (inf, a, b), with a shaped like the point x and "
                "a . x > b, so that the plane separates it from the feasible points."
            )
        self.infeasible = np.vstack([self.infeasible, np.r_[x, normal.ravel(), limit.item()]])
        self.calls += 1
        return None

    def check_convexity(self) -> None:
        """Take in the new entries of the log, and compare each with all before it."""
        if not (new := self.log.entries[len(self.y) :]):
            return
        first = len(self.y)
        self.precision = max(self.precision, *(p.precision.max() for e in new for p in e[1:]))
        self.x = np.vstack([self.x, *(entry[0].nearest for entry in new)])
        self.y = np.append(self.y, [self.sign * entry[1].nearest.item() for entry in new])
        slopes = (self.sign * entry[2].nearest.ravel() for entry in new if len(entry) > 2)
        self.slopes = np.vstack([self.slopes, *slopes])
        for row in range(first, len(self.y) * self.have_gradients):
            excess, allowed = self._excess(row, self.y, self.slopes)
            if (excess > allowed).any():
                raise ValueError(self._contradiction(row, excess - allowed, excess))
            self.excess = max(self.excess, excess.max())

    def _excess(self, row: int, y: Floats, slopes: Floats) -> tuple[Floats, Floats]:
        """How far this row's cut passes above each earlier value; and then theirs above its own."""
        x, y, slopes = self.x[: row + 1], y[: row + 1], slopes[: row + 1]
        steps, rises = x - x[-1], y - y[-1]
        excess = np.stack([steps @ slopes[-1] - rises, rises - (steps * slopes).sum(1)])
        both = abs(slopes) + abs(slopes[-1])
        sizes = abs(y) + abs(y[-1]) + (both * abs(x)).sum(1)
        noise = _NOISE * (np.ptp(self.y) + (both * abs(steps)).sum(1)) + 1e-9 * abs(y)
        return excess, noise + 16 * self.precision * sizes

    def _contradiction(self, row: int, beyond: Floats, excess: Floats) -> str:
        side, other = np.unravel_index(beyond.argmax(), beyond.shape)
        cut, value = (row, other) if side == 0 else (other, row)
        shape, way = ("convex", "above") if self.sign > 0 else ("concave", "below")

        def is_consistent(y: Floats, slopes: Floats) -> bool:
            pairs = (self._excess(index, y, slopes) for index in range(len(y)))
            return all((found <= allowed).all() for found, allowed in pairs)

        hint = ""
        if is_consistent(self.y, -self.slopes):
            hint = " With the sign of the gradients flipped they would be: check that of the duals."
        if is_consistent(-self.y, -self.slopes):
            hint += f" They would fit concave={self.sign > 0}."
        return (
            f"The answers are not those of a {shape} function: the cut of sample {cut} passes "
            f"{excess[side, other]:.3g} {way} the value of sample {value}.{hint}"
        )

    @property
    def samples(self) -> tuple[Floats, ...]:
        parts, element = self.log.samples, self.log.element
        if not len(self.infeasible) or (len(parts) == 2 and len(parts[1])):
            return parts
        x, normals = (a.reshape(-1, *element) for a in np.hsplit(self.infeasible[:, :-1], 2))
        earlier = *(*parts, parts[0])[:3], np.zeros(len(parts[1]))
        later = x, np.full(len(x), self.sign * np.inf), normals, self.infeasible[:, -1]
        return tuple(map(np.concatenate, zip(earlier, later, strict=True)))

    def result(
        self,
        polytope: Polytope | None,
        bound: float,
        status: Status,
        history: list[tuple[float, float]],
        failure: BaseException | None,
    ) -> Optimization:
        best, value = (None, np.inf) if polytope is None else self.best(polytope)
        return Optimization(
            x=None if best is None else self.x[best].reshape(self.log.element).copy(),
            value=self.sign * value,
            bound=self.sign * float(min(bound, value)),
            calls=self.calls,
            status=status,
            model=self._model(),
            samples=self.samples,
            history=self.sign * np.reshape(history, (-1, 2)),
            exception=failure,
        )

    def _model(self) -> Functional | None:
        if not self.log.entries:
            return None
        numbers: list[Any] = self.log.numbers
        if len(numbers) == 3:
            return from_cuts(*numbers, concave=self.sign < 0)
        # Values that are not convex have no such model, but their best is still an answer.
        with contextlib.suppress(ValueError), warnings.catch_warnings(action="ignore"):
            return reconstruct(*numbers, concave=self.sign < 0, progress=False)[0]
        return None
