"""A core as a convex program on the host: sparse affine maps between nonlinear stages."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from scipy import sparse

from cnfjax.arrays import Floats
from cnfjax.interop.hull_stage import HullStage, in_own_units
from cnfjax.interop.stages import Maxima, Norms, Powers, Squares, Stage, TailMeans
from cnfjax.models import Core, Model, partitions
from cnfjax.models.frame import Frame
from cnfjax.models.on_host import split_on_host
from cnfjax.models.ops import HullTable, Ops
from cnfjax.models.partitions import Groups
from cnfjax.models.stencil import Stencil
from cnfjax.spaces import Space


class Affine(NamedTuple):
    """`matrix @ variables + constants`. Later variables, beyond its columns, have no part in it."""

    matrix: Any
    constants: Floats


class Program(NamedTuple):
    """The variables are the input and then those of each stage. `output` is the core's value."""

    stages: list[Stage]
    output: Affine

    @classmethod
    def of(cls, core: Core, may_sort: bool = True) -> Self:
        """From a core with NumPy leaves. Without sorting, tail means become maxima."""
        builder = _Builder(int(np.prod(core.element_shape)), may_sort)
        output = core.lower(builder, builder.last(builder.size))
        return cls(builder.stages, Affine(padded(output.matrix, builder.size), output.constants))

    @property
    def is_linear(self) -> bool:
        return all(stage.is_maximum and not stage.temperatures.any() for stage in self.stages)

    def recession(self) -> "Program":
        stages = [stage.recession() for stage in self.stages]
        return Program(stages, self.output._replace(constants=np.zeros(1)))


def split_in_entries(model: Model) -> tuple[Frame, Core]:
    """On the host. The core takes `x - origin`, in the frame's basis if there is one."""
    frame, core = split_on_host(model)
    if frame.basis is None and not frame.keeps_entries:
        core = core.precompose(frame.map_from(frame.in_entries()))
    return frame, core


def variables(stages: list[Stage], x: Floats) -> Floats:
    for stage in stages:
        x = np.append(x, stage.values(stage.heights(x)))
    return x


def padded(matrix: Any, width: int) -> Any:
    return sparse.csr_array((matrix.data, matrix.indices, matrix.indptr), (matrix.shape[0], width))


def product(matrix: Any, parts: list[Any], first: Any = None, rows: int = 1) -> Any:
    """`matrix @ concatenate(parts)` in CVXPY, which would expand a part again for each mention.

    `first` replaces the columns of the first part. Each part may hold several `rows`, end to end.
    """
    ends = np.cumsum([0, *(part.size // rows for part in parts)])
    blocks = [matrix[:, start:end] for start, end in itertools.pairwise(ends)]
    blocks = blocks if rows == 1 else [sparse.kron(sparse.eye(rows), b, "csr") for b in blocks]
    later = (block @ part for block, part in zip(blocks[1:], parts[1:], strict=True) if block.nnz)
    return functools.reduce(operator.add, later, (blocks[0] if first is None else first) @ parts[0])


class _Builder(Ops[Affine]):
    def __init__(self, dim: int, may_sort: bool) -> None:
        self.size = dim
        self.may_sort = may_sort
        self.stages: list[Stage] = []

    def last(self, count: int) -> Affine:
        matrix = sparse.eye_array(count, self.size, k=self.size - count, format="csr")
        return Affine(matrix, np.zeros(count))

    def affine(self, matrix: Any, constants: Any, h: Affine) -> Affine:
        if matrix is not None:
            h = Affine(sparse.csr_array(matrix) @ h.matrix, matrix @ h.constants)
        return h if constants is None else h._replace(constants=h.constants + constants)

    def add(self, a: Affine, b: Affine) -> Affine:
        matrix = padded(a.matrix, self.size) + padded(b.matrix, self.size)
        return Affine(matrix, a.constants + b.constants)

    def concatenate(self, parts: list[Affine]) -> Affine:
        matrix = sparse.vstack([padded(part.matrix, self.size) for part in parts], format="csr")
        return Affine(matrix, np.concatenate([part.constants for part in parts]))

    def group_max(self, h: Affine, groups: Groups, gates: Any = None) -> Affine:
        members = partitions.members(groups, len(h.constants))
        factors = np.ones(members.shape)
        if gates is not None:
            gates = np.broadcast_to(gates, len(h.constants))[members]
            members = np.hstack([members, members])
            factors = np.hstack([factors, gates])
        entries = factors.ravel(), (np.arange(members.size), members.ravel())
        h = self.affine(sparse.csr_array(entries, (members.size, len(h.constants))), None, h)
        return h if members.shape[1] == 1 else self._stage(Maxima, h, np.zeros(len(members)))

    def max_affine(self, slopes: Any, intercepts: Any, h: Affine) -> Affine:
        is_on = intercepts != -np.inf
        return self._stage(Maxima, self.affine(slopes[is_on], intercepts[is_on], h), np.zeros(1))

    def logsumexp(self, h: Affine, temperatures: Any, weights: Any) -> Affine:
        return self._weighted_sum(Maxima, h, temperatures, weights)

    def smooth_norm(self, h: Affine, temperatures: Any, weights: Any) -> Affine:
        return self._weighted_sum(Norms, h, temperatures, weights)

    def sum_squares(self, h: Affine) -> Affine:
        return self._stage(Squares, h, np.zeros(1))

    def power(self, h: Affine, temperature: Any, exponent: Any) -> Affine:
        return self._stage(functools.partial(Powers, exponent=float(exponent)), h, temperature)

    def lower_hull(self, h: Affine, table: HullTable) -> Affine:
        # A solver sees heights in the units of the values, and a table of order one.
        hull, width, spread, lowest = in_own_units(table.points, table.values, table.rays)
        edge = jax.tree.map(lambda length: length / width, table.edge)
        kind = functools.partial(HullStage, hull=hull, rate=table.rate * width / spread, edge=edge)
        scaled = Affine(h.matrix * (spread / width), h.constants * (spread / width))
        return self.affine(None, lowest, self._stage(kind, scaled, np.array([spread])))

    def read(self, stencil: Stencil, h: Affine) -> Affine:
        return self.affine(stencil.matrix, None, h)

    def from_coordinates(self, space: Space, h: Affine) -> Affine:
        return self.affine(space.riesz_map(np.eye(len(h.constants))), None, h)

    def sum_of_copies(self, lower: Callable[..., Affine], weights: Any, h: Affine) -> Affine:
        """Build one copy on its own, and repeat each of its stages down a diagonal."""
        count = len(weights)
        size = len(h.constants) // count
        single = _Builder(size, self.may_sort)
        output = lower(single, single.last(size))
        order = np.arange(size * count).reshape(size, count).T.ravel()
        known = [Affine(h.matrix[order], h.constants[order])]

        def repeated(matrix: Any, constants: Floats) -> Affine:
            ends = np.cumsum([0, *(len(part.constants) // count for part in known)])
            matrix = padded(matrix, ends[-1])
            terms = (
                self.affine(sparse.kron(sparse.eye_array(count), matrix[:, a:b], "csr"), None, part)
                for a, b, part in zip(ends, ends[1:], known, strict=False)
            )
            return self.affine(None, np.tile(constants, count), functools.reduce(self.add, terms))

        for stage in single.stages:
            heights = repeated(stage.matrix, stage.constants)
            # A hull's stage holds one run.
            parts = count if isinstance(stage, HullStage) else 1
            runs = []
            for rows in np.arange(len(heights.constants)).reshape(parts, -1):
                kind = functools.partial(_like, stage, count // parts)
                own = Affine(heights.matrix[rows], heights.constants[rows])
                runs.append(self._stage(kind, own, np.tile(stage.temperatures, count // parts)))
            known.append(self.concatenate(runs))
        return self.affine(weights[None], None, repeated(*output))

    def tail_means(self, h: Affine, size: int, counts: tuple[int, ...], dtype: Any) -> Affine:
        if not self.may_sort:
            return super().tail_means(h, size, counts, dtype)
        copies = sparse.vstack([h.matrix] * len(counts), format="csr")
        heights = Affine(copies, np.tile(h.constants, len(counts)))
        kind = functools.partial(TailMeans, counts=np.array(counts))
        return self._stage(kind, heights, np.zeros(len(counts)))

    def _weighted_sum(
        self, kind: type[Stage], h: Affine, temperatures: Floats, weights: Floats
    ) -> Affine:
        # With the weights inside, a solver sees each term at the size that it has in the sum.
        inside = sparse.diags_array(weights.repeat(len(h.constants) // len(weights)))
        terms = self._stage(kind, self.affine(inside, None, h), weights * temperatures)
        return self.affine(np.ones((1, len(weights))), None, terms)

    def _stage(self, kind: Callable[..., Stage], h: Affine, temperatures: Floats) -> Affine:
        self.stages.append(kind(padded(h.matrix, self.size), h.constants, temperatures))
        self.size += len(temperatures)
        return self.last(len(temperatures))


def _like(stage: Stage, copies: int, matrix: Any, constants: Floats, temperatures: Floats) -> Stage:
    """Return a stage of the same kind, with so many copies of its runs."""
    made = dataclasses.replace(stage, matrix=matrix, constants=constants, temperatures=temperatures)
    if isinstance(made, TailMeans):
        return dataclasses.replace(made, counts=np.tile(made.counts, copies))
    return made
