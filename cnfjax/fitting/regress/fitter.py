"""One regression, for a given ridge and number of planes: in full, or roughly."""

import dataclasses
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from cnfjax.arrays import Floats
from cnfjax.data.samples import Samples
from cnfjax.fitting.interpolation.planes import Planes
from cnfjax.fitting.regress.formulation import MANY_POINTS, Formulation, best_linear
from cnfjax.fitting.regress.planes import (
    errors_of,
    interpolant,
    merged,
    planes_through,
    thinned,
    tidied,
)
from cnfjax.fitting.regress.sizes import typical_size
from cnfjax.kernel.host import HostKernel
from cnfjax.models.shape import Shape
from cnfjax.solvers.regression.conic import Clash, solve_conic, solve_conic_roughly
from cnfjax.solvers.regression.few_planes import FewPlanes, few_planes_path, solve_few
from cnfjax.solvers.regression.interior import rough_path, solve_interior
from cnfjax.solvers.regression.optimum import find_optimum, unresolved
from cnfjax.solvers.regression.problem import DualBound, Loss, RegressionProblem, Tangents

_MAX_ITERATIONS = 150
# The relative gap that the solver aims at, and one that is enough; then both for many points.
_GAPS = 1e-9, 1e-5
_GAPS_FOR_MANY = 3e-4, 1e-3
# Choosing and merging the planes may leave a gap of this much.
_MAX_GAP = 1e-3
# Errors of this share of the spread of y are rounding, if its type or that of x is so coarse.
_COARSE_ROUNDING = 1e-5
# Data that misses the shape by less than this share of a typical value needs no ridge.
_NEARLY_EXACT = 1e-4
# The upper quartile of the absolute value of normal noise, in standard deviations.
_QUARTILE = 1.15
# Few planes and the covariates' coefficients are fitted in turn, so many times.
_TURNS = 3

_BLAS_LOCK = threading.RLock()


class Optimality(NamedTuple):
    """No function of the shape has a cost below `lower`; that of the fit includes `penalty`."""

    problem: RegressionProblem
    lower: float
    penalty: float


class FittedPlanes(NamedTuple):
    """`optimality` is `None` for a local optimum, and for an interpolant, which needs no proof.

    The values of `form` are less the covariates' terms, which have these `coefficients`.
    """

    planes: Planes
    form: Formulation
    iterations: int
    converged: bool
    optimality: Optimality | None = None
    coefficients: Floats | float = 0.0

    def gap(self, residuals: Floats) -> tuple[float, bool]:
        """Return the gap of a model with these residuals, and whether it counts as converged."""
        assert self.optimality is not None
        problem, lower, penalty = self.optimality
        errors = residuals / self.form.y_scale
        cost = float(problem.weights @ problem.loss(errors)) + penalty
        rounding = unresolved(problem, errors, self.form.rounding / self.form.y_scale)
        excess = max(cost - lower, 0.0)
        return excess and excess / cost, self.converged and excess <= _MAX_GAP * cost + rounding


class Fitter(NamedTuple):
    """What all the fits of one call share."""

    shape: Shape
    loss: Loss
    kernel: HostKernel

    def formulate(self, samples: Samples) -> Formulation:
        return Formulation(samples, self.shape, self.loss)

    def fit(self, samples: Samples, ridge: float, count: int | None) -> FittedPlanes:
        """Find the best function, or a good one of `count` planes."""
        form = self.formulate(samples)
        if count is None or not form.whitening.rank:
            return self._optimum(form, ridge)
        if samples.context is not None:
            coefficients = self._rough_coefficients(samples, ridge, count)
            fit = self.fit(less_covariates(samples, coefficients), ridge, count)
            return fit._replace(coefficients=coefficients)
        with _one_blas_thread():
            found = solve_few(
                form.problem(ridge), count, 1.0, lambda tries: self.kernel.track(tries, "solving")
            )
        planes = _local_planes(form, found)
        error = typical_size(errors_of(planes, samples, self.kernel))
        planes = merged(planes, form, error, self.kernel)
        return FittedPlanes(planes, form, found.steps, found.converged)

    def thinned_optimum(self, samples: Samples, ridge: float, count: int | None) -> FittedPlanes:
        """Meet an interval with few of the planes of the best function."""
        best = self.fit(samples, ridge, None)
        planes = thinned(best.planes, best.form.samples, count, self.kernel)
        return best._replace(planes=planes, optimality=None)

    def interpolate(self, samples: Samples) -> tuple[FittedPlanes | None, bool]:
        """Return a fit through the samples, if they have the shape; and whether they nearly do."""
        form = self.formulate(samples)
        planes = interpolant(form, self.kernel)
        if planes is None:
            return None, False
        coarse = min(2 * samples.data_rounding(planes.slopes), _COARSE_ROUNDING * form.y_scale)
        excess = abs(errors_of(planes, samples, self.kernel)) - form.rounding
        if samples.y.precision.max() > np.finfo(float).eps or samples.x.precision.max() > 1e-15:
            excess -= coarse
        if excess.max() > 0:
            return None, bool(excess.max() <= _NEARLY_EXACT * typical_size(samples.values))
        planes = tidied(planes, form, self.kernel)
        if samples.bounds is not None:
            values = samples.values - errors_of(planes, samples, self.kernel)
            margin = 8 * np.finfo(float).eps * (abs(samples.offset) + abs(values))
            low, high = samples.bounds.T
            if (np.minimum(values - low, high - values) < margin).any():
                return None, True
        return FittedPlanes(planes, form, 0, True), True

    def rough_path(
        self, samples: Samples, ridges: Sequence[float], count: int | None
    ) -> Iterator[Planes]:
        """Yield a loose fit for each of some falling ridges, without any interval."""
        form = self.formulate(samples)
        problems = [form.problem(ridge)._replace(bounds=None) for ridge in ridges]
        if count is not None and form.whitening.rank:
            with _one_blas_thread():
                found = few_planes_path(problems, count)
            return (_local_planes(form, few) for few in found)
        path = map(solve_conic_roughly, problems) if form.needs_clarabel else rough_path(problems)
        return (_tangent_planes(form, tangents) for tangents in path)

    def rough_planes(self, samples: Samples, ridge: float, count: int) -> Planes:
        """Search for `count` planes with a tenth of the effort, and without any interval."""
        form = self.formulate(samples)
        if not form.whitening.rank:
            return next(self.rough_path(samples, [ridge], None))
        with _one_blas_thread():
            found = solve_few(form.problem(ridge)._replace(bounds=None), count, 0.1, iter)
        return _local_planes(form, found)

    def noise(self, samples: Samples, ridge: float, count: int | None) -> float:
        """Estimate the noise's standard deviation from the upper quartile of a median fit's errors.

        That fit passes through many samples, so the median error would be too small.
        """
        median = self._replace(loss=Loss(0, -0.5, 0.5))
        if count is None:
            planes = median.fit(samples, ridge, None).planes
        else:
            planes = median.rough_planes(samples, ridge, count)
        errors = abs(errors_of(planes, samples, self.kernel))
        quartile = np.quantile(errors, 0.75, weights=samples.weights, method="inverted_cdf")
        return float(quartile) / _QUARTILE

    def _optimum(self, form: Formulation, ridge: float) -> FittedPlanes:
        aim, enough = _GAPS if len(form.firsts) <= MANY_POINTS else _GAPS_FOR_MANY

        def solver(problem: RegressionProblem, start: Tangents) -> tuple[Tangents, DualBound, int]:
            steps = self.kernel.track(iter(range(_MAX_ITERATIONS)), "solving")
            if form.needs_clarabel:
                return solve_conic(problem, start, steps)
            fit, bound, taken = solve_interior(problem, start, aim, steps)
            # The interior-point method can jam against the ball, which it linearises, and where
            # the data leaves a coefficient open.
            is_short = bound.lower < (1 - enough) * problem.cost(fit)
            may_jam = problem.radii is not None or problem.covariates.size
            if is_short and may_jam and form.suits_clarabel:
                return solve_conic(problem, start, steps)
            return fit, bound, taken

        problem = form.problem(ridge)
        try:
            found = find_optimum(problem, solver, enough, form.rounding / form.y_scale)
        except Clash as clash:
            rows = form.samples.rows[np.isin(form.owners, clash.points)]
            raise Clash(rows, form.y_scale * clash.excess) from None
        optimality = Optimality(problem, found.lower, problem.penalty(found.tangents.slopes))
        coefficients: Floats | float = 0.0
        if form.samples.context is not None:
            coefficients = form.y_scale * found.tangents.coefficients
            form.samples = less_covariates(form.samples, coefficients)
        planes = planes_through(found, form, self.kernel)
        return FittedPlanes(
            planes, form, found.iterations, found.converged, optimality, coefficients
        )

    def _rough_coefficients(self, samples: Samples, ridge: float, count: int) -> Floats:
        """Fit them together with a free plane on each cell of a rough fit, a few times in turn."""
        assert samples.context is not None
        covariates = samples.context.nearest
        coefficients = np.zeros(covariates.shape[1])
        points = self.formulate(samples).samples.whitening.points
        affine = np.column_stack([points, np.full(len(points), not self.shape.homogeneous)])
        for _ in range(_TURNS):
            rest = less_covariates(samples, coefficients)
            planes = self.rough_planes(rest, ridge, count)
            values, cells = self.kernel.best_planes(samples.points, *planes[:2], "")
            errors = rest.values - values
            size = typical_size(errors) or 1.0
            design = covariates.copy()
            roots = np.sqrt(samples.weights)[:, None]
            for cell in np.unique(cells):
                rows = cells == cell
                own = np.linalg.lstsq((roots * affine)[rows], (roots * covariates)[rows])[0]
                design[rows] -= affine[rows] @ own
            coefficients += best_linear(design, errors, samples.weights, self.loss, size)
        return coefficients


def less_covariates(samples: Samples, coefficients: Floats | float = 0.0) -> Samples:
    """Return the samples without covariates, and with those terms taken from their values."""
    values = samples.values
    if samples.context is not None:
        values = values - (samples.context.nearest * coefficients).sum(1)
    return dataclasses.replace(
        samples, values=values, context=None, given_whitening=samples.whitening
    )


@contextmanager
def _one_blas_thread() -> Iterator[None]:
    """SciPy's threads and NumPy's would fight for twenty times as long as the products take.

    The limit holds for the whole process. Were two set at once, the second would restore the first.
    """
    with _BLAS_LOCK, threadpool_limits(1):
        yield


def _local_planes(form: Formulation, found: FewPlanes) -> Planes:
    slopes = form.shape.rounded(form.user_slopes(found.slopes))
    return _placed(form, slopes, found.intercepts)


def _tangent_planes(form: Formulation, tangents: Tangents) -> Planes:
    rises = np.einsum("nr,nr->n", form.whitening.points * form.units, tangents.slopes)
    return _placed(form, form.user_slopes(tangents.slopes), tangents.fitted - rises)


def _placed(form: Formulation, slopes: Floats, intercepts: Floats) -> Planes:
    """Convert the solvers' intercepts, which are at the mean of the points."""
    if form.is_homogeneous:
        return Planes(slopes, np.zeros(len(slopes)), np.nan)
    at_mean = form.centre + form.y_scale * intercepts
    return Planes(slopes, at_mean - slopes @ form.samples.points.mean(0), np.nan)
