"""A subgradient for each sample, from the values alone, and the least Lipschitz constant.

An estimated gradient is shrunk into the Lipschitz ball, mostly along the directions in which the
samples vary least. It is then projected on the slopes whose plane touches its sample and stays
under the others. If that leaves the ball, it moves toward the shortest such slope.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from cnfjax.arrays import Floats, Indices
from cnfjax.data import contradictions
from cnfjax.data.samples import Samples
from cnfjax.data.whitening import Metric, Whitening
from cnfjax.fitting.interpolation.bulk import BulkProjector
from cnfjax.kernel.host import HostKernel
from cnfjax.solvers.subgradient import Halfspaces, Projection, nearest_subgradient

# Where the samples vary this much less in one direction than in another, an estimated slope can
# be far longer than the data needs. It is then held to a multiple of the length that is needed.
_THIN = 30
_HEADROOM = 5
# How much cheaper it is to move a slope across the hull, where no sample notices, than along it.
_ACROSS = 100
# Samples are solved in ever larger blocks, since the first few often settle the matter.
_BLOCK_ENDS = np.r_[16, 256, 4096, 2**16 : 2**23 : 2**18]


@dataclass(frozen=True)
class Subgradients:
    """For each sample, the set of slopes whose plane through it stays under all the samples.

    Slopes are whitened, and within `halfspaces`. A plane may pass above a sample by
    `slack`, which is met to within `accuracy`. With a `known` member of each, none is refused.
    With `shares`, each sample tries that share of the slack first.
    """

    samples: Samples
    whitening: Whitening
    halfspaces: Halfspaces
    slack: float
    accuracy: float
    kernel: HostKernel
    known: Floats | None = None
    shares: Floats | float = 1.0

    def choose(self, estimates: Floats, lipschitz: float | None) -> tuple[Floats, float]:
        """A member of each set near its estimate; and `lipschitz`, or the smallest feasible one."""
        user = self.whitening.user
        standard = self.whitening.standard
        rank = self.whitening.rank
        estimates = np.pad(estimates, ((0, 0), (0, len(user.scales) - rank)))
        if lipschitz is not None:
            return self._nearest_in_ball(estimates, user, lipschitz), lipschitz
        slopes = self._nearest(estimates)
        if standard.scales[:rank].max() > _THIN * standard.scales[:rank].min():
            radius = _HEADROOM * self._smallest_constant(slopes, standard)
            if standard.lengths(slopes).max() > radius:
                slopes = self._nearest_in_ball(estimates, standard, radius)
        return slopes, self._smallest_constant(slopes, user)

    def _nearest(self, estimates: Floats) -> Floats:
        """Project each estimate on its set. An empty set proves that the data is not convex.

        Distance is measured halfway between whitened and standardised coordinates. The first
        alone would run up huge slopes where the samples barely vary; the second, ignore them.
        """
        points = self.whitening.points
        values = self.samples.values
        highest, _ = self.kernel.best_planes(estimates, points, -values, "checking slopes")
        own = np.einsum("nd,nd->n", estimates, points) - values
        is_crossing = (
            estimates @ self.halfspaces.normals > self.halfspaces.limits + self.accuracy
        ).any(1)
        is_above = highest > own + self.shares * (self.slack + self.accuracy)
        outside = np.flatnonzero(is_above | is_crossing)

        scales = self.whitening.standard.scales**0.5
        scales[self.whitening.rank :] *= _ACROSS
        metric = Metric(self.whitening.standard.axes, scales)
        slopes = estimates.copy()
        for sample, found in self._projections(metric, outside, estimates, "choosing slopes"):
            if found.slope is not None:
                slopes[sample] = found.slope
            elif self.known is not None:
                slopes[sample] = self.known[sample]
            else:
                raise contradictions.no_subgradient(self.samples, sample, found)
        return slopes

    def _smallest_constant(self, slopes: Floats, metric: Metric) -> float:
        """The largest, over the samples, of the length of the shortest slope in the set."""
        lengths = metric.lengths(slopes)
        order = np.argsort(-lengths)
        shortest = self._shortest(slopes, metric, order, "finding the Lipschitz constant")
        smallest = 0.0
        for sample in order:
            # A known member of the set bounds its shortest one, so most samples need no solve.
            if lengths[sample] <= smallest * (1 + 1e-9):
                break
            smallest = max(smallest, float(metric.lengths(next(shortest)[0])))
        return smallest

    def _nearest_in_ball(self, estimates: Floats, metric: Metric, radius: float) -> Floats:
        """Move each projection that is too long toward the shortest of its set, until it fits."""
        slopes = self._nearest(shrink_into_ball(estimates, metric, radius))
        too_long = np.flatnonzero(metric.lengths(slopes) > radius)
        if len(too_long) == 0:
            return slopes
        found = self._shortest(slopes, metric, too_long, "bounding slopes")
        inner = np.array([slope for slope, _ in found])
        lengths = metric.lengths(inner)
        worst = lengths.argmax()
        if self.known is None and lengths[worst] > radius * (1 + 1e-9):
            _, proof = next(self._shortest(slopes, metric, too_long[[worst]], "bounding slopes"))
            raise contradictions.too_steep(
                self.samples, too_long[worst], proof, radius, lengths[worst]
            )

        # The share t solves |start + t step| = radius.
        start = metric.slopes(inner)
        step = metric.slopes(slopes[too_long] - inner)
        along = (start * step).sum(1)
        room = np.maximum(radius**2 - lengths**2, 0)
        divisor = along + np.sqrt(along**2 + np.square(step).sum(1) * room)
        share = np.divide(room, divisor, out=np.zeros_like(room), where=divisor > 0)
        slopes[too_long] = inner + share[:, None] * (slopes[too_long] - inner)
        return slopes

    def _shortest(
        self, slopes: Floats, metric: Metric, rows: Indices, stage: str
    ) -> Iterator[tuple[Floats, Projection]]:
        for sample, found in self._projections(metric, rows, 0 * slopes, stage):
            # The set holds `slopes[sample]`, so a conflict means that it is as thin as rounding.
            slope = slopes[sample] if found.slope is None else found.slope
            if self.known is not None:
                slope = min(slope, self.known[sample], key=metric.lengths)
            yield slope, found

    def _projections(
        self, metric: Metric, rows: Indices, starts: Floats, stage: str
    ) -> Iterator[tuple[int, Projection]]:
        """Project `starts[row]` for each row in turn. A single row always comes with its proof."""
        metric = Metric(metric.axes, metric.scales / metric.scales.max())
        matrix = metric.matrix
        values = self.samples.values
        columns = matrix.T @ self.whitening.points.T
        halfspaces = self.halfspaces._replace(normals=matrix.T @ self.halfspaces.normals)

        gives = (0, 1e-9 * np.ptp(values))
        shares = np.broadcast_to(self.shares, len(values))

        def solve(sample: int, start: Floats, share: float) -> Projection:
            slack = share * self.slack
            accuracy = share * self.accuracy
            # A bound that the data only just meets can be missed through the change of coordinates.
            for give in gives:
                moved = halfspaces._replace(limits=halfspaces.limits + give)
                found = nearest_subgradient(columns, values, moved, sample, start, slack, accuracy)
                if found.slope is not None or not found.uses_halfspaces:
                    break
            return found

        def project(sample: int) -> Projection:
            start = metric.slopes(starts[sample])
            found = solve(sample, start, shares[sample])
            if found.slope is None and shares[sample] < 1:
                found = solve(sample, start, 1.0)
            return found if found.slope is None else found._replace(slope=matrix @ found.slope)

        allowances = shares * self.slack, shares * self.accuracy
        bulk = BulkProjector(columns.T, values, halfspaces, *allowances, self.kernel)
        blocks = np.split(rows, _BLOCK_ENDS[len(rows) > _BLOCK_ENDS])
        in_bulk = (bulk.project(b, metric.slopes(starts[b])) @ matrix.T for b in blocks)
        slopes = itertools.chain.from_iterable(in_bulk)
        no_proof = rows[:0], values[:0]
        for sample, slope in zip(self.kernel.track(rows, stage), slopes, strict=True):
            yield sample, project(sample) if math.isnan(slope[0]) else Projection(slope, *no_proof)


def shrink_into_ball(estimates: Floats, metric: Metric, radius: float) -> Floats:
    """The slopes of length at most `radius` that change least over the samples.

    That takes from the directions in which the samples barely vary, where estimates are worst.
    Along each axis the factor is `1 / (1 + penalty / scale^2)`, and bisection finds the penalty.
    """
    too_long = metric.lengths(estimates) > radius
    slopes = metric.slopes(estimates[too_long])
    log_variances = 2 * np.log(metric.scales)
    low = np.full((len(slopes), 1), log_variances.min() - 40)
    high = np.full_like(low, log_variances.max() + 40)
    for _ in range(40):
        middle = (low + high) / 2
        shrunk = slopes / (1 + np.exp(middle - log_variances))
        fits = np.linalg.norm(shrunk, axis=1, keepdims=True) <= radius
        low = np.where(fits, low, middle)
        high = np.where(fits, middle, high)
    estimates = estimates.copy()
    estimates[too_long] = slopes / (1 + np.exp(high - log_variances)) @ metric.matrix.T
    return estimates
