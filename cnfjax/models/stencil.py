"""What a density reads of a field in each cell of a grid, and the weight of each cell."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import equinox as eqx
import numpy as np
from scipy import sparse

from cnfjax.arrays import Floats
from cnfjax.numerics import namespace
from cnfjax.spaces import L2, Sobolev, Space
from cnfjax.spaces.grids import trapezoid_weights


class Tap(NamedTuple):
    """`factors * field[cell + offsets]`. The factors broadcast over the cells."""

    offsets: tuple[int, ...]
    factors: Any


class Stencil(eqx.Module):
    """The *features* of a field in each cell: its derivatives up to an `order`, or a `window`.

    Each feature is a sum of taps, and has a value for each channel. A space without a grid has
    points one apart. An array of features runs over them, then the channels, and then the cells.
    """

    space: Space = eqx.field(static=True)
    order: int | None = eqx.field(static=True)
    window: tuple[int, ...] | None = eqx.field(static=True)

    @property
    def axes(self) -> tuple[Floats, ...]:
        if isinstance(self.space, L2 | Sobolev):
            return self.space.axes
        lengths = self.space.element_shape[: self.window and len(self.window)]
        return tuple(np.arange(float(length)) for length in lengths)

    @property
    def points(self) -> tuple[int, ...]:
        return tuple(map(len, self.axes))

    @property
    def channels(self) -> int:
        return math.prod(self.space.element_shape[len(self.axes) :])

    @property
    def reach(self) -> tuple[int, ...]:
        """How many points a cell reads along each axis."""
        return self.window or (1 + (self.order or 0),) * len(self.axes)

    @property
    def cells(self) -> tuple[int, ...]:
        return tuple(n + 1 - reach for n, reach in zip(self.points, self.reach, strict=True))

    @property
    def size(self) -> int:
        """How many numbers the density reads."""
        return len(self.features) * self.channels

    @property
    def weights(self) -> Floats:
        return functools.reduce(np.multiply.outer, map(self._widths, self.axes, self.reach))

    def _widths(self, axis: Floats, reach: int) -> Floats:
        if reach == 1:
            is_grid = isinstance(self.space, L2 | Sobolev)
            return trapezoid_weights(axis) if is_grid else np.ones(len(axis))
        if self.order == 2:
            # The outer cells reach to the ends, so that the weights add up to the whole length.
            return np.diff(np.r_[axis[0], (axis[1:-2] + axis[2:-1]) / 2, axis[-1]])
        return (axis[reach - 1 :] - axis[: 1 - reach]) / (reach - 1)

    @property
    def features(self) -> list[list[Tap]]:
        if self.order == 1:
            return self._forward_differences()
        if self.order == 2:
            return self._central_differences()
        return [[Tap(offsets, 1.0)] for offsets in np.ndindex(self.reach)]

    def _forward_differences(self) -> list[list[Tap]]:
        """A plane through a cell's first corner and its neighbours: mid-cell value and slopes."""
        count = len(self.axes)
        corner = (0,) * count
        neighbours = list(map(tuple, np.eye(count, dtype=int)))
        rates = np.ix_(*(1 / np.diff(axis) for axis in self.axes))
        centre = [Tap(corner, 1 - count / 2), *(Tap(place, 0.5) for place in neighbours)]
        pairs = zip(neighbours, rates, strict=True)
        return [centre, *([Tap(place, rate), Tap(corner, -rate)] for place, rate in pairs)]

    def _central_differences(self) -> list[list[Tap]]:
        """Each axis has the derivatives of a parabola through three points, at the middle one."""
        count = len(self.axes)
        rules: list[Any] = []
        for index, axis in enumerate(self.axes):
            shape = [-1 if other == index else 1 for other in range(count)]
            left = np.diff(axis)[:-1].reshape(shape)
            right = np.diff(axis)[1:].reshape(shape)
            bends = 2 / (left * (left + right)), -2 / (left * right), 2 / (right * (left + right))
            slopes = -right * bends[0] / 2, (left - right) * bends[1] / 2, left * bends[2] / 2
            rules.append([[(1, 1.0)], list(enumerate(slopes)), list(enumerate(bends))])

        def derivative(along: tuple[int, ...]) -> list[Tap]:
            parts = itertools.product(*(rule[along.count(i)] for i, rule in enumerate(rules)))
            return [Tap(tuple(o for o, _ in part), math.prod(f for _, f in part)) for part in parts]

        choices = (itertools.combinations_with_replacement(range(count), n) for n in range(3))
        return list(map(derivative, itertools.chain(*choices)))

    def shifted(self, fields: Any, offsets: tuple[int, ...]) -> Any:
        """Return what a tap meets, of flat fields along the first axis: (channels, *cells, ...)."""
        grids = fields.reshape(*self.points, self.channels, *fields.shape[1:])
        region = tuple(slice(o, o + n) for o, n in zip(offsets, self.cells, strict=True))
        return namespace(fields).moveaxis(grids[region], len(offsets), 0)

    def read(self, fields: Any, absolute: bool = False) -> Any:
        """Return the features; or with `absolute`, the sums of the sizes of their terms."""
        if self.window:
            return self._windows(fields)

        def term(tap: Tap) -> Any:
            factors = np.asarray(abs(tap.factors) if absolute else tap.factors, fields.dtype)
            shape = factors.shape or (1,) * len(tap.offsets)
            return factors.reshape(1, *shape, *(1,) * (fields.ndim - 1)) * self.shifted(
                fields, tap.offsets
            )

        features = [functools.reduce(lambda a, b: a + b, map(term, taps)) for taps in self.features]
        stacked = namespace(fields).stack(features)
        return stacked.reshape(self.size * math.prod(self.cells), *fields.shape[1:])

    def _windows(self, fields: Any) -> Any:
        """One axis at a time, which takes the sum of the lengths in slices, and not the product."""
        xp = namespace(fields)
        count = len(self.reach)
        grids = xp.moveaxis(
            fields.reshape(*self.points, self.channels, *fields.shape[1:]), count, 0
        )
        for axis in reversed(range(count)):
            # The offsets along the later axes are in front already.
            before = (slice(None),) * count
            cells = self.cells[axis]
            grids = xp.stack(
                [grids[(*before, slice(o, o + cells))] for o in range(self.reach[axis])]
            )
        return grids.reshape(self.size * math.prod(self.cells), *fields.shape[1:])

    def entries(self, tap: Tap) -> tuple[np.ndarray, Floats]:
        """Return the entry that a tap reads in each channel and cell, and its factor."""
        places = self.shifted(np.arange(math.prod(self.space.element_shape)), tap.offsets)
        return places.ravel(), np.broadcast_to(tap.factors, places.shape).ravel()

    @property
    def matrix(self) -> Any:
        """The sparse matrix of `read`."""
        return sparse.vstack(list(map(self._matrix_of, self.features)), "csr")

    def _matrix_of(self, taps: list[Tap]) -> Any:
        """Return the sparse matrix of one feature."""
        places, factors = np.stack([self.entries(tap) for tap in taps], 1)
        rows = np.broadcast_to(np.arange(places.shape[1]), places.shape)
        shape = places.shape[1], math.prod(self.space.element_shape)
        return sparse.csr_array(
            (factors.ravel(), (rows.ravel(), places.astype(int).ravel())), shape
        )

    def gains(self, space: Space) -> Floats:
        """Bound the root of each feature's integrated square, for a field of length 1 in `space`.

        By Schur's test, a matrix stretches by at most the root of its largest row and column sums.
        """
        is_smooth = isinstance(space, Sobolev)
        masses = (L2(space.axes, space.channels) if isinstance(space, Sobolev) else space).masses
        if not (space.is_diagonal or is_smooth):
            masses = 0 * masses + np.linalg.svdvals(space.coordinate_matrix).min() ** 2
        weights = np.tile(self.weights.ravel(), self.channels)
        gains = []
        for taps in self.features:
            scaled = abs(self._matrix_of(taps)) * np.sqrt(weights)[:, None] * masses[None] ** -0.5
            gains.append(np.sqrt(scaled.sum(0).max() * scaled.sum(1).max()))
        if is_smooth and self.order == 1 and space == self.space:
            # H1 counts the same slopes, with at least half a cell's width along each other axis.
            gains[1:] = np.minimum(gains[1:], 2 ** ((len(self.axes) - 1) / 2))
        return np.array(gains)
