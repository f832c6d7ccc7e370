"""Convex regression by Clarabel: with bounds on the values, with no intercepts, or on a long line.

The variables are the fitted values, the slopes, and any that the loss needs. On a line, each slope
is that of a chord. Otherwise constraints between pairs of points join as they are found broken.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import clarabel
import numpy as np
from scipy import sparse

from cnfjax.arrays import Floats, Indices
from cnfjax.solvers.regression.neighbours import blocks, first_neighbours, under_all
from cnfjax.solvers.regression.problem import Problem, Solution

_FEASIBLE = 1e-8


class Clash(Exception):
    """No function of the shape is within the bounds of these `points`, by this `excess`."""

    def __init__(self, points: Indices, excess: float) -> None:
        self.points, self.excess = points, excess


class _Rows(NamedTuple):
    """`limits - on_values @ fitted - on_slopes @ slopes - on_others @ others` lies in the cones."""

    on_values: Any
    on_slopes: Any
    on_others: Any
    limits: Floats
    cones: list[Any]


def solve_conic(problem: Problem, margin: float, rounds: Iterable[int]) -> Solution:
    """The values stay `margin` inside their bounds, where those leave room."""
    program, bounds = _Program(problem), None
    if problem.bounds is not None:
        low, high = problem.bounds.T
        inward = np.minimum(margin, (high - low) / 2)
        bounds = np.column_stack([low + inward, high - inward])
    for _ in rounds:
        fitted, slopes, lower, is_solved = program.solve(bounds)
        if bounds is not None and not is_solved:
            excess, duals = program.least_excess(bounds)
            if excess > margin + _FEASIBLE:
                raise Clash(np.flatnonzero(duals > 1e-4 * duals.max()), excess)
            bounds = bounds + (max(excess, 0) + _FEASIBLE) * np.array([-1, 1])
            fitted, slopes, lower, is_solved = program.solve(bounds)
        if not program.add_broken(fitted, slopes):
            break
    slopes = problem.admit(slopes)
    if problem.is_homogeneous:
        slopes = slopes[
            np.concatenate([(-t).argmax(1) for _, t in _scores(problem.points, slopes)])
        ]
        fitted = (problem.points * slopes).sum(1)
    elif not program.is_line:
        fitted, planes = under_all(problem.points, fitted, slopes)
        slopes = slopes[planes]
    cost = problem.cost(fitted, slopes)
    gap = max(cost - lower, 0) / max(cost, problem.floor)
    return Solution(
        fitted, slopes, gap if is_solved else np.inf, lower, problem.floor, program.steps
    )


def _scores(points: Floats, slopes: Floats) -> Any:
    """Minus each slope's value, for a few points at a time."""
    return blocks(slopes, points, np.zeros(len(points)), np.zeros(len(slopes)))


class _Program:
    def __init__(self, problem: Problem) -> None:
        self.problem, (self.count, self.rank), self.steps = problem, problem.points.shape, 0
        self.is_line = self.rank == 1 and not problem.is_homogeneous
        self.pairs = np.empty((0, 2), np.intp)
        if not self.is_line and self.count > 1:
            others = first_neighbours(problem.points)[:, : 4 * self.rank + 4]
            own = np.broadcast_to(np.arange(self.count)[:, None], others.shape)
            self.pairs = np.column_stack([own.ravel(), others.ravel()])

    def add_broken(self, fitted: Floats, slopes: Floats) -> bool:
        if self.is_line:
            return False
        points, known = self.problem.points, len(self.pairs)
        for rows, gaps in blocks(points, slopes, fitted - (points * slopes).sum(1), fitted):
            worst = np.argsort(gaps)[:, : 2 * self.rank + 2]
            own, places = np.nonzero(np.take_along_axis(gaps, worst, 1) < -_FEASIBLE)
            self.pairs = np.vstack([self.pairs, np.column_stack([rows[own], worst[own, places]])])
        self.pairs = np.unique(self.pairs, axis=0)
        return len(self.pairs) > known

    def solve(self, bounds: Floats | None) -> tuple[Floats, Floats, float, bool]:
        """Also the dual objective, and whether it was solved."""
        problem, loss, ridge = self.problem, self.problem.loss, self.problem.ridge
        weights, values, rows = problem.weights, problem.values, self._shape()
        rows += [] if bounds is None else [self._within(bounds, None)]
        squares = [np.zeros(self.count), ridge.ravel()]
        linear = [np.zeros(self.count), -(ridge * problem.trend).ravel()]
        constant = (ridge * problem.trend**2).sum() / 2
        # An error is `curvature * z + above - below`, where the last two cost `high` and `-low`.
        parts = [(loss.curvature, loss.curvature * weights, 0 * weights)] * bool(loss.curvature)
        parts += [
            (side, 0 * weights, side * end * weights)
            for side, end in ((1, loss.high), (-1, loss.low))
            if np.isfinite(end)
        ]
        each, size = sparse.eye_array(len(values)), len(parts) * len(values)
        owners = sparse.eye_array(self.count, format="csr")[problem.owners]
        errors = sparse.hstack([factor * each for factor, _, _ in parts])
        rows.append(_Rows(owners, None, errors, values, [clarabel.ZeroConeT(len(values))]))
        if signed := 2 * len(values) * bool(loss.sides.size):
            signs = -sparse.eye_array(signed, size, k=size - signed)
            rows.append(
                _Rows(None, None, signs, np.zeros(signed), [clarabel.NonnegativeConeT(signed)])
            )
        squares += [part[1] for part in parts]
        linear += [part[2] for part in parts]
        found = self._solved(np.concatenate(squares), np.concatenate(linear), rows)
        fitted, slopes, _ = np.split(
            np.nan_to_num(found.x), [self.count, self.count * (1 + self.rank)]
        )
        is_solved = "Solved" in str(found.status)
        return fitted, slopes.reshape(self.count, -1), found.obj_val_dual + constant, is_solved

    def least_excess(self, bounds: Floats) -> tuple[float, Floats]:
        """The least that a value must leave its bounds by, and each point's share of the proof."""
        size = self.count * (1 + self.rank) + 1
        rows = [self._within(bounds, -1.0), *self._shape()]
        rows.append(_Rows(None, None, -np.ones((1, 1)), np.ones(1), [clarabel.NonnegativeConeT(1)]))
        found = self._solved(np.zeros(size), np.eye(1, size, size - 1)[0], rows)
        return found.x[-1], abs(rows[0].on_values).T @ np.array(found.z[: len(rows[0].limits)])

    def _within(self, bounds: Floats, excess: float | None) -> _Rows:
        limits = np.append(-bounds[:, 0], bounds[:, 1])
        each, kept = sparse.eye_array(self.count), np.flatnonzero(np.isfinite(limits))
        others = None if excess is None else np.full((len(kept), 1), excess)
        matrix = sparse.vstack([-each, each], format="csr")[kept]
        return _Rows(matrix, None, others, limits[kept], [clarabel.NonnegativeConeT(len(kept))])

    def _shape(self) -> list[_Rows]:
        problem, points, count = self.problem, self.problem.points, self.count
        each = sparse.eye_array(count, format="csr")

        def rises(own: Indices, steps: Floats) -> Any:
            columns = (self.rank * own[:, None] + np.arange(self.rank)).ravel()
            starts = self.rank * np.arange(len(own) + 1)
            return sparse.csr_array((steps.ravel(), columns, starts), (len(own), count * self.rank))

        def rows(on_values: Any, on_slopes: Any, cone: Any, limits: Any = 0.0) -> _Rows:
            size = on_slopes.shape[0]
            return _Rows(on_values, on_slopes, None, np.resize(limits, size), [cone(size)])

        order = np.argsort(points[:, 0])
        own, other = (order[:-1], order[1:]) if self.is_line else self.pairs.T
        tangents = each[own] - each[other], rises(own, points[other] - points[own])
        found = [rows(*tangents, clarabel.ZeroConeT if self.is_line else clarabel.NonnegativeConeT)]
        if self.is_line:
            found.append(rows(None, each[own] - each[other], clarabel.NonnegativeConeT))
        if problem.is_homogeneous:
            found.append(rows(-each, rises(np.arange(count), points), clarabel.ZeroConeT))
        # On a line, the first and the last slope bound the others.
        bounded = each[order[[0, -1]]] if self.is_line else each
        if len(limits := problem.halfspaces.limits):
            sides = sparse.kron(bounded, problem.halfspaces.normals.T)
            found.append(rows(None, sides, clarabel.NonnegativeConeT, limits))
        if problem.radii is not None:
            balls = sparse.kron(bounded, np.vstack([0 * problem.radii, np.diag(1 / problem.radii)]))
            cones = [clarabel.SecondOrderConeT(self.rank + 1)] * bounded.shape[0]
            ones = np.resize(np.eye(1, self.rank + 1), balls.shape[0])
            found.append(_Rows(None, balls, None, ones, cones))
        return found

    def _solved(self, squares: Floats, linear: Floats, rows: list[_Rows]) -> Any:
        settings = clarabel.DefaultSettings()
        settings.verbose = False
        settings.tol_gap_abs = settings.tol_gap_rel = settings.tol_feas = 1e-10
        matrix = sparse.block_array([list(part[:3]) for part in rows], format="csc")
        limits = np.concatenate([part.limits for part in rows])
        cones = [c for p in rows for c in p.cones]
        arguments = (
            sparse.csc_matrix(sparse.diags_array(squares)),
            linear,
            sparse.csc_matrix(matrix),
        )
        found = clarabel.DefaultSolver(*arguments, limits, cones, settings).solve()
        self.steps += found.iterations
        return found
