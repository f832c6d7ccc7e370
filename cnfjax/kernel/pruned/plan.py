"""Exact branch and bound: rows in tiles, planes in leaves, and only some pairs of them scored.

1. Rows and slopes go to at most six coordinates in which both have one covariance. What that map
   and its rounding lose becomes a margin (`frame.py`).
2. k-d splits group the rows into tiles and the planes into leaves (`ordering.py`).
3. A leaf gets a box of slopes and a concave quadratic ceiling on its intercepts (`leaves.py`). A
   tile gets a box and an incumbent, a plane that is good at its centre.
4. A leaf is skipped only if its ceiling is below the incumbent, by more than the margin, over the
   tile's whole box. From three dimensions on it is also skipped if, at each row of the tile, it is
   below the incumbent's leaf (`bounds.py`).
5. The rest is scored from the caller's numbers (`scan.py`).
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from cnfjax.kernel.blocks import Winner
from cnfjax.kernel.pruned import ordering
from cnfjax.kernel.pruned.bounds import candidate_leaves
from cnfjax.kernel.pruned.frame import MAX_RANK, balanced_frame
from cnfjax.kernel.pruned.scan import Plan, scan_candidates
from cnfjax.kernel.sharded import search_own_rows


class Layout(NamedTuple):
    tile_size: int
    leaf_size: int
    tile_levels: int  # of k-d splits
    leaf_levels: int


# By rank. Smaller, rounder cells prune more, but cost more to make and to compare.
_LAYOUTS = {
    1: Layout(256, 256, 1, 1),
    2: Layout(64, 256, 2, 2),
    3: Layout(64, 128, 3, 3),
    4: Layout(64, 128, 4, 4),
    5: Layout(32, 128, 10, 5),
    6: Layout(64, 128, 6, 6),
}
_MAX_PAIRS = 2**28  # of tiles and leaves: 32 MiB of candidate bits


def search(x: Array, slopes: Array, intercepts: Array, locate: bool) -> Winner:
    if jax.export.is_symbolic_dim(x.shape[0]):
        raise ValueError("implementation='pruned' needs a fixed number of rows. Use 'auto'.")

    def plan_and_scan(x: Array, slopes: Array, intercepts: Array) -> Winner:
        return scan_candidates(x, slopes, intercepts, locate, make_plan(x, slopes, intercepts))

    return search_own_rows(plan_and_scan, x, slopes, intercepts)


def make_plan(x: Array, slopes: Array, intercepts: Array) -> Plan:
    # A row that is not finite has no winner, and must not spoil the boxes of the others.
    frame = balanced_frame(jnp.where(jnp.isfinite(x), x, 0), slopes, intercepts)
    tile_size, leaf_size, tile_levels, leaf_levels = layout(len(x), *slopes.shape)
    tiles = ordering.cells(frame.rows, frame.rank, tile_size, tile_levels)
    leaves = ordering.cells(frame.planes, frame.rank, leaf_size, leaf_levels)
    return Plan(tiles, leaves, candidate_leaves(frame, tiles, leaves))


def layout(rows: int, planes: int, dim: int) -> Layout:
    tile_size, leaf_size, *levels = _LAYOUTS[min(dim, MAX_RANK)]
    excess = rows * planes / (tile_size * leaf_size * _MAX_PAIRS)
    doublings = max(0, math.ceil(math.log2(excess)))
    return Layout(tile_size << doublings // 2, leaf_size << (doublings + 1) // 2, *levels)
