"""The smooth family, with a small network of the context that moves its terms."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cnfjax.models.affine_map import AffineMap
from cnfjax.models.architectures.base import Architecture, Normal
from cnfjax.models.base import NEEDS_CONTEXT
from cnfjax.models.constraints import replace
from cnfjax.models.core import Core
from cnfjax.models.cores.lifted import Lifted
from cnfjax.models.cores.logsumexp import LogSumExp
from cnfjax.models.cores.quadratic import Quadratic
from cnfjax.models.cores.smooth import SmoothTerms
from cnfjax.models.cores.sum import Sum
from cnfjax.numerics import contract

if TYPE_CHECKING:
    from cnfjax.models.architectures.smooth import Smooth

# Beyond so many standard deviations a context changes nothing more, so nothing overflows.
_FARTHEST = 100.0


@dataclass(frozen=True)
class Contextual(Architecture):
    """Files hold its fields and its raw arrays, so what `build_at` makes of those must not change.

    The context sets a map `x -> x + U M x`, the affine term, and each term's intercepts, weight and
    temperature. At the start it changes nothing.

    Attributes:
        context: Its length.
        width: That of the network's two hidden layers.
        rank: The most rows of `M`.
        features: How many more linear functions of `x` it sets, each with a slope in every plane.
        strong_convexity: Add `mu |x|^2 / 2`, which the context cannot flatten.
    """

    inner: "Smooth"
    context: int
    width: int = 32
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
        columns, rank = dim if columns is None else columns, min(dim, self.rank)
        terms = self.inner.init(normal, dim + self.features, columns)
        axes = np.zeros((columns, dim + self.features), jax.tree.leaves(terms)[0].dtype)
        sizes = _sizes(jax.eval_shape(self.inner.build, terms, axes))
        sizes |= {"matrix": [rank * dim], "features": [self.features * dim], "linear": [dim + 1]}
        return {
            "terms": terms,
            "turn": np.eye(rank, dim),
            "layers": tuple(
                normal((inputs + 1, self.width)) / (inputs + 1) ** 0.5
                for inputs in (self.context, self.width)
            ),
            "heads": {
                name: np.zeros((self.context + self.width, sum(counts)))
                for name, counts in sizes.items()
            },
        }

    def build(self, raw: Any, columns: Array | None = None) -> Core:
        raise ValueError(NEEDS_CONTEXT)

    def build_at(self, raw: Any, context: Array, columns: Array | None = None) -> Core:
        turn, heads = raw["turn"], self._heads(raw, context)
        dim = turn.shape[1]
        columns = jnp.eye(dim, dtype=turn.dtype) if columns is None else columns
        core = self.inner.build(raw["terms"], jnp.pad(columns, ((0, 0), (0, self.features))))
        change = AffineMap(lambda p: jnp.hstack([p, contract("nd,rd->nr", p[:, :dim], turn)]))
        core = core.precompose(change)

        parts = [lax.split(heads[name], sizes) for name, sizes in _sizes(core).items()]
        core = replace(core, terms=tuple(map(_moved, core.terms, *parts)))
        matrix = jnp.concatenate([heads["features"], heads["matrix"]]).reshape(-1, dim)
        terms: list[Core] = [Lifted(core, matrix / dim**0.5)]
        if mu := self.strong_convexity:
            root = mu**0.5 * (1 + float(jnp.finfo(turn.dtype).eps))
            terms.append(Quadratic(root * jnp.eye(dim, dtype=turn.dtype), jnp.zeros_like(turn[0])))
        return Sum(heads["linear"][:-1] / dim**0.5, heads["linear"][-1], tuple(terms))

    def _heads(self, raw: Any, context: Array) -> dict[str, Array]:
        hidden = context = context.clip(-_FARTHEST, _FARTHEST)
        for layer in raw["layers"]:
            hidden = jax.nn.silu(contract("i,io->o", hidden, layer[:-1]) + layer[-1])
        inputs = jnp.concatenate([context, hidden]) / self.width**0.5
        return {name: contract("i,io->o", inputs, head) for name, head in raw["heads"].items()}


def _sizes(core: Any) -> dict[str, list[int]]:
    """How many numbers the context sets in each of a sum's terms."""
    counts = [len(term.weights) if isinstance(term, SmoothTerms) else 0 for term in core.terms]
    return {
        "shifts": [term.intercepts.size for term in core.terms],
        "gains": counts,
        "widths": [min(count, 1) for count in counts],
    }


def _moved(term: Any, shifts: Array, log_gains: Array, log_width: Array) -> Core:
    term = replace(term, intercepts=term.intercepts + shifts.reshape(term.intercepts.shape))
    if not isinstance(term, SmoothTerms):
        return term
    gains, width = (jnp.exp(logs.clip(-10, 10)) for logs in (log_gains, log_width))
    # CVXPY can compile a log-sum-exp once only if its weight times its temperature is constant.
    widths = 1 / gains if isinstance(term, LogSumExp) else width
    return replace(term, weights=gains * term.weights, temperatures=widths * term.temperatures)
