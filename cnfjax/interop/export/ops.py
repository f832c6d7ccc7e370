"""The operations of a core as steps of a `Graph`."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from cnfjax.interop.export.graph import Node
from cnfjax.models import partitions
from cnfjax.models.ops import HullTable, Ops
from cnfjax.models.partitions import Groups
from cnfjax.models.stencil import Stencil, Tap
from cnfjax.models.values import LEAST_BASE, least_temperature
from cnfjax.spaces import Space


class GraphOps(Ops[Node]):
    """Each `h` is a vector. Temperatures and weights may be nodes too."""

    def affine(self, matrix: Any, constants: Any, h: Node) -> Node:
        h = h if matrix is None else h @ matrix.T
        return h if constants is None else h + constants

    def add(self, a: Node, b: Node) -> Node:
        return a + b

    def concatenate(self, parts: list[Node]) -> Node:
        size = sum(part.shape[0] for part in parts)
        return parts[0].graph.call("Concat", (size,), *parts, axis=1)

    def group_max(self, h: Node, groups: Groups, gates: Any = None) -> Node:
        if gates is not None:
            h = h.maximum(h * gates)
        if isinstance(groups, int):
            return h.reshape(-1, groups).max()
        return h.take(partitions.members(groups, 0)).max()

    def max_affine(self, slopes: Any, intercepts: Any, h: Node) -> Node:
        is_on = intercepts != -np.inf
        return self.affine(slopes[is_on], intercepts[is_on], h).reshape(1, -1).max()

    def logsumexp(self, h: Node, temperatures: Any, weights: Any) -> Node:
        runs = h.reshape(weights.shape[0], -1)
        t = _positive(temperatures, h.graph.dtype)
        top = runs.max()
        shares = ((runs - top.reshape(-1, 1)) / t.reshape(-1, 1)).apply("Exp")
        return total(weights * (top + t * (shares.sum() / runs.shape[1]).apply("Log")))

    def smooth_norm(self, h: Node, temperatures: Any, weights: Any) -> Node:
        t = _positive(temperatures, h.graph.dtype)
        squares = (h * h).reshape(weights.shape[0], -1).sum()
        return total(weights * (squares / ((squares + t * t).apply("Sqrt") + t)))

    def sum_squares(self, h: Node) -> Node:
        return total(h * h) / 2

    def power(self, h: Node, temperature: Any, exponent: Any) -> Node:
        t = _positive(temperature, h.graph.dtype)
        return t * (exponent * (h / t).maximum(LEAST_BASE).apply("Log")).apply("Exp")

    def read(self, stencil: Stencil, h: Node) -> Node:
        def feature(taps: list[Tap]) -> Node:
            terms = (h.take(places) * factors for places, factors in map(stencil.entries, taps))
            return functools.reduce(self.add, terms)

        return self.concatenate(list(map(feature, stencil.features)))

    def from_coordinates(self, space: Space, h: Node) -> Node:
        return h @ space.from_coordinates(np.eye(h.shape[0]))

    def sum_of_copies(self, lower: Callable[..., Node], weights: Any, h: Node) -> Node:
        """The copies join the batch axis."""
        count = len(weights)
        copies = h.reshape(-1, count).transpose().rebatched(h.shape[0] // count)
        return self.affine(weights[None], None, lower(self, copies).rebatched(count))

    def tail_means(self, h: Node, size: int, counts: tuple[int, ...], dtype: Any) -> Node:
        falling = h.graph.call("TopK", h.shape, h, (size,), axis=1)
        ends = np.array(counts)[:, None]
        return self.affine((np.arange(size) < ends) / ends, None, falling)

    def lower_hull(self, h: Node, table: HullTable) -> Node:
        raise ValueError(
            "Each value of a hull takes a solver. Export its tangents from `simplify`, or its "
            "facets as .csv."
        )


def total(h: Node) -> Node:
    """Add up all the entries, into a vector of one."""
    return h.reshape(1, -1).sum()


def _positive(temperatures: Any, dtype: np.dtype) -> Any:
    least = least_temperature(dtype)
    if isinstance(temperatures, Node):
        return temperatures.maximum(least)
    return np.maximum(temperatures, least)
