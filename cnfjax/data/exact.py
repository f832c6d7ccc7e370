"""Checks on data that is meant to be exact, which need no solver."""

import numpy as np

from cnfjax.arrays import Floats, Indices
from cnfjax.data import refusals
from cnfjax.data.samples import Samples
from cnfjax.data.shapes import Shape
from cnfjax.precision import rounding_step


def check_slopes(
    name: str, partials: Floats, rows: Indices, samples: Samples, shape: Shape
) -> float:
    """Refuse slopes outside the stated shape by more than their rounding; return the longest."""
    lengths, steps = np.linalg.norm(samples.space._lift(partials), axis=1), rounding_step(partials)
    longest = float(lengths.max())
    if shape.lipschitz is not None:
        rounding = 2 * np.linalg.norm(samples.space._lift(steps[None])) + 1e-9 * shape.lipschitz
        if longest > shape.lipschitz + rounding:
            raise refusals.long_slope(name, rows[lengths.argmax()], longest, shape.lipschitz)
    if not shape.bounded.any():
        return longest
    excess = np.abs(partials - partials.clip(shape.low, shape.high))
    stray = excess > 4 * steps + 1e-9 * np.abs(partials).max(0)
    if stray.any():
        row, entry = np.argwhere(stray)[0]
        raise refusals.stray_slope(name, rows[row], entry, samples.sign * partials[row, entry])
    return longest


def check_repeated_points(samples: Samples, slack: float) -> None:
    """Rows at one point are adjacent and in order of y, so the first and last differ most."""
    firsts = samples.starts_of_distinct_points()
    lasts = np.append(firsts[1:], len(samples.values)) - 1
    gaps = np.abs(samples.values[lasts] - samples.values[firsts])
    worst = gaps.argmax()
    if gaps[worst] > slack:
        raise refusals.conflicting_values(samples, firsts[worst], lasts[worst])
