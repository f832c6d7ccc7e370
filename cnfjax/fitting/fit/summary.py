"""From the runs of training to a report."""

import math
from collections.abc import Iterable

import numpy as np

from cnfjax.certify.steepest import lipschitz_lower_bound
from cnfjax.data.subspace import subspace_summary
from cnfjax.data.table import Table
from cnfjax.fitting.fit.report import FitReport, History
from cnfjax.fitting.fit.selection import Trained, Trainer
from cnfjax.models import Model
from cnfjax.notices import warn

# A start that is within this share of the spread of y has nothing left to learn.
_AT_REST = 3e-3
# A fit has converged if it is this close, or if its last quarter kept this share of the error.
_CLOSE = 0.02
_LEVEL = 0.8


def report_of(
    trainer: Trainer,
    table: Table,
    trained: Trained,
    model: Model,
    bound: float,
    held_out_square: float,
    errors: Iterable[np.ndarray],
) -> FitReport:
    """Summarise the errors of each block of the table, and warn if training went wrong."""
    y_scale = trainer.standard.y_scale
    best = trained.runs[0].best
    steps, training, held_out = trained.runs[0].history.T
    blew_up = not np.isfinite(training[-1])
    if blew_up:
        warn(
            f"Training stopped being finite by step {steps[-1]:.0f}. The model is the best one "
            "before that, and keeps its shape. Lower the learning rate, or check the loss."
        )
    if trainer.interrupted:
        warn("Training was interrupted. The model is the best one so far, and keeps its shape.")
    # With noise the start can be best, but then the training error has fallen below its own.
    is_unmoved = _AT_REST < best.error < min(held_out.min(), training[-1]) and not blew_up
    if is_unmoved:
        warn("No step did better than the start, which is returned. Pass more steps.")
    least_by_then = held_out[: max(1, 3 * len(held_out) // 4)].min()
    levelled_off = len(held_out) > 3 and best.error > _LEVEL * least_by_then
    is_close = best.error <= _CLOSE or y_scale == 0
    estimate = y_scale * math.sqrt(held_out_square)
    frame = model.context_frame
    typical = model if frame is None else model.at(frame.origin)
    squares, largest, residuals = np.array(
        [
            (np.mean(block.weights @ part**2), abs(part).max(), subspace_summary(block)["residual"])
            for block, part in zip(table.blocks(), errors, strict=True)
        ]
    ).T
    return FitReport(
        rmse=math.sqrt(squares.sum() / table.weights.sum()),
        max_error=float(largest.max()),
        held_out_rmse=estimate if trainer.shuffle.holds_out else math.nan,
        lipschitz=bound,
        lipschitz_lower=float(lipschitz_lower_bound(typical).value),
        converged=bool(
            not (blew_up or is_unmoved or trainer.interrupted) and (levelled_off or is_close)
        ),
        history=History(steps.astype(np.intp), y_scale * training, y_scale * held_out),
        distinct_samples=len(table.rows),
        dimension=table.summary.whitening.rank,
        residual=float(residuals.max()),
        networks=len(trained.runs),
    )
