"""Smooth convex terms, many to an array, and their sum: what `fit` makes by default."""

import abc
import dataclasses
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from cnfjax.models.base import ArrayMap, Change, Core, Maximum
from cnfjax.models.lipschitz import slope_sets
from cnfjax.models.lipschitz.slope_sets import SlopeSet, slope_set
from cnfjax.numerics import contract, in_batches, lengths, underflow


class SmoothTerms(eqx.Module):
    """A weighted sum of terms, each a smooth convex function of a few planes.

    Attributes:
        slopes: Shaped (terms, planes, d).
        intercepts: Shaped (terms, planes).
        temperatures: Not negative, one a term. At zero the term has its sharp form.
        weights: Not negative, one a term.
    """

    slopes: Array
    intercepts: Array
    temperatures: Array
    weights: Array

    @staticmethod
    @abc.abstractmethod
    def _combine(planes: Array, temperatures: Array) -> Array:
        """From (terms, planes, rows) and (terms, 1) to (terms, rows)."""

    @abc.abstractmethod
    def _slope_set(self, tight: bool) -> SlopeSet: ...

    @abc.abstractmethod
    def _reach(self, sign: int) -> Array:
        """The greatest of each term's partial derivatives, times `sign`; shaped (terms, d)."""

    def _evaluate(self, x: Array) -> Array:
        temperatures = jnp.maximum(self.temperatures, 2 * float(jnp.finfo(x.dtype).tiny) ** 0.5)
        slopes, intercepts = self._planes()

        def forward(rows: Array) -> Array:
            planes = contract("md,bd->mb", slopes, rows) + intercepts[:, None]
            planes = planes.reshape(*self.intercepts.shape, rows.shape[0])
            return contract("g,gb->b", self.weights, self._combine(planes, temperatures[:, None]))

        return in_batches(forward, x, self.intercepts.size)

    def _planes(self) -> tuple[Array, Array]:
        return self.slopes.reshape(-1, self.slopes.shape[2]), self.intercepts.ravel()

    def _changed(self, change: Change) -> Self:
        return type(self)(
            change.slopes(self._planes()[0]).reshape(*self.intercepts.shape, -1),
            change.intercepts(self.intercepts, self.slopes),
            change.gain * self.temperatures,
            self.weights,
        )

    def _map_constrained(self, positive: ArrayMap) -> Self:
        return dataclasses.replace(
            self, temperatures=positive(self.temperatures), weights=positive(self.weights)
        )

    def _rounding(self, size: Array) -> Array:
        rounding = (sum(self.slopes.shape) + 16) * float(jnp.finfo(size.dtype).eps) * size
        # A weight, a slope or their product may each be flushed.
        factors = 1 + jnp.maximum(self.weights.max(), jnp.abs(self.slopes).max())
        return rounding + underflow(self.slopes, factors) * (2 * self.slopes.size)


class LogSumExp(SmoothTerms):
    """Each term is `t log mean exp(planes / t)`, whose slopes are averages of the planes'."""

    @staticmethod
    def _combine(planes: Array, temperatures: Array) -> Array:
        top = lax.stop_gradient(planes.max(1))
        shares = jnp.exp((planes - top[:, None]) * (1 / temperatures[..., None]))
        return top + temperatures * jnp.log(shares.mean(1))

    def _reach(self, sign: int) -> Array:
        return (sign * self.slopes).max(1)

    def _slope_set(self, tight: bool) -> SlopeSet:
        slopes = self.weights[:, None, None] * self.slopes
        size = lengths(slopes).max(1).sum()
        if not tight:
            return slope_set(jnp.zeros_like(slopes[0, 0]), None, size, self._rounding(size))
        centres, factors, radii = jax.vmap(slope_sets.enclosing_ellipsoid)(slopes)
        return slope_set(centres.sum(0), factors, radii.sum(), self._rounding(size))


class SmoothNorm(SmoothTerms):
    """Each term is `sqrt(|planes|^2 + t^2) - t`, whose slopes are `z @ slopes` with `|z| < 1`."""

    @staticmethod
    def _combine(planes: Array, temperatures: Array) -> Array:
        squares = jnp.square(planes).sum(1)
        # This form does not cancel where the term is nearly a quadratic.
        return squares / (jnp.sqrt(squares + jnp.square(temperatures)) + temperatures)

    def _reach(self, sign: int) -> Array:
        return lengths(self.slopes.swapaxes(1, 2))

    def _slope_set(self, tight: bool) -> SlopeSet:
        slopes = self.weights[:, None, None] * self.slopes
        size = lengths(slopes.reshape(len(slopes), -1)).sum()
        return slope_set(jnp.zeros_like(slopes[0, 0]), slopes, 0 * size, self._rounding(size))


class Sum(Core):
    """`x -> slope . x + intercept + the sum of the terms`."""

    slope: Array
    intercept: Array
    terms: tuple[SmoothTerms, ...]

    @property
    def element_shape(self) -> tuple[int, ...]:
        return self.slope.shape

    def _evaluate(self, x: Array, maximum: Maximum) -> Array:
        affine = contract("...d,d->...", x, self.slope) + self.intercept
        return sum((term._evaluate(x) for term in self.terms), affine)

    def _planes(self) -> tuple[Array, Array]:
        planes = [(self.slope[None], self.intercept[None]), *(t._planes() for t in self.terms)]
        slopes, intercepts = zip(*planes, strict=True)
        return jnp.concatenate(slopes), jnp.concatenate(intercepts)

    def _changed(self, change: Change) -> Self:
        return type(self)(
            change.slopes(self.slope[None])[0],
            change.intercepts(self.intercept, self.slope),
            tuple(term._changed(change) for term in self.terms),
        )

    def _raised(self, amount: float) -> Self:
        return dataclasses.replace(self, intercept=self.intercept + amount)

    def _tilted(self, slope: Array) -> Self:
        return dataclasses.replace(self, slope=self.slope + slope)

    def _slope_range(self) -> tuple[Array, Array]:
        low, high = (
            self.slope
            + sign * sum(contract("g,gd->d", t.weights, t._reach(sign)) for t in self.terms)
            for sign in (-1, 1)
        )
        return low, high

    def _map_constrained(self, positive: ArrayMap, gate: ArrayMap) -> Self:
        terms = tuple(term._map_constrained(positive) for term in self.terms)
        return dataclasses.replace(self, terms=terms)

    def _slope_set(self, tight: bool) -> SlopeSet:
        size, epsilon = lengths(self.slope), float(jnp.finfo(self.slope.dtype).eps)
        rounding = (len(self.slope) + 16) * epsilon * size + underflow(self.slope, len(self.slope))
        affine = slope_set(self.slope, None, 0 * size, rounding)
        return slope_sets.total([affine, *(term._slope_set(tight) for term in self.terms)])
