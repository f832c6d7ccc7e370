"""Convex regression by Clarabel: with bounds on the values, with no intercepts, or on a long line.

On a line the slopes and the chords between them only have to rise. Otherwise the constraints
between pairs of points join the program as they are found broken.

A point's slope on a line is the nearest to the trend between its two chords. So a chord above the
trend pays the ridge of its right point, and one below it that of its left. Each chord bears the
smaller of the two ridges, and where they differ, a slope that bounds it bears the difference.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from scipy import sparse
from scipy.optimize import isotonic_regression

from cnfjax.arrays import Floats, Indices
from cnfjax.solvers.regression.cones import REGULARISATION, DiagonalProgram
from cnfjax.solvers.regression.neighbours import blocks, first_neighbours, highest, under_all
from cnfjax.solvers.regression.problem import DualBound, RegressionProblem, Tangents

_TOLERANCE = 1e-10
# A constraint counts as broken beyond this, and the values stay ten times as far inside bounds.
_FEASIBLE = 1e-9
_ROUGH_TOLERANCE = 1e-5
_ROUGH_ROUNDS = 2
# Pairs of points give dependent rows, which need Clarabel's own regularisation. A line has none,
# and a long one has less curvature than that: it would take 200 steps in place of 30.
_LINE_REGULARISATION = 1e-11

# `matrix @ variables`, against `limits`.
_Constraint = tuple[Any, Floats | float]


class Clash(Exception):
    """No function of the shape is within the bounds of these `points`, by this `excess`."""

    def __init__(self, points: Indices, excess: float) -> None:
        self.points = points
        self.excess = excess


def solve_conic(
    problem: RegressionProblem, start: Tangents, rounds: Iterable[int]
) -> tuple[Tangents, DualBound, int]:
    """Return a feasible fit, a bound on the least cost, and the number of Clarabel's steps."""
    form = _ConicForm(problem, start)
    room = form.margin()
    steps = 0
    for _ in rounds:
        change, duals, is_solved, iterations = form.program(room).solve(_TOLERANCE)
        if problem.bounds is not None and not is_solved:
            room = form.feasible_room()
            change, duals, _, iterations = form.program(room).solve(_TOLERANCE)
        steps += iterations
        # The bound is for the stated bounds, and not for those with room to spare.
        stated = form.program(0.0)
        if not form.add_broken(change):
            break
    lower, duals = stated.lower_bound(duals)
    lower += form.penalty_at_origin()
    bound = DualBound(lower, -duals[: len(problem.values)])
    return form.feasible(change), bound if lower > 0 else DualBound.zero(problem), steps


def solve_conic_roughly(problem: RegressionProblem) -> Tangents:
    """Return a loose solution, without the bounds on its values."""
    form = _ConicForm(problem._replace(bounds=None), Tangents.zero(problem))
    for _ in range(_ROUGH_ROUNDS):
        change, *_ = form.program(0.0).solve(_ROUGH_TOLERANCE)
        if not form.add_broken(change):
            break
    return form.feasible(change)


def convex_minorant(places: Floats, values: Floats) -> Floats:
    """Return the slopes, between sorted places, of the greatest convex function under `values`."""
    widths = np.diff(places).clip(1e-30)
    return isotonic_regression(np.diff(values) / widths, weights=widths).x


def along_chords(problem: RegressionProblem, values: Floats) -> tuple[Floats, Floats]:
    """Return the values and slopes, in the shape, of the convex minorant of values on a line."""
    order = np.argsort(problem.points[:, 0])
    places = problem.points[order, 0]
    chords = problem.admit(convex_minorant(places, values[order])[:, None])[:, 0]
    # Rounding piles up away from the lowest value, where the values are larger.
    lowest = values[order].argmin()
    rises = chords * np.diff(places)
    left = -np.cumsum(rises[:lowest][::-1])[::-1]
    fitted = values.min() + np.concatenate([left, [0], np.cumsum(rises[lowest:])])
    slopes = problem.trend.clip(np.append(-np.inf, chords), np.append(chords, np.inf))
    ranks = np.argsort(order)
    return fitted[ranks], problem.admit(slopes[ranks, None])


class _ConicForm:
    """The program in the changes from `start`.

    Attributes:
        fitted, slopes, chords, errors, coefficients: Each picks its variables out of all. Only a
            line has chords. `errors` has the parts of each error.
        ridge, trend: For each variable.
        origin: The variables at `start`.
    """

    def __init__(self, problem: RegressionProblem, start: Tangents) -> None:
        self.problem = problem
        count, self.rank = problem.points.shape
        self.is_line = self.rank == 1 and count > 1 and not problem.is_homogeneous
        self.pairs = np.empty((0, 2), np.intp)
        chords = np.empty(0)
        slopes = start.slopes.ravel()
        ridges = problem.ridge.ravel()
        if self.is_line:
            self.order = np.argsort(problem.points[:, 0])
            chords = convex_minorant(problem.points[self.order, 0], start.fitted[self.order])
            ridges = ridges[self.order]
            self.ridge_steps = np.diff(ridges)
            is_uneven = self.ridge_steps != 0
            slopes = chords[is_uneven]
            ridges = np.append(
                abs(self.ridge_steps[is_uneven]), np.minimum(ridges[:-1], ridges[1:])
            )
        elif count > 1:
            others = first_neighbours(problem.points)[:, : 4 * self.rank + 4]
            self.pairs = np.column_stack([np.arange(count).repeat(others.shape[1]), others.ravel()])
        # An error is `curvature * z + above - below`, where the last two cost `high` and `-low`.
        # An expectile's has only those two, with squares.
        loss = problem.loss
        parts = 2 if loss.level != 0.5 else bool(loss.curvature) + 2 * loss.is_robust
        errors = np.zeros(parts * len(problem.values))
        groups = [start.fitted, slopes, chords, errors, start.coefficients]
        self.origin = np.concatenate(groups)
        ends = np.cumsum([len(group) for group in groups])
        each = sparse.eye_array(ends[-1], format="csr")
        self.fitted, self.slopes, self.chords, self.errors, self.coefficients = (
            each[end - len(group) : end] for end, group in zip(ends, groups, strict=True)
        )
        padding = count, ends[-1] - ends[2]
        self.ridge = np.pad(ridges, padding)
        self.trend = np.pad(np.resize(problem.trend, len(ridges)), padding)
        self.shape = self._shape()

    def penalty_at_origin(self) -> float:
        problem = self.problem
        penalty = self.ridge @ np.square(self.origin - self.trend) / 2
        if self.is_line:
            # Beyond the last chord, only a stated bound keeps a slope from the trend.
            (pull,) = problem.admit(problem.trend[None])[0] - problem.trend
            penalty += problem.ridge[self.order[0 if pull > 0 else -1], 0] * pull**2 / 2
        return float(penalty)

    def margin(self) -> Floats | float:
        """Return how far inside its bounds each value should stay."""
        if self.problem.bounds is None:
            return 0.0
        return np.minimum(self.problem.margin + 10 * _FEASIBLE, np.ptp(self.problem.bounds, 1) / 4)

    def program(self, room: Floats | float) -> DiagonalProgram:
        """Return the program whose values stay `room` inside their bounds."""
        problem = self.problem
        weights = problem.weights
        curvature, low, high, level = problem.loss
        count = len(weights)
        errors = (
            self.fitted[problem.owners] + sparse.csr_array(problem.covariates) @ self.coefficients
        )
        squares = self.ridge.copy()
        linear = self.ridge * (self.origin - self.trend)
        signs = []
        if curvature and level == 0.5:
            errors = errors + curvature * self.errors[:count]
            squares += self.errors[:count].T @ (curvature * weights)
        if problem.loss.is_robust or level != 0.5:
            above = self.errors[-2 * count : -count]
            below = self.errors[-count:]
            errors = errors + above - below
            if problem.loss.is_robust:
                linear += above.T @ (high * weights) - below.T @ (low * weights)
            else:
                squares += (level * above + (1 - level) * below).T @ (2 * weights / curvature)
            signs = [(-above, 0.0), (-below, 0.0)]
        return self._assembled(
            squares, linear, [(errors, problem.values)], self._within(room) + signs
        )

    def feasible_room(self) -> Floats | float:
        """Return the most room, up to the margin, that the bounds leave; or raise a `Clash`."""
        # The first part of an error, which is not needed here, stands for the excess.
        excess = self.errors[[0]]
        within = [(rows - excess[[0] * rows.shape[0]], ends) for rows, ends in self._within(0.0)]
        linear = excess.T @ np.ones(1)
        program = self._assembled(0 * linear, linear, [], [*within, (-excess, 1.0)])
        change, duals, *_ = program.solve(_TOLERANCE)
        least = float(linear @ change)
        if least > 10 * _FEASIBLE + self.problem.margin.max():
            rows = abs(sparse.vstack([rows for rows, _ in within]) @ self.fitted.T)
            shares = rows.T @ duals[program.equalities :][: rows.shape[0]]
            raise Clash(np.flatnonzero(shares > 1e-4 * shares.max()), least)
        return np.minimum(self.margin(), -least - _FEASIBLE)

    def add_broken(self, change: Floats) -> bool:
        """Add each point's most broken constraints, and return whether there were any."""
        if self.is_line:
            return False
        points = self.problem.points
        fitted, slopes = self._tangents(change)
        pairs = [self.pairs]
        for rows, gaps in blocks(points, slopes, fitted - (points * slopes).sum(1), fitted):
            worst = np.argsort(gaps)[:, : 2 * self.rank + 2]
            own, places = np.nonzero(np.take_along_axis(gaps, worst, 1) < -_FEASIBLE)
            pairs.append(np.column_stack([rows[own], worst[own, places]]))
        known = len(self.pairs)
        self.pairs = np.unique(np.vstack(pairs), axis=0)
        self.shape = self._shape()
        return len(self.pairs) > known

    def feasible(self, change: Floats) -> Tangents:
        """Return a function of the stated shape near Clarabel's answer."""
        return Tangents(*self._in_shape(change), self.coefficients @ (self.origin + change))

    def _in_shape(self, change: Floats) -> tuple[Floats, Floats]:
        problem = self.problem
        if self.is_line:
            return along_chords(problem, self.fitted @ (self.origin + change))
        fitted, slopes = self._tangents(change)
        slopes = problem.admit(slopes)
        if not problem.is_homogeneous:
            return under_all(problem.points, fitted, slopes)
        zeros = np.zeros(len(slopes))
        tables = blocks(slopes, problem.points, zeros, zeros)  # minus each slope's value
        planes = np.concatenate([table.argmin(1) for _, table in tables])
        return highest(problem.points, slopes, zeros, planes)

    def _tangents(self, change: Floats) -> tuple[Floats, Floats]:
        variables = self.origin + change
        slopes = (self.slopes @ variables).reshape(self.problem.points.shape)
        return self.fitted @ variables, slopes

    def _within(self, room: Floats | float) -> list[_Constraint]:
        if self.problem.bounds is None:
            return []
        low, high = self.problem.bounds.T
        sides = (-self.fitted, -low - room), (self.fitted, high - room)
        return [(rows[np.isfinite(ends)], ends[np.isfinite(ends)]) for rows, ends in sides]

    def _shape(self) -> tuple[list[_Constraint], list[_Constraint], list[_Constraint]]:
        """Return the equalities, the inequalities and the balls that make the stated shape."""
        problem = self.problem
        points = problem.points
        fitted = self.fitted
        equalities: list[_Constraint] = []
        inequalities: list[_Constraint]
        if self.is_line:
            widths = sparse.diags_array(np.diff(points[self.order, 0]))
            rises = fitted[self.order[1:]] - fitted[self.order[:-1]]
            equalities.append((rises - widths @ self.chords, 0.0))
            uneven = np.flatnonzero(self.ridge_steps)
            sides = sparse.diags_array(np.sign(self.ridge_steps[uneven]))
            inequalities = [
                (self.chords[:-1] - self.chords[1:], 0.0),
                (sides @ (self.chords[uneven] - self.slopes), 0.0),
            ]
            bounded = self.chords[[0, -1]]  # the first and the last chord bound the others
            each = sparse.eye_array(2)
        else:
            own, other = self.pairs.T
            rises = self._rises(own, points[other] - points[own])
            inequalities = [(fitted[own] + rises - fitted[other], 0.0)]
            if problem.is_homogeneous:
                equalities.append((self._rises(np.arange(len(points)), points) - fitted, 0.0))
            bounded = self.slopes
            each = sparse.eye_array(len(points))
        normals, limits = problem.halfspaces
        if len(limits):
            inequalities.append((sparse.kron(each, normals.T, "csr") @ bounded, limits))
        if problem.radii is None or not self.rank:
            return equalities, inequalities, []
        ball = np.vstack([0 * problem.radii, np.diag(1 / problem.radii)])
        balls = sparse.kron(each, ball, "csr") @ bounded, np.eye(1, self.rank + 1)[0]
        return equalities, inequalities, [balls]

    def _rises(self, own: Indices, steps: Floats) -> Any:
        """Return the rows `slopes[own] . steps`."""
        columns = (self.rank * own[:, None] + np.arange(self.rank)).ravel()
        starts = self.rank * np.arange(len(own) + 1)
        size = len(own), self.slopes.shape[0]
        return sparse.csr_array((steps.ravel(), columns, starts), size) @ self.slopes

    def _assembled(
        self,
        squares: Floats,
        linear: Floats,
        equalities: list[_Constraint],
        inequalities: list[_Constraint],
    ) -> DiagonalProgram:
        """Return a program with these constraints, each kind followed by those of the shape."""
        equalities = equalities + self.shape[0]
        inequalities = inequalities + self.shape[1]
        constraints = equalities + inequalities + self.shape[2]
        matrix = sparse.vstack([rows for rows, _ in constraints], format="csr")
        limits = np.concatenate([np.resize(ends, rows.shape[0]) for rows, ends in constraints])
        equal, below = (sum(a.shape[0] for a, _ in kind) for kind in (equalities, inequalities))
        slack = limits - matrix @ self.origin
        shift = _LINE_REGULARISATION if self.is_line else REGULARISATION
        return DiagonalProgram(squares, linear, matrix, slack, equal, below, self.rank + 1, shift)
