"""The operations in which every core is written, so that each back end implements only these."""

import abc
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import equinox as eqx
import numpy as np
from jax import Array

from cnfjax.models.partitions import Groups
from cnfjax.models.ranges import NONNEGATIVE
from cnfjax.models.stencil import Stencil
from cnfjax.spaces import Space

T = TypeVar("T")

_MAX_SORTED = 64


class Edge(eqx.Module):
    """Where a hull ends: this `margin` beyond its points and rays.

    Attributes:
        rounding: How thick it is in each coordinate across the samples' subspace. A solver needs
            that room, to meet a constraint that states the same subspace with other rounding.
    """

    margin: Array = eqx.field(metadata=NONNEGATIVE)
    rounding: Array = eqx.field(metadata=NONNEGATIVE)


class HullTable(NamedTuple):
    """The `values` are those of the points, and then the rises along the rays."""

    points: Any
    values: Any
    rays: Any
    rate: Any
    edge: Any = None


class Ops(abc.ABC, Generic[T]):
    """A `T` is a vector of convex functions of the input: numbers, expressions or graph nodes.

    A matrix has negative entries only where it multiplies affine functions. `smooth_norm`,
    `sum_squares` and `lower_hull` take only affine functions.
    """

    @abc.abstractmethod
    def affine(self, matrix: Array | None, constants: Array | None, h: T) -> T:
        """`matrix @ h + constants`; `None` for the identity, or for zeros."""

    @abc.abstractmethod
    def add(self, a: T, b: T) -> T: ...

    @abc.abstractmethod
    def concatenate(self, parts: list[T]) -> T: ...

    @abc.abstractmethod
    def group_max(self, h: T, groups: Groups, gates: Array | None = None) -> T:
        """The maximum over each group, of `max(h, gates * h)`."""

    @abc.abstractmethod
    def max_affine(self, slopes: Array, intercepts: Array, h: T) -> T:
        """`max(slopes @ h + intercepts)`, for any number of planes. Some may be at `-inf`."""

    @abc.abstractmethod
    def logsumexp(self, h: T, temperatures: Array, weights: Array) -> T:
        """`sum_i w_i t_i log mean exp(h_i / t_i)`, where the `h_i` are equal runs of `h`."""

    @abc.abstractmethod
    def smooth_norm(self, h: T, temperatures: Array, weights: Array) -> T:
        """`sum_i w_i (sqrt(|h_i|^2 + t_i^2) - t_i)`, where the `h_i` are equal runs of `h`."""

    @abc.abstractmethod
    def sum_squares(self, h: T) -> T:
        """`|h|^2 / 2`."""

    @abc.abstractmethod
    def power(self, h: T, temperature: Array, exponent: Array) -> T:
        """`t (h / t)^exponent`, of one `h` that is never negative. The exponent is above 1."""

    @abc.abstractmethod
    def lower_hull(self, h: T, table: HullTable) -> T:
        """`min (w, m) . values + rate |h - w . points - m . rays|`, as `cores.hull.Hull` has it."""

    @abc.abstractmethod
    def sum_of_copies(self, lower: Callable[..., T], weights: Any, h: T) -> T:
        """`sum_k weights[k] * lower(ops, h[k::len(weights)])`, with all the copies at once."""

    @abc.abstractmethod
    def read(self, stencil: Stencil, h: T) -> T:
        """The features of the field `h`, in every cell."""

    @abc.abstractmethod
    def from_coordinates(self, space: Space, h: T) -> T:
        """The entries of the element with the coordinates `h`."""

    def integral(self, stencil: Stencil, lower: Callable[..., T], weights: Any, h: T) -> T:
        """The weighted sum, over the cells of the field `h`, of `lower(ops, features)`."""
        return self.sum_of_copies(lower, weights, self.read(stencil, h))

    def tail_means(self, h: T, size: int, counts: tuple[int, ...], dtype: Any) -> T:
        """For each count, the mean of so many of the largest of `h`, which has this `size`.

        For a back end that cannot sort, blocks merge in pairs. The sum of the `k` largest of two is
        the greatest, over `i`, of that of `i` from one and `k - i` from the other.
        """
        if size > _MAX_SORTED:
            raise ValueError(
                f"Here a law-invariant measure takes {_MAX_SORTED} scenarios, not {size:,}. Use "
                "`minimize` or `to_cvxpy`, or take its tangents with `simplify`."
            )
        units = np.eye(size, dtype=dtype)
        sizes = [1] * size
        while len(sizes) > 1:
            blocks = [np.pad(b, ((1, 0), (0, 0))) for b in np.split(units, np.cumsum(sizes)[:-1])]
            pairs = list(zip(blocks[::2], [*blocks[1::2], 0 * units[:1]], strict=False))
            sizes = [len(a) + len(b) - 2 for a, b in pairs]
            width = len(blocks[0])
            rows = [
                a[share] + b[k - share]
                for (a, b), total in zip(pairs, sizes, strict=True)
                for k in range(1, total + 1)
                for share in np.arange(width).clip(k - len(b) + 1, min(k, len(a) - 1))
            ]
            h = self.group_max(self.affine(np.array(rows), None, h), width)  # type: ignore[arg-type]
        means = units[np.array(counts) - 1] / np.array(counts, dtype)[:, None]
        return self.affine(means, None, h)
