"""Samples as the algorithms see them: checked, flat, distinct, centred, convex, in one order."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from cnfjax.arrays import Floats, Indices, by_column
from cnfjax.data.dependence import DependenceTest
from cnfjax.data.numbers import Numbers
from cnfjax.data.whitening import Whitening, whiten
from cnfjax.kernel.host import HostKernel
from cnfjax.models import AffineMap, Core, Functional, Model
from cnfjax.models.cores.quadratic import Quadratic
from cnfjax.models.cores.sum import Sum
from cnfjax.models.evaluation import values_at
from cnfjax.models.frame import Frame
from cnfjax.models.shape import Shape
from cnfjax.numerics import shortened
from cnfjax.precision import DOUBLE, SINGLE, in_float64, too_narrow_for
from cnfjax.spaces import Space

# Values usually come out of a computation, so they are off by several roundings.
_ROUNDINGS = 4
# What the solvers can resolve, as a share of the range of the values.
_SOLVER_ACCURACY = 1e-12
# The noise that a solver or a file can leave in each value, likewise.
_NOISE = 1e-6
# Beyond this share of their range, the values are plainly not convex.
_PLAIN = 0.25


@dataclass(frozen=True)
class Samples:
    """Sorted, so that the order of the user's rows changes nothing.

    Attributes:
        x, y: Their rows as they were given, flat.
        points: `x - origin` in the coordinates of the space, or of `basis`; shaped (N, d).
        values: `sign * (y - offset)`, so they are meant to be convex.
        partials: The gradients of `values` as they were given, if they were.
        rows: The user's row number of each sample.
        weights: The total weight of the user's rows that each stands for; by default their number.
        origin: Shaped like an element.
        point_step, value_step, gradient_step: How coarsely each was rounded, by column.
        point_size: A bound on the terms that make each coordinate.
        residual: How far the points were moved, at most, to put them in a subspace.
        confinement: Orthonormal rows, if slopes are to be projected on that subspace too.
        context: Its rows as they were given, if it was.
        observed: As in `Given`, if the gradients were seen only through Jacobians.
        bounds: The least and the greatest that a model's `values` may be, as two columns.
        stated: The user's shape, in the coordinates of the space.
        is_flattened: Whether `values` are without the term of strong convexity.
    """

    x: Numbers
    y: Numbers
    points: Floats
    values: Floats
    partials: Floats | None
    rows: Indices
    weights: Floats
    origin: Floats
    offset: float
    stated: Shape
    point_step: Floats
    value_step: float
    gradient_step: Floats
    point_size: Floats
    space: Space
    basis: Floats | None = None
    residual: float = 0.0
    confinement: Floats | None = None
    given_whitening: Whitening | None = None
    context: Numbers | None = None
    observed: Floats | None = None
    bounds: Floats | None = None
    is_flattened: bool = False

    def take(self, rows: Any) -> "Samples":
        """Some of them, in the same coordinates. Their whitening is their own."""
        names = "points", "values", "partials", "rows", "weights", "bounds", "observed"
        arrays: Any = {n: getattr(self, n)[rows] for n in names if getattr(self, n) is not None}
        parts: Any = {
            n: getattr(self, n).take(rows) for n in ("x", "y", "context") if getattr(self, n)
        }
        return dataclasses.replace(self, **arrays, **parts, given_whitening=None)

    @property
    def centre(self) -> Floats:
        """A point of their subspace: the mean, or zero for a homogeneous function."""
        return self.points.mean(0) * (not self.stated.homogeneous)

    def about_zero(self) -> "Samples":
        """With a whitening that is linear, for samples whose origin is zero."""
        whitening = whiten(np.vstack([self.points, -self.points]), self.point_step)
        whitening = whitening._replace(points=self.points @ whitening.to_user.T)
        return dataclasses.replace(self, given_whitening=whitening)

    def flattened(self) -> "Samples":
        """Subtract `strong_convexity * |x - origin|^2 / 2`, which leaves values that are convex."""
        if not self.stated.strong_convexity:
            return self
        steps = self.space.to_coordinates(self.centred)
        slopes = self.stated.strong_convexity * self.space.to_partials(steps)
        return dataclasses.replace(
            self,
            values=self.values - self._bowl,
            partials=None if self.partials is None else self.partials - slopes,
            bounds=None if self.bounds is None else self.bounds - self._bowl[:, None],
            is_flattened=True,
        )

    @property
    def _bowl(self) -> Floats:
        squares = np.square(self.space.to_coordinates(self.centred)).sum(1)
        return (self.stated.strong_convexity or 0) / 2 * squares

    @property
    def concave(self) -> bool:
        return self.stated.concave

    @property
    def elements(self) -> Floats:
        """The rows of `x` in float64."""
        return self.x.nearest

    @functools.cached_property
    def centred(self) -> Floats:
        """`x - origin`, in entries and not in coordinates."""
        return self.x.minus(self.origin.ravel())

    @functools.cached_property
    def whitening(self) -> Whitening:
        """Without the directions that are only rounding in columns that depend on each other."""
        if self.given_whitening is not None:
            return self.given_whitening
        evidence = DependenceTest.of(self.starts_of_distinct_points(), self.values, self.weights)
        whitening = whiten(self.points, self.point_step, evidence)
        # A column that varies only in the last places of a short type counts if y depends on it.
        spreads = by_column(np.std, self.points)
        is_faint = (spreads <= 2 * self.point_step) & (spreads > 16 * DOUBLE * self.point_size)
        if is_faint.any():
            faint = (self.points - self.points.mean(0))[evidence.rows][:, is_faint]
            if evidence.depends_on(faint, whitening.points[evidence.rows]):
                return whiten(self.points, np.where(is_faint, 0, self.point_step), evidence)
        return whitening

    @functools.cached_property
    def full_whitening(self) -> Whitening:
        """With every direction that the type of `x` resolves."""
        return whiten(self.points, self.point_step)

    def least_rank(self, whole: bool = False) -> int:
        """About a lower bound on the rank, for refusing a large table before it is factorised."""
        if min(self.points.shape) <= 512:
            return 0
        starts = self.starts_of_distinct_points()
        rows = starts[:: -(-len(starts) // 320)]
        evidence = DependenceTest(np.arange(len(rows)), self.values[rows], self.weights[rows])
        return whiten(self.points[rows], self.point_step, None if whole else evidence).rank

    @functools.cached_property
    def gradients(self) -> Floats | None:
        """The gradients of `values` with respect to `points`."""
        return None if self.partials is None else self.slopes(self.partials)

    def slopes(self, partials: Floats) -> Floats:
        """From partial derivatives to the coordinates of the points."""
        slopes = self.space.riesz_map(partials)
        if self.basis is not None:
            return slopes @ self.basis.T
        return (
            slopes if self.confinement is None else slopes @ self.confinement.T @ self.confinement
        )

    def partials_of(self, slopes: Floats) -> Floats:
        """From the coordinates of the points to partial derivatives."""
        return self.space.to_partials(slopes if self.basis is None else slopes @ self.basis)

    def model(self, core: Model) -> Functional:
        """Return the user's function, from a core that is fitted to the points and flat values."""
        basis = None if self.basis is None else shortened(self.basis)
        if self.stated.strong_convexity and isinstance(core, Core):
            # It holds across the samples' subspace too.
            if basis is not None:
                core = core.precompose(AffineMap(lambda slopes: slopes @ self.basis))
                basis = None
            zeros = np.zeros(self.origin.size)
            core = Sum.of([core, Quadratic.of_curvature(self.stated.strong_convexity, zeros)])
        frame = Frame(
            self.origin.shape,
            self.space,
            self.origin,
            self.offset,
            self.concave,
            basis,
            self.x.columns,
            too_narrow_for(self.x.nearest, self.y.nearest),
            None if self.stated.is_free else dataclasses.replace(self.stated, concave=False),
        )
        return in_float64(Functional.of(frame, core))

    def residuals(self, model: Model, kernel: HostKernel) -> Floats:
        """`values` less those of the model, which is evaluated as a user would."""
        contexts = self.context and self.context.nearest
        predicted = values_at(model, kernel, self.elements, self.x.remainders, contexts)
        values = self.values + self._bowl if self.is_flattened else self.values
        return values - self.sign * (predicted - self.offset)

    @property
    def sign(self) -> int:
        return -1 if self.concave else 1

    def data_rounding(self, slopes: Floats) -> float:
        """How far rounding to the data's types can lift a plane of such a slope above a sample."""
        error = self.value_step + (np.abs(slopes) @ self.point_step).max()
        if self.partials is not None:
            error += self.gradient_step @ by_column(np.ptp, self.centred)
        return self._capped(error) + _SOLVER_ACCURACY * float(np.ptp(self.values))

    @property
    def resolution(self) -> float:
        """The least gap that is more than float64's rounding, and what the solvers leave."""
        size = float(self.y.sizes(np.array([self.offset]))[0])
        return 4 * _SOLVER_ACCURACY * float(np.ptp(self.values)) + 16 * DOUBLE * size

    @functools.cached_property
    def noise(self) -> float:
        """How far the data may miss convexity through a solver's or a file's noise.

        That is a share of the range of the values, and float32's rounding of y, x and gradients.
        """
        spread = np.ptp(self.values)
        shares = self.x.single_shares()
        if self.partials is None:
            # A slope is taken to cross the range of the values a few times over that of a column.
            through_x = 4 * spread * np.linalg.norm(shares)
        else:
            rises = np.abs(self.partials) * by_column(np.ptp, self.centred)
            through_x = (rises @ (shares + SINGLE)).max()
        single = self._capped(spread * self.y.single_shares()[0] + through_x)
        return float(_ROUNDINGS * _NOISE * spread + single)

    def _capped(self, error: float) -> float:
        """Several roundings, but only one if more would excuse what is plainly not convex."""
        return float(np.clip(_PLAIN * np.ptp(self.values), error, _ROUNDINGS * error))

    def value_rounding(self, lipschitz: float) -> float:
        """How far a value can be from a function of that constant, at its point as given."""
        # Values in single precision were computed from points rounded to it, as JAX does.
        steps = np.maximum(self.point_step, self.y.precision.max() * self.point_size)
        error = self.value_step + lipschitz * np.linalg.norm(steps)
        return float(_ROUNDINGS * error + _SOLVER_ACCURACY * np.ptp(self.values))

    def model_rounding(self, slopes: Floats) -> float:
        """How far storing and evaluating such planes can move them at a sample."""
        reach = by_column(np.max, abs(self.points))
        terms = (len(reach) + 16) * reach + (1 if self.space.is_diagonal else 16) * self.point_size
        size = (np.abs(slopes) @ terms).max() + abs(self.offset) + 2 * np.abs(self.values).max()
        return float(DOUBLE * size)

    def starts_of_distinct_points(self) -> Indices:
        return run_starts(self.x.keys)

    def at_each_point(self, function: Callable[[Floats], Floats]) -> Floats:
        """A function of the points that gives equal points equal results, which BLAS need not."""
        starts = self.starts_of_distinct_points()
        return function(self.points[starts]).repeat(np.diff(starts, append=len(self.rows)), axis=0)


def distinct_rows(table: Floats) -> tuple[Indices, Indices]:
    """The first index of each distinct row, in lexicographic order, and each row's place there."""
    order = table[:, 0].argsort()
    is_start = np.ones(len(table), bool)
    firsts = table[order, 0]
    is_start[1:] = firsts[1:] != firsts[:-1]
    # Sorting by every column is slow, and only rows that share their first entry need it.
    is_tied = ~(is_start & np.roll(is_start, -1))
    tied = np.sort(order[is_tied])
    order[is_tied] = tied = tied[np.lexsort(table[tied].T[::-1])]
    is_start[np.flatnonzero(is_tied)[1:]] = (table[tied[1:]] != table[tied[:-1]]).any(1)
    starts = np.flatnonzero(is_start)
    places = np.empty_like(order)
    places[order] = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(table)))
    return order[starts], places


def run_starts(table: np.ndarray) -> Indices:
    return np.flatnonzero(np.append(True, (table[1:] != table[:-1]).any(1)))
