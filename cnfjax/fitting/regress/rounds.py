"""A regression as rounds of one convex problem, with its open settings chosen on the way.

Most take one round. The log loss takes several, and so does a choice that depends on the
covariates' coefficients.
"""

import dataclasses
from typing import Literal

import numpy as np

from cnfjax.arrays import Floats
from cnfjax.data.diagnostics import warn_if_independent
from cnfjax.data.reading import samples_of
from cnfjax.data.samples import Samples
from cnfjax.data.subspace import project_on_span, restrict_to_subspace
from cnfjax.fitting.regress.fitter import FittedPlanes, Fitter, less_covariates
from cnfjax.fitting.regress.formulation import check_size_early
from cnfjax.fitting.regress.interval import Interval
from cnfjax.fitting.regress.sizes import centred_on_median
from cnfjax.fitting.regress.tuning import Tuned, pilot, tuned
from cnfjax.fitting.regress.working import WorkingRows
from cnfjax.kernel.host import HostKernel
from cnfjax.models import Functional
from cnfjax.models.evaluation import values_at
from cnfjax.models.shape import Shape
from cnfjax.solvers.regression.problem import Loss

_MAX_ROUNDS = 40
# The rounds end once no logarithm moves by more than this, or the loss stops falling.
_SETTLED = 1e-4
_ROUGHLY_SETTLED = 0.03


class Regression:
    """One call of `regress`.

    Attributes:
        given, samples: The latest round's rows, before and after they are put on their subspace.
    """

    def __init__(
        self,
        working: WorkingRows,
        limits: Interval | None,
        shape: Shape,
        loss: Loss,
        alpha: float | None,
        is_exact: bool,
        kernel: HostKernel,
    ) -> None:
        self.working = working
        self.limits = limits
        self.shape = shape
        self.alpha = alpha
        self.kernel = kernel
        self.given = self._read()
        if is_exact:
            check_size_early(self.given, shape, self.given.least_rank() if alpha is None else 0)
        self.samples, restricted = self._on_subspace()
        self.fitter = Fitter(restricted, loss, kernel)
        if not shape.homogeneous:
            warn_if_independent(self.samples)
        if is_exact:
            self.fitter.formulate(self.samples).check_size()

    def solve(
        self,
        ridge: float | Literal["auto"],
        max_planes: int | Literal["auto"] | None,
        needs_delta: bool,
    ) -> tuple[FittedPlanes, Tuned]:
        if self.working.is_plain:
            chosen = tuned(self.samples, self.fitter, ridge, max_planes, needs_delta)
            return chosen.exact or chosen.fit(self.samples), chosen
        chosen = pilot(self.fitter, ridge, max_planes)
        for _ in range(2 if needs_delta or "auto" in (ridge, max_planes) else 0):
            self._settle(chosen, _ROUGHLY_SETTLED)
            samples = less_covariates(self._next_samples())
            chosen = tuned(samples, self.fitter, ridge, max_planes, needs_delta)
        return self._settle(chosen, _SETTLED), chosen

    def log_errors(self, model: Functional) -> Floats:
        f = self._values(model)
        if (f[self.working.is_used] <= 0).any():
            raise ValueError(
                "No function of the stated shape was found that is above 0 at every sample, as "
                'loss="log" needs.'
            )
        return self.working.residuals(f)

    def _settle(self, chosen: Tuned, tolerance: float) -> FittedPlanes:
        working = self.working
        iterations = 0
        losses = [np.inf]
        for _ in self.kernel.track(range(_MAX_ROUNDS), "linearising"):
            samples = self._next_samples()
            fit = chosen.fit(samples)
            iterations += fit.iterations
            self.samples = less_covariates(samples, fit.coefficients)
            self.given = less_covariates(self.given, fit.coefficients)
            f = self._values(fit.planes.model(samples))
            if working.update(f, samples.sign * fit.coefficients) <= tolerance:
                return fit._replace(iterations=iterations)
            # A search for few planes is too rough to come to rest, so its loss decides.
            losses.append(float(working.given.weights @ np.square(working.residuals(working.f))))
            if (
                chosen.max_planes
                and np.allclose(f[working.is_used] / working.f[working.is_used], 1)
                and losses[-1] > 0.999 * losses[-2]
            ):
                return fit._replace(iterations=iterations)
        return fit._replace(iterations=iterations, converged=False)

    def _values(self, model: Functional) -> Floats:
        return values_at(model, self.kernel, *self.working.given.x.take(np.s_[:])[:2])

    def _next_samples(self) -> Samples:
        """Return the working rows, on the subspace that the first ones were found to span."""
        self.given = dataclasses.replace(self._read(), given_whitening=self.given.whitening)
        return self._on_subspace()[0]

    def _read(self) -> Samples:
        rows = self.working.rows()
        given = samples_of(self.limits.kept(rows) if self.limits else rows, self.shape)
        given = given if self.shape.homogeneous else centred_on_median(given)
        return self.limits.added_to(given) if self.limits else given

    def _on_subspace(self) -> tuple[Samples, Shape]:
        samples, shape = restrict_to_subspace(self.given, self.shape, self.alpha)
        if shape.homogeneous:
            return samples, shape
        if shape.bounded.any() and 0 < samples.whitening.rank < samples.points.shape[1]:
            samples = project_on_span(samples)
        return samples.flattened(), shape
