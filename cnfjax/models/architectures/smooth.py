"""The smooth family: an affine function plus log-sum-exps and smooth norms of planes."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cnfjax.models.affine_map import AffineMap
from cnfjax.models.architectures.base import Architecture, Normal
from cnfjax.models.base import Core
from cnfjax.models.cores.logsumexp import LogSumExp
from cnfjax.models.cores.power import Power
from cnfjax.models.cores.quadratic import Quadratic
from cnfjax.models.cores.smooth import SmoothTerms
from cnfjax.models.cores.smooth_norm import SmoothNorm
from cnfjax.models.cores.sum import Sum
from cnfjax.numerics import contract

MAX_COLUMNS = 128
_MAX_RANK = 64
_MOST_EXCESS = 7


class _Start(NamedTuple):
    """How an array of terms starts: the sizes of its planes, its total weight, its smoothness."""

    slope: float
    intercept: float
    weight: float
    log_temperature: float = 0.0


_PLAIN = {
    "logsumexp": _Start(1, 0.5, 0.3),
    "logsumexps": _Start(1, 0.5, 0.3),
    "hinges": _Start(1, 1, 0.3),
    "norms": _Start(1, 0.25, 0.3),
    "full_norm": _Start(2, 0, 0.5),
    "column_hinges": _Start(1, 0.2, 0.3),
}
# For a few thousand steps of plain Adam, terms start smoother, with kinks farther out, and a step
# on a leaf of these names goes so many times as far.
_ACCELERATED = {
    "logsumexp": _Start(0.5, 1.1, 0.45, -0.3),
    "logsumexps": _Start(0.8, 0.8, 0.7),
    "hinges": _Start(1, 1.35, 0.2, 1),
    "norms": _Start(1.6, 0.25, 0.3, 1),
    "full_norm": _Start(2, 0, 0.6, -0.5),
    "column_hinges": _Start(1, 0.2, 0.15),
}
_RATES = {"log_weights": 10.0, "log_shares": 10, "log_temperatures": 2, "log_widths": 2}
_RATES |= {"slopes": 8, "intercepts": 2.5, "knots": 2.5}


@dataclass(frozen=True)
class Smooth(Architecture):
    """Files hold its fields and its raw arrays, so what `build` makes of those must not change.

    Attributes:
        logsumexps: For each array of such terms, their number and the planes in each.
        norms: The same pairs for norms. A norm of one plane is a smooth hinge.
        full_norm: Add a norm of full rank, which starts round.
        column_hinges: Add hinges along each column, which make any separable function.
        column_maxima: Add log-sum-exps of the columns and their negatives, for worst cases.
        strong_convexity: Unless `None`, add `(mu |x|^2 + |L x|^2) / 2` with a trainable `L`.
        power: Add a trainable power of a small network of this family.
        projected: The planes see the input through one shared matrix.
        accelerated: Start and scale the leaves for a short run with no ridge.
    """

    logsumexps: tuple[tuple[int, int], ...] = ()
    norms: tuple[tuple[int, int], ...] = ()
    full_norm: bool = False
    column_hinges: bool = False
    column_maxima: bool = False
    strong_convexity: float | None = None
    projected: bool = False
    accelerated: bool = False
    power: bool = False

    @classmethod
    def of(cls, core: Core) -> "tuple[Smooth, Any] | None":
        """Undoes `build`, for a sum of smooth terms on the host; `None` for any other core."""
        if not (isinstance(core, Sum) and all(isinstance(t, SmoothTerms) for t in core.terms)):
            return None

        def part(terms: Any) -> dict[str, Any]:
            # Terms beyond the limits of `build` are scaled into them.
            factors = np.maximum(terms.temperatures / 25, 1)
            planes = np.dstack([terms.slopes, terms.intercepts]) / factors[:, None, None]
            return {
                "planes": planes,
                "log_weights": np.log(np.maximum(len(planes) * factors * terms.weights, 1e-20)),
                "log_temperatures": np.log(np.maximum(2 * terms.temperatures / factors, 1e-12)),
            }

        terms: list[Any] = list(core.terms)
        kinds = {"logsumexps": LogSumExp, "norms": SmoothNorm}
        raw: Any = {n: tuple(part(t) for t in terms if isinstance(t, k)) for n, k in kinds.items()}
        if any(part["log_weights"].max() > 10 for parts in raw.values() for part in parts):
            return None
        logsumexps, norms = (tuple(p["planes"].shape[:2] for p in raw[name]) for name in kinds)
        typical = sum(_typical_value(t) * np.exp(part(t)["log_weights"]).mean() for t in terms)
        raw["affine"] = np.append(core.slope, core.intercept + typical)
        return cls(logsumexps, norms), raw

    def element_shape(self, raw: Any) -> tuple[int, ...]:
        return (raw["affine"].shape[-1] - 1,)

    def init(self, normal: Normal, dim: int, columns: int | None = None) -> dict[str, Any]:
        """The last entry of a plane is its intercept. `columns` is the length of `build`'s."""
        rank = min(dim, _MAX_RANK) if self.projected else dim
        columns = dim if columns is None else columns
        starts = _ACCELERATED if self.accelerated else _PLAIN
        starts_round = self.accelerated and self.strong_convexity is not None
        share = 0.05 if starts_round else 1

        def terms(start: _Start, planes: Any) -> dict[str, Any]:
            return {
                "planes": planes,
                "log_weights": np.full(len(planes), np.log(share * start.weight)),
                "log_temperatures": np.full(len(planes), float(start.log_temperature)),
            }

        def random_terms(name: str, shape: tuple[int, int]) -> dict[str, Any]:
            start = starts[name]
            scales = np.append(np.full(rank, start.slope / rank**0.5), start.intercept)
            return terms(start, scales[None, None] * normal((*shape, rank + 1)))

        raw: dict[str, Any] = {
            "affine": np.zeros(dim + 1),
            "logsumexps": tuple(
                random_terms("logsumexps" if shape[0] > 1 else "logsumexp", shape)
                for shape in self.logsumexps
            ),
            "norms": tuple(
                random_terms("norms" if shape[1] > 1 else "hinges", shape) for shape in self.norms
            ),
        }
        if self.projected:
            raw["projection"] = np.eye(rank, dim)
        if self.full_norm:
            start = starts["full_norm"]
            size = min(dim, MAX_COLUMNS)
            raw["full_norm"] = terms(start, start.slope / size**0.5 * np.eye(size, dim + 1)[None])
        if self.column_hinges and 0 < columns <= MAX_COLUMNS:
            start = starts["column_hinges"]
            is_wide = self.accelerated and columns > 32  # they would be most of a step's work
            knots = (np.zeros(1) if is_wide else np.linspace(-1.5, 1.5, 4))[:, None]
            raw["column_hinges"] = {
                "knots": knots + start.intercept * normal((len(knots), columns)),
                "log_shares": np.zeros((len(knots), columns)),
                "log_widths": np.zeros(columns),
                "log_weights": np.log([share * start.weight]),
            }
        if self.column_maxima and 0 < columns <= MAX_COLUMNS:
            raw["column_maxima"] = {
                "log_scales": np.zeros((2, 2 * columns)),
                "intercepts": np.zeros((2, 2 * columns)),
                "log_temperatures": np.array([-1.0, 0.5]),
                "log_weights": np.log(np.full(2, share * 0.4)),
            }
        if self.strong_convexity is not None:
            curvature = max(1 - self.strong_convexity, 0.01) if starts_round else 0.2 / dim**0.5
            raw["quadratic"] = curvature**0.5 * np.eye(dim)
        if self.power:
            raw["power"] = _BASE.init(normal, dim) | {"log_excess": np.zeros(())}
            raw["power"]["log_weights"] = np.log([0.05 if starts_round else 0.3])
        return jax.tree.map_with_path(lambda path, leaf: leaf / self._rate(path, leaf), raw)

    def _rate(self, path: Any, leaf: Any) -> Any:
        name = path[-1].key
        if not self.accelerated:
            return 1
        if name != "planes":
            return _RATES.get(name, 1)
        # Adam moves each entry alike, so a long slope would move fastest, and fit noise.
        dim = leaf.shape[-1] - 1
        rates = np.append(np.full(dim, _RATES["slopes"] / max(dim, 3)), _RATES["intercepts"])
        return rates.astype(leaf.dtype)[None, None]

    def build(self, raw: Any, columns: Array | None = None) -> Sum:
        raw = jax.tree.map_with_path(lambda path, leaf: leaf * self._rate(path, leaf), raw)
        slope = raw["affine"][:-1]
        intercept = raw["affine"][-1]
        columns = jnp.eye(len(slope), dtype=slope.dtype) if columns is None else columns

        def terms(kind: type[SmoothTerms], part: Any, projection: Array | None) -> SmoothTerms:
            slopes = part["planes"][..., :-1]
            intercepts = part["planes"][..., -1]
            slopes = slopes if projection is None else contract("gkr,rd->gkd", slopes, projection)
            temperatures = _temperatures(part["log_temperatures"])
            return kind(slopes, intercepts, temperatures, _weights(part["log_weights"]))

        parts = [terms(LogSumExp, part, raw.get("projection")) for part in raw["logsumexps"]]
        parts += [terms(SmoothNorm, part, raw.get("projection")) for part in raw["norms"]]
        part = raw.get("full_norm")
        if part:
            parts.append(terms(SmoothNorm, part, None))
        part = raw.get("column_hinges")
        if part:
            count = len(part["knots"])
            planes = jnp.tile(columns, (count, 1))[:, None], -part["knots"].reshape(-1, 1)
            temperatures = jnp.tile(_temperatures(part["log_widths"]), count)
            weights = _weights(part["log_weights"] + part["log_shares"].ravel())
            parts.append(SmoothNorm(*planes, temperatures, weights))
        part = raw.get("column_maxima")
        if part:
            slopes = (
                _positive(part["log_scales"])[..., None] * jnp.vstack([columns, -columns])[None]
            )
            temperatures = _temperatures(part["log_temperatures"])
            weights = part["log_weights"]
            parts.append(LogSumExp(slopes, part["intercepts"], temperatures, _weights(weights)))
        # Taking off each term's typical value lets its weight change without moving the mean.
        typical = sum(_typical_value(part) * part.weights.sum() for part in parts)
        return Sum(slope, intercept - typical, (*parts, *self._quadratic(raw), *self._power(raw)))

    def _quadratic(self, raw: Any) -> tuple[Quadratic, ...]:
        mu = self.strong_convexity
        if mu is None:
            return ()
        factor = raw["quadratic"]
        if mu:
            factor = jnp.vstack([factor, Quadratic.of_curvature(mu, factor[0]).slopes])
        return (Quadratic(factor, jnp.zeros_like(factor[:, 0])),)

    def _power(self, raw: Any) -> tuple[Power, ...]:
        if not self.power:
            return ()
        part = raw["power"]
        weight = _weights(part["log_weights"])[0]
        base = _BASE.build(part).precompose(AffineMap(scale=weight))
        return (Power(base, weight, _MOST_EXCESS * jax.nn.sigmoid(part["log_excess"] - 1.5)),)


_BASE = Smooth(((1, 8),), ((4, 1),), full_norm=True)


def _positive(logs: Array) -> Array:
    return jnp.exp(jnp.minimum(logs, 10))


def _weights(logs: Array) -> Array:
    return _positive(logs) / len(logs)


def _temperatures(logs: Array) -> Array:
    # A log-sum-exp is rounded at the size of its temperature.
    return 0.5 * jnp.exp(jnp.minimum(logs, 4))


def _typical_value(terms: SmoothTerms) -> float:
    return 0.5 if isinstance(terms, LogSumExp) else 0.8 if terms.slopes.shape[1] == 1 else 1.5
