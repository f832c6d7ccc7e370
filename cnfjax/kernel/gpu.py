"""The fastest search that the GPU at hand can run."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from cnfjax.kernel import dense, sharded
from cnfjax.kernel.blocks import Winner

_MAX_HOPPER_DIM = 128  # beyond it, two copies of a tile of planes do not fit in shared memory


def search(x: Array, slopes: Array, intercepts: Array, locate: bool) -> Winner:
    if jax.default_backend() != "gpu":
        raise ValueError(
            f"implementation='gpu' needs a GPU, but JAX runs on {jax.default_backend()}. "
            "Use 'auto'."
        )
    if not suits_tensor_cores(x):
        return dense.search_on_gpu(x, slopes, intercepts, locate)
    from cnfjax.kernel import hopper  # Pallas is slow to import

    return sharded.search_own_rows(partial(hopper.search, locate=locate), x, slopes, intercepts)


def suits_tensor_cores(x: Array) -> bool:
    rows, dim = x.shape
    fits = (
        x.dtype == jnp.float32 and dim <= _MAX_HOPPER_DIM and not jax.export.is_symbolic_dim(rows)
    )
    return fits and is_hopper()


def is_hopper() -> bool:
    return getattr(jax.local_devices()[0], "compute_capability", None) == "9.0"
