"""The minimum of a sum of smooth terms: a conic program, whose dual gives a plane below the sum.

For `p` in the simplex, a pool is at least `p . planes - t KL(p, uniform)`. For `|p| <= 1`, a norm
is at least `p . planes + t sqrt(1 - |p|^2) - t`. That holds however wrong the solver's `p` is.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse
from scipy.special import xlogy

from cnfjax.arrays import Floats
from cnfjax.interop.expressions import smooth_terms
from cnfjax.interop.optimum.region import EPSILON, NEAR, Attempt, Region, moved, wider
from cnfjax.models.cores.sum import LogSumExp, SmoothTerms, Sum

_TOLERANCE = 1e-6
# An interior-point method leaves multipliers of about this size where they should be zero.
_NOISE = 1e-7
_STEEPEST = 1e3
# So many temperatures below the top of a pool, a plane adds less than rounding.
_FADED = 40
# Exponential cones can stall it. Shorter steps, or no scaling, get past that.
_SETTINGS: tuple[dict[str, Any], ...] = (
    {},
    {"max_step_fraction": 0.8},
    {"max_step_fraction": 0.7, "equilibrate_enable": False},
)


class Table(NamedTuple):
    """Terms of one kind with their weights inside, and the heights of their planes at a point."""

    is_pool: bool
    slopes: Floats
    heights: Floats
    temperatures: Floats

    @classmethod
    def at(cls, terms: SmoothTerms, step: Floats) -> Self:
        weights = np.asarray(terms.weights)
        slopes = weights[:, None, None] * np.asarray(terms.slopes)
        heights = slopes @ step + weights[:, None] * np.asarray(terms.intercepts)
        return cls(
            isinstance(terms, LogSumExp), slopes, heights, weights * np.asarray(terms.temperatures)
        )

    @property
    def depths(self) -> Floats:
        """The heights, less a constant that moves no minimiser."""
        return self.heights - self.is_pool * self.heights.max(1, keepdims=True)

    def value(self) -> float:
        t = np.maximum(self.temperatures, 1e-150)
        if self.is_pool:
            shares = np.exp(np.maximum(self.depths, -800 * t[:, None]) / t[:, None])
            return float(self.heights.max(1).sum() + self.temperatures @ np.log(shares.mean(1)))
        squares = np.square(self.heights).sum(1)
        return float((squares / (np.sqrt(squares + t**2) + t)).sum())

    def below(self, duals: Floats) -> tuple[Floats, float]:
        """The nearest admissible `p`, and the height of its plane."""
        if self.is_pool:
            p = np.maximum(duals, 0)
            p[p.sum(1) == 0] = 1
            p = p / p.sum(1, keepdims=True)
            costs = xlogy(p, p * p.shape[1]).sum(1)
        else:
            p = duals / np.maximum(1, np.linalg.norm(duals, axis=1, keepdims=True))
            squares = np.minimum(np.square(p).sum(1), 1)
            costs = squares / (1 + np.sqrt(1 - squares))
        return p, float((p * self.heights).sum() - self.temperatures @ costs)


def attempts(
    core: Sum, origin: Floats, region: Region, x: Floats, repair: Callable[[Floats], Floats | None]
) -> Iterator[Attempt]:
    """Ever better points, from a feasible `x`. The core takes `x - origin`.

    The solver meets the constraints only to its tolerance; `repair` finds a feasible point nearby.
    """
    slope = np.asarray(core.slope)
    tables = [Table.at(terms, x - origin) for terms in core.terms]
    effects = np.abs(slope) + sum(_typical(t.slopes).sum(0) for t in tables)
    units = 1 / np.where(effects > 0, effects, effects.max() or 1)
    warmth = sum(float(table.temperatures.sum()) for table in tables)
    spread = warmth + sum(_typical(table.depths).sum() for table in tables)
    gain = spread / len(x) or 1.0
    for settings in 2 * _SETTINGS:
        step, duals, multipliers, is_endless = _solve(
            slope, tables, region, x, units, gain, settings
        )
        x = moved(x, step, 1e-9 * np.abs(step / units).max() * units, origin, region)
        x = x if (repaired := repair(x)) is None else repaired
        tables, slacks = [Table.at(terms, x - origin) for terms in core.terms], region.room(x)
        curved, gaps = sum(table.value() for table in tables), []
        for noise in _NOISE, 0:
            used = [t.below(p * (np.abs(p) > noise)) for t, p in zip(tables, duals, strict=True)]
            pulls = multipliers * (np.abs(multipliers) * _lengths(region, units) > noise)
            residual = slope + region.matrix.T @ pulls
            sizes, size = np.abs(slope), np.abs(slope) @ np.abs(x - origin)
            for table, (p, _) in zip(tables, used, strict=True):
                residual = residual + np.einsum("gp,gpd->d", p, table.slopes)
                sizes = sizes + np.einsum("gp,gpd->d", np.abs(p), np.abs(table.slopes))
                size += np.abs(p * table.heights).sum()
            slackness = curved - sum(height for _, height in used) + np.abs(pulls) @ np.abs(slacks)
            sizes = sizes + abs(region.matrix.T) @ np.abs(pulls)
            gaps.append(slackness + region.fall(x, residual, sizes, _TOLERANCE))
        tolerance = _TOLERANCE * (size + 0.01 * warmth) + 16 * EPSILON * sizes @ np.abs(x)
        value = float(slope @ (x - origin) + np.asarray(core.intercept) + curved)
        yield Attempt(x, value, min(gaps) if region.holds(x) else np.inf, tolerance, is_endless)

        units = np.divide(1, sizes, out=units, where=sizes > 0)
        gain = max(10 * slackness, 1e3 * tolerance) or gain


def _typical(planes: Floats) -> Floats:
    """For each term, a size that a few huge planes do not set."""
    return np.quantile(np.abs(planes), 0.5, 1, method="lower")


def _lengths(region: Region, units: Floats) -> Floats:
    lengths = abs(region.matrix) @ units
    return np.where(lengths > 0, lengths, 1)


def _solve(
    slope: Floats,
    tables: list[Table],
    region: Region,
    x: Floats,
    units: Floats,
    gain: float,
    settings: dict[str, Any],
) -> tuple[Floats, list[Floats], Floats, bool]:
    """The step, each plane's and each row's multiplier, and whether the solver found no minimum."""
    import cvxpy as cp

    lengths = _lengths(region, units)
    rows = sparse.diags_array(1 / lengths) @ region.matrix @ sparse.diags_array(units)
    distances = region.room(x) / lengths
    # A very steep plane in a pool is a wall, which a flatter one in the same place serves as.
    steepness = [np.maximum(t.is_pool * np.abs(t.slopes) @ units, 1) for t in tables]
    shrinks = [np.minimum(1, _STEEPEST / rates) for rates in steepness]
    aways = [
        t.is_pool * (-t.depths - _FADED * t.temperatures[:, None]) / rates
        for t, rates in zip(tables, steepness, strict=True)
    ]
    everything = np.concatenate([distances, *(away.ravel() for away in aways)])
    unit: float | None = gain
    while unit is not None:
        step, gain = cp.Variable(len(x)), unit
        objective, links = (slope * units) @ step, []
        factors = [
            shrink * (away <= NEAR * gain) for shrink, away in zip(shrinks, aways, strict=True)
        ]
        for table, factor in zip(tables, factors, strict=True):
            slopes = (factor[..., None] * table.slopes * units).reshape(-1, len(x))
            temperatures = table.temperatures / gain
            unseen = -2 * NEAR - _FADED * temperatures[:, None]
            depths = np.where(factor > 0, factor * table.depths / gain, unseen)
            planes = cp.Variable(depths.shape)
            links.append(slopes @ step + depths.ravel() == cp.vec(planes, order="C"))
            objective += smooth_terms(table.is_pool, planes, temperatures, np.ones(len(depths)))
        below = np.flatnonzero((distances <= NEAR * gain) & ~region.is_equal)
        equal = np.flatnonzero(region.is_equal)
        limits = [rows[below] @ step <= distances[below] / gain] if len(below) else []
        limits += [rows[equal] @ step == distances[equal] / gain] if len(equal) else []
        # The solver's own verdict does not matter, since its answer is checked.
        with warnings.catch_warnings(action="ignore"), contextlib.suppress(cp.SolverError):
            cp.Problem(cp.Minimize(objective), links + limits).solve(cp.CLARABEL, **settings)
        unit = wider(gain, everything)
        if step.value is not None and (unit is None or np.abs(step.value).max() <= NEAR / 2):
            multipliers = np.zeros(len(distances))
            if limits:
                multipliers[np.append(below, equal)] = np.hstack([c.dual_value for c in limits])
            duals = [
                factor * link.dual_value.reshape(factor.shape)
                for link, factor in zip(links, factors, strict=True)
            ]
            return gain * units * step.value, duals, multipliers / lengths, False
    return 0 * x, [0 * away for away in aways], 0 * distances, True
