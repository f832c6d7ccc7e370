"""A point on the interior-point method's path."""

from typing import NamedTuple

from cnfjax.arrays import Floats


class PrimalDual(NamedTuple):
    """An iterate, or a change to one.

    Attributes:
        slacks, multipliers: A row for each point: neighbours, halfspaces, then the ellipsoid.
        loss_duals: The slope of the loss, at each observation.
        bound_slacks, bound_duals: The slacks and multipliers of the bounds on those.
    """

    fitted: Floats
    slopes: Floats
    coefficients: Floats
    loss_duals: Floats
    slacks: Floats
    multipliers: Floats
    bound_slacks: Floats
    bound_duals: Floats

    def moved(self, change: "PrimalDual", step: float) -> "PrimalDual":
        return PrimalDual(*(a + step * b for a, b in zip(self, change, strict=True)))

    def longest_step(self, change: "PrimalDual") -> float:
        """Return the step up to which all slacks and multipliers stay positive."""
        pairs = zip(self[4:], change[4:], strict=True)
        return 1 / max(1e-300, *(-(b / a).min(initial=0) for a, b in pairs))

    def products(self) -> tuple[Floats, Floats]:
        """Return each slack times its multiplier. They are zero at the solution."""
        return self.slacks * self.multipliers, self.bound_slacks * self.bound_duals

    def barrier(self) -> float:
        """Return the mean of the constraints' products."""
        return float((self.slacks * self.multipliers).mean())

    def complementarity(self) -> float:
        """Return the sum of all products: the duality gap, if the iterate is feasible."""
        return float(sum(product.sum() for product in self.products()))
