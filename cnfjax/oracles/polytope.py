"""A bounded feasible set, and the two programs that a search solves on it.

Both are solved for a step from a given point, so that neither an offset nor a generous box costs
the answer any digits.
"""

import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import null_space

from cnfjax.arrays import Floats
from cnfjax.solvers.linear import LinearProgram, feasible_point
from cnfjax.solvers.nonnegative import shortest_step
from cnfjax.solvers.region import FEASIBLE, Region

# A sample is feasible if it misses no row by more than this share of the terms that can vary.
_MISS = 1e-9
# The linear program is refined until its bound is within this share of its value, or this often.
_CLOSE = 1e-3
_ROUNDS = 4


class Rows(NamedTuple):
    """`matrix @ x <= limits`."""

    matrix: Floats
    limits: Floats

    def joined(self, *others: "Rows") -> "Rows":
        return Rows(*map(np.concatenate, zip(self, *others, strict=True)))

    def around(self, centre: Floats) -> "Rows":
        """Return the same rows, for steps from this point."""
        return Rows(self.matrix, self.limits - self.matrix @ centre)

    def in_units(self, units: Floats) -> "Rows":
        """Return the same rows for `x / units`, each of length 1."""
        lengths = np.hypot.reduce(self.matrix * units, axis=1)
        lengths[lengths == 0] = 1
        return Rows(self.matrix * units / lengths[:, None], self.limits / lengths)


class Polytope(NamedTuple):
    """A region, as a finite box and dense rows. Distances are in units of the widths of the box.

    Attributes:
        inside: One of its points.
        directions: Orthonormal columns, in those units, that span the steps within the equalities.
        is_whole: The entries that an answer must have whole. The programs here ignore that.
    """

    region: Region
    low: Floats
    high: Floats
    below: Rows
    equal: Rows
    inside: Floats
    directions: Floats
    is_whole: NDArray[np.bool_]

    @classmethod
    def of(cls, region: Region, is_whole: NDArray[np.bool_]) -> "Polytope | None":
        """Return `None` if the region is empty, and raise if it is unbounded."""
        region = region.in_whole_units(is_whole)
        if (region.low > region.high).any():
            return None
        inside = feasible_point(region, np.clip(0.0, region.low, region.high))
        if inside is None:
            return None
        low, high = _finite_box(region, inside)
        sides = np.isfinite([region.low, region.high]).sum()
        matrix = region.matrix[sides:].toarray()
        limits = region.limits[sides:]
        is_equal = region.is_equal[sides:]
        below = Rows(matrix[~is_equal], limits[~is_equal])
        equal = Rows(matrix[is_equal], limits[is_equal])
        widths = high - low
        pinned = np.eye(len(widths))[widths == 0]
        directions = null_space(np.vstack([equal.in_units(widths).matrix, pinned, 0 * widths]))
        return cls(region, low, high, below, equal, inside, directions, is_whole)

    def pinned(self, x: Floats) -> "Polytope | None":
        """Return the part of it that has the whole entries of `x`."""
        return self.of(
            self.region.with_box(self.low, self.high).pinned(x, self.is_whole), self.is_whole
        )

    @property
    def has_whole_entries(self) -> bool:
        """Whether any of them can still vary."""
        return bool(self.is_whole[self.widths > 0].any())

    def rounded(self, x: Floats) -> Floats:
        return np.where(self.is_whole, x.round(), x)

    def is_integral(self, x: Floats) -> NDArray[np.bool_]:
        return np.asarray((x == self.rounded(x)).all(1))

    @property
    def inequalities(self) -> Rows:
        return _sides(self.low, self.high).joined(self.below)

    @property
    def widths(self) -> Floats:
        return self.high - self.low

    def in_units(self, steps: Floats) -> Floats:
        return steps / np.where(self.widths > 0, self.widths, np.inf)

    def holds(self, x: Floats) -> NDArray[np.bool_]:
        """Say which rows of `x` are feasible."""
        matrix, limits = self.below.joined(self.equal, Rows(-self.equal.matrix, -self.equal.limits))
        allowed = (_MISS * np.minimum(abs(x), self.widths) + 2 * FEASIBLE * abs(x)) @ abs(matrix.T)
        is_met = x @ matrix.T - limits <= allowed
        return np.asarray(is_met.all(1) & ((self.low <= x) & (x <= self.high)).all(1))

    def is_on_boundary(self, x: Floats) -> bool:
        matrix, limits = self.below
        is_tight = limits - matrix @ x <= _MISS * abs(matrix) @ np.minimum(abs(x), self.widths)
        return bool(is_tight.any() or ((x == self.low) != (x == self.high)).any())

    def random(self, rng: np.random.Generator) -> Floats:
        """Project a random point, which puts many entries on a bound, as at a typical minimum."""
        found = self.nearest(self.low + self.widths * rng.normal(0.5, 0.3, len(self.low)))
        return self.inside if found is None else found

    def deepest(self) -> Floats:
        """Return the centre of the largest ball within the inequalities."""
        matrix, room = self.inequalities.around(self.inside)
        lengths = np.linalg.norm(matrix * self.widths @ self.directions, axis=1)
        counts = lengths > 1e-13 * abs(matrix) @ self.widths
        if not counts.any():
            return self.inside
        table = np.column_stack([matrix, -room])[counts] / lengths[counts, None]
        return self.inside + self.lowest(table[:, :-1], table[:, -1], self.inside)[0]

    def nearest(self, x: Floats, *more: Rows, stretches: Floats | None = None) -> Floats | None:
        """Project `x`, by a step that meets these rows too; `None` if no such step was found.

        The columns of `stretches` are steps of length 1, in the coordinates of `directions`.
        """
        onto_equalities = np.linalg.lstsq(*self.equal.around(x).in_units(self.widths))[0]
        rows = self.inequalities.around(x).joined(*more).in_units(self.widths)
        axes = self.directions if stretches is None else self.directions @ stretches
        step = _step_into(rows.matrix @ axes, rows.around(onto_equalities.astype(float)).limits)
        if step is None:
            return None
        step = self.widths * (onto_equalities + axes @ step)
        found = (x + step).clip(self.low, self.high)
        # Rounding must not leave a point just off a bound, where a slope may be all but infinite.
        for side in self.low, self.high:
            found = np.where(abs(found - side) <= 1e-12 * abs(step), side, found)
        return self.repaired(found)

    def repaired(self, x: Floats) -> Floats | None:
        """Remove what a solver's tolerance has left of a violation."""
        x = x.clip(self.low, self.high)
        found = x if self.holds(x[None])[0] else feasible_point(self.region, x)
        return found if found is not None and self.holds(found[None])[0] else None

    def lowest(
        self, slopes: Floats, heights: Floats, centre: Floats, *more: Rows
    ) -> tuple[Floats, float]:
        """Minimise `max(heights + slopes @ step)`, over feasible steps that meet these rows too.

        Returns the step, and a certified lower bound.
        """
        low = self.low - centre
        high = self.high - centre
        below = _sides(low, high).joined(self.below.around(centre), *more)
        matrix, limits = below.joined(self.equal.around(centre))
        region = Region(matrix, limits, np.arange(len(limits)) >= len(below.limits), low, high)
        program = LinearProgram.of_planes(slopes, heights, region)
        # The solver's first units are those of the cuts nearest the top.
        near = np.argsort(-heights)[: len(centre) + 2]
        steepness = np.median(abs(slopes[near] * self.widths).max(1)) or 1.0
        units = np.append(np.where(self.widths > 0, self.widths, 1) / steepness, 1)
        bound = -np.inf
        zero = 0 * centre
        for attempt in itertools.islice(program.attempts(zero, zero, units, steepness), _ROUNDS):
            bound = max(bound, program.certified_bound(attempt.multipliers, low, high))
            if attempt.is_optimal or attempt.value - bound <= _CLOSE * abs(attempt.value):
                break
        return attempt.x, bound


def _sides(low: Floats, high: Floats) -> Rows:
    identity = np.eye(len(low))
    return Rows(np.vstack([identity, -identity]), np.append(high, -low))


def _step_into(matrix: Floats, room: Floats) -> Floats | None:
    """Minimise `|step|` subject to `matrix @ step <= room`; `None` if nothing meets that.

    Few rows bind, so they join the problem as they are found to be broken.
    """
    step = np.zeros(matrix.shape[1])
    is_used = np.zeros(len(room), bool)
    # A row that no step changes, such as a bound that the equalities pin, has only its rounding.
    room = np.where(abs(matrix).max(1, initial=0) > 1e-13, room, np.inf)
    while True:
        length = np.linalg.norm(step)
        excess = np.where(is_used, 0, matrix @ step - room)
        if excess.max() <= 1e-13 * length:
            return step
        worst = np.argsort(-excess)[: 2 * len(step) + 20]
        is_used[worst[excess[worst] > 0]] = True
        found, _ = shortest_step(matrix[is_used].T, room[is_used])
        if found is None:
            return None
        step = found


def _finite_box(region: Region, inside: Floats) -> Floats:
    """Return the two corners, with each infinite bound replaced by one that the rows imply.

    A solver's multipliers prove each by weak duality, but only within a larger box. If those bounds
    lie strictly inside it, by convexity they hold everywhere.
    """
    ends = np.array([region.low, region.high])
    corners = ends.copy()
    proofs = []
    for side, entry in np.argwhere(np.isinf(ends)):
        sign = 1 - 2 * side
        program = LinearProgram.of_planes(sign * np.eye(1, len(inside), entry), np.zeros(1), region)
        attempts = program.attempts(inside, 0 * inside, program.balanced_units())
        found = next((attempt for attempt in attempts if attempt.is_optimal), None)
        if found is None:
            raise _not_bounded(side, entry)
        corners[side, entry] = found.x[entry]
        proofs.append((side, entry, sign, program, found.multipliers))
    margins = abs(corners).max(0)
    margins[margins == 0] = margins.max() or 1
    larger = (corners + np.array([-margins, margins])).clip(*ends)
    for side, entry, sign, program, multipliers in proofs:
        proved = program.certified_bound(multipliers, *larger)
        if proved <= sign * larger[side, entry]:
            raise _not_bounded(side, entry)
        corners[side, entry] = sign * proved
    return corners


def _not_bounded(side: int, entry: int) -> ValueError:
    return ValueError(
        f"{('lower', 'upper')[side]} is infinite in entry {entry}, and no constraint is seen to "
        "limit it. A proof needs a finite box; a generous one costs few more calls."
    )
