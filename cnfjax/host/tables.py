"""The kernel as the drivers use it: NumPy in and out, in parts, with progress."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh

from cnfjax.arrays import Floats, Indices
from cnfjax.host.progress import Track
from cnfjax.kernel import Implementation, argmax_affine
from cnfjax.models import Model, apply

# Few enough for a progress bar to move, and enough for pruning to pay.
_ROWS_PER_CALL = 2**18


class Tables(NamedTuple):
    implementation: Implementation
    track: Track
    mesh: Mesh | None = None

    def best_planes(
        self, x: Floats, slopes: Floats, intercepts: Floats, stage: str
    ) -> tuple[Floats, Indices]:
        """Each row's largest score in double precision, and the plane that has it."""
        spare = _rounded_size(len(slopes)) - len(slopes)
        search = partial(
            argmax_affine,
            slopes=np.pad(slopes, ((0, spare), (0, 0)), mode="edge"),
            intercepts=np.pad(intercepts, (0, spare), constant_values=-np.inf),
            implementation=self.implementation,
            mesh=self.mesh,
        )
        with jax.enable_x64(True):
            planes = self._in_parts(search, x, stage).astype(np.intp)
        return np.einsum("nd,nd->n", x, slopes[planes]) + intercepts[planes], planes

    def values(self, model: Model, x: Floats) -> Floats:
        """The model at flat points, in its own precision."""
        evaluate = partial(apply, model, implementation=self.implementation, mesh=self.mesh)
        elements = x.reshape(len(x), *model.element_shape)
        return self._in_parts(evaluate, elements, "measuring errors").astype(np.float64)

    def _in_parts(
        self, function: Callable[[Floats], jax.Array], x: Floats, stage: str
    ) -> np.ndarray:
        calls = max(1, -(-len(x) // _ROWS_PER_CALL))
        # Equal parts, filled up by wrapping around, compile once.
        parts = np.resize(x, (calls, _rounded_size(-(-len(x) // calls)), *x.shape[1:]))
        found = [self._fetch(function(part)) for part in self.track(parts, stage)]
        return np.concatenate(found)[: len(x)]

    def _fetch(self, result: jax.Array) -> np.ndarray:
        """With a mesh, some of the result may be on other hosts."""
        return np.asarray(result if self.mesh is None else process_allgather(result, tiled=True))


def _rounded_size(size: int) -> int:
    """Small tables take far longer to compile than to search, so they share a few shapes."""
    return size if size > 4096 else max(256, 1 << (size - 1).bit_length())
