"""The kernel on NumPy arrays, in their own precision.

A new number of rows or planes compiles nothing: small tables are searched in NumPy, and the others
are padded to one of a few sizes.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh

from cnfjax.arrays import Floats, Indices
from cnfjax.kernel.api import Implementation, argmax_affine
from cnfjax.precision import run_in_float64, unseen
from cnfjax.progress import Track, untracked

# Few enough for a progress bar to move, and enough for pruning to pay.
_ROWS_PER_CALL = 2**18
# Each call of a pruned search orders the planes again, so in few dimensions it takes more rows.
_FEW_DIMENSIONS = 4
# Up to this many scores, NumPy is done before the kernel has compiled.
_SMALL_TABLE = 2**27
# With so few planes, copying the rows to JAX and back costs as much as the kernel saves.
_FEW_PLANES = 128
# A block of this many scores stays in the cache.
SCORES_PER_BLOCK = 2**16


class HostKernel(NamedTuple):
    """The options of `max_affine`, and a progress bar for each stage of long work."""

    implementation: Implementation = "auto"
    track: Track = untracked
    mesh: Mesh | None = None

    def suits_numpy(self, rows: int, width: int) -> bool:
        """Whether NumPy should compute `width` numbers for each of so many rows."""
        is_small = rows * width <= _SMALL_TABLE or width <= _FEW_PLANES
        return is_small and self.implementation == "auto" and self.mesh is None

    def best_planes(
        self, x: Floats, slopes: Floats, intercepts: Floats, stage: str = ""
    ) -> tuple[Floats, Indices]:
        """Return each row's largest score, and the plane that has it."""
        if len(x) == 0:
            return np.empty(0, x.dtype), np.empty(0, np.intp)
        if self.suits_numpy(len(x), len(slopes)):
            planes = _search_in_numpy(x, slopes, intercepts)
        else:
            planes = self._search_in_jax(x, slopes, intercepts, stage)
        return np.einsum("nd,nd->n", x, slopes.take(planes, 0)) + intercepts[planes], planes

    def max_affine(self, x: Any, slopes: Any, intercepts: Any) -> Any:
        """Return what `cnfjax.max_affine` would, with NaN in the same places."""
        values, _ = self.best_planes(x, slopes, intercepts, "evaluating")
        if not (np.isfinite(slopes).all() and np.isfinite(x).all()):
            values[~(np.isfinite(slopes).all() & np.isfinite(x).all(1))] = np.nan
        return values

    def in_parts(
        self,
        function: Callable[..., jax.Array],
        shared: Any,
        rows: Any,
        stage: str,
        factor: int = 1,
    ) -> np.ndarray:
        """Apply `function(part, shared)` with x64 on, to equal parts, which compile once.

        `shared` is copied to the device once. A part may be `factor` times the usual size.
        """
        if self.mesh is None:
            with jax.enable_x64(True), jax.core.eval_context():
                shared = jax.device_put(unseen(shared))
        calls = max(1, -(-len(rows) // (factor * _ROWS_PER_CALL)))
        height = _padded_size(-(-len(rows) // calls))
        parts: Iterable[Any] = np.resize(rows, (calls, height, *rows.shape[1:]))

        def gathered(part: np.ndarray) -> Any:
            # With a mesh, some of the result may be on other hosts.
            result = function(part, shared)
            return result if self.mesh is None else process_allgather(result, tiled=True)

        found = [run_in_float64(gathered, part) for part in self.track(parts, stage)]
        return np.concatenate(found)[: len(rows)]

    def _search_in_jax(self, x: Floats, slopes: Floats, intercepts: Floats, stage: str) -> Indices:
        spare = _padded_size(len(slopes)) - len(slopes)
        planes = (
            np.pad(slopes, ((0, spare), (0, 0)), mode="edge"),
            np.pad(intercepts, (0, spare), constant_values=-np.inf),
        )

        def search(rows: Floats, planes: Any) -> jax.Array:
            return argmax_affine(rows, *planes, implementation=self.implementation, mesh=self.mesh)

        factor = 4 if x.shape[1] <= _FEW_DIMENSIONS else 1
        return self.in_parts(search, planes, x, stage, factor).astype(np.intp)


def max_at_one_row(x: Any, slopes: Any, intercepts: Any) -> Any:
    """`HostKernel.max_affine` for a table that is small enough to hold."""
    products = x @ slopes.T
    # This sum is finite unless an entry is not, or is huge.
    if not math.isfinite(np.vdot(products, products)):
        return HostKernel().max_affine(x, slopes, intercepts)
    return (products + intercepts).max(1)


def _search_in_numpy(x: Floats, slopes: Floats, intercepts: Floats) -> Indices:
    planes = np.vstack([slopes.T, intercepts])
    lifted = np.column_stack([x, np.ones(len(x), x.dtype)])
    height = max(8, SCORES_PER_BLOCK // len(slopes))
    blocks = (lifted[start : start + height] for start in range(0, len(x), height))
    # BLAS multiplies the -inf of a plane that is switched off with its own padding.
    with np.errstate(invalid="ignore"):
        return np.concatenate([(block @ planes).argmax(1) for block in blocks])


def _padded_size(size: int) -> int:
    """A power of two up to 4,096; then one of eight sizes between each two powers."""
    power = max(256, 1 << (size - 1).bit_length())
    step = power if size <= 4096 else power // 16
    return -(-size // step) * step
