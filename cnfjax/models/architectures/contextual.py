"""The smooth family, with a small network of the context that moves its terms."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import block_diag

from cnfjax.models.affine_map import AffineMap
from cnfjax.models.architectures.base import Architecture, Normal
from cnfjax.models.architectures.smooth import Smooth
from cnfjax.models.base import NEEDS_CONTEXT, Core
from cnfjax.models.cores.logsumexp import LogSumExp
from cnfjax.models.cores.power import Power
from cnfjax.models.cores.quadratic import Quadratic
from cnfjax.models.cores.smooth import SmoothTerms
from cnfjax.models.cores.smooth_norm import SmoothNorm
from cnfjax.models.cores.sum import Sum
from cnfjax.models.ranges import replace
from cnfjax.models.values import Values, smooth_maxima, smooth_norms
from cnfjax.numerics import contract

# Beyond so many standard deviations a context changes nothing more, so nothing overflows.
FARTHEST = 100.0
# Nor does it scale a weight or a temperature by more than the exponential of this.
LARGEST_LOG = 10
_UNSCALED: Any = None, None


@dataclass(frozen=True)
class Contextual(Architecture):
    """Files hold its fields and its raw arrays, so what `build_at` makes of those must not change.

    The context sets a map `x -> x + U M x`, the affine term, and each term's intercepts, weight and
    temperature. At the start it changes nothing.

    Attributes:
        context: Its length.
        width: The units in each of the network's two hidden layers.
        tempered: Whether it sets temperatures, and so the weights of log-sum-exps.
        rank: The most rows of `M`.
        features: How many more linear functions of `x` it sets, each with a slope in every plane.
        strong_convexity: Add `mu |x|^2 / 2`, which the context cannot flatten.
    """

    inner: Smooth
    context: int
    width: int = 32
    tempered: bool = True
    rank: int = 12
    features: int = 0
    strong_convexity: float = 0.0

    @property
    def context_size(self) -> int:
        return self.context

    def element_shape(self, raw: Any) -> tuple[int, ...]:
        return raw["turn"].shape[-1:]

    def init(self, normal: Normal, dim: int, columns: int | None = None) -> dict[str, Any]:
        """The last row of a layer holds its biases."""
        columns = dim if columns is None else columns
        rank = min(dim, self.rank)
        terms = self.inner.init(normal, dim + self.features, columns)
        axes = np.zeros((columns, dim + self.features), jax.tree.leaves(terms)[0].dtype)
        sizes = self.sizes(jax.eval_shape(self.inner.build, terms, axes))
        sizes |= {"matrix": [rank * dim], "features": [self.features * dim], "slope": [dim]}
        return {
            "terms": terms,
            "turn": np.eye(rank, dim),
            "layers": tuple(
                normal((size + 1, self.width)) / (size + 1) ** 0.5
                for size in (self.context, self.width)
            ),
            "heads": {
                name: np.zeros((sum(counts), self.context + self.width))
                for name, counts in sizes.items()
            },
        }

    def build(self, raw: Any, columns: Array | None = None) -> Core:
        raise ValueError(NEEDS_CONTEXT)

    def build_at(self, raw: Any, context: Array, columns: Array | None = None) -> Core:
        core = self.terms(raw, columns)
        dim = raw["turn"].shape[1]
        hidden, slope, matrix, *factors = jax.tree.map(
            lambda array: array[..., 0], self._heads(raw, core, context[:, None])
        )
        core = replace(core, terms=tuple(map(_scaled, core.terms, *factors)))
        lift = jnp.eye(dim + self.features, dim, dtype=slope.dtype)
        lift += contract("nr,rd->nd", self.mixing(raw), matrix)
        change = AffineMap(
            lambda slopes: contract("pn,nd->pd", slopes[:, : len(lift)], lift),
            jnp.pad(hidden, (len(lift), 0)),
        )
        core = core.precompose(change).add_affine(slope)
        mu = self.strong_convexity
        if not mu:
            return core
        return Sum.of([core, Quadratic.of_curvature(mu, slope)])

    def evaluate_at(self, raw: Any, x: Array, contexts: Array, columns: Array | None) -> Array:
        """The rows share one product with the planes, which is several times as fast as `vmap`."""
        core = self.terms(raw, columns)
        x = x.T
        hidden, slopes, matrix, *factors = self._heads(raw, core, contexts.T)
        lifted = contract("nr,rb->nb", self.mixing(raw), (matrix * x[None]).sum(1))
        lifted += jnp.pad(x, ((0, self.features), (0, 0)))
        ops = _ScaledValues(factors=zip(*factors, strict=True))
        values = core.lower(ops, jnp.vstack([lifted, hidden]))[0]
        return values + ((slopes + self.strong_convexity / 2 * x) * x).sum(0)

    def terms(self, raw: Any, columns: Array | None) -> Sum:
        """Of `x + U M x`, the features, and the last hidden layer, which moves the intercepts."""
        turn = raw["turn"]
        columns = jnp.eye(turn.shape[1], dtype=turn.dtype) if columns is None else columns
        core = self.inner.build(raw["terms"], jnp.pad(columns, ((0, 0), (0, self.features))))
        own, *shifts = lax.split(raw["heads"]["shifts"], self.sizes(core)["shifts"])

        def extended(term: Any, shifts: Array) -> Core:
            if isinstance(term, Power):
                padding = AffineMap(lambda p: jnp.pad(p, ((0, 0), (0, shifts.shape[1]))))
                slope = jnp.pad(term.temperature * shifts[0], (len(core.slope), 0))
                return replace(term, base=term.base.precompose(padding).add_affine(slope))
            more = shifts.reshape(*term.intercepts.shape, -1)
            return replace(term, slopes=jnp.concatenate([term.slopes, more], -1))

        terms = tuple(map(extended, core.terms, shifts))
        return Sum(jnp.append(core.slope, own), core.intercept, terms)

    def mixing(self, raw: Any) -> Array:
        return block_diag(raw["turn"].T, jnp.eye(self.features, dtype=raw["turn"].dtype))

    def _heads(self, raw: Any, core: Sum, contexts: Array) -> list[Any]:
        """The last layer, the linear term, `M` over the features, and each term's two factors.

        Contexts lie along the last axis.
        """
        hidden = contexts = contexts.clip(-FARTHEST, FARTHEST)
        for layer in raw["layers"]:
            hidden = jax.nn.silu(contract("io,ib->ob", layer[:-1], hidden) + layer[-1][:, None])
        hidden = jnp.vstack([contexts, hidden]) / self.width**0.5
        heads = raw["heads"]
        dim = raw["turn"].shape[1]
        sizes = self.sizes(core)

        def factors(name: str) -> list[Array | None]:
            logs = (contract("oi,ib->ob", w, hidden) for w in lax.split(heads[name], sizes[name]))
            return [_bounded_exp(part) if len(part) else None for part in logs]

        weights = jnp.vstack([heads[name] for name in ("slope", "matrix", "features")]) / dim**0.5
        rows = contract("oi,ib->ob", weights, hidden).reshape(len(weights) // dim, dim, -1)
        return [hidden, rows[0], rows[1:], factors("gains"), factors("widths")]

    def sizes(self, core: Any) -> dict[str, list[int]]:
        """How many numbers the context sets in each of a sum's terms."""
        scaled = SmoothTerms if self.tempered else SmoothNorm
        return {
            "shifts": [1, *(1 if isinstance(t, Power) else t.intercepts.size for t in core.terms)],
            "gains": [len(term.weights) if isinstance(term, scaled) else 0 for term in core.terms],
            "widths": [int(self.tempered and isinstance(term, SmoothNorm)) for term in core.terms],
        }


@jax.custom_jvp
def _bounded_exp(logs: Array) -> Array:
    return jnp.exp(logs.clip(-LARGEST_LOG, LARGEST_LOG))


# The derivative of `clip` would take two more passes over the batch.
_bounded_exp.defjvps(
    lambda tangents, value, logs: jnp.where(abs(logs) < LARGEST_LOG, value, 0) * tangents
)


def _scaled(term: Any, gains: Array | None, width: Array | None) -> Core:
    if gains is None:
        return term
    # CVXPY can compile a log-sum-exp once only if its weight times its temperature is constant.
    widths = 1 / gains if isinstance(term, LogSumExp) else 1 if width is None else width
    return replace(term, weights=gains * term.weights, temperatures=widths * term.temperatures)


@dataclass(frozen=True)
class _ScaledValues(Values):
    """The values of `_scaled` terms, with factors for each row. Quadratics and powers come last."""

    factors: Any = None

    def logsumexp(self, h: Array, temperatures: Array, weights: Array) -> Array:
        gains = next(self.factors, _UNSCALED)[0]
        if gains is None:
            return super().logsumexp(h, temperatures, weights)
        terms = smooth_maxima(h, temperatures[:, None] / gains)
        return contract("g,gb->b", weights, gains * terms)[None]

    def smooth_norm(self, h: Array, temperatures: Array, weights: Array) -> Array:
        gains, width = next(self.factors, _UNSCALED)
        if gains is None:
            return super().smooth_norm(h, temperatures, weights)
        terms = smooth_norms(h, temperatures[:, None] * (1 if width is None else width))
        return contract("g,gb->b", weights, gains * terms)[None]
