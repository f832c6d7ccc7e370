"""The driver that chooses where a costly function is evaluated."""

import dataclasses
import warnings

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.distance import cdist

from cnfjax.arguments import finite_array, positive_integer, positive_number
from cnfjax.arrays import Floats
from cnfjax.certify.interpolants import Interpolants
from cnfjax.data.reading import read_samples
from cnfjax.data.samples import Samples
from cnfjax.data.shapes import Shape, SlopeBounds, read_shape
from cnfjax.fitting.directions import Planes, Request, from_gradients, from_values
from cnfjax.fitting.ledger import Ledger, Oracle
from cnfjax.fitting.report import RefinementReport
from cnfjax.host.progress import tracker
from cnfjax.host.tables import Tables
from cnfjax.models import Functional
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
        progress: Show a bar on standard error after a second.

    Returns:
        The model, in JAX's default precision, and a report.

    Raises:
        ValueError: For malformed input, and for values that contradict the stated shape.

    Example:
        >>> import numpy as np
        >>> from cnfjax import refine
        >>> points = np.linspace(-1, 2, 301)
        >>> model, report = refine(np.abs, points, budget=20, tolerance=1e-3, lipschitz=1)
        >>> report.converged and report.calls < 10
        True
    """
    if not callable(oracle):
        raise ValueError(f"oracle must be a function of points, not a {type(oracle).__name__}.")
    budget = positive_integer("budget", budget, or_zero=samples is not None)
    if tolerance is not None:
        tolerance = positive_number("tolerance", tolerance, or_zero=True)
    candidates = finite_array("candidates", candidates)
    if candidates.ndim == 0 or candidates.size == 0:
        raise ValueError(f"candidates is shaped {candidates.shape}; pass one point a row.")
    shape = read_shape(
        read_space(space, candidates.shape[1:], "candidates"),
        lipschitz,
        monotone,
        slope_bounds,
        concave,
    )
    ledger = Ledger(candidates.shape[1:], samples)
    search = _Search(candidates, ledger, shape, concave)
    failure: BaseException | None = None
    try:
        try:
            for _ in tracker(progress)(range(budget), "refining"):
                if (chosen := search.next_candidate(tolerance or 0)) is None:
                    break
                try:
                    ledger.ask(oracle, candidates[chosen])
                except Exception as error:
                    failure = error
                    break
        except KeyboardInterrupt as interrupt:
            failure = interrupt
        if failure is not None and not ledger.entries:
            raise failure
        result = search.result(tolerance, failure)
        ledger.warn_if_mixed()
        if failure is not None:
            warnings.warn(
                f"refine stopped after {ledger.calls} calls, on {failure!r}. The result holds "
                "every evaluation so far; pass samples=report.samples to go on.",
                stacklevel=2,
            )
        return result
    except BaseException as error:
        error.samples = ledger.samples  # type: ignore[attr-defined]
        error.add_note(
            f"The {len(ledger.entries)} evaluations so far are in this error's `samples`."
        )
        raise


class _Search:
    """An interval for each candidate. Samples only narrow them, so an old one is still valid, and
    only those that might be the widest are brought up to date."""

    def __init__(self, candidates: Floats, ledger: Ledger, shape: Shape, concave: bool) -> None:
        self.points, self.ledger = candidates.reshape(len(candidates), -1), ledger
        self.shape, self.concave, self.tables = shape, concave, Tables("auto", tracker(False))
        self.lipschitz, self.placed = shape.longest, shape.space._place(self.points)
        self.is_certified = self.lipschitz < np.inf
        self.lipschitz = self.lipschitz if self.is_certified else 0.0
        self.lower, self.upper = np.full((2, len(candidates)), [[-np.inf], [np.inf]])
        self.widths: dict[int, float] = {}

    def next_candidate(self, tolerance: float) -> int | None:
        """None if no call is needed, or none could help."""
        x = self.ledger.samples[0].reshape(-1, self.points.shape[1])
        if len(x) == 0:
            return int(np.square(self.placed - self.placed.mean(0)).sum(1).argmax())
        family = self._family()
        chosen = self._widest(family)
        # A constant that is estimated from a few samples may be far too small, so spread out first.
        if not self.is_certified and len(x) < 2 * min(x.shape[1], 10) + 3:
            chosen = int(cdist(self.placed, self.shape.space._place(x)).min(1).argmax())
        elif self.widths[self.ledger.calls] <= max(tolerance, 8 * family.error):
            return None
        return None if (x == self.points[chosen]).all(1).any() else chosen

    def result(
        self, tolerance: float | None, failure: BaseException | None
    ) -> tuple[Functional, RefinementReport]:
        self._widest(self._family())
        samples = self._samples(np.dtype(jnp.result_type(float)))
        shape = (
            self.shape
            if self.is_certified
            else dataclasses.replace(self.shape, lipschitz=self.lipschitz or None)
        )
        planes = self._planes(samples, shape)
        model, (x, y, *_) = planes.model(samples), self.ledger.samples
        errors = np.abs(self.tables.values(model, x) - y)
        predicted = self.tables.values(model, self.points)
        bound = float((np.maximum(self.upper, predicted) - np.minimum(self.lower, predicted)).max())
        return model, RefinementReport(
            rmse=float(np.sqrt(np.square(errors).mean())),
            max_error=float(errors.max()),
            error_bound=bound,
            certified=self.is_certified,
            lipschitz=self.lipschitz,
            converged=failure is None if tolerance is None else bound <= tolerance,
            calls=self.ledger.calls,
            exception=failure,
            samples=self.ledger.samples,
            widths=np.array(
                [self.widths.get(calls, np.inf) for calls in range(self.ledger.calls + 1)]
            ),
        )

    def _samples(self, dtype: np.dtype) -> Samples:
        x, y, gradients = (*self.ledger.samples, None)[:3]
        return read_samples(
            x, y, gradients, concave=self.concave, dtype=dtype, space=self.shape.space
        )

    def _planes(self, samples: Samples, shape: Shape) -> Planes:
        request = Request(samples, shape, 2 * samples.value_rounding(self.lipschitz), self.tables)
        if samples.partials is None:
            return from_values(request, None)
        return from_gradients(request, samples.partials)

    def _family(self) -> Interpolants:
        samples = self._samples(np.dtype(np.float64))
        if not self.is_certified:
            needed = _HEADROOM * self._planes(samples, self.shape).lipschitz
            if needed > 1.2 * self.lipschitz or not self.lipschitz:
                self.lipschitz, self.lower[:], self.upper[:] = needed, -np.inf, np.inf
        return Interpolants(samples, self.lipschitz or 1e-100, self.tables)

    def _widest(self, family: Interpolants) -> int:
        is_stale, batch = np.ones(len(self.points), bool), _FIRST_BATCH
        while is_stale[widest := int((self.upper - self.lower).argmax())]:
            rows = np.argsort(np.where(is_stale, self.lower - self.upper, np.inf), kind="stable")
            rows = rows[: min(batch, is_stale.sum())]
            lower, upper = family.interval(self.points[rows])
            self.lower[rows] = np.maximum(self.lower[rows], lower)
            self.upper[rows] = np.minimum(self.upper[rows], upper)
            is_stale[rows], batch = False, 4 * batch
        self.widths[self.ledger.calls] = float(self.upper[widest] - self.lower[widest])
        return widest
