"""Which local model, if any, does better on held-out rows than the global networks."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from cnfjax.arrays import Floats
from cnfjax.data.table import Table
from cnfjax.fitting.fit.folds import Fold
from cnfjax.fitting.fit.local.fields import Fields, about_level
from cnfjax.fitting.fit.local.objective import FieldLoss, FieldObjective
from cnfjax.fitting.fit.local.parts import LocalPart, density, global_part
from cnfjax.fitting.fit.marquardt import Iterate, as_vector, iterates
from cnfjax.fitting.fit.selection import Trained, Trainer
from cnfjax.fitting.fit.stacks import Run
from cnfjax.fitting.fit.training import Checkpoint
from cnfjax.models import MaxAffine, Model
from cnfjax.models.ranges import replace
from cnfjax.models.stencil import Stencil

# A step takes the cube of the number of parameters, which grows as the square of this.
_MOST_FEATURES = 24
_MEMBERS = 3
_PATIENCE = 20
# A richer candidate must have at most this share of a simpler one's error.
_CLEARLY = 0.8


class _Effort(NamedTuple):
    """It uses as many rows as have so many `cells`, but at least `rows`."""

    steps: int
    cells: float
    rows: int


_PILOT = _Effort(20, 2**16, 250)
_FULL = _Effort(70, 2**19, 500)
_LAST = _Effort(5, math.inf, 0)


class LocalCandidate(NamedTuple):
    parts: tuple[LocalPart, ...]
    objective: FieldObjective

    @property
    def order(self) -> int:
        stencil: Any = self.parts[0].network.stencil
        return stencil.order

    @property
    def is_sum(self) -> bool:
        return len(self.parts) > 1


class Local(NamedTuple):
    """The `core` of each run's checkpoint holds flat parameters."""

    candidate: LocalCandidate
    trained: Trained

    def model(self, table: Table, context: Any, is_zeroed: bool) -> Model:
        loss = self.candidate.objective.loss
        dtype = self.candidate.objective.fields.x.dtype
        raws = [jax.device_get(loss.raw(flat.astype(dtype))) for flat in self.trained.networks]
        models = [
            part.model([raw[index] for raw in raws], self.trained.shares, context, is_zeroed)
            for index, part in enumerate(self.candidate.parts)
        ]
        # This brings the offset, the names of the columns, and any term of strong convexity.
        samples = about_level(table.summary)
        flat = MaxAffine(np.zeros((1, samples.origin.size)), np.zeros(1))
        rest = samples.model(jax.tree.map(np.float64, flat))
        model = functools.reduce(operator.add, [*models, rest])
        return replace(model, stated=rest.stated) if context is None else model


@dataclasses.dataclass
class Search:
    """Without a `gradient_weight`, only the gradients count. `steps` is the most of any run."""

    trainer: Trainer
    table: Table
    gradient_weight: float | None
    steps: int | None

    @functools.cached_property
    def fields(self) -> Fields:
        trainer = self.trainer
        dtype = trainer.objective.values.dtype
        return Fields.of(self.table, trainer.standard, trainer.shuffle, dtype)

    def best(self, rival: Trained | None) -> Local | None:
        """Return `None` if the `rival` does better, or no density can have the stated shape."""
        local = None
        try:
            for local in self._better_and_better(rival):  # noqa: B007
                pass
        except KeyboardInterrupt:
            if rival is None and local is None:
                raise
            self.trainer.interrupted = True
        return local

    def _better_and_better(self, rival: Trained | None) -> Iterator[Local]:
        pilot = self._pilot()
        if pilot is None:
            return
        plain, run = pilot
        folds = [self.trainer.shuffle.fold(2 + index) for index in range(_MEMBERS)]
        limits = np.full(_MEMBERS, np.inf)
        if rival is None:
            yield Local(plain, Trained([run], np.ones(1)))
        else:
            # Each member is checked on the rows of one of the rival's, which cancels their noise.
            others = sorted(rival.runs, key=lambda run: -int(run.fold.start))[:_MEMBERS]
            folds = [other.fold for other in others]
            limits = np.array(list(map(self._score, others))) * _CLEARLY ** (2 * plain.is_sum)
            # A pilot that has seen few of the rows has more to gain.
            seen = self._rows(plain, _PILOT) / len(self.fields.x)
            if self._score(run) > limits.mean() * min((2 if plain.is_sum else 9) / seen, 16):
                return

        rich = self._candidate(self._density(plain.order, True), *plain.parts[1:])
        firsts = self._members([plain, rich], [folds[0]] * 2)
        candidate, run = _better(*zip([plain, rich], firsts, strict=True))
        if self._score(run) > 3 * limits[0]:
            return
        runs = [run, *self._members([candidate] * len(folds[1:]), folds[1:])]
        if sum(map(self._score, runs)) < limits.sum():
            yield Local(candidate, Trained.by_merit(sorted(runs, key=lambda run: run.best.error)))

    def _pilot(self) -> tuple[LocalCandidate, Run] | None:
        """Try each order briefly on the same rows, and then the best with a global part."""
        parts = filter(None, (self._density(order, False) for order in range(3)))
        candidates = [self._candidate(part) for part in parts]
        if not candidates:
            return None
        fold = self.trainer.shuffle.fold(0, 2)

        def tried(candidate: LocalCandidate) -> tuple[LocalCandidate, Run]:
            start = as_vector(candidate.objective.loss.layout)
            return candidate, self._run(candidate, start, start, fold, _PILOT)

        best = functools.reduce(_better, self._in_threads(tried, candidates))
        if self.table.summary.stated.bounds_slopes:
            return best
        rest = global_part(self.fields, self.table.summary, self.trainer.standard)
        return _better(best, tried(self._candidate(*best[0].parts, rest)))

    def _density(self, order: int, is_rich: bool) -> Any:
        stencil = Stencil(self.table.summary.space, order, None)
        if min(stencil.cells) < 1 or stencil.size > _MOST_FEATURES:
            return None
        return density(stencil, is_rich, self.fields, self.table.summary, self.trainer.standard)

    def _members(self, candidates: list[LocalCandidate], folds: list[Fold]) -> list[Run]:
        starts = [self._start(candidate.parts) for candidate in candidates]
        return self._in_threads(self._member, candidates, starts, folds)

    def _in_threads(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        with ThreadPoolExecutor(2) as pool:
            try:
                tasks = [pool.submit(function, *each) for each in zip(*arguments, strict=True)]
                return [task.result() for task in self.trainer.track(tasks, "training a density")]
            except KeyboardInterrupt:
                self.trainer.interrupted = True  # which ends the other threads' runs
                raise

    def _candidate(self, *parts: LocalPart) -> LocalCandidate:
        fields = self.fields
        metric: Any = None
        if fields.partials is not None:
            # An error of the gradient counts by its length in L2, against that of the gradients.
            stencil = Stencil(self.table.summary.space, 0, None)
            metric = stencil.weights.repeat(stencil.channels) ** -0.5
            size = np.square(fields.partials * metric).sum(1).mean() or 1
            weight = 1 if self.gradient_weight is None else self.gradient_weight
            metric = (metric * (weight / size) ** 0.5).astype(fields.x.dtype)
        networks = tuple(part.network for part in parts)
        has_values = self.gradient_weight is not None
        user_loss = self.trainer.objective.user_loss
        loss = FieldLoss(networks, self._start(parts), user_loss, metric, has_values)
        return LocalCandidate(
            parts, FieldObjective(jax.device_put(loss), fields, self.trainer.shuffle.weights)
        )

    def _start(self, parts: tuple[LocalPart, ...]) -> tuple[Any, ...]:
        return tuple(part.network.start(self.trainer.rng) for part in parts)

    def _member(self, candidate: LocalCandidate, raw: Any, fold: Fold) -> Run:
        start = as_vector(raw)
        run = self._run(candidate, start, start, fold, _FULL)
        if self._rows(candidate, _FULL) >= fold.others:
            return run
        last = self._run(candidate, run.best.core, start, fold, _LAST)
        later = last.history + np.array([run.history[-1, 0], 0, 0])
        return last._replace(history=np.vstack([run.history, later[1:]]))

    def _run(
        self, candidate: LocalCandidate, start: Floats, mean: Floats, fold: Fold, effort: _Effort
    ) -> Run:
        count = self._rows(candidate, effort)
        held_out = np.arange(fold.start, fold.end)[:count]
        problem = candidate.objective.on(fold.training_rows()[:count], held_out)
        steps = min(effort.steps, self.steps or effort.steps)
        path: list[Iterate] = []
        for iterate in iterates(problem, start, mean, _PATIENCE):
            path.append(iterate)
            if len(path) > steps or self.trainer.interrupted:
                break
        best = min(path, key=lambda iterate: iterate.error)
        square = candidate.objective.means(best.flat, held_out)[1]
        history = np.array([(step, *iterate[1:]) for step, iterate in enumerate(path)])
        return Run(Checkpoint(best.flat, best.error, best.training_error, square), history, fold)

    def _rows(self, candidate: LocalCandidate, effort: _Effort) -> int:
        rows = max(effort.rows, effort.cells / candidate.objective.work)
        return int(min(rows, len(self.fields.x)))

    def _score(self, run: Run) -> float:
        """The two kinds of model weigh the errors of gradients differently."""
        is_comparable = self.fields.partials is None
        return float(run.best.error**2 if is_comparable else run.best.squared_error)


def _better(simpler: Any, richer: Any) -> Any:
    """Choose between two candidates, each with its run on the same rows."""
    return richer if richer[1].best.error < _CLEARLY * simpler[1].best.error else simpler
