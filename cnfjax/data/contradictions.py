"""Errors for data that contradicts what was asked, each with the user's rows that prove it."""

import decimal

import numpy as np

from cnfjax.data.samples import Samples
from cnfjax.solvers.subgradient import Projection


class Contradiction(ValueError):
    """No function of the stated kind fits the data.

    Attributes:
        gap: By how much, at least, the values would have to move.
    """

    def __init__(self, message: str, gap: float = 0.0) -> None:
        super().__init__(message)
        self.gap = gap


def conflicting_values(samples: Samples, low: int, high: int) -> Contradiction:
    first, second = sorted(samples.rows[[low, high]])
    gap = samples.values[high] - samples.values[low]
    return Contradiction(
        f"y has different values at the same x, in rows {first} and {second} (by {gap:.6g}), so no "
        "function passes through both. Noisy data calls for `regress` or `fit`, or more tolerance.",
        gap,
    )


def no_subgradient(samples: Samples, sample: int, proof: Projection) -> Contradiction:
    gap = samples.values[sample] - proof.weights @ samples.values[proof.rows]
    if proof.uses_halfspaces:
        return Contradiction(
            f"No {_shape(samples)} function with the stated monotone and slope_bounds passes "
            f"through the data: from row {samples.rows[sample]} to the average of "
            f"{_combination(samples, proof)}, y changes by {-samples.sign * gap:.6g}, which no "
            f"allowed slope gives. Widen the bounds. {_remedies(samples)}"
        )
    return Contradiction(
        f"The data is not {_shape(samples)}: x in row {samples.rows[sample]} is the average of "
        f"{_combination(samples, proof)}, and its y lies {gap:.6g} "
        f"{_wrong_side(samples)} the same average of theirs. {_remedies(samples)}",
        gap,
    )


def crossing_tangent(samples: Samples, owner: int, crossed: int, gap: float) -> Contradiction:
    return Contradiction(
        f"The data is not {_shape(samples)}, or gradients is wrong: the tangent plane of row "
        f"{samples.rows[owner]} passes {gap:.6g} {_wrong_side(samples)} y in "
        f"row {samples.rows[crossed]}. {_remedies(samples)}"
    )


def too_steep(
    samples: Samples, sample: int, proof: Projection, lipschitz: float, smallest: float
) -> Contradiction:
    rise = samples.values[sample] - proof.weights @ samples.values[proof.rows]
    run = np.linalg.norm(samples.points[sample] - proof.weights @ samples.points[proof.rows])
    is_plain = not proof.uses_halfspaces and run > 0
    # The solver allowed for noise, which the message should not show.
    smallest = max(smallest, rise / run) if is_plain else smallest
    return Contradiction(
        f"No {_shape(samples)} function with lipschitz={lipschitz:g} passes through the data: the "
        f"smallest feasible constant is {_rounded_up(smallest)}, the slope between row "
        f"{samples.rows[sample]} and the average of {_combination(samples, proof)}"
        f"{', given the bounds on single slopes' if proof.uses_halfspaces else ''}. "
        "Raise lipschitz or leave it out.",
        rise - lipschitz * run if is_plain else 0.0,
    )


def long_slope(name: str, row: int, length: float, lipschitz: float) -> Contradiction:
    return Contradiction(
        f"Row {row} of {name} is longer than lipschitz={lipschitz:g}: the smallest feasible "
        f"constant is {_rounded_up(length)}. Raise lipschitz or leave it out. If the samples lie "
        f"in a subspace, such as a simplex, remove the part of {name} that points out of it."
    )


def stray_slope(name: str, row: int, entry: int, slope: float) -> Contradiction:
    return Contradiction(
        f"Row {row} of {name} is {slope:.6g} in entry {entry}, which the stated monotone and "
        f"slope_bounds rule out. Widen the bounds, or clip {name} to them."
    )


def out_of_reach(samples: Samples, sample: int, gap: float, tolerance: float) -> Contradiction:
    return Contradiction(
        f"directions cannot meet tolerance={tolerance:g}: all their planes miss y in row "
        f"{samples.rows[sample]} by {gap:.6g} or more. Add directions, or raise tolerance to "
        f"{_rounded_up(gap)}."
    )


def _shape(samples: Samples) -> str:
    return "concave" if samples.concave else "convex"


def _wrong_side(samples: Samples) -> str:
    return "below" if samples.concave else "above"


def _remedies(samples: Samples) -> str:
    other = "convex, leave out" if samples.concave else "concave, pass"
    return (
        f"If the function is {other} concave=True. If the data is rounded or noisy, use "
        "`regress`, or give `reconstruct` a tolerance that covers its errors."
    )


def _combination(samples: Samples, proof: Projection) -> str:
    rows = samples.rows[proof.rows]
    order = np.argsort(rows)
    weights = ", ".join(f"{weight:.6g}" for weight in proof.weights[order])
    return f"rows {rows[order].tolist()} with weights [{weights}]"


def _rounded_up(value: float) -> str:
    """So that the number in the message is accepted when passed back."""
    return (
        f"{float(decimal.Context(6, decimal.ROUND_CEILING).create_decimal(value * (1 - 1e-12))):g}"
    )
