"""What can be trained: a way to turn a tree of free parameters into a convex core."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cnfjax.arrays import Floats
from cnfjax.models import Core, Params
from cnfjax.models.cores.sum import LogSumExp, SmoothNorm, SmoothTerms, Sum
from cnfjax.numerics import contract

_TEMPERATURE = 0.5
_KNOTS = 4
_MAX_LATENT = 64
# A shared matrix can find the few directions that matter among many. Among few, it only adds noise.
_MIN_LENS_DIM = 12
MAX_COLUMNS = 128


class Start(NamedTuple):
    """An array's first value, where its ridge pulls it, and whether that ridge tunes itself."""

    value: Floats
    anchor: Floats
    tuned: bool


def _free(value: Any) -> Start:
    return Start(np.asarray(value), np.asarray(value), False)


def _held(value: Floats, at_zero: bool = False) -> Start:
    return Start(value, 0 * value if at_zero else value, True)


class Design(Protocol):
    def core(self, tree: Any, columns: Array) -> Core:
        """`columns` holds the slope of each of the user's scaled columns."""


@dataclass(frozen=True)
class Given:
    """Raw parameters, as they are."""

    def core(self, tree: Params, columns: Array) -> Core:
        return tree._core()

    @staticmethod
    def start(params: Params) -> Any:
        return jax.tree.map(lambda leaf: _held(np.asarray(leaf, np.float64)), params)


@dataclass(frozen=True)
class Smooth:
    """An affine function plus smooth terms, which see the input through one learned matrix.

    Attributes:
        pools: For each array of pools, their number and their planes.
        norms: Likewise for norms. A norm of one plane is a smooth hinge.
        bowl: Add a norm of full rank that starts round.
        hinges: Add hinges along each of the user's columns, which make any separable function.
        extremes: Add pools over the user's columns and their negatives, for worst cases among them.
    """

    pools: tuple[tuple[int, int], ...] = ()
    norms: tuple[tuple[int, int], ...] = ()
    bowl: bool = False
    hinges: bool = False
    extremes: bool = False

    def start(self, rng: np.random.Generator, dim: int, columns: int, sparse: bool) -> Any:
        """If `sparse`, slopes are pulled to zero, which removes terms, and not to their start."""
        latent = min(dim, _MAX_LATENT)

        def terms(planes: Start, total: float) -> dict[str, Start]:
            count = len(planes.value)
            weights, temperatures = np.full(count, np.log(total / count)), np.zeros(count)
            return {
                "planes": planes,
                "weights": _free(weights),
                "temperatures": _free(temperatures),
            }

        def planes(count: int, size: int, slope: float, intercept: float) -> Start:
            scales = np.append(np.full(latent, slope / latent**0.5), intercept)
            return _held(scales * rng.normal(size=(count, size, latent + 1)), sparse)

        tree: dict[str, Any] = {
            "affine": _free(np.zeros(dim + 1)),
            "lens": _held(np.eye(latent, dim), sparse) if dim >= _MIN_LENS_DIM else None,
            "pools": [terms(planes(count, size, 1, 0.5), 0.3) for count, size in self.pools],
            "norms": [
                terms(planes(count, size, min(2 / size**0.5, 1), 1 / size), 0.3)
                for count, size in self.norms
            ],
        }
        if self.bowl:
            rank = min(dim, MAX_COLUMNS)
            tree["bowl"] = terms(_held(2 / rank**0.5 * np.eye(rank, dim + 1)[None]), 0.5)
        if self.hinges and columns:
            knots = np.linspace(-1.5, 1.5, _KNOTS)[:, None] + 0.2 * rng.normal(
                size=(_KNOTS, columns)
            )
            tree["hinges"] = {
                "knots": _held(knots),
                "shares": _held(0 * knots),
                "temperatures": _held(np.zeros((1, columns))),
                "weight": _free(np.log(0.3 / knots.size)),
            }
        if self.extremes and columns:
            tree["extremes"] = {
                "scales": _held(np.zeros((2, 2 * columns))),
                "intercepts": _held(np.zeros((2, 2 * columns))),
                "temperatures": _free(np.array([-1.0, 0.5])),
                "weights": _free(np.log([0.2, 0.2])),
            }
        return tree

    def core(self, tree: Any, columns: Array) -> Core:
        def terms(
            kind: type[SmoothTerms], raw: dict[str, Array], lens: Array | None
        ) -> SmoothTerms:
            slopes, intercepts = raw["planes"][..., :-1], raw["planes"][..., -1]
            slopes = slopes if lens is None else contract("gkr,rd->gkd", slopes, lens)
            temperatures = _TEMPERATURE * jnp.exp(raw["temperatures"])
            return kind(slopes, intercepts, temperatures, jnp.exp(raw["weights"]))

        parts = [terms(LogSumExp, raw, tree["lens"]) for raw in tree["pools"]]
        parts += [terms(SmoothNorm, raw, tree["lens"]) for raw in tree["norms"]]
        if "bowl" in tree:
            parts.append(terms(SmoothNorm, tree["bowl"], None))
        if "hinges" in tree:
            raw = tree["hinges"]
            temperatures = _TEMPERATURE * jnp.exp(raw["temperatures"]).repeat(_KNOTS, 0).ravel()
            slopes, weights = jnp.tile(columns, (_KNOTS, 1)), jnp.exp(raw["weight"] + raw["shares"])
            parts.append(
                SmoothNorm(
                    slopes[:, None], -raw["knots"].reshape(-1, 1), temperatures, weights.ravel()
                )
            )
        if "extremes" in tree:
            raw = tree["extremes"]
            slopes = jnp.exp(raw["scales"])[..., None] * jnp.vstack([columns, -columns])[None]
            temperatures = _TEMPERATURE * jnp.exp(raw["temperatures"])
            parts.append(
                LogSumExp(slopes, raw["intercepts"], temperatures, jnp.exp(raw["weights"]))
            )
        # Taking off each term's typical value lets its weight change without moving the mean.
        typical = sum(_typical_value(part) * part.weights.sum() for part in parts)
        return Sum(tree["affine"][:-1], tree["affine"][-1] - typical, tuple(parts))


def _typical_value(terms: SmoothTerms) -> float:
    return 0.5 if isinstance(terms, LogSumExp) else 0.8 if terms.slopes.shape[1] == 1 else 1.5
