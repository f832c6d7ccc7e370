"""The nonlinear parts of a core: maxima, norms, squares and powers, each of one run of numbers.

A unit `phi(h, t)` has its kink rounded off at a temperature `t`. It falls as `t` rises, so a
smoothed core is never above the core. The runs `h` are shaped (units, planes, problems), and `t`
(units, problems). The smoothing is that of Nesterov, "Smooth minimization of non-smooth
functions", Math. Program. 103 (2005), https://doi.org/10.1007/s10107-004-0552-5.
"""

import abc
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import xlogy

from cnfjax.calculus.tolerances import resolution, tiny
from cnfjax.models.values import LEAST_BASE, along_runs
from cnfjax.numerics import contract

# A plane this many temperatures below the highest has no share in a smooth maximum.
_HIDDEN = 40.0
# A norm of fewer temperatures than this is at its kink.
_NEAR = 30.0


def inner(weights: Array, runs: Array) -> Array:
    # Without the selection, XLA fuses the product and the sum into a loop ten times as slow.
    return along_runs(jnp.where(weights != 0, weights * runs, 0))


def weighted_sums(weights: Array, runs: Array) -> Array:
    """Sum weighted runs that are shaped (units, planes, directions, problems or 1)."""
    if runs.shape[-1] < weights.shape[-1]:
        return contract("ukm,ukb->umb", runs[..., 0], weights)
    return inner(weights[:, :, None], runs)


class SmoothUnits(eqx.Module):
    """Units of one kind, to second order at some runs.

    Attributes:
        slopes: The gradient of each in its run.
        heights: The runs, less any constant that changes no slope.
    """

    t: Array
    values: Array
    slopes: Array
    heights: Array

    @classmethod
    @abc.abstractmethod
    def at(cls, runs: Array, t: Array) -> Self: ...

    @staticmethod
    @abc.abstractmethod
    def recession(runs: Array, sizes: Array) -> Array:
        """`lim phi(s h) / s` as `s` grows. `sizes` are those of the terms that make `h`."""

    @staticmethod
    @abc.abstractmethod
    def feasible(slopes: Array) -> Array:
        """Move slopes into the domain of `conjugate`."""

    @abc.abstractmethod
    def conjugate(self, slopes: Array, t: Array) -> Array:
        """`max_h slopes . h - phi(h, t)`."""

    @abc.abstractmethod
    def curvature(self, steps: Array, caution: Array) -> Array:
        """The Hessian times `steps`, plus about `caution` times that of a logarithmic barrier."""

    @abc.abstractmethod
    def sensitivities(self, sizes: Array) -> Array:
        """`|slopes|`, or more where the rounding of runs of these sizes could make them more."""

    @abc.abstractmethod
    def warming(self) -> Array:
        """`t` times the derivative of the values in `t`."""

    @property
    @abc.abstractmethod
    def margins(self) -> Array:
        """How far the slopes are from the edge of their range, on a scale of 0 to 1."""

    @staticmethod
    def is_at_kink(runs: Array, t: Array) -> Array:
        """Whether all of a unit's curvature comes from `t`."""
        return jnp.ones(t.shape, bool)


class MaximumUnits(SmoothUnits):
    """`t log mean exp(h / t)`."""

    logs: Array

    @classmethod
    def at(cls, runs: Array, t: Array) -> Self:
        top = lax.stop_gradient(along_runs(runs, add=False))
        reach = lax.stop_gradient(t[:, None])
        heights = runs - top[:, None]
        # XLA may compute the runs again and round them otherwise, which a tiny t would magnify.
        exponents = heights.clip(-2 * _HIDDEN * reach, reach) * (1 / t)[:, None]
        terms = jnp.where(exponents > -_HIDDEN, jnp.exp(exponents), 0)
        total = jnp.maximum(along_runs(terms), 1e-9)
        logs = jnp.log(total / runs.shape[1])
        return cls(t, top + t * logs, terms * (1 / total)[:, None], heights, logs)

    @staticmethod
    def recession(runs: Array, sizes: Array) -> Array:
        return along_runs(runs, add=False)

    @staticmethod
    def feasible(slopes: Array) -> Array:
        return slopes.clip(0) / along_runs(slopes.clip(0))[:, None]

    def conjugate(self, slopes: Array, t: Array) -> Array:
        return t * along_runs(xlogy(slopes, slopes * slopes.shape[1]))

    def curvature(self, steps: Array, caution: Array) -> Array:
        nearness = 1 / (1 + abs(self.heights) * (1 / self.t)[:, None])
        shares = self.slopes + caution[:, None] * nearness**2
        means = weighted_sums(shares, steps) * (1 / along_runs(shares))[:, None]
        return (shares * (1 / self.t)[:, None])[:, :, None] * (steps - means[:, None])

    def sensitivities(self, sizes: Array) -> Array:
        return self.slopes

    def warming(self) -> Array:
        return self.t * self.logs - inner(self.slopes, self.heights)

    @property
    def margins(self) -> Array:
        return self.slopes


class NormUnits(SmoothUnits):
    """`r - t`, where `r = sqrt(|h|^2 + t^2)`."""

    @classmethod
    def at(cls, runs: Array, t: Array) -> Self:
        unit = lax.stop_gradient(jnp.maximum(along_runs(abs(runs), add=False), t))
        scaled = runs * (1 / unit)[:, None]
        squares = along_runs(scaled**2)
        root = jnp.sqrt(squares + (t / unit) ** 2)
        values = unit * (squares / (root + t / unit))
        return cls(t, values, runs * (1 / (unit * root))[:, None], runs)

    @staticmethod
    def recession(runs: Array, sizes: Array) -> Array:
        return jnp.sqrt(along_runs(runs**2))

    @staticmethod
    def feasible(slopes: Array) -> Array:
        return slopes / jnp.sqrt(along_runs(slopes**2)).clip(1)[:, None]

    def conjugate(self, slopes: Array, t: Array) -> Array:
        squares = along_runs(slopes**2).clip(max=1)
        return t * squares / (1 + jnp.sqrt(1 - squares))

    def curvature(self, steps: Array, caution: Array) -> Array:
        inverse = (1 / (self.values + self.t))[:, None, None]
        barrier = (caution * self.t)[:, None, None] * inverse
        if steps.shape[1] == 1:  # 1 - slope^2 would cancel
            return inverse * (self.margins[:, :, None] + barrier) * steps
        radial = self.slopes[:, :, None] * weighted_sums(self.slopes, steps)[:, None]
        return inverse * (steps - (1 - barrier) * radial)

    def sensitivities(self, sizes: Array) -> Array:
        noise = resolution(sizes) * sizes / (self.values + self.t)[:, None]
        return jnp.minimum(abs(self.slopes) + noise, 1)

    def warming(self) -> Array:
        return -self.t * (self.values / (self.values + self.t))

    @property
    def margins(self) -> Array:
        return ((self.t / (self.values + self.t)) ** 2)[:, None]

    @staticmethod
    def is_at_kink(runs: Array, t: Array) -> Array:
        return abs(runs).max(1) < _NEAR * t


class SquareUnits(SmoothUnits):
    """`|h|^2 / 2`, at any temperature."""

    @classmethod
    def at(cls, runs: Array, t: Array) -> Self:
        return cls(t, along_runs(runs**2) / 2, runs, jnp.zeros_like(runs))

    @staticmethod
    def recession(runs: Array, sizes: Array) -> Array:
        is_constant = (abs(runs) <= resolution(runs) * sizes).all(1)
        return jnp.where(is_constant, 0, jnp.full(is_constant.shape, 1 / tiny(runs), runs.dtype))

    @staticmethod
    def feasible(slopes: Array) -> Array:
        return slopes

    def conjugate(self, slopes: Array, t: Array) -> Array:
        return along_runs(slopes**2) / 2

    def curvature(self, steps: Array, caution: Array) -> Array:
        return steps

    def sensitivities(self, sizes: Array) -> Array:
        return abs(self.slopes) + resolution(sizes) * sizes

    def warming(self) -> Array:
        return jnp.zeros_like(self.t)

    @property
    def margins(self) -> Array:
        return jnp.ones_like(self.t)[:, None]

    @staticmethod
    def is_at_kink(runs: Array, t: Array) -> Array:
        return jnp.zeros(t.shape, bool)


class PowerUnits(SquareUnits):
    """`s (h / s)^exponent` of one height, or 0 where that is negative, at any temperature."""

    scale: Array
    exponent: Array
    bends: Array

    @classmethod
    def at(cls, runs: Array, t: Array, scale: Any = None, exponent: Any = None) -> Self:
        scale = scale.clip(tiny(t))
        ratios = jnp.maximum(runs / scale, LEAST_BASE)
        slopes = exponent * ratios ** (exponent - 1)
        values = scale * ratios * slopes / exponent
        bends = jnp.where(ratios > LEAST_BASE, (exponent - 1) * slopes / runs, 0)
        return cls(t, values[:, 0], slopes, jnp.zeros_like(runs), scale, exponent, bends)

    @staticmethod
    def recession(runs: Array, sizes: Array) -> Array:
        return SquareUnits.recession(runs.clip(0), sizes)

    @staticmethod
    def feasible(slopes: Array) -> Array:
        return slopes.clip(0)

    def conjugate(self, slopes: Array, t: Array) -> Array:
        excess = self.exponent - 1
        return self.scale * excess * (slopes[:, 0] / self.exponent) ** (self.exponent / excess)

    def curvature(self, steps: Array, caution: Array) -> Array:
        return self.bends[:, :, None] * steps

    def sensitivities(self, sizes: Array) -> Array:
        return self.slopes
