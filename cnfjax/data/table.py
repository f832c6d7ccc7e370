"""Samples in any number. If they are many, some stand for the rest, and all come in blocks."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cnfjax.arrays import Floats, Indices
from cnfjax.data.numbers import Numbers
from cnfjax.data.reading import Given, samples_of
from cnfjax.data.samples import Samples, run_starts
from cnfjax.models.shape import Shape

_MAX_WHOLE = 2**18
_SUMMARY_ROWS = 2**16
_NUMBERS_PER_BLOCK = 2**21


class Table(NamedTuple):
    """The distinct samples, in an order that does not depend on the user's.

    Attributes:
        summary: All of them; or some, with the least and the greatest of each column.
        given: `None` if the summary has all.
        rows, weights: As in `Samples`.
        starts: The first sample at each distinct point, with its context if there is one.
    """

    summary: Samples
    given: Given | None
    rows: Indices
    weights: Floats
    starts: Indices

    @classmethod
    def of(cls, given: Given, shape: Shape, whole: bool) -> "Table":
        used = np.flatnonzero(given.weights)
        if whole or len(used) <= _MAX_WHOLE:
            samples = samples_of(given, shape)
            starts = run_starts(np.hstack([n.keys for n in (samples.x, samples.context) if n]))
            return cls(samples, None, samples.rows, samples.weights, starts)
        # Sorting by hashes is many times faster than by the numbers, and copies none of them.
        points = _hashes([given.x, *([given.context] if given.context else [])], used)
        rest = _hashes(list(filter(None, (given.y, given.slopes, given.observed))), used)
        order = np.lexsort((rest, points))
        used = used[order]
        is_new_point = np.append(True, np.diff(points[order]) != 0)
        firsts = np.flatnonzero(is_new_point | np.append(True, np.diff(rest[order]) != 0))
        rows = used[firsts]
        weights = np.add.reduceat(given.weights[used], firsts)

        chosen = np.zeros(len(given.weights))
        parts = filter(None, (given.x, given.y, given.context))
        columns = (column[rows] for part in parts for column in _columns(part.nearest))
        extremes = [index for column in columns for index in (column.argmin(), column.argmax())]
        places = np.r_[extremes, : len(rows) : -(-len(rows) // _SUMMARY_ROWS)]
        chosen[rows[places]] = weights[places]
        summary = samples_of(given._replace(weights=chosen), shape)
        return cls(summary, given, rows, weights, np.flatnonzero(is_new_point[firsts]))

    @property
    def contexts(self) -> Numbers | None:
        """The context of each of the `rows`, if they have one."""
        if self.given is None:
            return self.summary.context
        return self.given.context and self.given.context.take(self.rows)

    def of_first_rows(self, count: int) -> "Table":
        """Return the samples that come from the user's first rows, in the same coordinates."""
        if self.given is not None:
            return self
        rows = self.summary.rows < count
        whitening = self.summary.whitening
        whitening = whitening._replace(points=whitening.points[rows])
        samples = dataclasses.replace(self.summary.take(rows), given_whitening=whitening)
        return Table(
            samples, None, samples.rows, samples.weights, samples.starts_of_distinct_points()
        )

    def blocks(self) -> Iterator[Samples]:
        """All the samples, in the coordinates of the summary."""
        summary = self.summary
        given = self.given
        if given is None:
            yield summary
            return
        size = -(-_NUMBERS_PER_BLOCK // summary.origin.size)
        for start in range(0, len(self.rows), size):
            rows = self.rows[start : start + size]
            x = given.x.take(rows)
            y = given.y.take(rows)
            points = summary.space.to_coordinates(x.minus(summary.origin.ravel()))
            residual = 0.0
            basis = summary.basis
            if basis is not None:
                residual = np.linalg.norm(points - points @ basis.T @ basis, axis=1).max()
            yield dataclasses.replace(
                summary,
                x=x,
                y=y,
                points=points if basis is None else points @ basis.T,
                values=summary.sign * y.minus(summary.offset)[:, 0],
                partials=given.slopes and summary.sign * given.slopes.nearest[rows],
                observed=given.observed and given.observed.nearest[rows],
                rows=rows,
                weights=self.weights[start : start + size],
                residual=residual,
                given_whitening=summary.whitening,
                context=given.context and given.context.take(rows),
            )


def _columns(array: Floats) -> Floats:
    return array.reshape(len(array), -1).T


def _hashes(parts: list[Numbers], rows: Indices) -> np.ndarray:
    """64 bits for each row. Among 1e7 rows, some two collide with a chance of 3e-6."""
    hashes = np.zeros(len(parts[0].nearest), np.uint64)
    arrays = [part.nearest for part in parts] + [p.remainders for p in parts if p.remainders.any()]
    for column in (column for array in arrays for column in _columns(array)):
        hashes ^= (column + 0.0).view(np.uint64)  # the sum turns -0 into 0
        for _ in range(2):
            hashes ^= hashes >> 32
            hashes *= 0x9E3779B97F4A7C15
    return hashes[rows]
