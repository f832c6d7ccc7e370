"""The ridge and the number of planes, chosen on held-out points."""

from collections.abc import Callable

import numpy as np
from scipy.interpolate import PchipInterpolator
from scipy.special import softmax

from cnfjax.data.samples import Samples
from cnfjax.fitting.interpolation.planes import Planes
from cnfjax.host.kernel import HostKernel
from cnfjax.solvers.regression.problem import Loss

# From some samples, a ridge and a number of planes.
RoughFit = Callable[[Samples, float, int | None], Planes]

_FOLDS = 4
_ENOUGH_HELD_OUT = 600
_MAX_ROWS = 2**16
_COUNTS = 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128
_RIDGES_TRIED = 5
# Of ten. The least counts as no ridge, and the greatest leaves a plane.
_POWERS, _FIRST = (-8, -4.5, -3, -2, -1, 0, 2), (3, 4)


class Validation:
    """Rows at one point share a fold. With many points, fewer folds take a turn."""

    def __init__(self, samples: Samples, loss: Loss, fit: RoughFit, kernel: HostKernel) -> None:
        self.loss, self.fit, self.kernel = loss, fit, kernel
        starts = samples.starts_of_distinct_points()
        self.count = len(starts)
        places = np.random.default_rng(0).permutation(self.count)
        places = places.repeat(np.diff(starts, append=len(samples.rows)))
        turns = min(_FOLDS, -(-_ENOUGH_HELD_OUT * _FOLDS // self.count)) * (self.count >= _FOLDS)
        self.splits = [
            tuple(
                samples.take((places < _MAX_ROWS) & ((places % _FOLDS == fold) == held))
                for held in (False, True)
            )
            for fold in range(turns)
        ]
        self.errors: dict[tuple[float, int | None], tuple[float, float]] = {}

    def cost(self, ridge: float, count: int | None) -> float:
        if (ridge, count) not in self.errors:
            parts = []
            for training, held in self.splits:
                planes = self.fit(training, ridge, count)
                errors = held.values - self.kernel.best_planes(held.points, *planes[:2], "")[0]
                # Under their roots, uneven weights let no choice give up the light samples.
                sums = np.stack([errors**2, 1 + 0 * errors]) @ held.weights
                parts.append([self.loss(errors) @ held.weights**0.5, *sums])
            loss, squares, total = np.sum(parts, 0)
            self.errors[ridge, count] = loss, (squares / total) ** 0.5
        return self.errors[ridge, count][0]

    def rmse(self, ridge: float, count: int | None) -> float | None:
        """That of the nearest ridge that was tried."""
        if not self.errors:
            return None
        tried = [key for key in self.errors if key[1] == count]
        nearest = min(tried, key=lambda key: abs(np.log((key[0] + 1e-9) / (ridge + 1e-9))))
        return float(self.errors[nearest][1])

    def best_count(self, ridge: float) -> int:
        """More planes must cut the loss by a hundredth; two failures in a row end the search."""
        best = 0
        for index in self.kernel.track(
            range(1, len(_COUNTS) * bool(self.splits)), "choosing planes"
        ):
            least = self.cost(ridge, _COUNTS[best])
            if index > best + 2 or least <= 1e-10 * self.cost(ridge, 1):
                break
            if self.cost(ridge, _COUNTS[index]) < 0.99 * least:
                best = index
        return _COUNTS[best]

    def best_ridge(self, count: int | None) -> float:
        """The mean of the ridges in the range tried, on a log scale, weighted by their merit.

        With few points the least held-out loss is mostly luck. The range grows at its better end.
        """
        if not self.splits:
            return 0.0
        sharpness, first, last = 2 * self.count**0.5, *_FIRST
        for tried in self.kernel.track(range(2, _RIDGES_TRIED + 1), "choosing the ridge"):
            powers = _POWERS[first : last + 1]
            losses = sharpness * np.log([self.cost(_ridge(p), count) + 1e-300 for p in powers])
            left = losses[0] if first > 0 else np.inf
            right = losses[-1] if last < len(_POWERS) - 1 else np.inf
            if tried == _RIDGES_TRIED or min(left, right) > losses.min() + 3:
                break
            first, last = (first - 1, last) if left < right else (first, last + 1)
        grid = np.linspace(powers[0], powers[-1], 100)
        return _ridge(softmax(-PchipInterpolator(powers, losses)(grid)) @ grid)


def _ridge(power: float) -> float:
    return 0.0 if power < -6 else float(f"{10**power:.2g}")
