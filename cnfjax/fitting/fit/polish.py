"""Levenberg-Marquardt steps on a small smooth model, which go on where Adam's noise stops it.

This is in NumPy because the Jacobian is simple, and JAX would take longer to compile it than the
whole polish takes to run.
"""

from typing import Any, NamedTuple

import numpy as np

from cnfjax.arrays import Floats, Indices
from cnfjax.data.standard import Standard
from cnfjax.fitting.fit.run import Checkpoint, Split
from cnfjax.models.cores.sum import LogSumExp, SmoothTerms, Sum

_WORK = 2e10  # in products, for one model
_MIN_STEPS, _MAX_STEPS, _PATIENCE = 10, 60, 10
_LOG_RANGE = 25


class Rows(NamedTuple):
    """Points with a column of ones, their values, and weights that sum to 1."""

    points: Floats
    values: Floats
    weights: Floats


def polished(checkpoint: Checkpoint, standard: Standard, split: Split) -> Checkpoint:
    """The state on the way that does best on the held-out rows."""
    core, count = checkpoint.core, len(split.training)
    start = flat = best = _packed(core)
    steps = min(_MAX_STEPS, int(_WORK / (count + len(flat)) / len(flat) ** 2))
    if steps < _MIN_STEPS:
        return checkpoint

    def rows_of(rows: Indices) -> Rows:
        points, weights = (
            np.column_stack([standard.points[rows], np.ones(len(rows))]),
            split.weights[rows],
        )
        return Rows(points, standard.values[rows], weights / weights.sum())

    def error_on(rows: Rows, flat: Floats) -> float:
        residuals = _values(core, flat, rows.points)[0] - rows.values
        return float(np.sqrt(rows.weights @ np.square(residuals)))

    def cost(flat: Floats) -> float:
        return error_on(training, flat) ** 2 + ridge * np.square(flat - start).sum()

    training, held_out = rows_of(split.training), rows_of(split.held_out)
    roots, least, waited = np.sqrt(training.weights), error_on(held_out, flat), 0
    damping = 1e-2 * least + 1e-12
    for _ in range(steps):
        ridge = least**2 / count
        values, jacobian = _values(core, flat, training.points, with_jacobian=True)
        jacobian *= roots[:, None]
        curvature = jacobian.T @ jacobian
        slope = jacobian.T @ (roots * (values - training.values)) + ridge * (flat - start)
        before = cost(flat)
        for _ in range(8):
            trial = flat - np.linalg.solve(curvature + (ridge + damping) * np.eye(len(flat)), slope)
            if cost(trial) < before:
                flat, damping = trial, max(damping / 3, 1e-13)
                break
            damping *= 4
        error = error_on(held_out, flat)
        best, least, waited = (flat, error, 0) if error < least else (best, least, waited + 1)
        if waited == _PATIENCE:
            break
    return Checkpoint(_unpacked(core, best), least, error_on(training, best), least**2)


def _packed(core: Sum) -> Floats:
    pieces: list[Any] = [core.slope, core.intercept]
    for terms in core.terms:
        planes = np.concatenate([terms.slopes, np.asarray(terms.intercepts)[..., None]], 2)
        pieces += [planes, *np.log(np.maximum([terms.temperatures, terms.weights], 1e-10))]
    return np.concatenate([np.ravel(piece) for piece in pieces], dtype=np.float64)


def _unpacked(core: Sum, flat: Any) -> Sum:
    used, all_terms = len(core.slope) + 1, []
    for terms in core.terms:
        count, size, dim = terms.slopes.shape
        planes, logs, _ = np.split(flat[used:], np.cumsum([count * size * (dim + 1), 2 * count]))
        used += len(planes) + len(logs)
        planes = planes.reshape(count, size, -1)
        positive = np.exp(logs.clip(-_LOG_RANGE, _LOG_RANGE))
        arrays: Any = planes[..., :-1], planes[..., -1], *positive.reshape(2, count)
        all_terms.append(type(terms)(*arrays))
    return Sum(flat[: len(core.slope)], flat[len(core.slope)], tuple(all_terms))


def _values(
    core: Sum, flat: Floats, points: Floats, with_jacobian: bool = False
) -> tuple[Floats, Floats]:
    core = _unpacked(core, flat)
    values, blocks = points[:, :-1] @ core.slope + core.intercept, [points]
    for terms in core.terms:
        slopes, intercepts = terms._planes()
        planes = (points[:, :-1] @ slopes.T + intercepts).reshape(
            len(points), *terms.intercepts.shape
        )
        term_values, by_plane = _terms(terms, planes)
        values = values + term_values @ terms.weights
        if with_jacobian:
            # A term scales with its planes and temperature together, so Euler's identity gives
            # its derivative in the logarithm of the temperature.
            by_temperature = term_values - (by_plane * planes).sum(2)
            by_slope = (by_plane * terms.weights[:, None])[..., None] * points[:, None, None]
            blocks += [
                by_slope.reshape(len(points), -1),
                by_temperature * terms.weights,
                term_values * terms.weights,
            ]
    return values, np.hstack(blocks)


def _terms(terms: SmoothTerms, planes: Any) -> tuple[Any, Any]:
    """Each term's value, and its derivative in each plane."""
    temperatures = terms.temperatures
    if isinstance(terms, LogSumExp):
        top = planes.max(2)
        shares = np.exp(np.maximum((planes - top[..., None]) / temperatures[:, None], -60))
        return top + temperatures * np.log(shares.mean(2)), shares / shares.sum(2, keepdims=True)
    squares = np.square(planes).sum(2)
    lengths = np.sqrt(squares + temperatures**2)
    return squares / (lengths + temperatures), planes / lengths[..., None]
