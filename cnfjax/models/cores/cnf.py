"""The convex neural functional of Definition 2.2."""

import dataclasses
import math
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from cnfjax.models import partitions
from cnfjax.models.base import ArrayMap, Change, Core, Maximum
from cnfjax.models.lipschitz.enclosures import Enclosures
from cnfjax.models.lipschitz.slope_sets import SlopeSet
from cnfjax.models.partitions import Groups
from cnfjax.numerics import contract, flatten, in_batches, lengths, underflow

_MAX_SHAPE_ENTRIES = 2**25


class Layer(eqx.Module):
    """`h -> pool(PReLU(weights @ h + biases + skips @ x))`.

    Attributes:
        weights: Not negative, shaped (units, inputs); `None` for the identity.
        biases: Shaped (units,).
        gates: Slopes below zero, in [0, 1], one a unit or one for all; `None` for exactly 1.
        skips: Of any sign, shaped (units, d); `None` for no skips.
        groups: The size of runs of units to take maxima over, or a partition of the units.
    """

    weights: Array | None
    biases: Array
    gates: Array | None = None
    skips: Array | None = None
    groups: Groups = eqx.field(default=1, static=True)

    def _forward(self, hidden: Array, x: Array) -> Array:
        units = hidden if self.weights is None else contract("ui,ib->ub", self.weights, hidden)
        units = units + self.biases[:, None]
        if self.skips is not None:
            units = units + contract("ud,bd->ub", self.skips, x)
        if self.gates is not None:
            # relu(u) - gate * relu(-u) would have slope 0 at 0, which is no subgradient.
            units = jnp.where(units > 0, units, self.gates.reshape(-1, 1) * units)
        return partitions.group_max(units, self.groups)


class CNF(Core):
    """Planes, then layers that are convex and increasing: convex and Lipschitz by Theorem 3.3.

    These are admissible weights, for evaluation. Train what `init` or `to_params` returns. The
    constructor checks nothing; `from_weights` does.

    Attributes:
        slopes: The `p_m`, shaped (M, d), or (M, rank) with a basis.
        intercepts: The `q_m`, shaped (M,).
        layers: The hidden layers, and then one of a single unit with no gate.
        basis: Shaped (rank, d). The planes and the skips then act on `basis @ x`.
    """

    slopes: Array
    intercepts: Array
    layers: tuple[Layer, ...]
    basis: Array | None = None

    @classmethod
    def _of_maximum(cls, slopes: Array, intercepts: Array, dtype: Any) -> Self:
        """Theorem 3.3's network for the maximum of these planes."""
        maximum = Layer(None, jnp.zeros(len(slopes), dtype), groups=len(slopes))
        output = Layer(jnp.ones((1, 1), dtype), jnp.zeros(1, dtype))
        return cls(slopes, intercepts, (maximum, output))

    @property
    def _starts_with_maximum(self) -> bool:
        """As Theorem 3.3's network does, which may have millions of planes."""
        first = self.layers[0]
        return first.groups == len(self.slopes) and all(
            array is None for array in (first.weights, first.gates, first.skips)
        )

    @property
    def element_shape(self) -> tuple[int, ...]:
        return (self.slopes if self.basis is None else self.basis).shape[1:]

    def _evaluate(self, x: Array, maximum: Maximum) -> Array:
        if self.basis is not None:
            x = contract("...d,rd->...r", x, self.basis)
        first, is_maximum = self.layers[0], self._starts_with_maximum
        layers = self.layers[1:] if is_maximum else self.layers

        def forward(rows: Array) -> Array:
            if is_maximum:
                table = flatten(self.slopes), self.intercepts + first.biases
                hidden = maximum(rows, *table)[None]
            else:
                hidden = contract("md,bd->mb", flatten(self.slopes), rows)
                hidden = hidden + self.intercepts[:, None]
            for layer in layers:
                hidden = layer._forward(hidden, rows)
            return hidden[0]

        widest = max(len(layer.biases) for layer in layers)
        return in_batches(forward, x, widest if is_maximum else max(widest, len(self.slopes)))

    def _in_full(self, slopes: Array) -> Array:
        slopes = flatten(slopes)
        return slopes if self.basis is None else contract("ur,rd->ud", slopes, self.basis)

    def _planes(self) -> tuple[Array, Array]:
        return self._in_full(self.slopes), self.intercepts

    def _changed(self, change: Change) -> Self:
        if self.basis is not None:
            # The basis takes the change of slopes, and passes the shift on in its coordinates.
            shift = None if change.shift is None else contract("rd,d->r", self.basis, change.shift)
            inner = dataclasses.replace(self, basis=None)._changed(
                Change(gain=change.gain, shift=shift)
            )
            return dataclasses.replace(inner, basis=change.slopes(self.basis))

        def changed(layer: Layer) -> Layer:
            if layer.skips is None:
                return dataclasses.replace(layer, biases=change.gain * layer.biases)
            biases = change.intercepts(layer.biases, layer.skips)
            return dataclasses.replace(layer, biases=biases, skips=change.slopes(layer.skips))

        slopes = flatten(self.slopes)
        intercepts = change.intercepts(self.intercepts, slopes)
        return type(self)(change.slopes(slopes), intercepts, tuple(map(changed, self.layers)))

    def _raised(self, amount: float) -> Self:
        return eqx.tree_at(lambda net: net.layers[-1].biases, self, replace_fn=lambda b: b + amount)

    def _tilted(self, slope: Array) -> Self:
        *hidden, output = (
            layer
            if layer.skips is None
            else dataclasses.replace(layer, skips=self._in_full(layer.skips))
            for layer in self.layers
        )
        skips = slope[None] if output.skips is None else output.skips + slope[None]
        return type(self)(*self._planes(), (*hidden, dataclasses.replace(output, skips=skips)))

    def _map_constrained(self, positive: ArrayMap, gate: ArrayMap) -> Self:
        layers = tuple(
            dataclasses.replace(
                layer,
                weights=None if layer.weights is None else positive(layer.weights),
                gates=None if layer.gates is None else gate(layer.gates),
            )
            for layer in self.layers
        )
        return dataclasses.replace(self, layers=layers)

    def _underflow(self) -> Array:
        """How much of any slope can be lost where tiny weights, slopes and products are flushed."""
        # In units of the smallest normal number: at most `size` for a weight, and 1 for a product.
        stretch = 1.0 if self.basis is None else 1 + jnp.abs(self.basis).sum()
        slopes, dim = [flatten(self.slopes)], math.prod(self.element_shape)
        size = stretch * lengths(slopes[0]).max()
        lost = 2 * dim * (stretch + (0 if self.basis is None else size))
        for layer in self.layers:
            if layer.weights is not None:
                growth = layer.weights.sum(1).max()
                size, lost = (
                    growth * size,
                    growth * lost + layer.weights.shape[1] * (size + 2 * dim),
                )
            if layer.skips is not None:
                size, lost = size + stretch * lengths(layer.skips).max(), lost + 2 * dim * stretch
                slopes.append(layer.skips)
        return underflow(jnp.vstack(slopes), jnp.minimum(lost, float(jnp.finfo(size.dtype).max)))

    def _slope_set(self, tight: bool) -> SlopeSet:
        *hidden, output = self.layers
        slopes, _ = self._planes()
        members = [partitions.members(layer.groups, len(layer.biases)) for layer in hidden]
        most = max(len(slopes), *(rows.size for rows in members))
        ellipsoids = tight and most * slopes.shape[1] ** 2 <= _MAX_SHAPE_ENTRIES
        units, operations = Enclosures.of_planes(slopes, ellipsoids), 2 * slopes.shape[1] + 16
        for layer, rows in zip(hidden, members, strict=True):
            if layer.weights is not None:
                units, operations = units.mixed(layer.weights), operations + layer.weights.shape[1]
            if layer.skips is not None:
                units = units.shifted(self._in_full(layer.skips))
            units, operations = units.pooled(rows, layer.gates), operations + slopes.shape[1] + 16

        weights = jnp.ones_like(units.sizes) if output.weights is None else output.weights[0]
        found = units.weighted_sum(weights, operations + len(weights))
        if not tight:
            # A ball around zero is the better one where a single pool decides, as in a maximum.
            size, ball = (weights * units.sizes).sum(), lengths(found.centre) + found.radius
            centre = jnp.where(size < ball, 0, found.centre)
            found = found._replace(centre=centre, radius=jnp.where(size < ball, size, found.radius))
        found = found._replace(rounding=found.rounding + self._underflow())
        if output.skips is None:
            return found
        skip = self._in_full(output.skips)[0]
        rounding = found.rounding + operations * float(jnp.finfo(skip.dtype).eps) * lengths(skip)
        return found._replace(centre=found.centre + skip, rounding=rounding)
