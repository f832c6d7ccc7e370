"""The driver that trains convex networks."""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from numpy.typing import ArrayLike

from cnfjax.arguments import brief, positive_integer
from cnfjax.certify.steepest import lipschitz_lower_bound
from cnfjax.data.constraints import SlopeBounds, SlopeConstraints, read_constraints
from cnfjax.data.diagnostics import warn_if_independent, warn_if_too_steep, warn_if_wrong_curvature
from cnfjax.data.reading import read_samples
from cnfjax.data.samples import Samples
from cnfjax.data.standard import Standard, standardise
from cnfjax.data.subspace import restrict_to_subspace, subspace_summary
from cnfjax.fitting.fit.objective import Loss, objective_of
from cnfjax.fitting.fit.report import FitReport, History
from cnfjax.fitting.fit.retraction import flattened, into_box
from cnfjax.fitting.fit.selection import Trained, Trainer, holds_out
from cnfjax.host.kernel import HostKernel
from cnfjax.host.progress import tracker
from cnfjax.models import AffineMap, Core, Functional, Model, Params, init, lipschitz_bound
from cnfjax.models.architectures.base import Unconstrained
from cnfjax.models.architectures.shaped import Shaped
from cnfjax.models.base import require_model
from cnfjax.models.conversions import trainable
from cnfjax.models.on_host import split_on_host
from cnfjax.spaces import Space

Architecture = Callable[[Array, int], Params]

_STRICT = functools.partial(init, widths=(48, 48), planes=128, skips=False)


def fit(
    x: ArrayLike,
    y: ArrayLike,
    *,
    key: Array | None = None,
    gradients: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    space: Space | None = None,
    alpha: float | None = None,
    lipschitz: float | None = None,
    monotone: ArrayLike | None = None,
    slope_bounds: SlopeBounds | None = None,
    concave: bool = False,
    strict: bool = False,
    architecture: Architecture | None = None,
    start: Model | None = None,
    optimizer: optax.GradientTransformation | optax.MultiSteps | None = None,
    loss: Literal["squared"] | Loss = "squared",
    steps: int | None = None,
    progress: bool = True,
) -> tuple[Functional, FitReport]:
    """Train a convex, Lipschitz function on samples, exact or noisy, in any dimension.

    By default it tries several smooth architectures on held-out rows, and averages up to eight
    networks of the best ones. The model is for evaluation; `to_params` makes it trainable.

    Args:
        x: The points, along the first axis. The model takes elements shaped like them.
        y: One value for each point.
        key: A JAX random key; a fixed one by default. The same key gives the same model.
        gradients: A gradient at each point, shaped like `x`, to be fitted too.
        weights: How much each row counts. Zero leaves it out.
        space: The Hilbert space of the rows of `x`, from `cnfjax.spaces`; Euclidean by default.
        alpha: Use the fewest principal axes that come within this distance of every sample. By
            default, all that the samples span.
        lipschitz: A hard bound on the model's Lipschitz constant, in that space.
        monotone: +1 for increasing, -1 for decreasing, 0 for free; one for all entries or each.
        slope_bounds: `(low, high)` for the partial derivatives; each one number, one for each
            entry, or None.
        concave: Fit a concave function.
        strict: Train one network of Definition 2.2, with no smooth terms and no skips.
        architecture: Train one network from `architecture(key, dim)`, which gives raw parameters
            for scaled data, as `functools.partial(init, widths=(64, 64))` does.
        start: Train on from this model or these raw parameters, in the units of `x` and `y`.
        optimizer: An optax optimiser, in place of Adam with its self-tuning ridge.
        loss: Or `loss(predicted, y)` for each sample, in the units of `y`, like `optax.huber_loss`.
        steps: The most batches that a network trains on.
        progress: Show a bar on standard error for stages that take over a second.

    Returns:
        The model, in JAX's default precision, and a report.

    Raises:
        ValueError: For malformed input. Data that clearly contradicts the shape gets a warning.
    """
    if sum([bool(strict), architecture is not None, start is not None]) > 1:
        raise ValueError("Pass only one of strict, architecture and start: each sets the network.")
    if not (callable(loss) or (isinstance(loss, str) and loss == "squared")):
        raise ValueError(
            f'loss must be "squared" or a function of predicted and y, not {brief(loss)}.'
        )
    if isinstance(optimizer, optax.MultiSteps):
        optimizer = optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
    if not (optimizer is None or isinstance(optimizer, optax.GradientTransformation)):
        raise ValueError(f"optimizer must be like optax.adam(1e-2), not {brief(optimizer)}.")
    steps = None if steps is None else positive_integer("steps", steps)
    rng = _generator(key)
    dtype = np.dtype(jnp.result_type(float))
    samples = read_samples(x, y, gradients, weights, concave=concave, dtype=dtype, space=space)
    shape = read_constraints(
        samples.space, lipschitz, monotone, slope_bounds, concave, samples.x.columns
    )
    samples, shape = restrict_to_subspace(samples, shape, alpha)
    standard, track = standardise(samples, shape), tracker(progress)
    warn_if_independent(samples)

    # Scaled data needs no more than float32. A user's loss sees the offset again.
    user_loss = loss if callable(loss) else None
    objective = objective_of(
        samples, standard, shape, user_loss, dtype if user_loss else np.float32
    )
    trainer = Trainer(samples, standard, objective, steps, optimizer, rng, track)
    if start is not None:
        params = _checked(_in_standard_coordinates(start, samples, standard), shape)
        trained = trainer.best_of(lambda: params)
    elif strict or architecture is not None:
        build = _STRICT if architecture is None else architecture
        trained = trainer.best_of(
            lambda: _checked(_built(build, rng, standard.points.shape[1]), shape)
        )
    else:
        trained = trainer.ensemble()

    model, bound = _in_user_coordinates(trained.core, samples, standard, shape)
    residuals = samples.residuals(model, HostKernel("auto", track))
    warn_if_wrong_curvature(samples, standard, residuals)
    report = _report(trainer, trained, model, bound, residuals)
    # Training that was cut short misses trends under any shape.
    if report.converged and (shape.lipschitz is not None or shape.bounded.any()):
        loss_slopes = objective.loss_slopes(standard.values, residuals / (standard.y_scale or 1))
        warn_if_too_steep(samples, shape, standard, residuals, loss_slopes, is_shrunk=True)
    return model, report


def _generator(key: Array | None) -> np.random.Generator:
    try:
        words = jax.random.key_data(jax.random.key(0) if key is None else key)
    except TypeError:
        words = None
    if words is None or words.ndim != 1:
        raise ValueError(f"key must be one key like jax.random.key(0), not {brief(key)}.")
    return np.random.default_rng(np.asarray(words))


def _built(architecture: Architecture, rng: np.random.Generator, dim: int) -> Params:
    is_function = callable(architecture) and not isinstance(architecture, Model)
    params = architecture(jax.random.key(rng.integers(2**31)), dim) if is_function else None
    if not isinstance(params, Params) or params.units is not None or params.element_shape != (dim,):
        raise ValueError(
            "architecture must be a function of a key and a dimension that returns raw parameters "
            "for that dimension, such as functools.partial(init, widths=(64, 64)). "
            "Pass existing parameters as start."
        )
    if isinstance(params.architecture, Shaped):
        raise ValueError(
            "architecture sees scaled and rotated data, so its own monotone or lipschitz would "
            "mean nothing. Pass them to fit."
        )
    return params


def _checked(params: Params, shape: SlopeConstraints) -> Params:
    is_bounded = shape.lipschitz is not None or shape.bounded.any()
    if is_bounded and np.isinf(jax.jit(lambda p: p.convex_core.slope_range())(params)).any():
        raise ValueError("The network has a quadratic term, so its slopes cannot be bounded.")
    return params


def _in_standard_coordinates(start: Model, samples: Samples, standard: Standard) -> Params:
    require_model(start, "start")
    frame, core = split_on_host(start)
    concave = frame.concave
    if frame.size != samples.origin.size:
        raise ValueError(
            f"start takes elements shaped {start.element_shape}, but the rows of x are shaped "
            f"{samples.origin.shape}."
        )
    if concave != samples.concave:
        raise ValueError(f"start is {'concave' if concave else 'convex'}; pass concave={concave}.")
    entries = frame.in_entries()._replace(origin=samples.origin)
    core = trainable(core).precompose(frame.map_from(entries))
    core = core.add_affine(None, samples.sign * (frame.offset - samples.offset))
    scale = 1 / (standard.y_scale or 1)
    core = core.precompose(AffineMap(lambda p: samples.slopes(p) @ standard.decoder.T, scale=scale))
    with jax.enable_x64(True):
        return jax.device_get(Params(Unconstrained.of(core)))


def _in_user_coordinates(
    core: Core, samples: Samples, standard: Standard, shape: SlopeConstraints
) -> tuple[Functional, float]:
    """The model and its Lipschitz bound."""
    change = AffineMap(lambda slopes: slopes @ standard.encoder.T, scale=standard.y_scale)
    core = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), core).precompose(change)
    while True:
        with jax.enable_x64(True):
            core = into_box(core, shape, samples.dtype) if shape.bounded.any() else core
        model = samples.model(core)
        bound = float(lipschitz_bound(model))
        if shape.lipschitz is None or not bound > shape.lipschitz:
            return model, bound
        # Training met the bound, but rounding since then can leave it a hair over.
        toward = (
            (shape.least_norm_slope, np.linalg.norm(shape.least_norm_slope))
            if shape.bounded.any()
            else ()
        )
        with jax.enable_x64(True):
            core = flattened(core, bound, shape.lipschitz * (1 - 1e-6), *toward)


def _report(
    trainer: Trainer, trained: Trained, model: Functional, bound: float, residuals: np.ndarray
) -> FitReport:
    samples, y_scale, best = trainer.samples, trainer.standard.y_scale, trained.runs[0].best
    steps, training, held_out = np.array(trained.runs[0].history).T
    blew_up = not np.isfinite(training[-1])
    if blew_up:
        warnings.warn(
            f"Training stopped being finite by step {steps[-1]:.0f}. The model is the best one "
            "before that, and keeps its shape. Lower the learning rate, or check the loss.",
            stacklevel=3,
        )
    least_by_then = held_out[: max(1, 3 * len(held_out) // 4)].min()
    levelled_off = len(held_out) > 3 and best.error > 0.8 * least_by_then
    is_close = best.error <= 0.02 or y_scale == 0
    estimate = y_scale * math.sqrt(
        trained.shares @ [run.best.squared_error for run in trained.runs]
    )
    return FitReport(
        rmse=float(np.sqrt(np.average(residuals**2, weights=samples.weights))),
        max_error=float(np.abs(residuals).max()),
        held_out_rmse=estimate if holds_out(samples) else math.nan,
        lipschitz=bound,
        lipschitz_lower=float(lipschitz_lower_bound(model).value),
        converged=bool(not blew_up and (levelled_off or is_close)),
        history=History(steps.astype(np.intp), y_scale * training, y_scale * held_out),
        distinct_samples=len(samples.rows),
        **subspace_summary(samples),
        networks=len(trained.runs),
    )
