"""Checks on data that is meant to be exact, which need no solver."""

import numpy as np

from cnfjax.arrays import Floats, Indices, by_column
from cnfjax.data import contradictions
from cnfjax.data.samples import Samples
from cnfjax.kernel.host import HostKernel
from cnfjax.models.shape import Shape
from cnfjax.precision import SINGLE

# How far a slope may be off through a solver's or a file's noise, as a share of its size.
_NOISE = 1e-6


def check_slopes(
    name: str,
    partials: Floats,
    steps: Floats,
    rows: Indices,
    samples: Samples,
    shape: Shape,
) -> float:
    """Refuse slopes outside the stated shape by more than noise; return the longest's length.

    `steps` is how coarsely each column was rounded.
    """
    lengths = np.linalg.norm(samples.space.riesz_map(partials), axis=1)
    longest = float(lengths.max())
    sizes = by_column(np.max, abs(partials))
    if shape.lipschitz is not None:
        steps_of_any_type = np.maximum(steps, SINGLE * sizes)[None]
        rounding = 2 * np.linalg.norm(samples.space.riesz_map(steps_of_any_type))
        if longest > shape.lipschitz * (1 + _NOISE) + rounding:
            raise contradictions.long_slope(name, rows[lengths.argmax()], longest, shape.lipschitz)
    if not shape.bounded.any():
        return longest
    excess = np.abs(partials - partials.clip(shape.low, shape.high))
    # A column of zeros has no size of its own, but its noise changes no value visibly.
    is_visible = excess * by_column(np.ptp, samples.centred) > _NOISE * np.ptp(samples.values)
    is_visible |= excess > _NOISE * sizes.max()
    stray = (excess > 4 * steps + _NOISE * sizes) & is_visible
    if stray.any():
        row, entry = np.argwhere(stray)[0]
        raise contradictions.stray_slope(
            name, rows[row], entry, samples.sign * partials[row, entry]
        )
    return longest


def tangent_violations(
    samples: Samples, kernel: HostKernel, slopes: Floats, owners: Indices
) -> tuple[Floats, Indices]:
    """How far the plane through each of `owners` passes above another sample, and above which."""
    slopes = slopes[owners]
    points = samples.points
    values = samples.values
    _, crossed = kernel.best_planes(slopes, points, -values, "checking slopes")
    rises = np.einsum("nd,nd->n", slopes, points[crossed] - points[owners])
    return rises - (values[crossed] - values[owners]), crossed


def as_repair(samples: Samples, gap: float) -> float:
    """A gap that float64's own rounding explains is no repair."""
    return float(gap) if gap > samples.resolution else 0.0


def check_repeated_points(samples: Samples, slack: float) -> None:
    """Rows at one point are adjacent."""
    firsts = samples.starts_of_distinct_points()
    values = samples.values
    gaps = np.maximum.reduceat(values, firsts) - np.minimum.reduceat(values, firsts)
    worst = gaps.argmax()
    if gaps[worst] > slack:
        start, end = np.append(firsts, len(values))[worst : worst + 2]
        run = values[start:end]
        raise contradictions.conflicting_values(samples, start + run.argmin(), start + run.argmax())
