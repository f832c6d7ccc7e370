"""Convex regression as a convex program, and a point on the way to its solution.

The unknowns are a value and a slope at each distinct point. The plane that they make must stay
under every other point's value, and the slope must be an allowed one.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cnfjax.arrays import Floats, Indices
from cnfjax.solvers.subgradient import Halfspaces

# A cost near zero has no relative gap, so it counts as that of errors of this size.
_SMALL_ERROR = 1e-3


class Loss(NamedTuple):
    """`e -> max(z e - curvature z^2 / 2)` over the duals `z` in `[low, high]`.

    With no bounds it is the squared loss; with bounds, Huber's; with no curvature, a quantile's.
    """

    curvature: float = 1.0
    low: float = -np.inf
    high: float = np.inf

    def __call__(self, errors: Floats) -> Floats:
        loss_duals = self.derivative(errors)
        return loss_duals * (errors - self.curvature * loss_duals / 2)

    def derivative(self, errors: Floats) -> Floats:
        if self.curvature:
            return (errors / self.curvature).clip(self.low, self.high)
        return np.where(errors > 0, self.high, self.low)

    @property
    def sides(self) -> Floats:
        """How the slack below `high` and that above `low` change with a dual."""
        return np.array([-1.0, 1.0] if np.isfinite(self.high) else [])


class Problem(NamedTuple):
    """All of it should be of order one.

    Attributes:
        points: Distinct, shaped (N, r).
        owners, values, weights: For each observation, its point and its data.
        radii: The slopes lie in the ellipsoid with these half axes, if given.
        ridge, trend: The cost includes `ridge * (slope - trend)^2 / 2` in each entry of each slope.
            `ridge` has a row for each point.
        admit: Moves slopes that are nearly allowed to ones that are.
        is_homogeneous: Every plane passes through zero.
        bounds: The least and the greatest value at each point, as two columns.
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
    is_homogeneous: bool = False
    bounds: Floats | None = None

    @property
    def floor(self) -> float:
        return float(self.weights.sum() * self.loss(_SMALL_ERROR * np.array([-1, 1])).mean())

    def cost(self, fitted: Floats, slopes: Floats) -> float:
        errors = self.values - fitted[self.owners]
        return float(self.weights @ self.loss(errors)) + self.penalty(slopes)

    def penalty(self, slopes: Floats) -> float:
        return float((self.ridge * np.square(slopes - self.trend)).sum() / 2)

    def by_point(self, terms: Floats) -> Floats:
        """The weighted sum over each point's observations."""
        return np.bincount(self.owners, self.weights * terms, len(self.points)).astype(float)


class Solution(NamedTuple):
    """Feasible fitted values and slopes, whose cost is within the share `gap` of the least.

    No cost is below `lower`, and one below `floor` counts as that much in a gap.
    """

    fitted: Floats
    slopes: Floats
    gap: float
    lower: float
    floor: float
    iterations: int


class State(NamedTuple):
    """An iterate, or a change to one.

    Attributes:
        slacks, multipliers: A row for each point: neighbours, halfspaces, then the ellipsoid.
        loss_duals: The slope of the loss, at each observation.
        bound_slacks, bound_duals: The slacks and multipliers of the bounds on those.
    """

    fitted: Floats
    slopes: Floats
    loss_duals: Floats
    slacks: Floats
    multipliers: Floats
    bound_slacks: Floats
    bound_duals: Floats

    def moved(self, change: "State", step: float) -> "State":
        return State(*(a + step * b for a, b in zip(self, change, strict=True)))

    def longest_step(self, change: "State") -> float:
        """Up to which all slacks and multipliers stay positive."""
        pairs = zip(self[3:], change[3:], strict=True)
        return 1 / max(1e-300, *(-(b / a).min(initial=0) for a, b in pairs))

    def products(self) -> tuple[Floats, Floats]:
        return self.slacks * self.multipliers, self.bound_slacks * self.bound_duals

    def barrier(self) -> float:
        """The mean of the constraints' products, which are zero at the solution."""
        return float((self.slacks * self.multipliers).mean())
