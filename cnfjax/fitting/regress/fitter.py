"""One regression, for a given ridge and number of planes."""

from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from cnfjax.arrays import Floats
from cnfjax.data.constraints import SlopeConstraints
from cnfjax.data.samples import Samples
from cnfjax.fitting.interpolation.planes import Planes
from cnfjax.fitting.regress.planes import SAME, planes_through, without_copies
from cnfjax.fitting.regress.values import FittedValues, Regression
from cnfjax.host.kernel import HostKernel
from cnfjax.host.progress import tracker
from cnfjax.notices import warn
from cnfjax.solvers.regression.problem import Loss

# Rounding the model spoils a fit if it leaves a larger gap than this, and moves a fitted value by
# more than this share of the spread of y.
_MAX_GAP, _MAX_SHIFT = 1e-3, 1e-4
# Residuals this many times the noise are far above it.
_FAR = 2.0


class Fit(NamedTuple):
    """`solution` is `None` for a local optimum."""

    planes: Planes
    iterations: int
    regression: Regression
    solution: FittedValues | None

    def checked(self, residuals: Floats) -> tuple[float, bool]:
        """The gap of a model with these residuals, and whether that is small. If not, it warns."""
        if (solution := self.solution) is None:
            return np.nan, True
        samples, gap = self.regression.samples, solution.gap(residuals)
        shift = np.abs(samples.values - residuals - solution.values[self.regression.owners]).max()
        if solution.converged and (
            gap <= _MAX_GAP or shift <= _MAX_SHIFT * self.regression.y_scale
        ):
            return gap, True
        cause = (
            f"The data is finer than {samples.dtype} can resolve."
            if solution.converged
            else "Points that nearly coincide, or very uneven weights, are the usual cause."
        )
        warn(
            f"The fit stopped at a relative gap of {gap:.2g}, so a function with that much less "
            f"loss may exist. The model keeps its shape. {cause}"
        )
        return gap, False


class Fitter(NamedTuple):
    shape: SlopeConstraints
    loss: Loss
    is_homogeneous: bool
    kernel: HostKernel

    def fit(self, samples: Samples, ridge: float, count: int | None, is_rough: bool = False) -> Fit:
        regression = Regression(samples, self.shape, self.kernel.track, self.is_homogeneous)
        if count is None or regression.whitening.rank == 0:
            solution = regression.solve(self.loss, ridge, is_rough)
            planes = planes_through(solution, regression, self.kernel, is_rough)
            return Fit(planes, solution.iterations, regression, solution)
        planes, steps = regression.few_planes(self.loss, ridge, count, 0.1 if is_rough else 1)
        if len(samples.rows) <= 2**16:
            planes = without_copies(planes, samples.points, SAME * regression.y_scale, self.kernel)
        return Fit(planes, steps, regression, None)

    def roughly(self, samples: Samples, ridge: float, count: int | None) -> Planes:
        quiet = self._replace(kernel=self.kernel._replace(track=tracker(False)))
        return quiet.fit(samples, ridge, count, is_rough=True).planes

    def noise(self, samples: Samples, ridge: float, count: int | None) -> float:
        """The standard deviation of normal noise with the upper quartile of a median fit's errors.

        That fit passes through many samples, so their median would be too small.
        """
        fit = self._replace(loss=Loss(0, -0.5, 0.5)).fit(samples, ridge, count, count is not None)
        errors = abs(self._errors(samples, fit.planes))
        quartile = np.quantile(errors, 0.75, weights=samples.weights, method="inverted_cdf")
        return max(float(quartile) / 1.15, 1e-6 * fit.regression.y_scale)

    def warn_if_swamped(
        self, samples: Samples, residuals: Floats, ridge: float, count: int | None
    ) -> None:
        """Noise differs between neighbouring points, and what a ridge leaves does not.

        Only then is it worth a second fit, to see that the ridge is the cause.
        """
        rows = np.arange(0, len(residuals), -(-len(residuals) // 10_000))
        points = samples.whitening.points[rows]
        own = residuals[rows]
        weights = samples.weights[rows]
        if len(rows) < 10 or not points.size:
            return

        def size(errors: Floats) -> float:
            return float(np.sqrt(np.average(errors**2, weights=weights)))

        others = KDTree(points).query(points, 2)[1]
        noise = size(own[others[:, 0]] - own[others[:, 1]]) / 2**0.5
        if size(own) <= max(_FAR * noise, 1e-3 * samples.values.std()):
            return
        unpenalised = size(self._errors(samples, self.roughly(samples, 0.0, count))[rows])
        if size(own) > _FAR * unpenalised:
            warn(
                f"ridge={ridge:g} leaves residuals of {size(own):.3g}, where the noise is about "
                f'{max(noise, unpenalised):.3g}. Lower it, or pass ridge="auto".'
            )

    def _errors(self, samples: Samples, planes: Planes) -> Floats:
        return samples.values - self.kernel.best_planes(samples.points, *planes[:2], "")[0]
