"""Whatever the user has left to be chosen: `delta`, the ridge, the planes."""

from typing import Literal, NamedTuple

import numpy as np

from cnfjax.data.samples import Samples
from cnfjax.fitting.regress.fitter import FittedPlanes, Fitter
from cnfjax.fitting.regress.losses import HUBER_THRESHOLD, huber
from cnfjax.fitting.regress.planes import errors_of
from cnfjax.fitting.regress.validation import Validation

# The noise is estimated with so many planes, if their number is still to be chosen.
_PILOT_PLANES = 16
# It is at least this share of the spread of y.
_LEAST_NOISE = 1e-6
# Where a fit with no ridge passes through the noise, one with this ridge measures it.
_PILOT_RIDGE = 0.3


class Tuned(NamedTuple):
    """The settings; and a fit through the samples, if they have the shape."""

    fitter: Fitter
    ridge: float
    max_planes: int | None
    held_out_rmse: float | None = None
    exact: FittedPlanes | None = None

    def fit(self, samples: Samples) -> FittedPlanes:
        fitter = self.fitter
        fit = fitter.fit(samples, self.ridge, self.max_planes)
        if self.max_planes and samples.bounds is not None and _misses_bounds(fit, fitter):
            return fitter.thinned_optimum(samples, self.ridge, self.max_planes)
        return fit


def pilot(fitter: Fitter, ridge: float | str, max_planes: int | str | None) -> Tuned:
    """Return settings for a first fit, where the choice has to wait for one."""
    count = _PILOT_PLANES if isinstance(max_planes, str) else max_planes
    return Tuned(fitter, 0.0 if isinstance(ridge, str) else ridge, count)


def tuned(
    samples: Samples,
    fitter: Fitter,
    ridge: float | Literal["auto"],
    max_planes: int | Literal["auto"] | None,
    needs_delta: bool,
) -> Tuned:
    """Fit data that has the shape exactly. Otherwise choose each open setting in turn."""
    is_local = max_planes is not None
    fixed_ridge = 0.0 if ridge == "auto" else ridge
    validation = Validation(samples, fitter, is_local) if "auto" in (ridge, max_planes) else None
    exact = None
    is_nearly_exact = False
    if not (is_local or fixed_ridge or (validation and validation.is_overfitted())):
        exact, is_nearly_exact = fitter.interpolate(samples)
    if is_nearly_exact:
        ridge = 0.0

    if needs_delta:
        least = _LEAST_NOISE * fitter.formulate(samples).y_scale
        count = _PILOT_PLANES if max_planes == "auto" else max_planes
        noise = 0.0 if exact else fitter.noise(samples, fixed_ridge, count)
        if noise <= least and ridge == "auto" and not is_local:
            noise = fitter.noise(samples, _PILOT_RIDGE, count)
        fitter = fitter._replace(loss=huber(HUBER_THRESHOLD * max(noise, least)))
    if exact and is_nearly_exact:
        return Tuned(fitter, 0.0, None, None, exact._replace(form=fitter.formulate(samples)))

    held_out = None
    count = None if max_planes == "auto" else max_planes
    if validation:
        validation.fitter = fitter  # with Huber's threshold
        if max_planes == "auto":
            chosen, held_out = validation.best_count(fixed_ridge)
            count = int(chosen)
        if ridge == "auto":
            fixed_ridge, held_out = validation.best_ridge(count)
    return Tuned(fitter, fixed_ridge, count, held_out)


def _misses_bounds(fit: FittedPlanes, fitter: Fitter) -> bool:
    samples = fit.form.samples
    assert samples.bounds is not None
    values = samples.values - errors_of(fit.planes, samples, fitter.kernel)
    return bool((abs(values - np.clip(values, *samples.bounds.T)) > fit.form.rounding).any())
