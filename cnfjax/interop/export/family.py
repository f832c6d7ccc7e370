"""A sum of smooth terms whose arrays are nodes of a graph, since a context sets them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cnfjax.interop.export.graph import Node
from cnfjax.interop.export.ops import GraphOps, total
from cnfjax.models.cores.logsumexp import LogSumExp
from cnfjax.models.cores.power import raised
from cnfjax.models.cores.quadratic import Quadratic
from cnfjax.models.cores.smooth_norm import SmoothNorm
from cnfjax.models.lipschitz.slope_sets import SQUARINGS

# A floor for sizes that are divided by.
TINY = 1e-30

Linear = Callable[[Node], Node]


class Part(NamedTuple):
    """One array of terms of this `kind`, or an affine function if that is `None`.

    Attributes:
        linear: Takes rows of inputs to rows of the planes' heights, less their intercepts. Slopes
            for each context would take much more memory.
        base, exponent: Those of a power, which has no planes of its own.
    """

    kind: type | None
    linear: Linear
    intercepts: Any = 0.0
    weights: Any = np.ones(1)
    temperatures: Any = None
    base: "Family | None" = None
    exponent: Any = None

    def value(self, row: Node) -> Node:
        if self.base is not None:
            return raised(
                GraphOps(), self.base.value(row.reshape(-1)), self.temperatures, self.exponent
            )
        h = self.linear(row).reshape(-1) + self.intercepts
        if self.kind is LogSumExp:
            return GraphOps().logsumexp(h, self.temperatures, self.weights)
        if self.kind is SmoothNorm:
            return GraphOps().smooth_norm(h, self.temperatures, self.weights)
        return self.weights * (GraphOps().sum_squares(h) if self.kind is Quadratic else h)

    def slopes(self, directions: Node) -> Node:
        """Return the weighted slopes along each direction, shaped (directions, terms, planes)."""
        runs = self.linear(directions).reshape(directions.shape[0], self.weights.shape[0], -1)
        return runs * self.weights.reshape(-1, 1)


class Family(NamedTuple):
    """The methods follow those of `Sum`, without its margins for rounding.

    Attributes:
        zero: A node of zeros, which gives a constant a batch axis.
    """

    parts: list[Part]
    zero: Node

    def value(self, x: Any) -> Node:
        row = (self.zero + x).reshape(1, -1)
        return total(GraphOps().concatenate([part.value(row) for part in self.parts]))

    def precompose(self, change: Linear, scale: float = 1.0) -> "Family":
        """Return `x -> scale * self(change(x))`."""

        def changed(part: Part) -> Part:
            if part.base is not None:
                base = part.base.precompose(change, scale)
                return part._replace(base=base, temperatures=scale * part.temperatures)
            weights = scale * part.weights
            return part._replace(linear=lambda rows: part.linear(change(rows)), weights=weights)

        return self._replace(parts=list(map(changed, self.parts)))

    def in_each_base(self, change: Callable[["Family"], "Family"]) -> "Family":
        """Do what `cores.power.in_each_base` does."""
        rest = change(self._replace(parts=[part for part in self.parts if part.base is None]))
        powers = [part._replace(base=change(part.base)) for part in self.parts if part.base]
        return self._replace(parts=rest.parts + powers)

    def add_slope(self, slope: Node) -> "Family":
        part = Part(None, lambda rows: rows @ slope.reshape(-1, 1))
        return self._replace(parts=[*self.parts, part])

    def slope_range(self, directions: np.ndarray) -> tuple[Node, Node]:
        """Return the infimum and the supremum of the slope along each row of `directions`."""
        least = greatest = self.zero
        for part in self.parts:
            slopes = part.slopes(self.zero + directions)
            if part.kind is SmoothNorm:
                up = down = (slopes * slopes).sum().apply("Sqrt")
            else:
                up = slopes.max()
                down = (0 - slopes).max()
            least -= down.sum()
            greatest += up.sum()
        return least, greatest

    def quick_bound(self, directions: np.ndarray) -> Node:
        """Bound the length of `directions @ slope`, as `lipschitz.bounds.quick_bound` does."""
        centre = radius = self.zero
        ellipsoids = []
        for part in self.parts:
            slopes = part.slopes(self.zero + directions)
            if part.kind is SmoothNorm:
                ellipsoids.append(slopes)
            elif part.kind is LogSumExp:
                radius += total(_squares(slopes).max().apply("Sqrt"))
            else:
                centre += slopes

        # Ellipsoids of shapes Q_i and widths s_i add up to one within (sum s_i) (sum Q_i / s_i).
        shape = width = self.zero
        for factors in [centre, *ellipsoids]:
            widths = (_squares(factors).sum() + TINY).apply("Sqrt")
            rows = (factors / widths.apply("Sqrt").reshape(-1, 1)).reshape(len(directions), -1)
            shape += rows @ rows.transpose()
            width += total(widths)

        # The Frobenius norm of a high power bounds the largest eigenvalue.
        power = shape / width
        logarithm = self.zero
        for index in range(SQUARINGS + 1):
            power = power @ power if index else power
            size = total(power * power).apply("Sqrt") + TINY
            power /= size
            logarithm += size.apply("Log") / 2**index
        return width * (logarithm / 2).apply("Exp") + radius


def _squares(slopes: Node) -> Node:
    """Return each plane's squared length, shaped (terms, planes)."""
    squares = (slopes * slopes).reshape(slopes.shape[0], -1)
    return squares.transpose().sum().reshape(*slopes.shape[1:])
