"""The driver for exact samples."""

import numpy as np
from jax.sharding import Mesh
from numpy.typing import ArrayLike

from cnfjax.arguments import positive_number
from cnfjax.arrays import Floats
from cnfjax.data import contradictions
from cnfjax.data.diagnostics import warn_if_independent, warn_if_repair_is_large
from cnfjax.data.reading import read_given, read_slopes, samples_of
from cnfjax.data.subspace import restrict_to_subspace, subspace_summary
from cnfjax.fitting.interpolation.homogeneous import through_samples
from cnfjax.fitting.interpolation.planes import (
    Planes,
    ReconstructionProblem,
)
from cnfjax.fitting.interpolation.thinning import few_planes
from cnfjax.fitting.reconstruct.report import ReconstructionReport
from cnfjax.kernel import Implementation, search_named
from cnfjax.kernel.host import HostKernel
from cnfjax.models import Functional, MaxAffine, lipschitz_bound
from cnfjax.models.shape import SlopeBounds, read_shape
from cnfjax.notices import warn
from cnfjax.progress import tracker
from cnfjax.spaces import Space

# So many rows cost little to evaluate, however many the planes.
_MOST_OPEN = 1024


def reconstruct(
    x: ArrayLike,
    y: ArrayLike,
    *,
    gradients: ArrayLike | None = None,
    directions: ArrayLike | None = None,
    tolerance: float | None = None,
    space: Space | None = None,
    alpha: float | None = None,
    lipschitz: float | None = None,
    monotone: ArrayLike | None = None,
    slope_bounds: SlopeBounds | None = None,
    concave: bool = False,
    homogeneous: bool = False,
    strong_convexity: float | None = None,
    implementation: Implementation = "auto",
    mesh: Mesh | None = None,
    progress: bool = True,
) -> tuple[Functional, ReconstructionReport]:
    """A convex, Lipschitz function through exact samples: a maximum of planes, one for each.

    Each direction is an estimate of the gradient, moved as little as possible to make its plane
    touch its own sample and stay under all the others.

    Args:
        x: The points, along the first axis. The model takes elements shaped like them.
        y: One value for each point.
        gradients: A subgradient at each point, shaped like `x`. They become the directions.
        directions: Slopes to use instead, such as a `ball_net`. The model then lies at or below
            the samples (above, if concave) and need not touch them all.
        tolerance: Keep as few planes as a search can find while every sample stays within this
            absolute error, on either side. Data that is off by less than this is accepted.
        space: The Hilbert space of the rows of `x`, from `cnfjax.spaces`; Euclidean by default.
        alpha: Use the fewest principal axes that come within this distance of every sample. By
            default, all that the samples span.
        lipschitz: A bound on the model's Lipschitz constant, in that space, everywhere.
        monotone: +1 for increasing, -1 for decreasing, 0 for free; one for all entries or each.
        slope_bounds: `(low, high)` for the partial derivatives; each one number, one for each
            entry, or None.
        concave: Reconstruct a concave function.
        homogeneous: Give it `f(t x) = t f(x)` for `t >= 0`.
        strong_convexity: Keep the curvature at least this, in the norm of the space.
        implementation: See `max_affine`. The work is in float64.
        mesh: See `max_affine`. With `gradients`, the tables that it splits are most of the work.
        progress: Show a bar on standard error for stages that take over a second.

    Returns:
        The model and a report.

    Raises:
        ValueError: For malformed input, and for data that is not convex or contradicts the
            stated shape. The message names the rows that prove it.

    Examples:
        >>> from cnfjax import reconstruct
        >>> model, report = reconstruct([-2, -1, 0, 1, 2], [4, 1, 0, 1, 4])
        >>> round(float(model(1.0)), 5), round(report.least_lipschitz, 5)
        (1.0, 3.0)
    """
    search_named(implementation)
    if gradients is not None and directions is not None:
        raise ValueError("Pass gradients or directions, not both: each sets the model's slopes.")
    if tolerance is not None:
        tolerance = positive_number("tolerance", tolerance, or_zero=True)
    if homogeneous and directions is not None:
        raise ValueError(
            "homogeneous=True leaves a plane no intercept with which to stay under the samples, so "
            "its slope cannot be given. Leave out directions."
        )
    given = read_given(x, y, gradients, None, space)
    shape = read_shape(
        given.space,
        given.x.columns,
        concave=concave,
        lipschitz=lipschitz,
        monotone=monotone,
        slope_bounds=slope_bounds,
        homogeneous=homogeneous,
        strong_convexity=strong_convexity,
    )
    samples = samples_of(given, shape, exact=True)
    slopes = None
    if directions is not None:
        slopes = read_slopes(
            "directions", directions, samples.origin.shape, given.space, given.x.columns
        )
    has_slopes = gradients is not None or directions is not None
    samples, shape = restrict_to_subspace(samples, shape, alpha, has_slopes)
    samples = samples.flattened()
    kernel = HostKernel(implementation, tracker(progress), mesh)

    # Raising the planes by half of their widest gap halves the error, so a gap may be almost
    # twice the tolerance; the rest is left for rounding.
    problem = ReconstructionProblem(samples, shape, 1.99 * (tolerance or 0), kernel)
    try:
        planes = through_samples(problem, slopes)
    except contradictions.Contradiction as error:
        if strong_convexity:
            raise ValueError(f"After subtracting strong_convexity * |x|^2 / 2: {error}") from None
        if alpha is None or lipschitz is not None:
            raise
        raise ValueError(f"{error} Or alpha drops too much: lower it, or pass lipschitz.") from None
    warn_if_independent(samples)
    if alpha is None:
        warn_if_repair_is_large(samples, planes.repair - problem.allowance)
    if tolerance is not None:
        planes = _within_tolerance(problem, planes, tolerance, may_lift=not homogeneous)

    model = planes.model(samples)
    may_miss = directions is not None or alpha is not None
    asked = np.inf if may_miss and tolerance is None else tolerance
    return model, _report(problem, planes, model, asked)


def _within_tolerance(
    problem: ReconstructionProblem, planes: Planes, tolerance: float, may_lift: bool
) -> Planes:
    samples = problem.samples
    kernel = problem.kernel
    slopes, intercepts, *_ = planes
    points = samples.points
    values = samples.values
    data_rounding = max(samples.data_rounding(slopes), min(planes.repair, samples.noise))
    model_rounding = samples.model_rounding(slopes)
    reached, nearest = kernel.best_planes(points, slopes, intercepts, "measuring gaps")
    worst = int(np.argmax(values - reached))
    widest = values[worst] - reached[worst]
    if widest > 2 * tolerance + data_rounding + model_rounding:
        raise contradictions.out_of_reach(samples, worst, widest / 2, tolerance)

    gap = max((1 + may_lift) * (tolerance - model_rounding), tolerance / 2) or data_rounding
    kept = few_planes(points, values, slopes, intercepts, nearest, gap, kernel)
    reached, _ = kernel.best_planes(points, slopes[kept], intercepts[kept], "measuring gaps")
    lift = may_lift * (values - reached).max() / 2
    return planes._replace(slopes=slopes[kept], intercepts=intercepts[kept] + lift, own=None)


def _errors(problem: ReconstructionProblem, planes: Planes, model: Functional) -> Floats:
    """Return the model's error at each sample.

    No plane passes above a sample. So where the sample's own plane reaches it, to within rounding,
    a large table needs no second search.
    """
    samples = problem.samples
    core = model.core
    is_small = problem.kernel.suits_numpy(len(samples.rows), len(planes.slopes))
    if planes.own is not None and isinstance(core, MaxAffine) and not is_small:
        reached = np.einsum("nd,nd->n", core.slopes.take(planes.own, 0), samples.points)
        errors = abs(samples.values - reached - core.intercepts[planes.own])
        is_open = errors > samples.model_rounding(planes.slopes)
        if is_open.sum() <= _MOST_OPEN:
            # Some others are evaluated in full too, which checks the frame around the planes.
            is_open[:: -(-len(errors) // 8)] = True
            errors[is_open] = abs(samples.take(is_open).residuals(model, problem.kernel))
            return errors
    return abs(samples.residuals(model, problem.kernel))


def _report(
    problem: ReconstructionProblem, planes: Planes, model: Functional, tolerance: float | None
) -> ReconstructionReport:
    samples = problem.samples
    errors = _errors(problem, planes, model)
    data_rounding = samples.data_rounding(planes.slopes)
    spread = np.ptp(samples.values)
    rounding = planes.repair + 4 * data_rounding + samples.model_rounding(planes.slopes)
    rounding += samples.resolution
    # Rounding is no excuse for missing the values by a visible share of their range.
    allowed = tolerance or min(rounding, 1e-3 * spread if spread > data_rounding else np.inf)
    converged = bool(errors.max() <= allowed)
    # A repair that is this large has had its own warning.
    if not converged and (tolerance or errors.max() > rounding or planes.repair <= allowed):
        warn(
            f"The model misses y in row {samples.rows[errors.argmax()]} by {errors.max():.3g}, "
            f"where {allowed:.3g} was the aim. Its shape and its Lipschitz bound still hold. "
            "The data may be finer than the solver can resolve."
        )
    is_stated = problem.shape.lipschitz or samples.is_flattened
    return ReconstructionReport(
        rmse=float(np.sqrt(np.average(errors**2, weights=samples.weights))),
        max_error=float(errors.max()),
        repair=planes.repair,
        lipschitz=float(lipschitz_bound(model)),
        least_lipschitz=None if is_stated else float(planes.lipschitz),
        converged=converged,
        distinct_samples=len(samples.rows),
        **subspace_summary(samples, planes.whitening),
        planes=len(planes.slopes),
    )
