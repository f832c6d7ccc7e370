"""The epigraph of each kind of stage, as the cones that Clarabel takes.

A stage has the values `v` at the heights `h`. Each function here states `v + dv >= phi(h + dh)` as
constraints on the changes `dh` and `dv`, and on extra variables of its own.
"""

import functools
from typing import Any, NamedTuple

import clarabel
import numpy as np
from scipy import sparse

from cnfjax.arrays import Floats
from cnfjax.interop.hull_stage import HullStage
from cnfjax.interop.stages import Maxima, Norms, Powers, Squares, Stage, TailMeans

# Below this temperature, in the solver's units, a log-sum-exp is a maximum to within its tolerance.
_COLD = 1e-9


class Cones(NamedTuple):
    """`by_heights @ dh + by_values @ dv + by_extras @ extras + constants` lies in the cones."""

    by_heights: Any
    by_values: Any
    by_extras: Any
    constants: Floats
    cones: list[Any]


@functools.singledispatch
def epigraph(stage: Stage, h: Floats, v: Floats, temperatures: Floats) -> Cones:
    """Return the cones around heights shaped (runs, planes), where `-inf` leaves a plane out."""
    raise NotImplementedError(f"{type(stage).__name__} has no cone form.")


@epigraph.register
def _maxima(stage: Maxima, h: Floats, v: Floats, temperatures: Floats) -> Cones:
    """`h <= v` if cold. Otherwise `exp((h - v) / t) <= e`, where the mean of `e` is at most 1."""
    is_warm = temperatures > _COLD
    cold = np.flatnonzero((h > -np.inf) & ~is_warm[:, None])
    warm = np.flatnonzero((h > -np.inf) & is_warm[:, None])
    each = sparse.eye_array(h.size, format="csr")
    owners = _owners(h)
    slacks = (v[:, None] - h).ravel()
    coolness = 1 / temperatures[warm // h.shape[1]]
    exponents = sparse.kron(sparse.diags_array(coolness), [[1], [0], [0]])
    bounds = sparse.kron(sparse.eye_array(len(warm)), [[0], [0], [1]])
    sums = owners[warm].T.tocsr()[is_warm]
    return _stacked(
        [-each[cold], owners[cold], None, slacks[cold]],
        [None, None, -sums, np.full(is_warm.sum(), h.shape[1])],
        [
            exponents @ each[warm],
            -exponents @ owners[warm],
            bounds,
            np.tile([0, 1, 0], len(warm)) - exponents @ slacks[warm],
        ],
        cones=[clarabel.NonnegativeConeT(len(cold) + is_warm.sum())]
        + [clarabel.ExponentialConeT()] * len(warm),
    )


@epigraph.register
def _norms(stage: Norms, h: Floats, v: Floats, temperatures: Floats) -> Cones:
    """`|(t, h)| <= v + t`."""
    runs, planes = h.shape
    each = sparse.eye_array(runs)
    return Cones(
        sparse.kron(each, np.eye(planes + 2, planes, -2)),
        sparse.kron(each, np.eye(planes + 2, 1)),
        sparse.csr_array((runs * (planes + 2), 0)),
        np.column_stack([v + temperatures, temperatures, h]).ravel(),
        [clarabel.SecondOrderConeT(planes + 2)] * runs,
    )


@epigraph.register
def _squares(stage: Squares, h: Floats, v: Floats, temperatures: Floats) -> Cones:
    """`|dh|^2 <= 2 w` for `w = dv - h . dh`, which is `|(w - 1/2, dh)| <= w + 1/2`."""
    return _stacked(
        [-np.vstack([h, h]), np.ones((2, 1)), np.empty((2, 0)), [0.5, -0.5]],
        [sparse.eye_array(h.size), None, None, np.zeros(h.size)],
        cones=[clarabel.SecondOrderConeT(h.size + 2)],
    )


@epigraph.register
def _powers(stage: Powers, h: Floats, v: Floats, temperatures: Floats) -> Cones:
    """`h <= v^(1/p) t^(1 - 1/p)`."""
    each = sparse.eye_array(len(h))
    return Cones(
        sparse.kron(each, np.eye(3, 1, -2)),
        sparse.kron(each, np.eye(3, 1)),
        sparse.csr_array((3 * len(h), 0)),
        np.column_stack([v, temperatures, h]).ravel(),
        [clarabel.PowerConeT(1 / stage.exponent)] * len(h),
    )


@epigraph.register
def _tail_means(stage: TailMeans, h: Floats, v: Floats, temperatures: Floats) -> Cones:
    """`a + sum(e) / count <= v`, for a threshold `a` and excesses `e >= max(h - a, 0)`."""
    each = sparse.eye_array(h.size)
    runs = sparse.eye_array(len(h))
    owners = _owners(h)
    means = sparse.hstack([runs, sparse.diags_array(1 / stage.counts) @ owners.T])
    # The thresholds are measured from `v`.
    return _stacked(
        [None, runs, -means, np.zeros(len(h))],
        [-each, None, sparse.hstack([owners, each]), (v[:, None] - h).ravel()],
        [None, None, sparse.hstack([0 * owners, each]), np.zeros(h.size)],
        cones=[clarabel.NonnegativeConeT(len(h) + 2 * h.size)],
    )


@epigraph.register
def _hull(stage: HullStage, h: Floats, v: Floats, temperatures: Floats) -> Cones:
    """`(w, m) . values + rate |h - w . points - m . rays| <= v`; `w, m >= 0`, `sum(w) = t`."""
    hull = stage.hull
    generators = np.vstack([hull.points, hull.rays])
    count = len(generators)
    # The extra variables are `w`, `m` and the distance.
    masses = np.append(np.ones(len(hull.points)), np.zeros(len(hull.rays) + 1))
    costs = np.append(hull.values, stage.rate)
    return _stacked(
        [None, None, masses[None], -temperatures],
        [None, np.ones((1, 1)), -costs[None], v],
        [None, None, sparse.eye_array(count + 1), np.zeros(count + 1)],
        [sparse.eye_array(h.size), None, -np.pad(generators.T, ((0, 0), (0, 1))), h[0]],
        cones=[
            clarabel.ZeroConeT(1),
            clarabel.NonnegativeConeT(count + 1),
            clarabel.SecondOrderConeT(h.size + 1),
        ],
    )


def _owners(h: Floats) -> Any:
    """Return the matrix that gives each height the entry of its run."""
    return sparse.kron(sparse.eye_array(len(h)), np.ones((h.shape[1], 1)), "csr")


def _stacked(*rows: list[Any], cones: list[Any]) -> Cones:
    """Join rows of three blocks and their constants. `None` stands for zeros."""
    matrix = sparse.block_array([row[:3] for row in rows], format="csc")
    widths = [next(row[i].shape[1] for row in rows if row[i] is not None) for i in range(2)]
    first, second = np.cumsum(widths)
    constants = np.concatenate([row[3] for row in rows])
    return Cones(matrix[:, :first], matrix[:, first:second], matrix[:, second:], constants, cones)
