"""The operations on arrays shaped (units, batch): a core's values, and its rates far out."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cnfjax.kernel import max_affine
from cnfjax.kernel.host import HostKernel
from cnfjax.models import partitions
from cnfjax.models.hull_values import hull_values
from cnfjax.models.ops import HullTable, Ops
from cnfjax.models.partitions import Groups
from cnfjax.models.stencil import Stencil
from cnfjax.numerics import contract, frozen, lengths, namespace
from cnfjax.spaces import Space

# `max_affine`, with its options chosen.
Search = Callable[[Array, Array, Array], Array]

# At zero, a power below 2 has no second derivative.
LEAST_BASE = 1e-15


def dense_search(x: Array, slopes: Array, intercepts: Array) -> Array:
    if namespace(x, slopes, intercepts) is np:
        return HostKernel().max_affine(x, slopes, intercepts)
    return max_affine(x, slopes, intercepts, implementation="dense")


@dataclass(frozen=True)
class Values(Ops[Array]):
    search: Search = dense_search

    def affine(self, matrix: Array | None, constants: Array | None, h: Array) -> Array:
        h = h if matrix is None else contract("ui,ib->ub", matrix, h)
        return h if constants is None else h + constants[:, None]

    def add(self, a: Array, b: Array) -> Array:
        return a + b

    def concatenate(self, parts: list[Array]) -> Array:
        return namespace(*parts).concatenate(parts)

    def group_max(self, h: Array, groups: Groups, gates: Array | None = None) -> Array:
        if gates is not None:
            # relu(h) - gate * relu(-h) would have slope 0 at 0, which is no subgradient.
            h = namespace(h, gates).where(h > 0, h, gates.reshape(-1, 1) * h)
        return partitions.group_max(h, groups)

    def max_affine(self, slopes: Array, intercepts: Array, h: Array) -> Array:
        return self.search(h.T, slopes, intercepts)[None]

    def logsumexp(self, h: Array, temperatures: Array, weights: Array) -> Array:
        return _weighted_sum(weights, smooth_maxima(h, temperatures[:, None]))

    def smooth_norm(self, h: Array, temperatures: Array, weights: Array) -> Array:
        return _weighted_sum(weights, smooth_norms(h, temperatures[:, None]))

    def sum_squares(self, h: Array) -> Array:
        return (h**2).sum(0, keepdims=True) / 2

    def power(self, h: Array, temperature: Array, exponent: Array) -> Array:
        return powers(h, temperature[:, None], exponent)

    def lower_hull(self, h: Array, table: HullTable) -> Array:
        return hull_values(table, h.T)[None]

    def read(self, stencil: Stencil, h: Array) -> Array:
        return stencil.read(h)

    def from_coordinates(self, space: Space, h: Array) -> Array:
        with jax.default_matmul_precision("highest"):
            return space.from_coordinates(h.T).T

    def sum_of_copies(self, lower: Callable[..., Array], weights: Array, h: Array) -> Array:
        """The copies go through the core as one batch."""
        count = len(weights)
        batch = h.shape[1]
        values = lower(self, h.reshape(len(h) // count, count * batch)).reshape(count, batch)
        # Even a weight of zero keeps a hull's edge.
        xp = namespace(values)
        factors = xp.where(values == xp.inf, 1, weights[:, None])
        return (factors * values).sum(0, keepdims=True)

    def tail_means(self, h: Array, size: int, counts: tuple[int, ...], dtype: Any) -> Array:
        # Measuring from the largest keeps the sums short, and a common level out of their rounding.
        falling = -namespace(h).sort(-h, 0)
        sums = (falling - falling[:1]).cumsum(0)[np.array(counts) - 1]
        return falling[:1] + sums / np.array(counts, dtype)[:, None]


class Recession(Values):
    """`lim f(s x) / s` as `s` grows: the core with no constants and no smoothing."""

    def affine(self, matrix: Array | None, constants: Array | None, h: Array) -> Array:
        return super().affine(matrix, None, h)

    def max_affine(self, slopes: Array, intercepts: Array, h: Array) -> Array:
        return super().max_affine(slopes, _off_or_zero(intercepts), h)

    def logsumexp(self, h: Array, temperatures: Array, weights: Array) -> Array:
        return _weighted_sum(weights, _runs(h, weights).max(1))

    def smooth_norm(self, h: Array, temperatures: Array, weights: Array) -> Array:
        return _weighted_sum(weights, lengths(_runs(h, weights).swapaxes(1, 2)))

    def sum_squares(self, h: Array) -> Array:
        xp = namespace(h)
        return xp.where((h != 0).any(0, keepdims=True), xp.inf, xp.zeros_like(h[:1]))

    def power(self, h: Array, temperature: Array, exponent: Array) -> Array:
        xp = namespace(h)
        return xp.where(h > 0, xp.inf, xp.zeros_like(h))

    def lower_hull(self, h: Array, table: HullTable) -> Array:
        points, values, rays, rate, _ = table
        if not len(rays):
            return rate * lengths(h.T)[None]
        values = namespace(values).concatenate([0 * values[:1], values[len(points) :]])
        return super().lower_hull(h, HullTable(0 * points[:1], values, rays, rate))


class AxisRecession(Recession):
    """The recession function at `-e_1, ..., -e_d, e_1, ..., e_d`, for which `None` stands."""

    def affine(self, matrix: Any, constants: Array | None, h: Array | None) -> Array:
        if h is None:
            return namespace(matrix).hstack([-matrix, matrix])
        return super().affine(matrix, None, h)

    def max_affine(self, slopes: Array, intercepts: Array, h: Array | None) -> Array:
        planes = self.affine(slopes, None, h) + _off_or_zero(intercepts)[:, None]
        return planes.max(0, keepdims=True)


def smooth_maxima(h: Array, temperatures: Array) -> Array:
    """Return `t log mean exp(h / t)` for each run of rows; `t` is shaped (runs, 1 or batch)."""
    xp = namespace(h)
    runs = _runs(h, temperatures)
    t = _positive(temperatures)
    top = frozen(runs.max(1))
    # XLA may compute the runs again and round them otherwise, which a tiny t would magnify.
    top = top - 2 * float(jnp.finfo(h.dtype).eps) * abs(top)
    exp = _bounded_exp if xp is np else _bounded_exp_and_slope
    return top + t * xp.log(exp((runs - top[:, None]) * (1 / t[:, None])).mean(1))


def smooth_norms(h: Array, temperatures: Array) -> Array:
    """Return `sqrt(|h|^2 + t^2) - t` for each run of rows."""
    squares = along_runs(_runs(h, temperatures) ** 2)
    t = _positive(temperatures)
    # This form does not cancel where the term is nearly a quadratic.
    return squares / (namespace(h).sqrt(squares + t**2) + t)


def powers(h: Array, temperatures: Array, exponent: Any) -> Array:
    """Return `t (h / t)^exponent`. Rounding may have made `h` negative."""
    t = _positive(temperatures)
    return t * namespace(h).maximum(h / t, LEAST_BASE) ** exponent


def _bounded_exp(exponents: Array) -> Array:
    """An exponent above 0 is only rounding."""
    return namespace(exponents).exp(exponents.clip(-70, 1))


# It is its own derivative even where it is clipped.
_bounded_exp_and_slope = jax.custom_jvp(_bounded_exp)
_bounded_exp_and_slope.defjvps(lambda tangents, value, _: value * tangents)


def along_runs(runs: Array, add: bool = True) -> Array:
    """Sum each run, or take its maximum. A few elementwise steps fuse; a reduction does not."""
    if runs.shape[1] > 4:
        return runs.sum(1) if add else runs.max(1)
    xp = namespace(runs)
    return functools.reduce(xp.add if add else xp.maximum, list(runs.swapaxes(0, 1)))


def _runs(h: Array, weights: Array) -> Array:
    return h.reshape(len(weights), len(h) // len(weights), h.shape[1])


def least_temperature(dtype: Any) -> float:
    """Return the floor of every temperature: its square and its reciprocal are normal numbers."""
    return 2 * float(jnp.finfo(dtype).tiny) ** 0.5


def _positive(temperatures: Array) -> Array:
    return namespace(temperatures).maximum(temperatures, least_temperature(temperatures.dtype))


def _weighted_sum(weights: Array, terms: Array) -> Array:
    return contract("g,gb->b", weights, terms)[None]


def _off_or_zero(intercepts: Array) -> Array:
    return namespace(intercepts).where(intercepts == -np.inf, intercepts, 0)
