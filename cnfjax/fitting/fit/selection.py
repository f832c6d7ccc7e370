"""Which networks to train, on which rows, and how to combine them."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import optax
from numpy.typing import ArrayLike

from cnfjax.arrays import Floats
from cnfjax.data.samples import Samples
from cnfjax.data.standard import Standard
from cnfjax.fitting.fit.designs import Given, Smooth
from cnfjax.fitting.fit.objective import Objective
from cnfjax.fitting.fit.polish import polished
from cnfjax.fitting.fit.run import ROUNDS, Run, Split
from cnfjax.host.progress import Track
from cnfjax.models import Core, Params
from cnfjax.models.cores.sum import Sum

_FOLDS = 10
_MAX_HELD_OUT = 4096
_MIN_POINTS_TO_HOLD_OUT = 5
_MEMBERS = 8
_STEPS = 10_000


class Recipe(NamedTuple):
    design: Smooth
    caution: float
    sparse: bool


class Trained(NamedTuple):
    """A core in standard coordinates, and the runs that it averages, best first."""

    core: Core
    runs: list[Run]
    shares: Floats


class Workshop(NamedTuple):
    samples: Samples
    standard: Standard
    objective: Objective
    steps: int | None
    optimizer: optax.GradientTransformation | None
    rng: np.random.Generator
    track: Track

    def best_of(self, starts: Callable[[], Params]) -> Trained:
        """Train a given kind of network under a strong and a weak ridge, and keep the better."""
        split, steps = self._splitter()([0]), self.steps or 2 * self._affordable_steps()
        runs = [
            self._run(Given(), Given.start(starts()), caution, split, steps)
            for caution in ((0.5, 0.03) if self.optimizer is None else (0.0,))
        ]
        self._train(runs, "training")
        best = min(runs, key=_error)
        return Trained(best.best.core, [best], np.ones(1))

    def ensemble(self) -> Trained:
        """Try each recipe briefly on the same rows; then train the best on rotating folds."""
        recipes, split = self._recipes(), self._splitter()
        steps = self.steps or self._affordable_steps()
        scouts = [self._follow(recipe, split([0, 1]), -(-steps // 2)) for recipe in recipes]
        self._train(scouts, "choosing a model")

        # Seats go by Sainte-Lague's rule, so near ties share them, which varies the members.
        votes, seats, members = _merits(list(map(_error, scouts)), 1, 10), np.zeros(len(scouts)), []
        for fold in range(2, 2 + _MEMBERS):
            chosen = np.argmax(votes / (2 * seats + 1))
            seats[chosen] += 1
            members.append(self._follow(recipes[chosen], split([fold]), steps))
        self._train(members, "training")

        runs, scout = sorted(members, key=_error), min(scouts, key=_error)
        if _error(scout) < _error(runs[0]):
            runs.insert(0, scout)
        self._polish(runs)
        runs.sort(key=_error)

        # A hard fold raises only the held-out error. A run that went astray is worse on both.
        both = np.array([[run.best.error, run.best.training_error] for run in runs])
        shares = np.maximum(_merits(both[:, 0], 1.6, 4), _merits(both[:, 1], 1.6, 4))
        kept = np.flatnonzero(shares > 0.05)
        runs, shares = [runs[index] for index in kept], shares[kept] / shares[kept].sum()
        return Trained(_average([run.best.core for run in runs], shares), runs, shares)

    def _recipes(self) -> list[Recipe]:
        """A general design, and four that find structure which the general one would blur."""
        scale = self._scale()
        general = Smooth(((1, 64 * scale),), ((32 * scale, 1),), bowl=True, hinges=True)
        one_maximum = Smooth(((1, 160 * scale),))
        ridges = Smooth(norms=((96 * scale, 1),))
        many_small = Smooth(((8 * scale, 8),), ((16 * scale, 4),), bowl=True)
        by_column = Smooth(bowl=True, hinges=True, extremes=True)
        return [
            Recipe(general, 0.6, True),
            Recipe(many_small, 1.0, True),
            Recipe(one_maximum, 0.08, False),
            Recipe(ridges, 0.15, False),
            Recipe(by_column, 0.5, False),
            Recipe(general, 0.15, False),
            Recipe(many_small, 0.4, True),
            Recipe(many_small, 0.1, False),
        ]

    def _scale(self) -> int:
        count, dim = self.standard.points.shape
        return 1 if count < 1000 * (dim + 1) else 2 if count < 8000 * (dim + 1) else 4

    def _affordable_steps(self) -> int:
        """Fewer for few samples, and where a step costs more. The clock never enters."""
        count, dim = self.standard.points.shape
        cost = max(1, (25 + min(dim, 100)) / 45)
        return round(_STEPS * min(1, (count / 400) ** 0.5 + 0.05) / cost)

    def _splitter(self) -> Callable[[Sequence[int]], Split]:
        """Rows at the same point share a fold, or held-out error would flatter the model."""
        starts, weights = self.samples.starts_of_distinct_points(), self.samples.weights
        places = np.repeat(self.rng.permutation(len(starts)), np.diff(starts, append=len(weights)))
        folds = min(len(starts), max(_FOLDS, len(starts) // _MAX_HELD_OUT))

        def split(chosen: Sequence[int]) -> Split:
            if not holds_out(self.samples):
                return Split(np.arange(len(weights)), np.arange(len(weights)), weights)
            held = np.isin(places % folds, np.array(chosen) % folds)
            return Split(np.flatnonzero(~held), np.flatnonzero(held), weights)

        return split

    def _follow(self, recipe: Recipe, split: Split, steps: int) -> Run:
        sizes = self.standard.points.shape[1], len(self.objective.columns)
        start = recipe.design.start(self.rng, *sizes, recipe.sparse)
        return self._run(recipe.design, start, recipe.caution, split, steps)

    def _run(
        self, design: Given | Smooth, start: Any, caution: float, split: Split, steps: int
    ) -> Run:
        (rng,) = self.rng.spawn(1)
        return Run(design, start, caution, self.objective, split, steps, self.optimizer, rng)

    def _train(self, runs: list[Run], stage: str) -> None:
        # A step is too small for XLA to spread over cores, so each core takes whole runs.
        with ThreadPoolExecutor(min(len(runs), os.cpu_count() or 1)) as pool:
            for index in self.track(range(ROUNDS), stage):
                list(pool.map(Run.advance, runs, [index] * len(runs)))

    def _polish(self, runs: list[Run]) -> None:
        """Polish the first runs, if they fit closely, for as long as that pays."""
        objective = self.objective
        options = (
            objective.gradients,
            objective.metric,
            objective.box,
            objective.user_loss,
            self.steps,
            self.optimizer,
        )
        if any(option is not None for option in options) or not 0 < _error(runs[0]) < 0.02:
            return
        for run in self.track(runs[:4], "polishing"):
            before, run.best = run.best, polished(run.best, self.standard, run.split)
            if run.best.error > 0.85 * before.error:
                break


def holds_out(samples: Samples) -> bool:
    return len(samples.starts_of_distinct_points()) >= _MIN_POINTS_TO_HOLD_OUT


def _error(run: Run) -> float:
    return run.best.error


def _merits(errors: ArrayLike, allowance: float, power: int) -> Floats:
    """1 for errors within `allowance` times the least, and falling off as a power beyond."""
    finite = np.asarray(errors).clip(1e-12, 1e12)
    return np.minimum(1, allowance * finite.min() / finite) ** power


def _average(cores: list[Sum], shares: Floats) -> Sum:
    """Terms of one kind and size go into one array."""
    alike: dict[tuple[Any, int], list[tuple[Any, ...]]] = {}
    for core, share in zip(cores, shares, strict=True):
        for terms in core.terms:
            arrays = terms.slopes, terms.intercepts, terms.temperatures, share * terms.weights
            alike.setdefault((type(terms), terms.slopes.shape[1]), []).append(arrays)
    merged = tuple(
        kind(*map(np.concatenate, zip(*alike[kind, size], strict=True)))
        for kind, size in sorted(alike, key=lambda key: (key[0].__name__, key[1]))
    )
    slope, intercept = (
        shares @ np.array(a) for a in zip(*((c.slope, c.intercept) for c in cores), strict=True)
    )
    return Sum(slope, intercept, merged)
