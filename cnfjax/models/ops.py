"""The operations in which every core is written, so that each back end implements only these."""

import abc
from typing import Generic, TypeVar

from jax import Array

from cnfjax.models.partitions import Groups

T = TypeVar("T")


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
    def lower_hull(self, h: T, points: Array, values: Array, rays: Array, rate: Array) -> T:
        """`min w . values + rate |h - w . points - m . rays|`, for `w` in the simplex, `m >= 0`."""
