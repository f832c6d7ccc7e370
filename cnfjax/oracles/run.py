"""One run of `optimize`: a method's points become calls, within the budget."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from cnfjax.arrays import Floats
from cnfjax.fitting.refine.evaluations import ask_in_turn, warn_of_stop
from cnfjax.oracles.answers import Answers
from cnfjax.oracles.differences import Differences
from cnfjax.oracles.level import LevelMethod
from cnfjax.oracles.noisy import Averaging
from cnfjax.oracles.polytope import Polytope
from cnfjax.oracles.result import Optimization, Status
from cnfjax.oracles.samples import model_of, samples_of
from cnfjax.oracles.whole import WholeUnits
from cnfjax.progress import meter


class Campaign:
    """A search, with its status and its history so far."""

    def __init__(
        self,
        answers: Answers,
        polytope: Polytope,
        gap: float,
        budget: int,
        start: Floats | None,
        noisy: bool,
    ) -> None:
        self.answers = answers
        self.polytope = polytope
        self.budget = budget
        self.noisy = noisy
        self.start = start
        start = polytope.low + polytope.widths / 2 if start is None else start
        self.method: LevelMethod
        if noisy:
            self.method = Averaging(answers, polytope, budget, start)
        else:
            kind = WholeUnits if polytope.is_whole.any() else LevelMethod
            self.method = kind(answers, polytope, gap, start)
        self.differences: Differences | None = None
        self.status: Status = "budget"
        self.history: list[tuple[float, float]] = []

    def result(self, progress: bool) -> Optimization:
        answers = self.answers
        with meter(progress, "optimising") as bar:
            failure = ask_in_turn(
                lambda batch: answers.ask(self.polytope, *batch), self._batches(bar)
            )
        if failure is not None:
            if not (answers.points or answers.refusals):
                raise failure
            self._read()
            self.status = "stopped"
            warn_of_stop("optimize", answers.calls, failure, "result")
        x, value, error = self.method.answer()
        self._record()
        sign = answers.objective.sign
        bound = float(self.history[-1][1])
        return Optimization(
            x=None if x is None else x.reshape(answers.element).copy(),
            value=sign * value,
            standard_error=error,
            bound=sign * bound,
            certified=bound > -np.inf and not self.polytope.is_whole.any(),
            calls=answers.calls,
            status=self.status,
            model=None if self.noisy else model_of(answers, self.polytope),
            samples=samples_of(answers),
            history=sign * np.array(self.history),
            exception=failure,
        )

    @property
    def _proves(self) -> bool:
        return not (self.noisy or self.answers.lacks_gradients)

    def _batches(self, bar: Any) -> Iterator[tuple[Floats, int]]:
        """Yield points, and how many of the first are for every function."""
        answers = self.answers
        while True:
            unfinished = self._read()
            left = self.budget - answers.calls
            batch = (unfinished, 0) if len(unfinished) else self._next_batch(left)
            self._record()
            if isinstance(batch, str):
                self.status = batch if self._proves else "unproved"
                return
            if left <= 0:
                return
            best, bound = self.history[-1]
            bar.set_postfix(best=answers.objective.sign * best, gap=best - bound, refresh=False)
            points, shared = batch
            yield points[:left], shared
            bar.update(len(points[:left]))

    def _next_batch(self, left: int) -> tuple[Floats, int] | Status:
        answers = self.answers
        method = self.method
        start = self.start
        self.start = None
        if start is not None and answers.points and not self.noisy:
            start = self.polytope.nearest(start)
            if start is not None and not answers.was_asked(start := self.polytope.rounded(start)):
                return start[None], 1
        x = method.next_point()
        if isinstance(x, str):
            return x
        mean = method.better_mean()
        points = x[None]
        if self.differences and self.differences.rank and x is not mean:
            is_whole = bool(self.polytope.is_whole.any())
            stencil = self.differences.around(x, method.centre, is_whole)
            points = np.vstack([x, stencil]) if is_whole else stencil
        # The last calls go to the mean, since only an evaluated point is returned.
        if mean is not None and len(points) >= left:
            return mean[None], 1
        return points, 1

    def _read(self) -> Floats:
        """Take in the new answers, and return the points that differences still lack."""
        answers = self.answers
        answers.read(self.polytope)
        for function in () if self.noisy else answers.functions:
            function.check()
        if not answers.lacks_gradients:
            self.differences = None
            return answers.x[:0]
        if answers.refusals:
            raise ValueError("An oracle that calls points infeasible must give gradients too.")
        self.differences = self.differences or Differences(answers, self.polytope, self.noisy)
        unfinished = self.differences.read()
        answers.read(self.polytope)
        return unfinished

    def _record(self) -> None:
        value = self.method.answer()[1]
        del self.history[self.answers.calls :]
        self.history += self.history[-1:] * (self.answers.calls - len(self.history))
        self.history.append((value, min(self.method.bound, value) if self._proves else -np.inf))


def without_points(answers: Answers) -> Optimization:
    """Return the result for linear constraints that nothing meets."""
    answers.read(None)
    infinity = answers.objective.sign * np.inf
    return Optimization(
        x=None,
        value=infinity,
        standard_error=0.0,
        bound=infinity,
        certified=True,
        calls=0,
        status="infeasible",
        model=model_of(answers, None),
        samples=samples_of(answers),
        history=np.empty((0, 2)),
        exception=None,
    )
