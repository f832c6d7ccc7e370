"""Passes through a core that treat its units in different ways. Problems lie along the last axis.

Automatic differentiation would give the same Hessians, ten times as slowly.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from cnfjax.calculus.tolerances import tiny
from cnfjax.calculus.units import (
    MaximumUnits,
    NormUnits,
    PowerUnits,
    SmoothUnits,
    SquareUnits,
    inner,
    weighted_sums,
)
from cnfjax.models import Core, partitions
from cnfjax.models.ops import HullTable, Ops
from cnfjax.models.partitions import Groups
from cnfjax.models.stencil import Stencil
from cnfjax.models.values import along_runs
from cnfjax.numerics import contract
from cnfjax.spaces import Space


class StageRuns(NamedTuple):
    """Units of one kind, as a pass meets them. `own` are their temperatures in the model."""

    number: int
    kind: type[SmoothUnits]
    runs: Array
    own: Array | None
    options: tuple[Array, ...] = ()

    def at(self, runs: Array, t: Array) -> SmoothUnits:
        return self.kind.at(runs, t, *self.options)


class _Pass(Ops[Array]):
    def __init__(self, rule: Callable[[StageRuns], Array], constants: bool, absolute: bool) -> None:
        self.rule = rule
        self.constants = constants
        self.absolute = absolute
        self.count = 0

    def affine(self, matrix: Array | None, constants: Array | None, h: Array) -> Array:
        if matrix is not None:
            h = (product if self.constants else _linear_product)(
                abs(matrix) if self.absolute else matrix, h
            )
        if constants is None or not self.constants:
            return h
        return h + _as_column(abs(constants) if self.absolute else constants, h)

    def add(self, a: Array, b: Array) -> Array:
        return a + b

    def concatenate(self, parts: list[Array]) -> Array:
        shape = jnp.broadcast_shapes(*(part.shape[1:] for part in parts))
        return jnp.concatenate([jnp.broadcast_to(part, (len(part), *shape)) for part in parts])

    def group_max(self, h: Array, groups: Groups, gates: Array | None = None) -> Array:
        members = partitions.members(groups, len(h))
        copies = [h] if gates is None else [h, _as_column(gates, h) * h]
        if isinstance(groups, int):
            runs = jnp.hstack([copy.reshape(*members.shape, *h.shape[1:]) for copy in copies])
        else:
            runs = jnp.hstack([copy[members] for copy in copies])
        return runs[:, 0] if runs.shape[1] == 1 else self._units(MaximumUnits, runs)

    def max_affine(self, slopes: Array, intercepts: Array, h: Array) -> Array:
        # A plane that is switched off becomes a constant far below the others.
        is_off = intercepts == -jnp.inf
        # What all intercepts share is added afterwards, where it costs the kinks no digits.
        least = jnp.where(is_off, jnp.inf, intercepts).min()
        shared = lax.stop_gradient(jnp.clip(0, least, intercepts.max()))
        intercepts = jnp.where(is_off, jnp.finfo(h.dtype).min / 4, intercepts - shared)
        slopes = jnp.where(is_off[:, None], slopes[is_off.argmin()][None], slopes)
        highest = self._units(MaximumUnits, self.affine(slopes, intercepts, h)[None])
        return self.affine(None, shared, highest)

    def logsumexp(self, h: Array, temperatures: Array, weights: Array) -> Array:
        return self._terms(MaximumUnits, h, temperatures, weights)

    def smooth_norm(self, h: Array, temperatures: Array, weights: Array) -> Array:
        return self._terms(NormUnits, h, temperatures, weights)

    def sum_squares(self, h: Array) -> Array:
        return self._units(SquareUnits, h[None])

    def power(self, h: Array, temperature: Array, exponent: Array) -> Array:
        return self._units(PowerUnits, h[None], None, temperature[0], exponent)

    def read(self, stencil: Stencil, h: Array) -> Array:
        return stencil.read(h, self.absolute)

    def from_coordinates(self, space: Space, h: Array) -> Array:
        return space.from_coordinates(h.reshape(len(h), -1).T).T.reshape(h.shape)

    def sum_of_copies(self, lower: Callable[..., Array], weights: Array, h: Array) -> Array:
        """The copies of a stage make one stage, so that compiling takes no longer for many."""
        count = len(weights)

        def rule(stage: StageRuns) -> Array:
            units, length, _, *rest = stage.runs.shape
            runs = stage.runs.swapaxes(1, 2).reshape(units * count, length, *rest)
            own = None if stage.own is None else stage.own.repeat(count, 0)
            found = self._units(stage.kind, runs, own, *stage.options)
            return found.reshape(units, count, *found.shape[1:])

        inner = _Pass(rule, self.constants, self.absolute)
        values = lower(inner, h.reshape(len(h) // count, count, *h.shape[1:]))
        return self.affine(weights[None], None, values[0])

    def lower_hull(self, h: Array, table: HullTable) -> Array:
        raise ValueError(
            "A hull of several variables is solved on the host, so it has no calculus in JAX. Use "
            "`minimize` or `to_cvxpy`, or take its tangents with `simplify`."
        )

    def _terms(
        self, kind: type[SmoothUnits], h: Array, temperatures: Array, weights: Array
    ) -> Array:
        runs = h.reshape(len(weights), -1, *h.shape[1:])
        return self.affine(weights[None], None, self._units(kind, runs, temperatures[:, None]))

    def _units(
        self, kind: type[SmoothUnits], runs: Array, own: Array | None = None, *options: Array
    ) -> Array:
        self.count += 1
        return self.rule(StageRuns(self.count - 1, kind, runs, own, options))


def product(matrix: Array, h: Array) -> Array:
    rows = lax.dot(matrix, h.reshape(len(h), -1), precision="highest")
    return rows.reshape(len(matrix), *h.shape[1:])


# JAX's own transpose would copy the larger factor into another layout.
_linear_product = jax.custom_vjp(product)
_linear_product.defvjp(
    lambda matrix, h: (product(matrix, h), matrix), lambda matrix, h: (None, product(matrix.T, h))
)


def _as_column(numbers: Array, like: Array) -> Array:
    """A shift has a column for each problem already."""
    return numbers if numbers.ndim == 2 else numbers.reshape(-1, *(1,) * (like.ndim - 1))


class CoreFunction(NamedTuple):
    """`x -> core(basis @ x)`. A list has an entry for each stage, in the order of `core.lower`."""

    core: Core
    basis: Array | None

    def run(
        self, rule: Callable[[StageRuns], Array], x: Array, constants: bool, absolute: bool = False
    ) -> Array:
        ops = _Pass(rule, constants, absolute)
        return self.core.lower(ops, ops.affine(self.basis, None, x))

    def exact(self, x: Array) -> Array:
        inputs = x if self.basis is None else contract("rd,db->rb", self.basis, x)
        return self.core.evaluate(inputs.T)[None]

    def is_smooth(self, x: Array) -> Array:
        """Whether every maximum and norm has a temperature of its own."""
        found = [jnp.array(True)]

        def rule(stage: StageRuns) -> Array:
            is_square = jnp.array(issubclass(stage.kind, SquareUnits))
            found.append(is_square if stage.own is None else (stage.own > 0).all())
            return stage.runs[:, 0]

        self.run(rule, x, constants=False)
        return jnp.stack(found).all()

    def smoothed(
        self, x: Array, temperatures: Sequence[Array], stiffness: Sequence[Array] | None = None
    ) -> tuple[Array, list[SmoothUnits]]:
        """The value, where no unit is colder than `temperatures`, and the units.

        Under differentiation, the curvature of every kink is `stiffness` times what it would be.
        """
        found: list[SmoothUnits] = []

        def rule(stage: StageRuns) -> Array:
            t = temperatures[stage.number]
            runs = stage.runs
            is_raised = jnp.ones(t.shape, bool) if stage.own is None else t > stage.own
            t = t if stage.own is None else jnp.where(is_raised, t, stage.own)
            if stiffness is None:
                found.append(stage.at(runs, t))
                return found[-1].values
            is_kink = is_raised & stage.kind.is_at_kink(runs, t)
            factors = jnp.where(is_kink, stiffness[stage.number], 1)
            values = stage.at(_scale_derivative(runs, factors[:, None]), t).values
            return _scale_derivative(values, 1 / factors)

        return self.run(rule, x, constants=True), found

    def gradient(
        self, slopes: Sequence[Array], x: Array, absolute: bool = False
    ) -> tuple[Array, list[Array]]:
        """The derivatives in `x` and in each unit, if the units have these slopes."""

        def linear(x: Array, extra: list[Array]) -> Array:
            def rule(stage: StageRuns) -> Array:
                return along_runs(slopes[stage.number] * stage.runs) + extra[stage.number]

            return self.run(rule, x, constants=False, absolute=absolute)

        return jax.vjp(linear, x, [s[:, 0] for s in slopes])[1](jnp.ones_like(x[:1]))

    def sizes(self, stages: Sequence[SmoothUnits], x: Array) -> tuple[Array, Array, list[Array]]:
        """The sums of the absolute values of the terms in the value, the gradient and each unit."""
        slopes = []
        found = []

        def rule(stage: StageRuns) -> Array:
            slopes.append(stages[stage.number].sensitivities(stage.runs))
            total = inner(slopes[-1], stage.runs)
            found.append(along_runs(stage.runs) if stage.kind is NormUnits else total)
            return total

        size = self.run(rule, abs(x), constants=True, absolute=True)
        return size, self.gradient(slopes, x, absolute=True)[0], found

    def slope_changes(
        self,
        stages: Sequence[SmoothUnits],
        steps: Array,
        cautions: Sequence[Array] | None = None,
        warming: Sequence[Array] | None = None,
    ) -> list[Array]:
        """Return the change of each unit's slopes, for steps shaped (d, directions, problems or 1).

        With `warming`, the temperatures also rise by those shares.
        """
        changes = []

        def rule(stage: StageRuns) -> Array:
            units = stages[stage.number]
            runs = stage.runs
            rises = weighted_sums(units.slopes, runs)
            if warming is not None:
                # To the slopes, a higher temperature is the same as lower heights.
                share = warming[stage.number]
                rises += (share * units.warming())[:, None]
                runs -= (share[:, None] * units.heights)[:, :, None]
            caution = jnp.zeros_like(units.t) if cautions is None else cautions[stage.number]
            changes.append(units.curvature(runs, caution))
            return rises

        self.run(rule, steps, constants=False)
        return changes

    def gradient_changes(
        self, stages: Sequence[SmoothUnits], weights: list[Array], changes: list[Array], like: Array
    ) -> Array:
        """Pull changes of the units' slopes back to `x`. The `weights` are from `gradient`."""

        def all_runs(steps: Array) -> list[Array]:
            runs: list[Array] = []

            def rule(stage: StageRuns) -> Array:
                runs.append(stage.runs)
                return weighted_sums(stages[stage.number].slopes, stage.runs)

            self.run(rule, steps, constants=False)
            return runs

        weighted = [w[:, None, None] * change for w, change in zip(weights, changes, strict=True)]
        return jax.vjp(all_runs, jnp.zeros_like(like))[1](weighted)[0]

    def dual_plane(self, duals: Sequence[Array], x: Array) -> tuple[Array, list[Array]]:
        """Evaluate the plane under the core that these slopes give, and each unit's gap to it."""
        gaps = []

        def rule(stage: StageRuns) -> Array:
            slopes = duals[stage.number]
            t = jnp.zeros_like(slopes[:, 0]) + (0 if stage.own is None else stage.own)
            units = stage.at(stage.runs, t.clip(tiny(t)))
            plane = inner(slopes, stage.runs) - units.conjugate(slopes, t)
            gaps.append(units.values - plane)
            return plane

        return self.run(rule, x, constants=True), gaps

    def curvatures(self, x: Array, temperatures: Sequence[Array], steps: Array) -> list[Array]:
        """Each unit's part of the second derivative along `steps`, averaged over those."""
        stages = self.smoothed(x, temperatures)[1]
        weights = self.gradient([units.slopes for units in stages], x)[1]
        found = []

        def rule(stage: StageRuns) -> Array:
            units = stages[stage.number]
            runs = stage.runs
            change = units.curvature(runs, jnp.zeros_like(units.t))
            found.append(weights[stage.number] * (change * runs).sum(1).mean(1))
            return weighted_sums(units.slopes, runs)

        self.run(rule, steps, constants=False)
        return found

    def recession(self, direction: Array, sizes: Array) -> Array:
        """The slope far along a direction. Its entries have rounding errors of these `sizes`."""
        run_sizes: list[Array] = []

        def measure(stage: StageRuns) -> Array:
            run_sizes.append(stage.runs)
            return along_runs(stage.runs)

        self.run(measure, sizes, constants=False, absolute=True)
        return self.run(lambda s: s.kind.recession(s.runs, run_sizes[s.number]), direction, False)

    def typical_slopes(self, x: Array) -> tuple[Array, list[Array]]:
        """`gradient` of absolute values, if all the planes of each unit count alike."""
        slopes: list[Any] = []

        def rule(stage: StageRuns) -> Array:
            slopes.append(jnp.full(stage.runs.shape, 1 / stage.runs.shape[1], x.dtype))
            return stage.runs[:, 0]

        self.run(rule, x, constants=False)
        return self.gradient(slopes, x, absolute=True)


def _scale_derivative(array: Array, factors: Array) -> Array:
    frozen = lax.stop_gradient(array)
    return frozen + factors * (array - frozen)
