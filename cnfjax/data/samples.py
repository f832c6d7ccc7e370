"""Samples as the algorithms see them: checked, flat, distinct, centred, convex, in one order."""

import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import jax
import numpy as np

from cnfjax.arrays import Floats, Indices
from cnfjax.data.whitening import Whitening, whiten
from cnfjax.models import Core, Functional
from cnfjax.numerics import rounded_basis
from cnfjax.spaces import Euclidean, Space

# Values usually come out of a computation, so they are off by several roundings.
_ROUNDINGS = 4
# What the solvers can resolve, as a share of the range of the values.
_SOLVER_ACCURACY = 1e-12


@dataclass(frozen=True)
class Samples:
    """Sorted, so that the order of the user's rows changes nothing.

    Attributes:
        elements: The rows of `x`, flat.
        points: `x - origin` in the coordinates of the space, or of `basis`; shaped (N, d).
        values: `sign * (y - offset)`, so they are meant to be convex.
        partials: The gradients of `values` as they were given, if they were.
        rows: The user's row number of each sample.
        weights: The total weight of the user's rows that each stands for; by default their number.
        origin: Shaped like an element. Like `offset`, it is exact in `dtype`.
        dtype: The precision of the model to be made.
        point_step, value_step, gradient_step: How coarsely each was rounded, by column.
        point_size: A bound on the terms that make each coordinate.
        residual: How far the points were moved, at most, to put them in a subspace.
        confinement: Orthonormal rows, if slopes are to be projected on that subspace too.
    """

    elements: Floats
    points: Floats
    values: Floats
    partials: Floats | None
    rows: Indices
    weights: Floats
    origin: Floats
    offset: float
    concave: bool
    dtype: np.dtype
    point_step: Floats
    value_step: float
    gradient_step: Floats
    point_size: Floats
    space: Space
    basis: Floats | None = None
    residual: float = 0.0
    confinement: Floats | None = None
    given_hull: Whitening | None = None

    @functools.cached_property
    def hull(self) -> Whitening:
        return self.given_hull or whiten(self.points, self.point_step)

    @functools.cached_property
    def gradients(self) -> Floats | None:
        """Those of `values` with respect to `points`."""
        return None if self.partials is None else self.slopes(self.partials)

    def slopes(self, partials: Floats) -> Floats:
        """From partial derivatives to the coordinates of the points."""
        slopes = self.space._lift(partials)
        if self.basis is not None:
            return slopes @ self.basis.T
        return (
            slopes if self.confinement is None else slopes @ self.confinement.T @ self.confinement
        )

    def model(self, core: Core) -> Functional:
        """The user's function, from a core that is fitted to the points and values."""
        core, origin, offset = jax.tree.map(
            lambda leaf: jax.device_put(np.asarray(leaf, self.dtype)),
            (core, self.origin, self.offset),
        )
        return Functional(
            core,
            space=None if isinstance(self.space, Euclidean) else self.space,
            origin=origin,
            offset=offset,
            concave=self.concave,
            basis=None if self.basis is None else rounded_basis(self.basis, self.dtype),
        )

    @property
    def sign(self) -> int:
        return -1 if self.concave else 1

    def data_rounding(self, slopes: Floats) -> float:
        """How far rounding in the data can lift a plane with such a slope above a sample."""
        error = self.value_step + (np.abs(slopes) @ self.point_step).max()
        error += 0 if self.partials is None else self.gradient_step @ np.ptp(self.elements, axis=0)
        return float(_ROUNDINGS * error + _SOLVER_ACCURACY * np.ptp(self.values))

    def value_rounding(self, lipschitz: float) -> float:
        """How far a value can be from a function of that constant, at its point as given."""
        # Values in single precision were computed from points rounded to it, as JAX does.
        precision = self.value_step / (np.abs(self.sign * self.values + self.offset).max() or 1)
        steps = np.maximum(self.point_step, precision * self.point_size)
        error = self.value_step + lipschitz * np.linalg.norm(steps)
        return float(_ROUNDINGS * error + _SOLVER_ACCURACY * np.ptp(self.values))

    def model_rounding(self, slopes: Floats) -> float:
        """How far storing and evaluating such planes in `dtype` can move them at a sample."""
        reach = np.abs(self.points).max(0)
        terms = (len(reach) + 16) * reach + (1 if self.space._is_diagonal else 16) * self.point_size
        size = (np.abs(slopes) @ terms).max() + abs(self.offset) + 2 * np.abs(self.values).max()
        return float(np.finfo(self.dtype).eps * size)

    def starts_of_distinct_points(self) -> Indices:
        return _run_starts(self.elements)

    def at_each_point(self, function: Callable[[Floats], Floats]) -> Floats:
        """A function of the points that gives equal points equal results, which BLAS need not."""
        starts = self.starts_of_distinct_points()
        return function(self.points[starts]).repeat(np.diff(starts, append=len(self.rows)), axis=0)


def warn_if_independent(samples: Samples) -> None:
    count = len(samples.starts_of_distinct_points())
    if count <= samples.points.shape[1] + 1 and count <= samples.hull.rank + 1:
        warnings.warn(
            "The points are affinely independent, so any values look convex and the samples show "
            "no curvature. That takes more samples than dimensions.",
            stacklevel=3,
        )


def distinct_rows(table: Floats) -> tuple[Indices, Indices]:
    """The first index of each distinct row, in lexicographic order, and each row's place there."""
    order = np.lexsort(table.T[::-1])  # several times faster than np.unique along an axis
    starts = _run_starts(table[order])
    places = np.empty_like(order)
    places[order] = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(table)))
    return order[starts], places


def _run_starts(table: Floats) -> Indices:
    return np.flatnonzero(np.append(True, (table[1:] != table[:-1]).any(1)))
