"""The way in to the fused kernel, which keeps Pallas out of every other path."""

import importlib.util

import jax
from jax import Array

from cnfjax.kernel.blocks import Winner


def search(x: Array, slopes: Array, intercepts: Array, locate: bool) -> Winner:
    from cnfjax.kernel import fused

    if not (fused.INTERPRET or importlib.util.find_spec("jax.experimental.pallas.triton")):
        raise ValueError(
            "implementation='gpu' needs Pallas's Triton back end, which this JAX lacks. Use "
            "'auto', or JAX 0.12.1 or earlier."
        )
    if jax.default_backend() != "gpu" and not fused.INTERPRET:
        raise ValueError(
            f"implementation='gpu' needs an NVIDIA GPU, but JAX runs on {jax.default_backend()}. "
            "Use 'auto'."
        )
    return fused.search(x, slopes, intercepts, locate)
