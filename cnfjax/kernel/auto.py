"""The choice of an implementation, from the shapes and then, where it may pay, from the data."""

from functools import partial

import jax
from jax import Array, lax

from cnfjax.batches import count_rows
from cnfjax.kernel import dense, pruned, sharded
from cnfjax.kernel.blocks import Winner

# A score costs up to three times as much in the pruned scan as in the dense one.
_MAX_SHARE_SCANNED = 0.3


def search(x: Array, slopes: Array, intercepts: Array, locate: bool) -> Winner:
    rows = count_rows(x)
    planes, dim = slopes.shape
    can_plan = jax.default_backend() == "cpu" and not jax.export.is_symbolic_dim(x.shape[0])
    if not (can_plan and worth_planning(rows, planes, dim, x.itemsize, locate)):
        return dense.search(x, slopes, intercepts, locate)
    return sharded.search_own_rows(partial(_try_pruning, locate=locate), x, slopes, intercepts)


def _try_pruning(x: Array, slopes: Array, intercepts: Array, locate: bool) -> Winner:
    plan = pruned.make_plan(x, slopes, intercepts)
    return lax.cond(
        plan.share_scanned() < _MAX_SHARE_SCANNED,
        lambda: pruned.scan_candidates(x, slopes, intercepts, locate, plan),
        lambda: dense.search(x, slopes, intercepts, locate),
    )


def worth_planning(rows: int, planes: int, dim: int, itemsize: int, locate: bool = False) -> bool:
    """Whether pruning can repay its compile time within two calls, and costs little if it fails.

    The estimates are nanoseconds on two AVX2 cores; only their ratios matter.
    """
    tile_size, leaf_size, tile_levels, leaf_levels = pruned.layout(rows, planes, dim)
    rank = min(dim, pruned.MAX_RANK)
    scanning = rows * planes * 0.015 * (dim + 1) * itemsize / 4 * (1 + locate)
    compiling = (1 + 0.9 * rank) * 1e9
    ordering = 70 * (rows * tile_levels + planes * leaf_levels)
    mapping = (rows + planes) * (10 * dim + 0.06 * dim**2)
    bounding = rows * planes / (tile_size * leaf_size) * 0.5 * rank
    return 1.5 * scanning >= compiling and mapping + ordering + bounding <= 0.12 * scanning
