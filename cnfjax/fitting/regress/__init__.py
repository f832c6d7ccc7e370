"""The driver for noisy samples in few dimensions."""

from typing import Literal

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from cnfjax.arguments import brief, positive_integer, positive_number
from cnfjax.data.constraints import SlopeBounds, read_constraints
from cnfjax.data.diagnostics import warn_if_independent, warn_if_too_steep, warn_if_wrong_curvature
from cnfjax.data.reading import read_given, samples_of
from cnfjax.data.standard import standardise
from cnfjax.data.subspace import project_on_span, restrict_to_subspace, subspace_summary
from cnfjax.fitting.regress.fitter import Fitter
from cnfjax.fitting.regress.interval import Interval
from cnfjax.fitting.regress.report import RegressionReport
from cnfjax.fitting.regress.validation import Validation
from cnfjax.fitting.regress.values import Regression, check_size_early
from cnfjax.host.kernel import HostKernel, planes_lipschitz_bound
from cnfjax.host.progress import tracker
from cnfjax.models import Functional
from cnfjax.notices import warn
from cnfjax.solvers.regression.conic import Clash
from cnfjax.solvers.regression.problem import Loss
from cnfjax.spaces import Space


def regress(
    x: ArrayLike,
    y: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    loss: Literal["squared", "huber", "quantile"] = "squared",
    delta: float | None = None,
    quantile: float | None = None,
    ridge: float | Literal["auto"] = 0.0,
    max_planes: int | Literal["auto"] | None = None,
    interval: tuple[ArrayLike | None, ArrayLike | None] | None = None,
    homogeneous: bool = False,
    space: Space | None = None,
    alpha: float | None = None,
    lipschitz: float | None = None,
    monotone: ArrayLike | None = None,
    slope_bounds: SlopeBounds | None = None,
    concave: bool = False,
    progress: bool = True,
) -> tuple[Functional, RegressionReport]:
    """The convex function of the stated shape that fits noisy samples best.

    The loss decides only its values at the samples. Its slopes are then chosen from those values,
    as `reconstruct` does. The model is a maximum of planes, for evaluation and not for training.

    Args:
        x: The points, along the first axis. The model takes elements shaped like them.
        y: One value for each point.
        weights: What each row's loss is multiplied by. Zero leaves it out.
        loss: `"squared"`; `"huber"`, which resists outliers; or `"quantile"`, for frontiers.
        delta: Where the Huber loss turns from quadratic to linear, in the units of `y`. By default
            1.345 times a robust estimate of the noise, which takes a second solve.
        quantile: For the quantile loss, the share of the data to leave below; 0.5 by default.
        ridge: Pulls each sample's slope toward that of the best plane, which keeps the fit from
            following the noise at the edge of the data. For prediction pass `"auto"`, which chooses
            it on held-out points. It has no units.
        max_planes: Fit at most so many planes, to any number of rows; or `"auto"`, to choose that
            on held-out points. The optimum is then only local.
        interval: `(low, high)`: the model lies between these at each row, even one of no weight.
            Each is one number, one for each row, or None, and may be infinite.
        homogeneous: Give it `f(t x) = t f(x)` for `t >= 0`: constant returns to scale.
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
        The model, in JAX's default precision, and a report.

    Raises:
        ValueError: For malformed input, for an `interval` that no such function meets, and for
            more than 10,000 distinct points in several dimensions, without `max_planes`. Data
            that contradicts the shape gets a warning.

    Examples:
        >>> from cnfjax import regress
        >>> model, report = regress([0, 1, 2, 3], [3, 1, 0, 2], monotone=-1)
        >>> round(float(model(3.0)), 3), round(report.objective, 3)
        (1.0, 2.0)
    """
    delta, quantile = _read_loss(loss, delta, quantile)
    strength = None if _is_auto("ridge", ridge) else positive_number("ridge", ridge, or_zero=True)
    is_local, is_counted = max_planes is not None, not _is_auto("max_planes", max_planes)
    count = positive_integer("max_planes", max_planes) if is_local and is_counted else None
    if is_local and interval is not None:
        raise ValueError("A few planes cannot be sure to meet interval. Leave out max_planes.")
    if homogeneous and alpha is not None:
        raise ValueError("alpha moves the samples off their rays, so it excludes homogeneous.")
    dtype, rows = np.dtype(jnp.result_type(float)), read_given(x, y, None, weights, space)
    limits = None if interval is None else Interval(interval, rows)
    rows = rows if limits is None else rows._replace(weights=limits.weights)
    samples = samples_of(rows, concave, dtype, centred=not homogeneous)
    samples = given = samples if limits is None else limits.added_to(samples)
    shape = read_constraints(
        samples.space, lipschitz, monotone, slope_bounds, concave, samples.x.columns
    )
    if not is_local:
        check_size_early(samples, shape, samples.least_rank() if alpha is None else 0)
    is_boxed = shape.bounded.any()
    if not homogeneous:
        samples, shape = restrict_to_subspace(samples, shape, alpha)
        if is_boxed and 0 < samples.whitening.rank < samples.points.shape[1]:
            samples = project_on_span(samples)
        warn_if_independent(samples)
    kernel = HostKernel("auto", tracker(progress))
    if not is_local:
        # Otherwise the folds of "auto", which are smaller, might all be solved first.
        Regression(samples, shape, kernel.track, bool(homogeneous)).check_size()
    fitter = Fitter(shape, _loss(loss, delta, quantile, concave), bool(homogeneous), kernel)

    try:
        if loss == "huber" and delta is None:
            delta = 1.345 * fitter.noise(samples, strength or 0.0, count if is_counted else 16)
            fitter = fitter._replace(loss=Loss(1, -delta, delta))
        held_out = None
        if strength is None or not is_counted:
            validation = Validation(samples, fitter.loss, fitter.roughly, kernel)
            count = count if is_counted else validation.best_count(strength or 0.0)
            strength = validation.best_ridge(count) if strength is None else strength
            held_out = validation.rmse(strength, count)
        fit = fitter.fit(samples, strength, count)
    except Clash as clash:
        assert limits is not None
        kind = f"{'concave' if concave else 'convex'} function of the stated shape"
        raise limits.clash(clash.points, clash.excess, kind) from None
    model = fit.planes.model(samples)

    residuals = on_hull = samples.residuals(model, kernel)
    if is_boxed and samples is not given:
        # The least cost is that on the samples' span, and a box can force a slope across it.
        off, on = (
            kernel.best_planes(s.points, *fit.planes[:2], "measuring errors")[0]
            for s in (given, samples)
        )
        on_hull = residuals + off - on
    (gap, converged), constant = fit.checked(on_hull), planes_lipschitz_bound(model)
    standard, loss_slopes = standardise(samples, shape), fitter.loss.derivative(residuals)
    if strength and not isinstance(ridge, str):
        fitter.warn_if_swamped(samples, residuals, strength, count)
    if not homogeneous:
        warn_if_wrong_curvature(samples, standard, residuals)
    if limits is None and not homogeneous:
        is_shrunk = strength > 0 and constant < 0.99 * shape.max_norm
        warn_if_too_steep(samples, shape, standard, residuals, loss_slopes, is_shrunk)
    if limits is not None:
        misses = limits.misses(kernel.values(model, *limits.x[:2]))
        if misses.max() > fit.regression.y_scale * fit.regression.margin:
            converged = False
            warn(f"The model misses interval in row {misses.argmax()} by {misses.max():.3g}.")
    return model, RegressionReport(
        rmse=float(np.sqrt(np.average(residuals**2, weights=samples.weights))),
        max_error=float(np.abs(residuals).max()),
        objective=float(samples.weights @ fitter.loss(residuals)) * (2 if loss == "squared" else 1),
        gap=gap,
        lipschitz=constant,
        converged=converged,
        loss=loss,
        delta=delta,
        iterations=fit.iterations,
        distinct_samples=len(samples.rows),
        **subspace_summary(samples),
        planes=len(fit.planes.slopes),
        ridge=strength,
        held_out_rmse=held_out,
        local=is_local,
    )


def _is_auto(name: str, value: object) -> bool:
    if isinstance(value, str) and value != "auto":
        raise ValueError(f'{name} must be a number or "auto", not {value!r}.')
    return isinstance(value, str)


def _loss(name: str, delta: float | None, quantile: float, concave: bool) -> Loss:
    level = 1 - quantile if concave else quantile
    if name == "quantile":
        return Loss(0, level - 1, level)
    return Loss() if delta is None else Loss(1, -delta, delta)


def _read_loss(
    loss: str, delta: float | None, quantile: float | None
) -> tuple[float | None, float]:
    if not isinstance(loss, str) or loss not in ("squared", "huber", "quantile"):
        raise ValueError(
            f'loss must be "squared", "huber" or "quantile", not {brief(loss)}. `fit` takes others.'
        )
    for name, value, owner in ("delta", delta, "huber"), ("quantile", quantile, "quantile"):
        if value is not None and loss != owner:
            raise ValueError(f'{name} has no effect on the {loss} loss. Pass loss="{owner}" too.')
    quantile = 0.5 if quantile is None else positive_number("quantile", quantile)
    if quantile >= 1:
        raise ValueError(f"quantile must lie between 0 and 1, such as 0.9, not {quantile:g}.")
    return None if delta is None else positive_number("delta", delta), quantile
