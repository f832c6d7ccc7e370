"""The way in to the fused kernel, which keeps Pallas out of every other path."""

import jax
from jax import Array

from cnfjax.kernel.blocks import Winner


def search(x: Array, slopes: Array, intercepts: Array, locate: bool) -> Winner:
    # JAX has deprecated its Triton back end, so the library must import without it.
    try:
        from cnfjax.kernel import fused
    except ImportError as error:
        raise ValueError(
            "implementation='gpu' needs Pallas's Triton back end, which this JAX lacks. Use 'auto'."
        ) from error
    if jax.default_backend() != "gpu" and not fused.INTERPRET:
        raise ValueError(
            f"implementation='gpu' needs an NVIDIA GPU, but JAX runs on {jax.default_backend()}. "
            "Use 'auto'."
        )
    return fused.search(x, slopes, intercepts, locate)
