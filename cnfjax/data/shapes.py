"""The slopes that a user allows: a box, a ball, or both."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cnfjax.arrays import Floats
from cnfjax.data.arguments import positive_number, real_array
from cnfjax.models import norm_rounding

SlopeBounds = tuple[ArrayLike | None, ArrayLike | None]

# The least room between the box and the ball, as a share of the radius, that rounding needs.
_ROOM = 1e-4


@dataclass(frozen=True)
class Shape:
    """`low` and `high` bound the flat slopes of `Samples.values`, so they include its sign."""

    low: Floats
    high: Floats
    lipschitz: float | None

    @property
    def bounded(self) -> np.ndarray:
        """Which entries have a bound."""
        return np.isfinite(self.low) | np.isfinite(self.high)

    @property
    def flattest(self) -> Floats:
        return np.clip(0.0, self.low, self.high)

    def nearest(self, slopes: Floats) -> Floats:
        """The projection on the allowed set, which scales a slope down and then clips it."""
        clipped = slopes.clip(self.low, self.high)
        if self.lipschitz is None:
            return clipped
        too_long = np.linalg.norm(clipped, axis=1) > self.lipschitz
        slopes = slopes[too_long]
        fits = self.lipschitz / np.linalg.norm(slopes, axis=1, keepdims=True)
        if self.bounded.any():
            fits, fails = np.zeros_like(fits), np.ones_like(fits)
            for _ in range(60):
                middle = (fits + fails) / 2
                trial = (middle * slopes).clip(self.low, self.high)
                inside = np.linalg.norm(trial, axis=1, keepdims=True) <= self.lipschitz
                fits, fails = np.where(inside, middle, fits), np.where(inside, fails, middle)
        clipped[too_long] = (fits * slopes).clip(self.low, self.high)
        return clipped

    def rounded(self, slopes: Floats, dtype: np.dtype) -> Floats:
        """The nearest allowed slopes that `dtype` holds exactly."""
        # Far enough inside the ball that `lipschitz_bound`, which rounds up, is inside it too.
        margin = 1 + 2.5 * norm_rounding(slopes.shape[1], dtype)
        radius = None if self.lipschitz is None else self.lipschitz / margin
        slopes = Shape(self.low, self.high, radius).nearest(slopes)
        if (steepest := np.abs(slopes).max()) > np.finfo(dtype).max:
            raise ValueError(
                f"A slope of {steepest:.3g} is beyond {dtype}. Change the units of x or y."
            )
        held = slopes.astype(dtype)
        # Bounds with no such number between them keep the nearest one.
        up, down = (np.nextafter(held, dtype.type(end)) for end in (np.inf, -np.inf))
        held = np.where((held < self.low) & (up <= self.high), up, held)
        return np.where((held > self.high) & (down >= self.low), down, held).astype(np.float64)


def read_shape(
    element: tuple[int, ...], lipschitz: Any, monotone: Any, slope_bounds: Any, concave: bool
) -> Shape:
    lipschitz = None if lipschitz is None else positive_number("lipschitz", lipschitz)
    low, high = _read_box(element, monotone, slope_bounds)
    shape = Shape(-high, -low, lipschitz) if concave else Shape(low, high, lipschitz)
    least = float(np.linalg.norm(shape.flattest))
    if lipschitz is not None and least > (1 - _ROOM) * lipschitz:
        raise ValueError(
            f"slope_bounds and lipschitz={lipschitz:g} leave no room: the shortest slope within "
            f"the bounds has length {least:.6g}. Raise lipschitz above that, or widen the bounds."
        )
    return shape


def _read_box(element: tuple[int, ...], monotone: Any, slope_bounds: Any) -> tuple[Floats, Floats]:
    try:
        low, high = (None, None) if slope_bounds is None else slope_bounds
    except (TypeError, ValueError):
        raise ValueError(
            "slope_bounds must be a pair (low, high), each None, a number or shaped like a row "
            f"of x, not {slope_bounds!r}."
        ) from None
    low, high = (
        _for_each_entry("slope_bounds", bound, missing, element)
        for bound, missing in ((low, -np.inf), (high, np.inf))
    )
    if (empty := (low > high) | (low == np.inf) | (high == -np.inf)).any():
        entry = np.argmax(empty)
        raise ValueError(
            f"slope_bounds is empty in entry {entry}: from {low[entry]:g} to {high[entry]:g}. "
            "It is (low, high), each one number for all entries or one for each."
        )
    signs = _for_each_entry("monotone", monotone, 0, element)
    if not np.isin(signs, (-1, 0, 1)).all():
        raise ValueError(
            f"monotone must be +1 (increasing), -1 (decreasing) or 0 (free), not {monotone!r}."
        )
    if (clash := ((signs > 0) & (high < 0)) | ((signs < 0) & (low > 0))).any():
        entry = np.argmax(clash)
        raise ValueError(
            f"monotone is {signs[entry]:+g} in entry {entry}, where slope_bounds allows only "
            f"{low[entry]:g} to {high[entry]:g}. Change one of them."
        )
    return np.where(signs > 0, low.clip(0), low), np.where(signs < 0, high.clip(None, 0), high)


def _for_each_entry(name: str, value: Any, missing: float, element: tuple[int, ...]) -> Floats:
    size = int(np.prod(element))
    if isinstance(value, list | tuple):
        value = [missing if item is None else item for item in value]
    array = real_array(name, missing if value is None else value)
    if array.shape not in ((), element, (size,)):
        raise ValueError(
            f"{name} has a part shaped {array.shape}, but the rows of x are shaped {element}. "
            "Give one number for all entries, or one for each."
        )
    if np.isnan(array).any():
        raise ValueError(f"{name} has a NaN in entry {np.argmax(np.isnan(array))}.")
    return np.broadcast_to(array.ravel(), size)
