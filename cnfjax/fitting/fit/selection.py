"""Which networks to train, on which rows, and how to combine them.

Candidates of several architectures train briefly on the same rows; a mixture alone would blur
structure that a pure one finds. The best share fresh networks, each of which holds out different
rows. Small networks that fit closely are polished, unless the loss is more than squared errors of
values, or a shape constrains them. The average leaves out any network far worse than the best.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax.sharding import Mesh
from numpy.typing import ArrayLike

from cnfjax.arrays import Floats
from cnfjax.data.standard import Standard
from cnfjax.fitting.fit.budget import Budget
from cnfjax.fitting.fit.folds import Fold, Shuffle
from cnfjax.fitting.fit.objective import Objective
from cnfjax.fitting.fit.polish import polished
from cnfjax.fitting.fit.ridge import Prior, has_ridge
from cnfjax.fitting.fit.stacks import Member, Run, train
from cnfjax.fitting.fit.training import Blueprint, initial_state
from cnfjax.models import AffineMap, Core, Params
from cnfjax.models.architectures.base import Parameterisation
from cnfjax.models.architectures.contextual import Contextual
from cnfjax.models.architectures.smooth import Smooth
from cnfjax.models.cores.sum import Sum, merged
from cnfjax.models.shape import Shape
from cnfjax.progress import Track


class Growth(NamedTuple):
    """Which terms without a Lipschitz constant a network may have."""

    quadratic: bool
    power: bool

    @classmethod
    def of(cls, stated: Shape) -> "Growth":
        is_allowed = stated.strong_convexity is not None
        return cls(is_allowed and not stated.bounds_slopes, is_allowed)


class Candidate(NamedTuple):
    architecture: Smooth | Contextual
    prior: Prior


class Trained(NamedTuple):
    """The runs to average, best first."""

    runs: list[Run]
    shares: Floats

    @classmethod
    def by_merit(cls, runs: list[Run]) -> "Trained":
        # A hard fold raises only the held-out error. A run that went astray is worse on both.
        both = np.array([[run.best.error, run.best.training_error] for run in runs])
        shares = np.maximum(_merits(both[:, 0], 1.6, 4), _merits(both[:, 1], 1.6, 4))
        kept = np.flatnonzero(shares > 0.05)
        return cls([runs[index] for index in kept], shares[kept] / shares[kept].sum())

    @property
    def networks(self) -> list[Any]:
        """In standard coordinates."""
        return [run.best.core for run in self.runs]


@dataclasses.dataclass
class Trainer:
    standard: Standard
    shuffle: Shuffle
    objective: Objective
    budget: Budget
    optimizer: optax.GradientTransformation | None
    mesh: Mesh | None
    rng: np.random.Generator
    track: Track
    interrupted: bool = False

    def set(self, **arrays: Any) -> None:
        """Replace some of the objective's fields, in its precision."""
        cast = functools.partial(np.asarray, dtype=self.objective.values.dtype)
        self.objective = dataclasses.replace(self.objective, **jax.tree.map(cast, arrays))

    def each_of(self, networks: list[Params], shares: Any) -> Trained:
        """Train the members of an ensemble on, each on a fold of its own."""
        members = [
            self._member(
                start.architecture, start.unconstrained, Prior(0.1), self.shuffle.fold(fold)
            )
            for fold, start in enumerate(networks)
        ]
        runs = self._train(members, self.budget.steps, "training")
        kept = np.array([share for share, run in zip(shares, runs, strict=True) if run])
        return Trained(_started(runs), kept / kept.sum())

    def best_of(self, starts: Callable[[], Params]) -> Trained:
        """Train a given kind of network under a strong and a weak ridge, and keep the better."""

        def member(scale: float) -> Member:
            start = starts()
            fold = self.shuffle.fold(0)
            return self._member(start.architecture, start.unconstrained, Prior(scale), fold)

        members = [member(0.5)]
        if has_ridge(members[0].state.optimizer):
            members.append(member(0.03))
        runs = self._train(members, self.budget.steps_of_one, "training")
        best = min(_started(runs), key=_error)
        return Trained([best], np.ones(1))

    def ensemble(self, growth: Growth, may_polish: bool) -> Trained:
        """Try each candidate briefly on the same rows; then train the best on rotating folds."""
        budget = self.budget
        fold = self.shuffle.fold(0, 2)
        candidates = self._candidates(budget.pilot_scale, growth)
        members = [self._member_of(candidate, fold) for candidate in candidates]
        pilots = _started(self._train(members, budget.pilot_steps, "choosing a model"))
        pilot = min(pilots, key=_error)
        runs = [pilot]
        if not self.interrupted:
            runs = self._best_candidates(pilots, growth) or runs
            # A short run can do better than all the long ones, if those overfit.
            if _error(pilot) < _error(runs[0]):
                runs = [pilot, *runs[: budget.members - 1]]
        try:
            runs = sorted(self._polished(runs), key=_error) if may_polish else runs
        except KeyboardInterrupt:
            self.interrupted = True
        return Trained.by_merit(runs)

    def error_on_folds(self, like: Run) -> float:
        """The mean squared held-out error of two more networks of a run's architecture."""
        candidate = Candidate(like.best.core.architecture, Prior(0.3))
        if not isinstance(candidate.architecture, Contextual):
            return np.nan  # a `Shaped` start, which cannot be drawn afresh
        members = [self._member_of(candidate, self.shuffle.fold(index)) for index in (0, 1)]
        runs = self._train(members, self.budget.steps, "checking new contexts")
        # Their best states were chosen on those rows, which a model at a new context is not.
        errors = [
            run.best.squared_error * (run.history[-1, 2] / max(run.best.error, 1e-30)) ** 2
            for run in filter(None, runs)
        ]
        return float(np.mean(errors or [np.nan]))

    def _best_candidates(self, pilots: list[Run], growth: Growth) -> list[Run]:
        """Give each candidate members in proportion to `(best_error / error)**power`."""
        # More rows tell smaller differences from chance.
        power = max(10, pilots[0].fold.skipped / 80)
        scores = _merits(list(map(_error, pilots)), 1, power)
        counts = np.zeros(len(pilots))
        candidates = self._candidates(self.budget.scale, growth)
        members = []
        for fold in range(2, 2 + self.budget.members):
            chosen = np.argmax(scores / (2 * counts + 1))
            counts[chosen] += 1
            members.append(self._member_of(candidates[chosen], self.shuffle.fold(fold)))
        held_out = min(pilots, key=_error).history[:, 2]
        is_gaining = held_out[-1] < 0.75 * held_out[len(held_out) // 2]
        # With gradients, a row says so much that the steps limit the error.
        is_long = is_gaining or self.objective.gradients is not None
        steps = self.budget.long_steps if is_long else self.budget.steps
        return sorted(filter(None, self._train(members, steps, "training")), key=_error)

    def _candidates(self, scale: int, growth: Growth) -> list[Candidate]:
        """A general architecture, and four that find structure which the general one would blur."""
        # A shared matrix can find the few directions that matter among many. Else it adds noise.
        smooth = functools.partial(
            Smooth,
            projected=self.standard.points.shape[1] >= 12,
            strong_convexity=0.0 if growth.quadratic else None,
        )
        general = smooth(((1, 64 * scale),), ((32 * scale, 1),), full_norm=True, column_hinges=True)
        one_maximum = smooth(((1, 160 * scale),))
        ridges = smooth(norms=((96 * scale, 1),))
        many_small = smooth(
            ((8 * scale, 8),), ((16 * scale, 4),), full_norm=True, power=growth.power
        )
        by_column = smooth(full_norm=True, column_hinges=True, column_maxima=True)
        contexts = self.objective.contexts
        if contexts is not None:
            moved = functools.partial(Contextual, context=contexts.shape[1])
            # Norms give a solver second-order cones, on which it is faster and fails less often.
            terms = (32 * scale, 1), (8 * scale, 4)
            norms = smooth(norms=terms, full_norm=True, column_hinges=True)
            kinds = [
                moved(norms),
                moved(
                    dataclasses.replace(norms, column_hinges=False, power=growth.power), features=4
                ),
                moved(smooth(norms=((64 * scale, 1),))),
                moved(smooth(((2, 32 * scale),)), features=4),
            ]
            return [Candidate(kind, Prior(strength)) for strength in (0.1, 0.6) for kind in kinds]
        # Those that compile slowly come first, which keeps the cores evenly busy.
        distinct = [
            Candidate(general, Prior(0.6, sparse=True)),
            Candidate(many_small, Prior(1.0, sparse=True)),
            Candidate(by_column, Prior(0.5)),
            Candidate(one_maximum, Prior(0.08)),
            Candidate(ridges, Prior(0.15)),
        ]
        if self.budget.scale > 2:
            # So much data outweighs any prior, and a sum of maxima has more pieces than planes.
            return [*distinct, Candidate(smooth(((4, 40 * scale),)), Prior(0.08))]
        return [
            *distinct,
            Candidate(general, Prior(0.15)),
            Candidate(many_small, Prior(0.4, sparse=True)),
            Candidate(many_small, Prior(0.1)),
        ]

    def _member_of(self, candidate: Candidate, fold: Fold) -> Member:
        sizes = self.standard.points.shape[1], len(self.objective.columns)
        start = candidate.architecture.init(self.rng.standard_normal, *sizes)
        return self._member(candidate.architecture, start, candidate.prior, fold)

    def _member(self, architecture: Parameterisation, raw: Any, prior: Prior, fold: Fold) -> Member:
        blueprint = Blueprint.of(architecture, raw, self.optimizer)
        state = initial_state(blueprint, self.objective, raw, prior)
        return Member(blueprint, state, fold, self.rng.integers(2**32, dtype=np.uint32))

    def _train(self, members: list[Member], steps: int, stage: str) -> list[Run | None]:
        runs, self.interrupted = train(
            members, self.objective, steps, self.budget.batch_size, self.mesh, self.track, stage
        )
        return runs

    def _polished(self, runs: list[Run]) -> list[Run]:
        """Polish the first runs, if they fit closely, for as long as that pays."""
        objective = self.objective
        runs = list(runs)
        options = objective.contexts, objective.fixed, objective.user_loss, self.optimizer
        has_both = objective.gradients is not None and objective.gradient_metric is None
        is_plain = not (has_both or objective.limits.are_stated) and all(o is None for o in options)
        if self.interrupted or not is_plain or not 0 < _error(runs[0]) < 0.02:
            return runs
        for index, run in enumerate(self.track(runs[:2], "polishing")):
            best = polished(run.best, self.standard, self.shuffle, run.fold)
            history = run.history.copy()
            history[-1, 2] = min(history[-1, 2], best.error)
            runs[index] = run._replace(best=best, history=history)
            if _error(runs[index]) > 0.85 * _error(run):
                break
        return runs


def _started(runs: list[Run | None]) -> list[Run]:
    """An interrupt before any step leaves nothing to return, and so goes on to the caller."""
    if not any(runs):
        raise KeyboardInterrupt
    return [run for run in runs if run]


def _error(run: Run) -> float:
    return float(run.best.error)


def _merits(errors: ArrayLike, allowance: float, power: float) -> Floats:
    """1 for errors within `allowance` times the least, and falling off as a power beyond."""
    finite = np.asarray(errors).clip(1e-12, 1e12)
    return np.minimum(1, allowance * finite.min() / finite) ** power


def average(cores: list[Core], shares: Floats) -> Core:
    if len(cores) == 1:
        return cores[0]
    scaled = [core.precompose(AffineMap(scale=s)) for core, s in zip(cores, shares, strict=True)]
    return merged(Sum.of(scaled))
