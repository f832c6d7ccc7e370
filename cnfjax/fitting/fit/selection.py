"""Which networks to train, on which rows, and how to combine them."""

import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from numpy.typing import ArrayLike

from cnfjax.arrays import Floats
from cnfjax.data.samples import Samples
from cnfjax.data.standard import Standard
from cnfjax.fitting.fit.evidence import Prior
from cnfjax.fitting.fit.objective import Objective
from cnfjax.fitting.fit.polish import polished
from cnfjax.fitting.fit.run import ROUNDS, Run, Split
from cnfjax.host.progress import Track
from cnfjax.models import AffineMap, Core, Params
from cnfjax.models.architectures.base import Parameterisation
from cnfjax.models.architectures.smooth import Smooth
from cnfjax.models.cores.sum import Sum

_FOLDS = 10
_MAX_HELD_OUT = 4096
_MIN_POINTS_TO_HOLD_OUT = 5
_MEMBERS = 8
_STEPS = 10_000


class Candidate(NamedTuple):
    architecture: Smooth
    prior: Prior


class Trained(NamedTuple):
    """A core in standard coordinates, and the runs that it averages, best first."""

    core: Core
    runs: list[Run]
    shares: Floats


class Trainer(NamedTuple):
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
            self._run(start.architecture, start.unconstrained, Prior(scale), split, steps)
            for scale in ((0.5, 0.03) if self.optimizer is None else (0.0,))
            for start in [starts()]
        ]
        self._train(runs, "training")
        best = min(runs, key=_error)
        return Trained(best.best.core, [best], np.ones(1))

    def ensemble(self) -> Trained:
        """Try each candidate briefly on the same rows; then train the best on rotating folds."""
        candidates, split = self._candidates(), self._splitter()
        steps = self.steps or self._affordable_steps()
        pilots = [
            self._follow(candidate, split([0, 1]), -(-steps // 2)) for candidate in candidates
        ]
        self._train(pilots, "choosing a model")

        # Give each candidate members in proportion to `(best_error / error)**10`.
        scores = _merits(list(map(_error, pilots)), 1, 10)
        counts = np.zeros(len(pilots))
        members = []
        for fold in range(2, 2 + _MEMBERS):
            chosen = np.argmax(scores / (2 * counts + 1))
            counts[chosen] += 1
            members.append(self._follow(candidates[chosen], split([fold]), steps))
        self._train(members, "training")

        runs, pilot = sorted(members, key=_error), min(pilots, key=_error)
        if _error(pilot) < _error(runs[0]):
            runs.insert(0, pilot)
        self._polish(runs)
        runs.sort(key=_error)

        # A hard fold raises only the held-out error. A run that went astray is worse on both.
        both = np.array([[run.best.error, run.best.training_error] for run in runs])
        shares = np.maximum(_merits(both[:, 0], 1.6, 4), _merits(both[:, 1], 1.6, 4))
        kept = np.flatnonzero(shares > 0.05)
        runs, shares = [runs[index] for index in kept], shares[kept] / shares[kept].sum()
        return Trained(_average([run.best.core for run in runs], shares), runs, shares)

    def _candidates(self) -> list[Candidate]:
        """A general architecture, and four that find structure which the general one would blur."""
        scale = self._scale()
        # A shared matrix can find the few directions that matter among many. Else it adds noise.
        smooth = functools.partial(Smooth, projected=self.standard.points.shape[1] >= 12)
        general = smooth(((1, 64 * scale),), ((32 * scale, 1),), full_norm=True, column_hinges=True)
        one_maximum = smooth(((1, 160 * scale),))
        ridges = smooth(norms=((96 * scale, 1),))
        many_small = smooth(((8 * scale, 8),), ((16 * scale, 4),), full_norm=True)
        by_column = smooth(full_norm=True, column_hinges=True, column_maxima=True)
        return [
            Candidate(general, Prior(0.6, sparse=True)),
            Candidate(many_small, Prior(1.0, sparse=True)),
            Candidate(one_maximum, Prior(0.08)),
            Candidate(ridges, Prior(0.15)),
            Candidate(by_column, Prior(0.5)),
            Candidate(general, Prior(0.15)),
            Candidate(many_small, Prior(0.4, sparse=True)),
            Candidate(many_small, Prior(0.1)),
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

    def _follow(self, candidate: Candidate, split: Split, steps: int) -> Run:
        sizes = self.standard.points.shape[1], len(self.objective.columns)
        start = candidate.architecture.init(self.rng.standard_normal, *sizes)
        return self._run(candidate.architecture, start, candidate.prior, split, steps)

    def _run(
        self, architecture: Parameterisation, start: Any, prior: Prior, split: Split, steps: int
    ) -> Run:
        (rng,) = self.rng.spawn(1)
        return Run(architecture, start, prior, self.objective, split, steps, self.optimizer, rng)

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
    cores = [core.precompose(AffineMap(scale=s)) for core, s in zip(cores, shares, strict=True)]
    alike: dict[tuple[str, int], list[Core]] = {}
    for term in (term for core in cores for term in core.terms):
        size = jax.tree.leaves(term)[0].shape[1]
        alike.setdefault((type(term).__name__, size), []).append(term)
    terms = [jax.tree.map(lambda *a: np.concatenate(a), *alike[key]) for key in sorted(alike)]
    affine = np.sum([np.append(core.slope, core.intercept) for core in cores], 0)
    return Sum(affine[:-1], affine[-1], tuple(terms))
