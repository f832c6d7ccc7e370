"""A model as a list of array operations, under ONNX's names. The batch is the first axis."""

from typing import Any, NamedTuple

import numpy as np

from cnfjax.models import partitions
from cnfjax.models.ops import Ops
from cnfjax.models.partitions import Groups


class Step(NamedTuple):
    """`result = operation(*inputs)`. Reductions and `Concat` act on the last axis."""

    result: str
    operation: str
    inputs: list[str]


class Graph(Ops[str]):
    """A value is the name of an array shaped (batch, units)."""

    def __init__(self, dtype: np.dtype) -> None:
        self.dtype = dtype
        self.steps: list[Step] = []
        self.arrays: dict[str, np.ndarray] = {}
        self._names: dict[Any, str] = {}

    def call(self, operation: str, *inputs: Any) -> str:
        names = [item if isinstance(item, str) else self.constant(item) for item in inputs]
        self.steps.append(Step(f"h{len(self.steps)}", operation, names))
        return self.steps[-1].result

    def constant(self, numbers: Any, label: str = "a", dtype: Any = None) -> str:
        array = np.asarray(numbers, dtype or self.dtype)
        key = array.dtype, array.shape, array.tobytes()
        name = self._names.setdefault(key, f"{label}{len(self.arrays)}")
        self.arrays[name] = array
        return name

    def reshaped(self, h: str, *shape: int) -> str:
        return self.call("Reshape", h, self.constant([-1, *shape], "shape", np.int64))

    def gathered(self, h: str, indices: Any) -> str:
        return self.call("Gather", h, self.constant(indices, "indices", np.int64))

    def affine(self, matrix: Any, constants: Any, h: str) -> str:
        h = h if matrix is None else self.call("MatMul", h, self.constant(matrix.T, "weights"))
        return h if constants is None else self.call("Add", h, self.constant(constants, "biases"))

    def add(self, a: str, b: str) -> str:
        return self.call("Add", a, b)

    def concatenate(self, parts: list[str]) -> str:
        return self.call("Concat", *parts)

    def group_max(self, h: str, groups: Groups, gates: Any = None) -> str:
        if gates is not None:
            h = self.call("Max", h, self.call("Mul", h, self.constant(gates, "gates")))
        if isinstance(groups, int):
            return self.call("ReduceMax", self._runs(h, -1, groups))
        return self.call("ReduceMax", self.gathered(h, partitions.members(groups, 0)))

    def max_affine(self, slopes: Any, intercepts: Any, h: str) -> str:
        is_on = intercepts != -np.inf
        planes = self.affine(slopes[is_on], intercepts[is_on], h)
        return self.reshaped(self.call("ReduceMax", planes), 1)

    def logsumexp(self, h: str, temperatures: Any, weights: Any) -> str:
        runs, t = self._runs(h, len(weights), -1), self._temperatures(temperatures)
        top = self.call("ReduceMax", runs)
        depths = self.call("Sub", runs, self.reshaped(top, len(weights), 1))
        shares = self.call(
            "Exp", self.call("Div", depths, self._temperatures(temperatures[:, None]))
        )
        excess = self.call("Mul", t, self.call("Log", self.call("ReduceMean", shares)))
        return self.affine(weights[None], None, self.add(top, excess))

    def smooth_norm(self, h: str, temperatures: Any, weights: Any) -> str:
        t = self._temperatures(temperatures)
        squares = self.call("ReduceSum", self._runs(self.call("Mul", h, h), len(weights), -1))
        roots = self.call("Sqrt", self.add(squares, self.call("Mul", t, t)))
        return self.affine(weights[None], None, self.call("Div", squares, self.add(roots, t)))

    def sum_squares(self, h: str) -> str:
        return self.call("Div", self.reshaped(self.call("ReduceSum", self.call("Mul", h, h)), 1), 2)

    def tail_means(self, h: str, size: int, counts: tuple[int, ...], dtype: Any) -> str:
        falling = self.call("TopK", h, self.constant([size], "count", np.int64))
        ends = np.array(counts)[:, None]
        return self.affine((np.arange(size) < ends) / ends, None, falling)

    def lower_hull(self, h: str, points: Any, values: Any, rays: Any, rate: Any) -> str:
        raise ValueError(
            "Each value of a hull takes a solver. Export its tangents from `simplify`, or its "
            "facets as .csv."
        )

    def _runs(self, h: str, count: int, length: int) -> str:
        """A length of 0 keeps the batch's."""
        return self.call("Runs", h, self.constant([0, count, length], "runs", np.int64))

    def _temperatures(self, temperatures: Any) -> str:
        return self.constant(np.maximum(temperatures, 1e-18), "temperatures")
