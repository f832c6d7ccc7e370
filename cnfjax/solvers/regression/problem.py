"""Convex regression as a convex program.

The unknowns are a value and a slope at each distinct point. The plane that they make must stay
under every other point's value, and the slope must be an allowed one. With the squared loss this is
convex nonparametric least squares (Hildreth, 1954; Kuosmanen, 2008).
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cnfjax.arrays import Floats, Indices
from cnfjax.solvers.subgradient import Halfspaces


class Loss(NamedTuple):
    """`e -> max(z e - curvature z^2 / 2)` over the duals `z` in `[low, high]`.

    With no bounds it is the squared loss; with bounds, Huber's; with no curvature, a quantile's.
    A `level` other than a half weighs the two sides unequally, as for an expectile.
    """

    curvature: float = 1.0
    low: float = -np.inf
    high: float = np.inf
    level: float = 0.5

    def __call__(self, errors: Floats) -> Floats:
        loss_duals = self.derivative(errors)
        return loss_duals * (errors - self.curvatures(loss_duals) * loss_duals / 2)

    def curvatures(self, signs: Floats) -> Floats | float:
        if self.level == 0.5:
            return self.curvature
        return self.curvature / np.where(signs > 0, 2 * self.level, 2 - 2 * self.level)

    def derivative(self, errors: Floats) -> Floats:
        if self.curvature:
            return (errors / self.curvatures(errors)).clip(self.low, self.high)
        return np.where(errors > 0, self.high, self.low)

    @property
    def is_robust(self) -> bool:
        """Whether an error pulls no harder for being far larger."""
        return bool(np.isfinite(self.high))

    @property
    def sides(self) -> Floats:
        """How the slack below `high` and that above `low` change with a dual."""
        return np.array([-1.0, 1.0] if self.is_robust else [])


class RegressionProblem(NamedTuple):
    """The data and the constraints. The solvers expect points and errors of order one.

    Attributes:
        points: The distinct points, shaped (N, r).
        owners, values, weights: For each observation, the index of its point, and its data.
        radii: The slopes lie in the ellipsoid with these half axes, if given.
        ridge, trend: The cost includes `ridge * (slope - trend)^2 / 2` in each entry of each slope.
            `ridge` has a row for each point.
        admit: Moves slopes that are nearly allowed to ones that are.
        is_homogeneous: Every plane passes through zero.
        bounds: The least and the greatest value at each point, as two columns.
        margin: How far inside those the values should stay, for the sake of later rounding.
        reach: An error beyond this is an outlier's, which the solvers move closer.
        covariates: For each observation, terms that enter linearly.
    """

    points: Floats
    owners: Indices
    values: Floats
    weights: Floats
    loss: Loss
    halfspaces: Halfspaces
    radii: Floats | None
    ridge: Floats
    trend: Floats
    admit: Callable[[Floats], Floats]
    is_homogeneous: bool
    bounds: Floats | None
    margin: Floats
    reach: float
    covariates: Floats

    def predicted(self, fit: "Tangents") -> Floats:
        return fit.fitted[self.owners] + self.covariates @ fit.coefficients

    def cost(self, fit: "Tangents") -> float:
        errors = self.values - self.predicted(fit)
        return float(self.weights @ self.loss(errors)) + self.penalty(fit.slopes)

    def penalty(self, slopes: Floats) -> float:
        return float((self.ridge * np.square(slopes - self.trend)).sum() / 2)

    def by_point(self, terms: Floats) -> Floats:
        """Return the weighted sum over each point's observations."""
        return np.bincount(self.owners, self.weights * terms, len(self.points)).astype(float)

    def covariates_by_point(self, terms: Floats) -> Floats:
        sums = [self.by_point(terms * column) for column in self.covariates.T]
        return np.reshape(sums, (-1, len(self.points))).T

    def in_units(self, unit: float) -> tuple["RegressionProblem", float]:
        """Return the same problem with values and slopes divided by `unit`, and its unit of cost.

        The loss is scaled so that an error of one unit has a derivative of about one.
        """
        curvature, low, high, level = self.loss
        pull = min(unit / curvature, high) if curvature else 1.0
        scaled = self._replace(
            values=self.values / unit,
            loss=Loss(curvature * pull / unit, low / pull, high / pull, level),
            halfspaces=self.halfspaces._replace(limits=self.halfspaces.limits / unit),
            radii=None if self.radii is None else self.radii / unit,
            ridge=self.ridge * unit / pull,
            trend=self.trend / unit,
            admit=lambda slopes: self.admit(unit * slopes) / unit,
            bounds=None if self.bounds is None else self.bounds / unit,
            margin=self.margin / unit,
            reach=self.reach / unit,
        )
        return scaled, pull * unit


class Tangents(NamedTuple):
    """A value and a slope at each distinct point, and the coefficients of any covariates."""

    fitted: Floats
    slopes: Floats
    coefficients: Floats

    @classmethod
    def zero(cls, problem: RegressionProblem) -> "Tangents":
        count, rank = problem.points.shape
        return cls(np.zeros(count), np.zeros((count, rank)), np.zeros(problem.covariates.shape[1]))

    def times(self, factor: float) -> "Tangents":
        return Tangents(*(factor * part for part in self))


class DualBound(NamedTuple):
    """The value of a feasible dual point: no fit costs less.

    The same point is feasible for other `values`, and `pulls` is the bound's slope in those.
    """

    lower: float
    pulls: Floats

    @classmethod
    def zero(cls, problem: RegressionProblem) -> "DualBound":
        return cls(0.0, np.zeros(len(problem.values)))
