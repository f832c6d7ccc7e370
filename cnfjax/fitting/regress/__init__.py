"""The driver for noisy samples in few dimensions."""

import dataclasses
from typing import Literal

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from cnfjax.arguments import brief, positive_number
from cnfjax.data.constraints import SlopeBounds, read_constraints
from cnfjax.data.diagnostics import warn_if_independent, warn_if_too_steep, warn_if_wrong_curvature
from cnfjax.data.reading import read_samples
from cnfjax.data.standard import standardise
from cnfjax.data.subspace import project_on_span, restrict_to_subspace, subspace_summary
from cnfjax.fitting.interpolation.gradients import estimate_gradients
from cnfjax.fitting.interpolation.planes import Planes, ReconstructionProblem, planes_of
from cnfjax.fitting.interpolation.subgradients import Subgradients
from cnfjax.fitting.regress.report import RegressionReport
from cnfjax.fitting.regress.values import FittedValues, Regression, check_size_early
from cnfjax.host.kernel import HostKernel, planes_lipschitz_bound
from cnfjax.host.progress import tracker
from cnfjax.models import Functional
from cnfjax.notices import warn
from cnfjax.solvers.regression.problem import Loss
from cnfjax.spaces import Space

# Rounding the model spoils a fit if it leaves a larger gap than this, and moves a fitted value by
# more than this share of the spread of y.
_MAX_GAP, _MAX_SHIFT = 1e-3, 1e-4


def regress(
    x: ArrayLike,
    y: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    loss: Literal["squared", "huber", "quantile"] = "squared",
    delta: float | None = None,
    quantile: float | None = None,
    ridge: float = 0.0,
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
            following the noise at the edge of the data. It has no units; try 0.001 to 0.1.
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
        ValueError: For malformed input, and for more than 10,000 distinct points (fewer above 20
            dimensions), which `fit` can take. Data that contradicts the shape gets a warning.

    Example:
        >>> from cnfjax import regress
        >>> model, report = regress([0, 1, 2, 3], [3, 1, 0, 2], monotone=-1)
        >>> round(float(model(3.0)), 3), round(report.objective, 3)
        (1.0, 2.0)
    """
    delta, quantile = _read_loss(loss, delta, quantile)
    ridge = positive_number("ridge", ridge, or_zero=True)
    dtype = np.dtype(jnp.result_type(float))
    samples = read_samples(x, y, None, weights, concave=concave, dtype=dtype, space=space)
    shape = read_constraints(
        samples.space, lipschitz, monotone, slope_bounds, concave, samples.x.columns
    )
    check_size_early(samples, shape, samples.least_rank() if alpha is None else 0)
    given = samples
    samples, shape = restrict_to_subspace(samples, shape, alpha)
    is_boxed = shape.bounded.any()
    if is_boxed and 0 < samples.whitening.rank < samples.points.shape[1]:
        samples = project_on_span(samples)
    kernel = HostKernel("auto", tracker(progress))
    regression = Regression(samples, shape, kernel.track)
    warn_if_independent(samples)

    if loss == "quantile":
        level = 1 - quantile if concave else quantile
        chosen = Loss(0, level - 1, level)
    elif loss == "huber":
        delta = delta or 1.345 * regression.noise(ridge)
        chosen = Loss(1, -delta, delta)
    else:
        chosen = Loss()
    solution = regression.solve(chosen, ridge)
    planes = _through(solution, regression, kernel)
    model = planes.model(samples)

    residuals = on_hull = samples.residuals(model, kernel)
    if is_boxed and samples is not given:
        # The least cost is that on V_d, and a box can force a slope across it.
        off, on = (
            kernel.best_planes(s.points, *planes[:2], "measuring errors")[0]
            for s in (given, samples)
        )
        on_hull = residuals + off - on
    gap, constant = solution.gap(on_hull), planes_lipschitz_bound(model)
    shift = np.abs(samples.values - on_hull - solution.values[regression.owners]).max()
    converged = solution.converged and bool(
        gap <= _MAX_GAP or shift <= _MAX_SHIFT * regression.y_scale
    )
    standard, loss_slopes = standardise(samples, shape), chosen.derivative(residuals)
    warn_if_wrong_curvature(samples, standard, residuals)
    is_shrunk = ridge > 0 and constant < 0.99 * shape.max_norm
    warn_if_too_steep(samples, shape, standard, residuals, loss_slopes, is_shrunk)
    if not converged:
        cause = (
            f"The data is finer than {dtype} can resolve."
            if solution.converged
            else "Points that nearly coincide, or very uneven weights, are the usual cause."
        )
        warn(
            f"The fit stopped at a relative gap of {gap:.2g}, so a function with that much less "
            f"loss may exist. The model keeps its shape. {cause}"
        )
    return model, RegressionReport(
        rmse=float(np.sqrt(np.average(residuals**2, weights=samples.weights))),
        max_error=float(np.abs(residuals).max()),
        objective=float(samples.weights @ chosen(residuals)) * (2 if loss == "squared" else 1),
        gap=gap,
        lipschitz=constant,
        converged=converged,
        loss=loss,
        delta=delta,
        iterations=solution.iterations,
        distinct_samples=len(samples.rows),
        **subspace_summary(samples),
        planes=len(planes.slopes),
    )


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


def _through(solution: FittedValues, regression: Regression, kernel: HostKernel) -> Planes:
    """The solver's own slopes are arbitrary at the edge of the data, and would predict badly."""
    samples, shape, whitening = regression.samples, regression.shape, regression.whitening
    firsts = samples.starts_of_distinct_points()
    fitted = dataclasses.replace(
        samples,
        x=samples.x.take(firsts),
        points=samples.points[firsts],
        values=solution.values,
        rows=samples.rows[firsts],
    )
    slopes = shape.least_norm_slope[None]
    if whitening.rank:
        # Many fitted values share a facet, which leaves each a single slope but for this slack.
        slack = 1e-8 * np.ptp(solution.values) + 1e-12 * regression.y_scale
        sets = Subgradients(
            fitted, whitening, regression.halfspaces, slack, slack / 2, kernel, solution.slopes
        )
        estimates = estimate_gradients(whitening, solution.values, kernel.track)
        slopes = sets.choose(estimates, shape.lipschitz)[0] @ whitening.to_user
    return planes_of(ReconstructionProblem(fitted, shape, 0.0, kernel), slopes, np.nan)
