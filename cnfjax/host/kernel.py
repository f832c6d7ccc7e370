"""The kernel as the drivers use it: NumPy in and out, in parts, with progress.

A new number of rows compiles nothing: small tables are searched in NumPy, and the others are padded
to one of a few sizes.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh

from cnfjax.arrays import Floats, Indices
from cnfjax.host.progress import Track
from cnfjax.kernel import Implementation, argmax_affine
from cnfjax.models import Functional, MaxAffine, Model, apply, lipschitz_bound, split
from cnfjax.models.uncompiled import runs_in_numpy
from cnfjax.models.values import Values
from cnfjax.numerics import norm_rounding

# Few enough for a progress bar to move, and enough for pruning to pay.
_ROWS_PER_CALL = 2**18
# Up to this many scores, NumPy is done before the kernel has compiled.
_SMALL_TABLE = 2**27
_SCORES_PER_BLOCK = 2**16


class HostKernel(NamedTuple):
    implementation: Implementation
    track: Track
    mesh: Mesh | None = None

    def best_planes(
        self, x: Floats, slopes: Floats, intercepts: Floats, stage: str
    ) -> tuple[Floats, Indices]:
        """Each row's largest score in the precision of the arrays, and the plane that has it."""
        if len(x) == 0:
            return np.empty(0, x.dtype), np.empty(0, np.intp)
        is_small = len(x) * len(slopes) <= _SMALL_TABLE
        if is_small and self.implementation == "auto" and self.mesh is None:
            planes = _search_in_numpy(x, slopes, intercepts)
        else:
            planes = self._search(x, slopes, intercepts, stage)
        return np.einsum("nd,nd->n", x, slopes[planes]) + intercepts[planes], planes

    def values(
        self,
        model: Model,
        x: Floats,
        remainders: Floats | float = 0.0,
        contexts: Floats | None = None,
    ) -> Floats:
        """The model at the flat points `x + remainders`, in its own precision."""
        x = x.reshape(len(x), -1)
        model = Functional(model) if type(model) is MaxAffine else model
        if isinstance(model, Functional):
            origin = None if model.origin is None else np.asarray(model.origin)
            x = x if origin is None else x - origin.ravel() + remainders
            if isinstance(model.core, MaxAffine):
                return self._values_of_planes(model, model.core, x).astype(np.float64)
            if runs_in_numpy(model) and len(x) * model.convex_core.width <= _SMALL_TABLE // 4:
                return _smooth_values(jax.device_get(model), x).astype(np.float64)
            model = model if origin is None else dataclasses.replace(model, origin=0 * origin)
        evaluate = partial(apply, model, implementation=self.implementation, mesh=self.mesh)
        elements = x.reshape(len(x), *model.element_shape)
        if contexts is not None and (frame := model.context_frame) is not None:
            contexts = contexts.reshape(len(x), *frame.element_shape)

        def at_rows(rows: Indices) -> jax.Array:
            return evaluate(elements[rows], context=None if contexts is None else contexts[rows])

        return self._in_parts(at_rows, np.arange(len(x)), "measuring errors").astype(np.float64)

    def _values_of_planes(self, model: Functional, core: MaxAffine, centred: Floats) -> np.ndarray:
        """The steps of `apply`, which would compile for each number of planes."""
        dtype = np.promote_types(
            np.result_type(core.slopes.dtype, np.float32), core.intercepts.dtype
        )
        frame = jax.device_get(model).frame
        points = frame.to_core(centred.astype(dtype))
        slopes = np.asarray(core.slopes, dtype).reshape(len(core.slopes), -1)
        values, _ = self.best_planes(
            points, slopes, np.asarray(core.intercepts, dtype), "measuring errors"
        )
        return frame.from_core(values)

    def _search(self, x: Floats, slopes: Floats, intercepts: Floats, stage: str) -> Indices:
        spare = _rounded_size(len(slopes)) - len(slopes)
        search = partial(
            argmax_affine,
            slopes=np.pad(slopes, ((0, spare), (0, 0)), mode="edge"),
            intercepts=np.pad(intercepts, (0, spare), constant_values=-np.inf),
            implementation=self.implementation,
            mesh=self.mesh,
        )
        with jax.enable_x64(True):
            return self._in_parts(search, x, stage).astype(np.intp)

    def _in_parts(
        self, function: Callable[[Any], jax.Array], x: np.ndarray, stage: str
    ) -> np.ndarray:
        calls = max(1, -(-len(x) // _ROWS_PER_CALL))
        # Equal parts, filled up by wrapping around, compile once.
        parts = np.resize(x, (calls, _rounded_size(-(-len(x) // calls)), *x.shape[1:]))
        found = [self._fetch(function(part)) for part in self.track(parts, stage)]
        return np.concatenate(found)[: len(x)]

    def _fetch(self, result: jax.Array) -> np.ndarray:
        """With a mesh, some of the result may be on other hosts."""
        return np.asarray(result if self.mesh is None else process_allgather(result, tiled=True))


def planes_lipschitz_bound(model: Functional) -> float:
    """`lipschitz_bound` of a maximum of planes, from a fixed number of its longest slopes."""
    slopes = np.asarray(model.core.slopes)  # type: ignore[attr-defined]
    lengths = np.linalg.norm(slopes.astype(np.float64), axis=1)
    if model.basis is not None:
        # Here the number of columns changes with that of the samples.
        return float(lengths.max() * (1 + norm_rounding(slopes.shape[1], slopes.dtype)))
    longest = slopes[np.resize(np.argsort(-lengths), 8)]
    return float(lipschitz_bound(MaxAffine(*jax.device_put((longest, 0 * longest[:, 0])))))


def _smooth_values(model: Functional, centred: Floats) -> np.ndarray:
    (frame, core), dtype = split(model), jax.tree.leaves(model)[0].dtype
    points, rows = frame.to_core(centred.astype(dtype)), max(8, 4 * _SCORES_PER_BLOCK // core.width)
    blocks: list[Any] = np.split(points, range(rows, len(points), rows))
    return frame.from_core(np.concatenate([core.lower(Values(), block.T)[0] for block in blocks]))


def _search_in_numpy(x: Floats, slopes: Floats, intercepts: Floats) -> Indices:
    planes = np.vstack([slopes.T, intercepts])
    lifted = np.column_stack([x, np.ones(len(x), x.dtype)])
    rows = max(8, _SCORES_PER_BLOCK // len(slopes))
    blocks = np.split(lifted, range(rows, len(x), rows))
    return np.concatenate([(block @ planes).argmax(1) for block in blocks])


def _rounded_size(size: int) -> int:
    """A power of two up to 4,096; then one of eight sizes between each two powers."""
    power = max(256, 1 << (size - 1).bit_length())
    step = power if size <= 4096 else power // 16
    return -(-size // step) * step
