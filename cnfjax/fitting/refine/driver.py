"""The driver that chooses where a costly function is evaluated."""

import dataclasses
import itertools

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.distance import cdist

from cnfjax.arguments import positive_integer, positive_number
from cnfjax.certify.interpolants import Interpolants
from cnfjax.data.diagnostics import warn_if_repair_is_large
from cnfjax.data.numbers import Numbers, read_numbers
from cnfjax.data.reading import read_given, samples_of
from cnfjax.data.samples import Samples
from cnfjax.fitting.interpolation.homogeneous import through_samples
from cnfjax.fitting.interpolation.planes import (
    Planes,
    ReconstructionProblem,
)
from cnfjax.fitting.refine.evaluations import (
    EvaluationLog,
    Oracle,
    ask_in_turn,
    errors_with_samples,
    require_oracle,
    warn_of_stop,
)
from cnfjax.fitting.refine.report import RefinementReport
from cnfjax.fitting.refine.typical import most_typical
from cnfjax.kernel.host import HostKernel
from cnfjax.models import Functional, lipschitz_bound
from cnfjax.models.evaluation import values_at
from cnfjax.models.shape import Shape, SlopeBounds, read_shape
from cnfjax.precision import DOUBLE
from cnfjax.progress import meter, tracker
from cnfjax.spaces import Space
from cnfjax.spaces.base import read_space

_FIRST_BATCH = 32
# Without a stated constant, the intervals assume this multiple of the least that the data needs.
_HEADROOM = 2


def refine(
    oracle: Oracle,
    candidates: ArrayLike,
    *,
    budget: int,
    tolerance: float | None = None,
    samples: tuple[ArrayLike, ...] | None = None,
    space: Space | None = None,
    lipschitz: float | None = None,
    monotone: ArrayLike | None = None,
    slope_bounds: SlopeBounds | None = None,
    concave: bool = False,
    homogeneous: bool = False,
    strong_convexity: float | None = None,
    progress: bool = True,
) -> tuple[Functional, RefinementReport]:
    """Evaluate a costly convex function where `bounds` is widest, and reconstruct it.

    No evaluation is lost. If the oracle raises or you interrupt, there is a warning and the result
    so far is returned. Any error that is raised instead has the evaluations as `error.samples`.

    Args:
        oracle: Takes a NumPy batch of points, one at a time, and returns their exact values, or
            the pair of values and subgradients.
        candidates: The points to choose from, and on which the error is bounded.
        budget: The most calls to make. Earlier samples do not count.
        tolerance: Stop once the error on every candidate is at most this.
        samples: Earlier evaluations: `(x, y)`, `(x, y, gradients)`, or a report's `samples`.
        space: The Hilbert space of the candidates, from `cnfjax.spaces`; Euclidean by default.
        lipschitz: A bound on the function's Lipschitz constant, which the model keeps too. Without
            it or finite `slope_bounds`, the error is estimated and not certified.
        monotone: +1 for increasing, -1 for decreasing, 0 for free; one for all entries or each.
        slope_bounds: `(low, high)` for the partial derivatives; each one number, one for each
            entry, or None.
        concave: The function is concave.
        homogeneous: Give the model `f(t x) = t f(x)` for `t >= 0`.
        strong_convexity: Keep the curvature at least this, in the norm of the space.
        progress: Show a bar on standard error after a second.

    Returns:
        The model and a report.

    Raises:
        ValueError: For malformed input, and for values that contradict the stated shape.

    Examples:
        >>> import numpy as np
        >>> from cnfjax import refine
        >>> points = np.linspace(-1, 2, 301)
        >>> model, report = refine(np.abs, points, budget=20, tolerance=1e-3, lipschitz=1)
        >>> report.converged and report.calls < 10
        True
    """
    require_oracle(oracle)
    budget = positive_integer("budget", budget, or_zero=samples is not None)
    if tolerance is not None:
        tolerance = positive_number("tolerance", tolerance, or_zero=True)
    points = read_numbers("candidates", candidates)
    if points.nearest.ndim == 0 or points.nearest.size == 0:
        raise ValueError(f"candidates is shaped {points.nearest.shape}; pass one point a row.")
    # The oracle is asked at exactly these numbers, whatever they were rounded from.
    points = points._replace(precision=np.minimum(points.precision, DOUBLE))
    space = read_space(space, points.nearest.shape[1:], "candidates", points.columns)
    shape = read_shape(
        space,
        points.columns,
        concave=concave,
        lipschitz=lipschitz,
        monotone=monotone,
        slope_bounds=slope_bounds,
        homogeneous=homogeneous,
        strong_convexity=strong_convexity,
    )
    log = EvaluationLog(points, samples)
    search = _Refinement(points.take(np.s_[:]), log, shape)
    with errors_with_samples(lambda: log.samples):
        with meter(progress, "refining", range(budget)) as calls:
            proposals = (search.next_candidate(tolerance or 0) for _ in calls)
            rows = itertools.takewhile(lambda row: row is not None, proposals)
            failure = ask_in_turn(lambda row: log.ask(oracle, points.take([row])), rows)
        if failure is not None and not log.entries:
            raise failure
        result = search.result(tolerance, failure)
        log.warn_if_mixed()
        if failure is not None:
            warn_of_stop("refine", log.calls, failure, "report")
        return result


class _Refinement:
    """An interval for each candidate. Samples only narrow them, so an old one is still valid, and
    only those that might be the widest are brought up to date."""

    def __init__(self, candidates: Numbers, log: EvaluationLog, shape: Shape) -> None:
        self.points = candidates
        self.log = log
        self.anchor = candidates.nearest[0]
        self.shape = shape
        self.kernel = HostKernel("auto", tracker(False))
        self.lipschitz = shape.max_norm
        self.placed = shape.space.to_coordinates(candidates.minus(self.anchor))
        self.is_certified = self.lipschitz < np.inf
        self.lipschitz = self.lipschitz if self.is_certified else 0.0
        self.lower, self.upper = np.full((2, len(self.placed)), [[-np.inf], [np.inf]])
        self.noise = 0.0
        self.widths: dict[int, float] = {}

    def next_candidate(self, tolerance: float) -> int | None:
        """None if no call is needed, or none could help."""
        if not self.log.entries:
            return int(np.square(self.placed - self.placed.mean(0)).sum(1).argmax())
        family = self._family()
        x = self.log.numbers[0].take(np.s_[:])
        chosen = self._widest(family)
        width = self.widths[self.log.calls]
        is_early = len(x.nearest) < 2 * min(len(self.anchor), 10) + 3
        # A constant that is estimated from a few samples may be far too small, so spread out first.
        if not self.is_certified and is_early:
            asked = self.shape.space.to_coordinates(x.minus(self.anchor))
            chosen = int(cdist(self.placed, asked).min(1).argmax())
        elif width <= max(tolerance, 8 * family.error):
            return None
        elif not is_early and width > np.ptp(self.log.numbers[1].nearest):
            # Intervals wider than all values mostly show which candidates lie far out.
            typical = self._typical(x)
            chosen = chosen if typical is None else typical
        is_same = x.minus(self.points.nearest[chosen]) == self.points.remainders[chosen]
        return None if is_same.all(1).any() else chosen

    def _typical(self, x: Numbers) -> int | None:
        """Only tangents gain by that: planes through values alone need the outermost samples."""
        if len(self.log.numbers) < 3:
            return None
        gradients = self.log.numbers[2].take(np.s_[:]).nearest
        return most_typical(self.points.minus(self.anchor), x.minus(self.anchor), gradients)

    def result(
        self, tolerance: float | None, failure: BaseException | None
    ) -> tuple[Functional, RefinementReport]:
        self._widest(family := self._family())
        warn_if_repair_is_large(family.samples, family.repair)
        samples = self._samples(self.shape).flattened()
        if self.shape.homogeneous:
            samples = samples.about_zero()
        shape = self.shape
        if not (self.is_certified or shape.strong_convexity):
            shape = dataclasses.replace(shape, lipschitz=self.lipschitz or None)
        planes = self._planes(samples, shape)
        model = planes.model(samples)
        errors = np.abs(samples.residuals(model, self.kernel))
        bound = self._bound(model, samples)
        return model, RefinementReport(
            rmse=float(np.sqrt(np.average(errors**2, weights=samples.weights))),
            repair=family.repair,
            max_error=float(errors.max()),
            error_bound=bound,
            certified=bool(self.is_certified),
            assumed_lipschitz=float(self.lipschitz),
            lipschitz=float(lipschitz_bound(model)),
            converged=tolerance is not None and bound <= tolerance,
            tolerance=tolerance,
            calls=self.log.calls,
            exception=failure,
            samples=self.log.samples,
            widths=np.array(
                [self.widths.get(calls, np.inf) for calls in range(self.log.calls + 1)]
            ),
        )

    def _bound(self, model: Functional, samples: Samples) -> float:
        """It holds for the model's exact values, and however their evaluation rounds."""
        predicted = values_at(model, self.kernel, *self.points[:2])
        origin = samples.origin.ravel()
        matrix = abs(self.shape.space.coordinate_matrix)
        sizes = np.abs(self.points.minus(origin)) * (len(origin) + 4)
        sizes += np.abs(self.points.nearest) * (self.points.precision > 0)
        slopes = np.abs(model.convex_core.planes()[0]).max(0)
        terms = 2 * (sizes @ matrix.T) @ slopes + 2 * np.abs(predicted) + 2 * abs(samples.offset)
        rounding = DOUBLE * terms
        high = np.maximum(self.upper, predicted + rounding)
        low = np.minimum(self.lower, predicted - rounding)
        return float(np.nextafter((high - low).max(), np.inf))

    def _samples(self, shape: Shape) -> Samples:
        x, y, gradients = (*self.log.numbers, None)[:3]
        return samples_of(read_given(x, y, gradients, None, shape.space), shape, exact=True)

    def _planes(self, samples: Samples, shape: Shape) -> Planes:
        allowance = 2 * samples.value_rounding(self.lipschitz)
        return through_samples(ReconstructionProblem(samples, shape, allowance, self.kernel))

    def _family(self) -> Interpolants:
        # The intervals use only convexity and the constant.
        shape = dataclasses.replace(self.shape, homogeneous=False, strong_convexity=None)
        samples = self._samples(shape)
        if not self.is_certified:
            needed = _HEADROOM * self._planes(samples, shape).lipschitz
            if needed > 1.2 * self.lipschitz or not self.lipschitz:
                self.lipschitz = needed
                self.lower[:] = -np.inf
                self.upper[:] = np.inf
        family = Interpolants(samples, self.lipschitz or 1e-100, self.kernel)
        if family.noise > self.noise:
            # The earlier intervals did not allow for this much.
            self.noise = family.noise
            self.lower[:] = -np.inf
            self.upper[:] = np.inf
        return family

    def _widest(self, family: Interpolants) -> int:
        is_stale = np.ones(len(self.placed), bool)
        batch = _FIRST_BATCH
        while is_stale[widest := int((self.upper - self.lower).argmax())]:
            rows = np.argsort(np.where(is_stale, self.lower - self.upper, np.inf), kind="stable")
            rows = rows[: min(batch, is_stale.sum())]
            lower, upper = family.interval(
                self.points.take(rows).minus(family.samples.origin.ravel())
            )
            self.lower[rows] = np.maximum(self.lower[rows], lower)
            self.upper[rows] = np.minimum(self.upper[rows], upper)
            is_stale[rows] = False
            batch = 4 * batch
        self.widths[self.log.calls] = float(self.upper[widest] - self.lower[widest])
        return widest
