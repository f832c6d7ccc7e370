"""`regress`: the best function of a stated shape for noisy samples in few dimensions."""

from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from cnfjax.arguments import positive_integer, positive_number
from cnfjax.arrays import Floats
from cnfjax.data.reading import read_given
from cnfjax.data.samples import Samples
from cnfjax.data.subspace import subspace_summary
from cnfjax.fitting.regress.diagnostics import warn_if_misfit, warn_if_swamped
from cnfjax.fitting.regress.fitter import FittedPlanes
from cnfjax.fitting.regress.interval import Interval
from cnfjax.fitting.regress.losses import LossName, read_loss
from cnfjax.fitting.regress.planes import errors_of
from cnfjax.fitting.regress.report import RegressionReport
from cnfjax.fitting.regress.rounds import Regression
from cnfjax.fitting.regress.working import WorkingRows
from cnfjax.kernel.host import HostKernel
from cnfjax.labels import require_same_rows
from cnfjax.models import Functional, lipschitz_bound
from cnfjax.models.shape import SlopeBounds, read_shape
from cnfjax.notices import warn
from cnfjax.progress import tracker
from cnfjax.solvers.regression.conic import Clash
from cnfjax.spaces import Space


def regress(
    x: ArrayLike,
    y: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    covariates: ArrayLike | None = None,
    loss: LossName = "squared",
    delta: float | None = None,
    quantile: float | None = None,
    ridge: float | Literal["auto"] = "auto",
    max_planes: int | Literal["auto"] | None = None,
    interval: tuple[ArrayLike | None, ArrayLike | None] | None = None,
    homogeneous: bool = False,
    strong_convexity: float | None = None,
    space: Space | None = None,
    alpha: float | None = None,
    lipschitz: float | None = None,
    monotone: ArrayLike | None = None,
    slope_bounds: SlopeBounds | None = None,
    concave: bool = False,
    progress: bool = True,
) -> tuple[Functional, RegressionReport]:
    """Find the convex function of the stated shape that fits noisy samples best.

    The loss decides only its values at the samples. Its slopes are then chosen from those values,
    as `reconstruct` does. The model is a maximum of planes, for evaluation and not for training.

    Args:
        x: The points, along the first axis. The model takes elements shaped like them.
        y: One value for each point.
        weights: What each row's loss is multiplied by. Zero leaves it out.
        covariates: A row for each point, of terms that enter linearly: `y = f(x) + z . b`. A text
            or categorical column becomes indicators, less the first. The model is `f`, and `b` is
            in `report.coefficients`.
        loss: `"squared"`; `"huber"`, which resists outliers; `"quantile"` or `"expectile"`, for
            frontiers; or `"log"`, the squared error in `log y = log f(x) + z . b`, of which the
            optimum is only local.
        delta: Where the Huber loss turns from quadratic to linear, in the units of `y`. By default
            1.345 times a robust estimate of the noise, which takes a second solve.
        quantile: For the quantile loss, the share of the data to leave below; for the expectile
            loss, the weight of the errors above. 0.5 by default.
        ridge: Pulls each sample's slope toward that of the best plane, which keeps the fit from
            following the noise at the edge of the data. It has no units. `"auto"` chooses it on
            held-out points, and leaves exact data exact; 0 is the textbook estimator.
        max_planes: Fit at most so many planes, to any number of rows; or `"auto"`, to choose that
            on held-out points. The optimum is then only local.
        interval: `(low, high)`: the model lies between these at each row, even one of no weight.
            Each is one number, one for each row, or None, and may be infinite.
        homogeneous: Give it `f(t x) = t f(x)` for `t >= 0`: constant returns to scale.
        strong_convexity: Keep the curvature at least this, in the norm of the space.
        space: The Hilbert space of the rows of `x`, from `cnfjax.spaces`; Euclidean by default.
        alpha: Use the fewest principal axes that come within this distance of every sample. By
            default, all that the samples span.
        lipschitz: A bound on the model's Lipschitz constant, in that space, everywhere.
        monotone: +1 for increasing, -1 for decreasing, 0 for free; one for all entries or each.
        slope_bounds: `(low, high)` for the partial derivatives; each one number, one for each
            entry, or None.
        concave: Fit a concave function.
        progress: Show a bar on standard error for stages that take over a second.

    Returns:
        The model and a report.

    Raises:
        ValueError: For malformed input, for an `interval` that no such function meets, and for
            more than 10,000 distinct points in several dimensions, without `max_planes`. Data
            that contradicts the shape gets a warning.

    Examples:
        >>> from cnfjax import regress
        >>> model, report = regress([0, 1, 2, 3], [3, 1, 0, 2], monotone=-1, ridge=0)
        >>> round(float(model(3.0)), 3), round(report.objective, 3)
        (1.0, 2.0)
    """
    row_loss = read_loss(loss, delta, quantile, concave)
    if not _is_auto("ridge", ridge):
        ridge = positive_number("ridge", ridge, or_zero=True)
    if max_planes is not None and not _is_auto("max_planes", max_planes):
        max_planes = positive_integer("max_planes", max_planes)
    require_same_rows(x=x, y=y, covariates=covariates)
    rows = read_given(x, y, None, weights, space)
    shape = read_shape(
        rows.space,
        rows.x.columns,
        concave=concave,
        lipschitz=lipschitz,
        monotone=monotone,
        slope_bounds=slope_bounds,
        homogeneous=homogeneous,
        strong_convexity=strong_convexity,
    )
    limits = None if interval is None else Interval(interval, rows, x=x, y=y)
    is_log = loss == "log"
    working = WorkingRows(rows, covariates, shape, None if is_log else row_loss, bool(limits))
    kernel = HostKernel("auto", tracker(progress))
    regression = Regression(working, limits, shape, row_loss, alpha, max_planes is None, kernel)
    try:
        fit, chosen = regression.solve(ridge, max_planes, loss == "huber" and delta is None)
    except Clash as clash:
        assert limits is not None
        kind = f"{'concave' if concave else 'convex'} function of the stated shape"
        raise limits.clash(clash.points, clash.excess, kind) from None
    if isinstance(max_planes, int) and len(fit.planes.slopes) > max_planes:
        raise ValueError(
            f"No {max_planes} planes were found that meet interval, but {len(fit.planes.slopes)} "
            "do. Raise max_planes, or widen interval."
        )

    samples = regression.samples
    model = fit.planes.model(samples)
    residuals = samples.residuals(model, kernel)
    is_local = is_log or max_planes is not None
    gap, converged = _checked(fit, residuals, regression.given, kernel, is_local)
    if limits:
        converged &= limits.is_met_by(model, fit.form.y_scale, kernel)
    if not homogeneous:
        is_free = float(lipschitz_bound(model)) < 0.99 * fit.form.shape.max_norm
        warn_if_misfit(fit.form, residuals, chosen.ridge > 0 and is_free)
    if chosen.ridge and ridge != "auto":
        warn_if_swamped(fit, chosen.fitter, residuals, chosen.ridge, chosen.max_planes)
    shares = samples.weights
    if is_log:
        shares = rows.weights
        residuals = regression.log_errors(model)
    objective = float(shares @ fit.form.loss(residuals))
    model, coefficients = working.for_user(model)
    return model, RegressionReport(
        rmse=float(np.sqrt(np.average(residuals**2, weights=shares))),
        max_error=float(np.abs(residuals).max()),
        objective=2 * objective if loss in ("squared", "log") else objective,
        gap=float(gap),
        lipschitz=float(lipschitz_bound(model)),
        converged=bool(converged),
        loss=loss,
        delta=fit.form.loss.high if loss == "huber" else None,
        iterations=fit.iterations,
        distinct_samples=len(samples.rows),
        **subspace_summary(samples),
        planes=len(fit.planes.slopes),
        ridge=chosen.ridge,
        held_out_rmse=working.in_units_of_loss(chosen.held_out_rmse),
        local=is_local,
        coefficients=coefficients,
    )


def _is_auto(name: str, value: Any) -> bool:
    if isinstance(value, str) and value != "auto":
        raise ValueError(f'{name} must be a number or "auto", not {value!r}.')
    return isinstance(value, str)


def _checked(
    fit: FittedPlanes, residuals: Floats, given: Samples, kernel: HostKernel, is_local: bool
) -> tuple[float, bool]:
    """Return the gap of the model with these residuals, and whether it converged. If not, warn."""
    if is_local:
        if not fit.converged:
            warn("The search stopped while the loss was still falling. The model keeps its shape.")
        return np.nan, fit.converged
    if fit.optimality is None:
        return 0.0, True
    samples = fit.form.samples
    if fit.form.shape.bounded.any() and samples.residual:
        # The least cost is that on the samples' span, and a box can force a slope across it.
        across = errors_of(fit.planes, samples, kernel) - errors_of(fit.planes, given, kernel)
        residuals = residuals + across
    gap, converged = fit.gap(residuals)
    if not converged:
        warn(
            f"The fit stopped at a relative gap of {gap:.2g}, so a function with that much less "
            "loss may exist. The model keeps its shape. Points that nearly coincide, or very "
            "uneven weights, are the usual cause."
        )
    return gap, converged
