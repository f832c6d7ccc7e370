"""A partly convex model as a graph: the context's network, and then the terms that it sets.

Saved files fix these formulas. They are those of `Contextual`, `Shaped`, `Limits` and
`PartlyConvex`, for a batch of contexts.
"""

import functools
import itertools
from typing import Any

import numpy as np

from cnfjax.interop.export.family import TINY, Family, Part
from cnfjax.interop.export.graph import Node
from cnfjax.interop.export.ops import GraphOps
from cnfjax.models.architectures.contextual import FARTHEST, LARGEST_LOG, Contextual
from cnfjax.models.architectures.shaped import Shaped
from cnfjax.models.cores.logsumexp import LogSumExp
from cnfjax.models.cores.power import Power
from cnfjax.models.cores.quadratic import Quadratic
from cnfjax.models.cores.smooth import SmoothTerms
from cnfjax.models.partly_convex import PartlyConvex
from cnfjax.models.retraction import Box, Limits
from cnfjax.precision import run_in_float64

# The exponential of more would overflow in float32.
_LARGEST_EXPONENT = 80.0


def fitted_value(model: PartlyConvex, x: Node, context: Node) -> Node:
    parts = []
    for network, share in zip(model.networks, model.shares, strict=True):
        raw = network.unconstrained
        family = family_of(network.architecture, raw, context * model.factors, model.axes)
        family = family.precompose(lambda rows: rows @ model.encoder, float(model.gain))
        family = _within(model.limits, family, x.shape[0])
        parts += family.precompose(lambda rows: rows, float(share)).parts
    mean = _within(model.limits, Family(parts, family.zero), x.shape[0])

    def value(x: Node) -> Node:
        fixed = 0.0 if model.fixed is None else model.fixed.lower(GraphOps(), x)
        return mean.value(x) + fixed

    return value(x) if model.zero is None else value(x) - value(mean.zero + model.zero)


def family_of(architecture: Any, raw: Any, context: Node, columns: Any = None) -> Family:
    """Do what the architecture's `build_at` does."""
    if not isinstance(architecture, Shaped):
        return _set_by_network(architecture, raw, context, columns)
    family = family_of(architecture.inner, raw, context, columns)
    axes = np.eye(architecture.element_shape(raw)[0])

    def reflected(family: Family) -> Family:
        signs = np.array(architecture.monotone)
        least, greatest = family.slope_range(axes)
        excess = (greatest * (signs < 0) - least * (signs > 0)).maximum(0)
        return family.add_slope(2 * signs * excess)

    if architecture.monotone is not None:
        family = family.in_each_base(reflected)
    if architecture.lipschitz is None:
        return family
    factor = architecture.lipschitz / family.quick_bound(axes).maximum(architecture.lipschitz)
    return family.precompose(lambda rows: rows * factor)


def _set_by_network(architecture: Contextual, raw: Any, context: Node, columns: Any) -> Family:
    core = run_in_float64(architecture.terms, raw, columns)
    mixing = run_in_float64(architecture.mixing, raw)
    heads = raw["heads"]
    dim = raw["turn"].shape[1]

    hidden = clipped = context.maximum(-FARTHEST).minimum(FARTHEST)
    for layer in raw["layers"]:
        hidden = hidden @ layer[:-1] + layer[-1]
        hidden /= 1 + (0 - hidden).minimum(_LARGEST_EXPONENT).apply("Exp")
    hidden = GraphOps().concatenate([clipped, hidden]) / architecture.width**0.5
    matrix = hidden @ (np.vstack([heads["matrix"], heads["features"]]).T / dim**0.5)

    def lifted(rows: Node) -> Node:
        moves = rows @ matrix.reshape(-1, dim).transpose() @ mixing.T
        return rows @ np.eye(dim, len(mixing)) + moves

    def part(kind: type | None, slopes: Any, intercepts: Any) -> Part:
        own, shifts = np.split(slopes.T, [len(mixing)])
        return Part(kind, lambda rows: lifted(rows) @ own, hidden @ shifts + intercepts)

    def factors(name: str) -> list[Any]:
        blocks = np.split(heads[name], np.cumsum(architecture.sizes(core)[name])[:-1])
        return [_bounded_exp(hidden @ block.T) if len(block) else 1.0 for block in blocks]

    def parts_of(core: Any, gains: Any, widths: Any) -> list[Part]:
        parts = [part(None, core.slope[None], core.intercept)]
        for term, gain, width in zip(core.terms, gains, widths, strict=False):
            if isinstance(term, Power):
                ones = itertools.repeat(1.0)
                base = Family(parts_of(term.base, ones, ones), zero)
                numbers = {"temperatures": term.temperature, "exponent": term.exponent}
                parts.append(Part(Power, lifted, base=base, **numbers))
                continue
            made = part(type(term), *term.planes())
            if isinstance(term, SmoothTerms):
                factor = 1 / gain if isinstance(term, LogSumExp) else width
                made = made._replace(
                    weights=gain * term.weights, temperatures=factor * term.temperatures
                )
            parts.append(made)
        return parts

    zero = 0 * clipped.take(np.array([0]))
    parts = parts_of(core, factors("gains"), factors("widths"))
    if architecture.strong_convexity:
        parts.append(Part(Quadratic, lambda rows: rows * architecture.strong_convexity**0.5))
    return Family(parts, zero).add_slope(hidden @ (heads["slope"].T / dim**0.5))


def _bounded_exp(logs: Node) -> Node:
    return logs.maximum(-LARGEST_LOG).minimum(LARGEST_LOG).apply("Exp")


def _within(limits: Limits, family: Family, dim: int) -> Family:
    """Do what `Limits.around` does, by stretching."""
    least_norm = np.zeros(dim)
    if limits.homogeneous:
        cold = (p._replace(intercepts=0.0, temperatures=0 * p.weights) for p in family.parts)
        family = family._replace(parts=list(cold))
    if limits.box is not None:
        family = family.in_each_base(functools.partial(_boxed, limits.box))
        least_norm = np.asarray(limits.box.least_norm)
    if limits.metric is None:
        return family
    metric = np.dot(np.eye(dim), limits.metric)
    length = np.linalg.norm(least_norm @ metric)
    factor = (1 - length) / (family.quick_bound(metric.T).maximum(1) - length)
    return family.precompose(lambda rows: rows * factor).add_slope((1 - factor) * least_norm)


def _boxed(box: Box, family: Family) -> Family:
    """Do what `Box.around` does."""
    least, greatest = family.slope_range(np.asarray(box.to_entries).T)
    spread = (greatest - least).maximum(TINY)
    stretches = spread.minimum(box.high - box.low) / spread
    shifts = (box.high - stretches * greatest).minimum(0).maximum(box.low - stretches * least)

    def stretched(rows: Node) -> Node:
        return rows - ((rows @ box.from_entries.T) * (1 - stretches)) @ box.to_entries.T

    return family.precompose(stretched).add_slope(shifts @ box.from_entries)
