"""The nonlinear steps of a `Program`: their values, their conjugates and their CVXPY forms."""

import abc
import dataclasses
import functools
import itertools
from typing import Any, ClassVar

import numpy as np
from scipy import sparse
from scipy.special import xlogy

from cnfjax.arrays import Floats, Indices
from cnfjax.models.values import powers, smooth_maxima, smooth_norms

# At this temperature, relative to its planes, a log-sum-exp is their maximum to within rounding.
_COLD = 1e-9
_WALL = 1e4


@dataclasses.dataclass(frozen=True)
class Stage(abc.ABC):
    """New variables, each a convex function `phi` of one run of `matrix @ earlier + constants`.

    Those runs are the `heights`, shaped (runs, planes). There is a temperature for each.
    """

    matrix: Any
    constants: Floats
    temperatures: Floats

    # Scaling the heights and the temperatures by `s` scales `phi` by `s ** degree`.
    degree: ClassVar[int] = 1
    # Whether `phi` rises one for one with a constant added to all the heights.
    is_maximum: ClassVar[bool] = False

    @property
    def runs(self) -> int:
        return len(self.temperatures)

    def heights(self, earlier: Floats) -> Floats:
        return (self.matrix @ earlier[: self.matrix.shape[1]] + self.constants).reshape(
            self.runs, -1
        )

    def recession(self) -> "Stage":
        """What it becomes far out, in the directions where that is finite."""
        zeros = {"constants": 0 * self.constants, "temperatures": 0 * self.temperatures}
        return dataclasses.replace(self, **zeros)

    def as_planes(self) -> "Stage":
        """A maximum of planes in its place, if it is one where it matters."""
        return self

    @abc.abstractmethod
    def values(self, heights: Floats) -> Floats: ...

    @abc.abstractmethod
    def conjugate(self, duals: Floats) -> tuple[Floats, Floats]:
        """A `p` near `duals` and a cost, with `phi(h) >= p . h - cost` for all `h`."""

    @abc.abstractmethod
    def expression(self, heights: Any, temperatures: Floats, sizes: Floats) -> Any:
        """In CVXPY, for any number of copies of the runs. `sizes` are about those of the values."""

    def _of_runs(self, function: Any, heights: Floats) -> Floats:
        return function(heights.reshape(-1, 1), self.temperatures[:, None])[:, 0]


def rows_of(heights: Any) -> list[Any]:
    return [heights[row] for row in range(heights.shape[0])]


class Maxima(Stage):
    """`t log mean exp(h / t)`, which at `t = 0` is `max(h)`."""

    is_maximum = True

    def values(self, heights: Floats) -> Floats:
        return self._of_runs(smooth_maxima, heights) if self.temperatures.any() else heights.max(1)

    def conjugate(self, duals: Floats) -> tuple[Floats, Floats]:
        p = np.maximum(duals, 0)
        p[p.sum(1) == 0] = 1
        p = p / p.sum(1, keepdims=True)
        return p, self.temperatures * xlogy(p, p * p.shape[1]).sum(1)

    @staticmethod
    def expression(heights: Any, temperatures: Floats, sizes: Floats) -> Any:
        import cvxpy as cp

        is_warm = temperatures > _COLD * sizes
        if not is_warm.any():
            return cp.max(heights, axis=1)
        t = temperatures[is_warm]
        runs = sparse.eye_array(len(is_warm), format="csc")
        divisors = np.broadcast_to(t[:, None], (len(t), heights.shape[1]))
        sums = cp.log_sum_exp(cp.multiply(1 / divisors, heights[is_warm]), axis=1)
        warm = runs[:, is_warm] @ cp.multiply(t, sums - np.log(heights.shape[1]))
        return (
            warm if is_warm.all() else warm + runs[:, ~is_warm] @ cp.max(heights[~is_warm], axis=1)
        )


class Norms(Stage):
    """`sqrt(|h|^2 + t^2) - t`."""

    def values(self, heights: Floats) -> Floats:
        return self._of_runs(smooth_norms, heights)

    def conjugate(self, duals: Floats) -> tuple[Floats, Floats]:
        p = duals / np.maximum(1, np.linalg.norm(duals, axis=1, keepdims=True))
        squares = np.minimum(np.square(p).sum(1), 1)
        return p, self.temperatures * squares / (1 + np.sqrt(1 - squares))

    @staticmethod
    def expression(heights: Any, temperatures: Floats, sizes: Floats) -> Any:
        import cvxpy as cp

        return cp.norm(cp.hstack([heights, temperatures[:, None]]), 2, axis=1) - temperatures


class Squares(Stage):
    """`|h|^2 / 2`, of a single run. Far out it is finite only where `h` stays constant."""

    degree = 2

    def recession(self) -> Stage:
        return Maxima(0 * self.matrix[:1], np.zeros(1), np.zeros(1))

    def values(self, heights: Floats) -> Floats:
        return np.square(heights).sum(1) / 2

    def conjugate(self, duals: Floats) -> tuple[Floats, Floats]:
        return duals, self.values(duals)

    @staticmethod
    def expression(heights: Any, temperatures: Floats, sizes: Floats) -> Any:
        import cvxpy as cp

        return cp.hstack([cp.sum_squares(row) / 2 for row in rows_of(heights)])


@dataclasses.dataclass(frozen=True)
class Powers(Stage):
    """`t (h / t)^exponent`, of single heights that are never negative."""

    exponent: float

    def recession(self) -> Stage:
        """Far out it is infinite wherever `h` rises, for which a steep wall stands."""
        return Maxima(_WALL * self.matrix, 0 * self.constants, 0 * self.temperatures)

    def values(self, heights: Floats) -> Floats:
        return self._of_runs(functools.partial(powers, exponent=self.exponent), heights)

    def conjugate(self, duals: Floats) -> tuple[Floats, Floats]:
        p = np.maximum(duals, 0)
        excess = self.exponent - 1
        return p, self.temperatures * excess * (p[:, 0] / self.exponent) ** (self.exponent / excess)

    def expression(self, heights: Any, temperatures: Floats, sizes: Floats) -> Any:
        import cvxpy as cp

        # Its own temperatures, since no context moves them.
        t = np.resize(self.temperatures, len(sizes))
        ratios = cp.multiply(1 / np.where(t > 0, t, 1), cp.pos(heights[:, 0]))
        return cp.multiply(t, cp.power(ratios, self.exponent, approx=False))


@dataclasses.dataclass(frozen=True)
class TailMeans(Stage):
    """For each run, the mean of its `count` largest heights."""

    counts: Indices

    def values(self, heights: Floats) -> Floats:
        sums = np.sort(heights)[:, ::-1].cumsum(1)
        return sums[np.arange(self.runs), self.counts - 1] / self.counts

    def conjugate(self, duals: Floats) -> tuple[Floats, Floats]:
        """Each `p` is a probability with no entry above `1 / count`."""
        most = 1 / self.counts[:, None]
        p = duals.clip(0, most)
        p /= np.maximum(p.sum(1, keepdims=True), 1)
        room = most - p
        lacking = (1 - p.sum(1, keepdims=True)) / np.maximum(room.sum(1, keepdims=True), 1e-300)
        return p + room * lacking.clip(0, 1), np.zeros(self.runs)

    def expression(self, heights: Any, temperatures: Floats, sizes: Floats) -> Any:
        import cvxpy as cp

        pairs = zip(rows_of(heights), itertools.cycle(self.counts.tolist()))
        return cp.hstack([cp.sum_largest(row, k) / k for row, k in pairs])
