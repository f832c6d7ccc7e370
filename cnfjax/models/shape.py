"""The shape that a user states: bounds on the slopes, homogeneity and strong convexity."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import lsq_linear

from cnfjax.arguments import for_each_entry, positive_number, read_monotone
from cnfjax.arrays import Floats, by_column
from cnfjax.labels import in_column_order
from cnfjax.notices import brief
from cnfjax.numerics import norm_rounding
from cnfjax.precision import DOUBLE
from cnfjax.spaces import Euclidean, Space

SlopeBounds = tuple[ArrayLike | None, ArrayLike | None]

# The least room between the box and the ball, as a share of the radius, that rounding needs.
_ROOM = 1e-4


@dataclass(frozen=True, eq=False)
class Shape:
    """What holds for a convex core, which is the negative of a concave model.

    The methods take slopes in the coordinates of the space.

    Attributes:
        low, high: Bounds on the partial derivatives, by the flat entries of an element.
        lipschitz: A bound on the length of the slopes.
        homogeneous: `f(t x) = t f(x)` for `t >= 0`.
        strong_convexity: The core's last term is `strong_convexity * |x|^2 / 2`. With zero it has
            no such term, but may have other quadratic ones, and powers.
        concave: Whether the user's function is the core's negative. In a model the frame says so.
    """

    low: Floats
    high: Floats
    lipschitz: float | None
    space: Space
    homogeneous: bool = False
    strong_convexity: float | None = None
    concave: bool = False

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Shape) and self._identity == other._identity

    @functools.cached_property
    def _identity(self) -> tuple[Any, ...]:
        box = self.low.tobytes(), self.high.tobytes()
        return (
            box,
            self.lipschitz,
            self.space,
            self.homogeneous,
            self.strong_convexity,
            self.concave,
        )

    @classmethod
    def ball(cls, dim: int, lipschitz: float | None) -> "Shape":
        return cls(np.full(dim, -np.inf), np.full(dim, np.inf), lipschitz, Euclidean(dim))

    @property
    def bounded(self) -> np.ndarray:
        """Which entries have a bound."""
        return np.isfinite(self.low) | np.isfinite(self.high)

    @property
    def bounds_slopes(self) -> bool:
        return self.lipschitz is not None or bool(self.bounded.any())

    @property
    def allows_powers(self) -> bool:
        """Whether it limits no more than the signs of the slopes."""
        is_cone = np.isin(self.low, [-np.inf, 0]).all() and np.isin(self.high, [0, np.inf]).all()
        return bool(is_cone) and self.lipschitz is None and not self.homogeneous

    @property
    def is_free(self) -> bool:
        """Whether it asks for no more than convexity."""
        return not (self.bounds_slopes or self.homogeneous or self.strong_convexity)

    def times(self, factor: float) -> "Shape":
        """Return the shape of a positive multiple."""
        return replace(
            self,
            low=factor * self.low,
            high=factor * self.high,
            lipschitz=self.lipschitz and factor * self.lipschitz,
            strong_convexity=self.strong_convexity and factor * self.strong_convexity,
        )

    @functools.cached_property
    def least_norm_slope(self) -> Floats:
        partials = np.clip(0.0, self.low, self.high)
        if partials.any() and not self.space.is_diagonal:
            lifts = self.space.riesz_map(np.eye(len(partials))).T
            unit = np.abs(partials).max()
            box = self.low / unit, np.nextafter(self.high / unit, np.inf)
            found = lsq_linear(lifts / np.abs(lifts).max(), 0 * partials, box, "bvls")
            partials = (unit * found.x).clip(self.low, self.high)
        return self.space.riesz_map(partials[None])[0]

    @property
    def max_norm(self) -> float:
        """A bound on the length of an allowed slope."""
        corner = np.maximum(-self.low, self.high)
        if self.space.is_singular and self.space.is_diagonal:
            corner = np.where(self.space.coordinate_matrix.diagonal() > 0, corner, 0)
        if np.isinf(corner).any():
            return self.lipschitz or np.inf
        sides = corner[None] if self.space.is_diagonal else np.diag(corner)
        length = float(np.linalg.norm(np.abs(self.space.riesz_map(sides)).sum(0)))
        return min(length, self.lipschitz or np.inf)

    def project(self, slopes: Floats) -> Floats:
        """Scale each slope down and clip it. In a diagonal space that is the projection."""
        clipped = self._clipped(slopes)
        if self.lipschitz is None:
            return clipped
        too_long = np.linalg.norm(clipped, axis=1) > self.lipschitz
        base = 0.0 if self.space.is_diagonal else self.least_norm_slope
        steps = slopes[too_long] - base
        fits = self.lipschitz / np.linalg.norm(steps, axis=1, keepdims=True)
        if self.bounded.any():
            fits, fails = np.zeros_like(fits), np.ones_like(fits)
            for _ in range(60):
                middle = (fits + fails) / 2
                trial = self._clipped(base + middle * steps)
                inside = np.linalg.norm(trial, axis=1, keepdims=True) <= self.lipschitz
                fits = np.where(inside, middle, fits)
                fails = np.where(inside, fails, middle)
        clipped[too_long] = self._clipped(base + fits * steps)
        return clipped

    def narrowed(self, sizes: Floats) -> "Shape":
        """With room for rounding, between coordinates of these sizes and partial derivatives."""
        if isinstance(self.space, Euclidean) or not self.bounded.any():
            return self
        margin = 8 * DOUBLE * (sizes @ abs(self.space.coordinate_matrix))
        margin = np.minimum(margin, (self.high - self.low) / 2)
        low = self.low + margin
        return replace(self, low=low, high=np.maximum(self.high - margin, low))

    def rounded(self, slopes: Floats) -> Floats:
        """Project the slopes so far inside the shape that float64's rounding leaves them there."""
        # `lipschitz_bound` rounds up.
        margin = 1 + 2.5 * norm_rounding(slopes.shape[1], np.dtype(float))
        radius = None if self.lipschitz is None else self.lipschitz / margin
        inner = self.narrowed(by_column(np.max, abs(slopes)))
        return replace(inner, lipschitz=radius).project(slopes)

    def _clipped(self, slopes: Floats) -> Floats:
        if not self.bounded.any():
            return slopes.copy()
        return self.space.riesz_map(self.space.to_partials(slopes).clip(self.low, self.high))


def read_shape(
    space: Space,
    columns: tuple[str, ...] | None,
    *,
    concave: bool = False,
    lipschitz: Any = None,
    monotone: Any = None,
    slope_bounds: Any = None,
    homogeneous: bool = False,
    strong_convexity: Any = None,
) -> Shape:
    """Check a driver's options, and refuse those that contradict each other."""
    if lipschitz is not None:
        lipschitz = positive_number("lipschitz", lipschitz)
    if strong_convexity is not None:
        strong_convexity = positive_number("strong_convexity", strong_convexity, or_zero=True)
    low, high = _read_box(space.element_shape, monotone, slope_bounds, columns)
    if space.is_singular:
        low, high = _on_seen_entries(space, low, high)
    box = (-high, -low) if concave else (low, high)
    shape = Shape(*box, lipschitz, space, bool(homogeneous), strong_convexity, bool(concave))
    if strong_convexity and (shape.bounds_slopes or homogeneous):
        raise ValueError(
            "strong_convexity adds a quadratic, whose slopes have no bound and grow with x. Leave "
            "out either it, or lipschitz, monotone, slope_bounds and homogeneous."
        )
    if strong_convexity == 0 and not shape.allows_powers:
        raise ValueError(
            "strong_convexity=0 allows slopes that have no bound and grow with x. Leave out either "
            "it, or lipschitz, slope_bounds and homogeneous; it does go with monotone."
        )
    least = float(np.linalg.norm(shape.least_norm_slope))
    if lipschitz is not None and least > (1 - _ROOM) * lipschitz:
        raise ValueError(
            f"slope_bounds and lipschitz={lipschitz:g} leave no room: the shortest slope within "
            f"the bounds has length {least:.6g}. Raise lipschitz above that, or widen the bounds."
        )
    return shape


def _on_seen_entries(space: Space, low: Floats, high: Floats) -> tuple[Floats, Floats]:
    """A model's slope is zero along an element of length zero, whatever its bounds."""
    if not space.is_diagonal and np.isfinite([low, high]).any():
        raise ValueError(
            "monotone and slope_bounds need a space whose matrix is not singular, and this one is, "
            "to within rounding. Add a small multiple of the identity, or use fewer centers."
        )
    is_unseen = space.coordinate_matrix.diagonal() == 0
    clash = is_unseen & ((low > 0) | (high < 0))
    if clash.any():
        raise ValueError(
            f"slope_bounds rules out 0 in entry {clash.argmax()}, which has a weight of zero, so "
            "a model cannot depend on it. Change one of them."
        )
    return np.where(is_unseen, -np.inf, low), np.where(is_unseen, np.inf, high)


def _read_box(
    element: tuple[int, ...], monotone: Any, slope_bounds: Any, columns: tuple[str, ...] | None
) -> tuple[Floats, Floats]:
    try:
        low, high = (None, None) if slope_bounds is None else slope_bounds
    except (TypeError, ValueError):
        raise ValueError(
            "slope_bounds must be a pair (low, high), each None, a number or shaped like a row "
            f"of x, not {brief(slope_bounds)}."
        ) from None
    low, high = (
        for_each_entry(
            "slope_bounds", in_column_order("slope_bounds", bound, columns), missing, element
        )
        for bound, missing in ((low, -np.inf), (high, np.inf))
    )
    empty = (low > high) | (low == np.inf) | (high == -np.inf)
    if empty.any():
        entry = np.argmax(empty)
        raise ValueError(
            f"slope_bounds is empty in entry {entry}: from {low[entry]:g} to {high[entry]:g}. "
            "It is (low, high), each one number for all entries or one for each."
        )
    signs = read_monotone(monotone, element, columns)
    clash = ((signs > 0) & (high < 0)) | ((signs < 0) & (low > 0))
    if clash.any():
        entry = np.argmax(clash)
        raise ValueError(
            f"monotone is {signs[entry]:+g} in entry {entry}, where slope_bounds allows only "
            f"{low[entry]:g} to {high[entry]:g}. Change one of them."
        )
    return np.where(signs > 0, low.clip(0), low), np.where(signs < 0, high.clip(None, 0), high)
