"""The driver that trains convex networks."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal

import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh
from numpy.typing import ArrayLike

from cnfjax.data.diagnostics import (
    warn_if_gradients_fall,
    warn_if_independent,
    warn_if_too_steep,
    warn_if_wrong_curvature,
)
from cnfjax.data.reading import Given
from cnfjax.data.samples import distinct_rows
from cnfjax.data.standard import Standard, has_too_many_axes, standardise, warn_if_axes_are_left_out
from cnfjax.data.subspace import restrict_to_subspace
from cnfjax.data.table import Table
from cnfjax.fitting.fit.arguments import Settings, read_key, read_local, read_samples_or_gradients
from cnfjax.fitting.fit.budget import Budget
from cnfjax.fitting.fit.coordinates import (
    gradient_errors,
    in_user_coordinates,
    partly_convex_model,
    zero_at_mean,
)
from cnfjax.fitting.fit.folds import Shuffle
from cnfjax.fitting.fit.local.selection import Search
from cnfjax.fitting.fit.objective import Loss, objective_of
from cnfjax.fitting.fit.report import FitReport
from cnfjax.fitting.fit.selection import Growth, Trained, Trainer, average
from cnfjax.fitting.fit.stacks import read_mesh
from cnfjax.fitting.fit.starts import (
    Architecture,
    check_start,
    checked,
    drawn,
    in_coordinates_of,
    networks_of,
    read_start,
)
from cnfjax.fitting.fit.summary import report_of
from cnfjax.fitting.fit.symmetry import Group
from cnfjax.kernel.host import HostKernel
from cnfjax.labels import in_column_order
from cnfjax.models import Model, init, lipschitz_bound
from cnfjax.models.base import require_model
from cnfjax.models.composition import without_domain
from cnfjax.models.ranges import replace
from cnfjax.models.shape import Shape, SlopeBounds, read_shape
from cnfjax.precision import in_float64
from cnfjax.progress import tracker
from cnfjax.spaces import Space

_STRICT = functools.partial(init, widths=(48, 48), planes=128, skips=False)
_MAX_QUADRATIC_SIZE = 4096
# Fewer may be categories, none of which a network can do without.
_FEW_CONTEXTS = 200


def fit(
    x: ArrayLike,
    y: ArrayLike | None = None,
    *,
    key: Array | None = None,
    context: ArrayLike | None = None,
    gradients: ArrayLike | None = None,
    jacobians: ArrayLike | None = None,
    gradient_weight: float = 0.1,
    weights: ArrayLike | None = None,
    space: Space | None = None,
    alpha: float | None = None,
    lipschitz: float | None = None,
    monotone: ArrayLike | None = None,
    slope_bounds: SlopeBounds | None = None,
    strong_convexity: float | None = None,
    concave: bool = False,
    homogeneous: bool = False,
    symmetry: ArrayLike | None = None,
    local: bool | None = None,
    strict: bool = False,
    architecture: Architecture | None = None,
    start: Model | None = None,
    optimizer: optax.GradientTransformation | optax.MultiSteps | None = None,
    loss: Literal["squared"] | Loss = "squared",
    steps: int | None = None,
    batch_size: int | None = None,
    mesh: Mesh | None = None,
    progress: bool = True,
) -> tuple[Model, FitReport]:
    """Train a convex function on samples, exact or noisy, in any dimension.

    By default it tries several smooth architectures on held-out rows, and averages up to eight
    networks of the best ones. The model is for evaluation; `to_params` makes it trainable.
    An interrupt returns the best model so far, with a warning.

    Args:
        x: The points, along the first axis. The model takes elements shaped like them.
        y: One value for each point. Without it the model learns from `gradients` alone, and is 0
            at the mean of `x`.
        key: A JAX random key; a fixed one by default. On a CPU, it decides the model.
        context: A row for each point, on which the function may depend in any way. The model is
            then called as `model(x, context)`, and `model.at(context)` is an ordinary one.
        gradients: A gradient at each point, shaped like `x`, to be fitted too.
        jacobians: Shaped `(N, d, k)`. Row `n` of `gradients` then has the `k` numbers
            `jacobians[n].T @ gradient`: for `x` made from other variables, or for some directions.
        gradient_weight: How much their squared error counts beside the values', on scaled data.
        weights: How much each row counts. Zero leaves it out.
        space: The Hilbert space of the rows of `x`, from `cnfjax.spaces`; Euclidean by default.
        alpha: Use the fewest principal axes that come within this distance of every sample. By
            default, all that the samples span.
        lipschitz: A hard bound on the model's Lipschitz constant, in that space.
        monotone: +1 for increasing, -1 for decreasing, 0 for free; one for all entries or each.
        slope_bounds: `(low, high)` for the partial derivatives; each one number, one for each
            entry, or None.
        strong_convexity: Add a trained quadratic term, and keep the curvature at least this, in the
            norm of the space. 0 only allows such a term, or a trained power, and goes with
            `monotone`. Otherwise the model is globally Lipschitz.
        concave: Fit a concave function.
        homogeneous: Give it `f(t x) = t f(x)` for `t >= 0`.
        symmetry: One or more matrices `g`, which generate a group of at most 1,024. The model has
            `f(g @ x) = f(x)`, and takes that many times as long to evaluate.
        local: Whether to fit the `integral` of a density over the grid of `space`. By default, in
            `L2` and `Sobolev`, such models compete with the others. They train by second-order
            steps, and so without `optimizer`, `batch_size` and `mesh`.
        strict: Train one piecewise-linear network, with no smooth terms and no skips.
        architecture: Train one network from `architecture(key, dim)`, which gives raw parameters
            for scaled data, as `functools.partial(init, widths=(64, 64))` does.
        start: Train on from this model or these raw parameters, in the units of `x` and `y`.
            The result keeps its domain.
        optimizer: An optax optimiser, in place of Adam. Chain `self_tuning_ridge()` before it to
            keep the default's penalty.
        loss: Or `loss(predicted, y)` for each sample, in the units of `y`, like `optax.huber_loss`.
        steps: The most batches that a network trains on.
        batch_size: The rows in a batch; 128 by default, and more for much data.
        mesh: Devices to train on. Its first axis splits the networks, and any others each batch.
        progress: Show a bar on standard error for stages that take over a second.

    Returns:
        The model and a report.

    Raises:
        ValueError: For malformed input. Data that clearly contradicts the shape gets a warning.

    Examples:
        >>> import functools
        >>> import numpy as np
        >>> from cnfjax import fit, init
        >>> x, small = np.linspace(-1, 1, 50), functools.partial(init, widths=(4,), planes=8)
        >>> model, report = fit(x, abs(x), architecture=small, steps=500)
        >>> report.rmse < 0.05
        True
    """
    if sum([bool(strict), architecture is not None, start is not None]) > 1:
        raise ValueError("Pass only one of strict, architecture and start: each sets the network.")
    settings = Settings.read(optimizer, loss, steps, batch_size, gradient_weight, y is not None)
    domain = None
    if start is not None:
        require_model(start, "start")
        domain = in_float64(start).frame.domain
        start = without_domain(start)
        x = in_column_order("x", x, start.frame.columns)
        if context is not None and start.context_frame is not None:
            context = in_column_order("context", context, start.context_frame.columns)
    given = read_samples_or_gradients(x, y, gradients, jacobians, weights, space, context)
    shape = stated = read_shape(
        given.space,
        given.x.columns,
        concave=concave,
        lipschitz=lipschitz,
        monotone=monotone,
        slope_bounds=slope_bounds,
        homogeneous=homogeneous,
        strong_convexity=strong_convexity,
    )
    has_own_network = strict or any(o is not None for o in (architecture, start, alpha, jacobians))
    local = read_local(local, given, has_own_network, y is not None)
    rng = read_key(key)
    count = len(given.weights)
    group = None if symmetry is None else Group.generated_by(symmetry, given)
    if start is not None:
        check_start(start, given, shape)
    if group is not None:
        start = start and group.unwrapped(start, given)
        shape = group.narrowed(shape)
        given = group.images(given, rng)
    table, shape, standard, local = _standardised(given, shape, alpha, start, local)
    trainer, by_context = _trainer(table, shape, standard, settings, group, rng, mesh, progress)
    trained = found = None
    if not local:
        architecture = _STRICT if strict else architecture
        trained = _train(trainer, table, shape, architecture, start, settings)
    if local or (local is None and trainer.shuffle.holds_out and not trainer.interrupted):
        found = Search(trainer, table, settings.gradient_weight, settings.steps).best(trained)

    if found is not None:
        trained = found.trained
        model = found.model(table, given.context, y is None and not homogeneous)
        bound = table.summary.stated.max_norm if given.context else float(lipschitz_bound(model))
        by_context = None
    elif trained is not None:
        warn_if_axes_are_left_out(table.summary)
        warn_if_independent(table.summary)
        model, bound = _global_model(trainer, trained, table, shape, given)
    else:
        raise ValueError(
            "No density of this grid and these channels is sure to keep the stated bounds on the "
            "slopes, or reads few enough numbers. Pass local=False."
        )
    held_out = _held_out_square(trainer, trained, by_context)
    # Gradients leave a constant open. With a context, only the networks themselves can fix it.
    is_unpinned = y is None and not homogeneous
    if is_unpinned and given.context:
        model = zero_at_mean(model, table)
    if group is not None:
        model = group.mean_of(model)
        bound = stated.max_norm if given.context else float(lipschitz_bound(model))
        table = table.of_first_rows(count)
        trainer.standard = standard = standard.at(table.summary)
    report_on = functools.partial(report_of, trainer, table, trained, model, bound, held_out)
    if y is None:
        if given.context is None and found is None and jacobians is None:
            warn_if_gradients_fall(table.summary, standard)
        report = report_on(gradient_errors(model, block) for block in table.blocks())
    else:
        report = _checked_on_values(model, trainer, table, shape, report_on)
    if is_unpinned and not given.context:
        model = zero_at_mean(model, table)
    if found is not None:
        won = found.candidate
        return model, dataclasses.replace(report, order=won.order, has_global_part=won.is_sum)
    return replace(model, domain=domain), report


def _standardised(
    given: Given, shape: Shape, alpha: float | None, start: Model | None, local: bool | None
) -> tuple[Table, Shape, Standard, bool | None]:
    """Find the samples' subspace, the coordinates in which to train, and if it must be local."""
    size = given.x.nearest[0].size
    if shape.strong_convexity and size > _MAX_QUADRATIC_SIZE:
        raise ValueError(
            "strong_convexity above 0 takes a square matrix, and so at most "
            f"{_MAX_QUADRATIC_SIZE:,} columns, where x has {size:,}."
        )
    # `alpha` is a promise about every sample, so no summary of them will do.
    table = Table.of(given, shape, whole=alpha is not None)
    if start is not None and given.context is not None:
        samples, standard = in_coordinates_of(start, table.summary)
    else:
        if local is None and has_too_many_axes(table.summary, shape):
            local = True
        if local:  # its density has a box of its own
            free = Shape.ball(size, None)
            shape = dataclasses.replace(shape, low=free.low, high=free.high)
        samples, shape = restrict_to_subspace(table.summary, shape, alpha)
        standard = standardise(samples, shape)
    return table._replace(summary=samples), shape, standard, local


def _trainer(
    table: Table,
    shape: Shape,
    standard: Standard,
    settings: Settings,
    group: Group | None,
    rng: np.random.Generator,
    mesh: Mesh | None,
    progress: bool,
) -> tuple[Trainer, Trainer | None]:
    """Return the trainer; and, if contexts are few, one that holds out whole contexts."""
    budget = Budget.of(
        len(table.rows), standard.points.shape[1], settings.steps, settings.batch_size
    )
    if group is None:
        shuffles = [Shuffle.of(table.starts, table.weights, rng)]
    else:
        # A sample's images would tell a network its value, so they are held out with it.
        x = table.summary.x if table.given is None else table.given.x.take(table.rows)
        shuffles = [Shuffle.of_groups(group.orbits(x.nearest), table.weights, rng)]
    contexts = table.contexts
    if contexts is not None:
        budget = budget.with_context(settings.steps)
        labels = distinct_rows(contexts.keys)[1]
        by_context = Shuffle.of_groups(labels, table.weights, rng)
        if labels.max() >= _FEW_CONTEXTS:
            shuffles = [by_context]
        elif by_context.holds_out:
            shuffles.append(by_context)
    mesh = read_mesh(mesh, budget.batch_size)

    def trainer(shuffle: Shuffle) -> Trainer:
        objective = objective_of(
            table, standard, shape, settings.loss, settings.gradient_weight, shuffle
        )
        return Trainer(
            standard, shuffle, objective, budget, settings.optimizer, mesh, rng, tracker(progress)
        )

    return trainer(shuffles[0]), trainer(shuffles[1]) if len(shuffles) > 1 else None


def _train(
    trainer: Trainer,
    table: Table,
    shape: Shape,
    architecture: Architecture | None,
    start: Model | None,
    settings: Settings,
) -> Trained:
    objective = trainer.objective
    dim = trainer.standard.points.shape[1]
    context = 0 if objective.contexts is None else objective.contexts.shape[1]
    if architecture is not None:
        # Its terms along the axes have one for each coordinate, whatever the user's columns are.
        if context or len(objective.columns) != dim:
            trainer.set(columns=np.eye(dim))
        return trainer.best_of(
            lambda: checked(drawn(architecture, trainer.rng, dim, context), shape)
        )
    if start is None:
        growth = Growth.of(table.summary.stated)
        return trainer.ensemble(growth, settings.steps is None and table.given is None)
    if context:
        core = networks_of(start)
        trainer.set(columns=core.axes)
        return trainer.each_of([checked(network, shape) for network in core.networks], core.shares)
    params, change = read_start(start, table.summary, trainer.standard)
    trainer.set(change=change)
    return trainer.best_of(lambda: checked(params, shape))


def _global_model(
    trainer: Trainer, trained: Trained, table: Table, shape: Shape, given: Given
) -> tuple[Model, float]:
    """Return the model and its Lipschitz bound."""
    units = table.summary, trainer.standard, shape
    if given.context is None:
        return in_user_coordinates(average(trained.networks, trained.shares), *units)
    networks = trained.networks, trained.shares, trainer.objective.columns
    return partly_convex_model(*networks, given.context, *units), shape.max_norm


def _held_out_square(trainer: Trainer, trained: Trained, by_context: Trainer | None) -> float:
    """Return the mean squared error on held-out rows, or at held-out contexts if that is more."""
    square = trained.shares @ [run.best.squared_error for run in trained.runs]
    if by_context is None or trainer.interrupted:
        return float(square)
    by_context.set(columns=trainer.objective.columns)
    square = np.fmax(square, by_context.error_on_folds(trained.runs[0]))
    trainer.interrupted = by_context.interrupted
    return float(square)


def _checked_on_values(
    model: Model,
    trainer: Trainer,
    table: Table,
    shape: Shape,
    report_on: Callable[..., FitReport],
) -> FitReport:
    """Measure the model's errors, and warn if they show that the data lacks the stated shape."""
    samples = table.summary
    standard = trainer.standard
    kernel = HostKernel("auto", trainer.track)
    residuals = samples.residuals(model, kernel)
    warn_if_wrong_curvature(samples, standard, residuals, samples.stated.strong_convexity)
    report = report_on(
        residuals if b is samples else b.residuals(model, kernel) for b in table.blocks()
    )
    # Training that was cut short misses trends under any shape.
    if report.converged and shape.bounds_slopes:
        pulls = trainer.objective.loss_slopes(standard.values, residuals / (standard.y_scale or 1))
        warn_if_too_steep(samples, shape, standard, residuals, pulls, is_shrunk=True)
    return report
