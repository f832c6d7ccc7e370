"""The smooth family: an affine function plus log-sum-exps and smooth norms of planes."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from cnfjax.models.architectures.base import Architecture, Normal
from cnfjax.models.cores.logsumexp import LogSumExp
from cnfjax.models.cores.smooth import SmoothTerms
from cnfjax.models.cores.smooth_norm import SmoothNorm
from cnfjax.models.cores.sum import Sum
from cnfjax.numerics import contract

MAX_COLUMNS = 128
_KNOTS = 4
_MAX_RANK = 64
# A shared matrix can find the few directions that matter among many. Among few, it only adds noise.
_MIN_PROJECTED_DIM = 12


@dataclass(frozen=True)
class Smooth(Architecture):
    """Files hold its fields and its raw arrays, so what `build` makes of those must not change.

    Attributes:
        logsumexps: For each array of such terms, their number and the planes in each.
        norms: Likewise. A norm of one plane is a smooth hinge.
        full_norm: Add a norm of full rank, which starts round.
        column_hinges: Add hinges along each column, which make any separable function.
        column_maxima: Add log-sum-exps of the columns and their negatives, for worst cases.
    """

    logsumexps: tuple[tuple[int, int], ...] = ()
    norms: tuple[tuple[int, int], ...] = ()
    full_norm: bool = False
    column_hinges: bool = False
    column_maxima: bool = False

    def element_shape(self, raw: Any) -> tuple[int, ...]:
        return (raw["affine"].shape[-1] - 1,)

    def init(self, normal: Normal, dim: int, columns: int | None = None) -> dict[str, Any]:
        """The last entry of a plane is its intercept. `columns` is the length of `build`'s."""
        rank, columns = min(dim, _MAX_RANK), dim if columns is None else columns

        def terms(planes: Any, total_weight: float) -> dict[str, Any]:
            zeros = np.zeros(len(planes))
            log_weights = zeros + np.log(total_weight / len(planes))
            return {"planes": planes, "log_weights": log_weights, "log_temperatures": zeros}

        def planes(count: int, size: int, slope: float, intercept: float) -> Any:
            scales = np.append(np.full(rank, slope / rank**0.5), intercept)
            return scales[None, None] * normal((count, size, rank + 1))

        raw: dict[str, Any] = {
            "affine": np.zeros(dim + 1),
            "logsumexps": tuple(terms(planes(n, size, 1, 0.5), 0.3) for n, size in self.logsumexps),
            "norms": tuple(
                terms(planes(n, size, min(2 / size**0.5, 1), 1 / size), 0.3)
                for n, size in self.norms
            ),
        }
        if dim >= _MIN_PROJECTED_DIM:
            raw["projection"] = np.eye(rank, dim)
        if self.full_norm:
            size = min(dim, MAX_COLUMNS)
            raw["full_norm"] = terms(2 / size**0.5 * np.eye(size, dim + 1)[None], 0.5)
        if self.column_hinges and 0 < columns <= MAX_COLUMNS:
            raw["column_hinges"] = {
                "knots": np.linspace(-1.5, 1.5, _KNOTS)[:, None] + 0.2 * normal((_KNOTS, columns)),
                "log_shares": np.zeros((_KNOTS, columns)),
                "log_widths": np.zeros(columns),
                "log_weights": np.log([0.3 / _KNOTS / columns]),
            }
        if self.column_maxima and 0 < columns <= MAX_COLUMNS:
            raw["column_maxima"] = {
                "log_scales": np.zeros((2, 2 * columns)),
                "intercepts": np.zeros((2, 2 * columns)),
                "log_temperatures": np.array([-1.0, 0.5]),
                "log_weights": np.log([0.2, 0.2]),
            }
        return raw

    def build(self, raw: Any, columns: Array | None = None) -> Sum:
        slope, intercept = raw["affine"][:-1], raw["affine"][-1]
        columns = jnp.eye(len(slope), dtype=slope.dtype) if columns is None else columns

        def terms(kind: type[SmoothTerms], part: Any, projection: Array | None) -> SmoothTerms:
            slopes, intercepts = part["planes"][..., :-1], part["planes"][..., -1]
            slopes = slopes if projection is None else contract("gkr,rd->gkd", slopes, projection)
            temperatures = _temperatures(part["log_temperatures"])
            return kind(slopes, intercepts, temperatures, _positive(part["log_weights"]))

        parts = [terms(LogSumExp, part, raw.get("projection")) for part in raw["logsumexps"]]
        parts += [terms(SmoothNorm, part, raw.get("projection")) for part in raw["norms"]]
        if part := raw.get("full_norm"):
            parts.append(terms(SmoothNorm, part, None))
        if part := raw.get("column_hinges"):
            planes = jnp.tile(columns, (_KNOTS, 1))[:, None], -part["knots"].reshape(-1, 1)
            temperatures = jnp.tile(_temperatures(part["log_widths"]), _KNOTS)
            weights = _positive(part["log_weights"] + part["log_shares"].ravel())
            parts.append(SmoothNorm(*planes, temperatures, weights))
        if part := raw.get("column_maxima"):
            slopes = (
                _positive(part["log_scales"])[..., None] * jnp.vstack([columns, -columns])[None]
            )
            temperatures, weights = _temperatures(part["log_temperatures"]), part["log_weights"]
            parts.append(LogSumExp(slopes, part["intercepts"], temperatures, _positive(weights)))
        # Taking off each term's typical value lets its weight change without moving the mean.
        typical = sum(_typical_value(part) * part.weights.sum() for part in parts)
        return Sum(slope, intercept - typical, tuple(parts))


def _positive(logs: Array) -> Array:
    return jnp.exp(jnp.minimum(logs, 10))


def _temperatures(logs: Array) -> Array:
    # A log-sum-exp is rounded at the size of its temperature.
    return 0.5 * jnp.exp(jnp.minimum(logs, 4))


def _typical_value(terms: SmoothTerms) -> float:
    return 0.5 if isinstance(terms, LogSumExp) else 0.8 if terms.slopes.shape[1] == 1 else 1.5
