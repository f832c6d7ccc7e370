"""How finely the data was rounded, and whether the model's precision can hold it."""

import warnings

import numpy as np

from cnfjax.arrays import Floats

_SINGLE, _DOUBLE = float(np.finfo(np.float32).eps), float(np.finfo(np.float64).eps)


def rounding_step(array: Floats) -> Floats:
    """For each column, an upper estimate of the spacing of the numbers it was rounded to.

    This reads the values and not the dtype, since single-precision results often arrive in
    lists or double-precision arrays. They fit 24 bits and need nearly all of them; small
    integers and binary fractions need far fewer, and count as exact.
    """
    mantissas, _ = np.frexp(array)
    fits = {bits: ((mantissas * 2.0**bits) % 1 == 0).all(0) for bits in (18, 24)}
    return np.where(fits[24] & ~fits[18], _SINGLE, _DOUBLE) * np.abs(array).max(0)


def check_resolution(name: str, array: Floats, dtype: np.dtype) -> None:
    """Warn if rounding to `dtype` blurs the differences within a column."""
    size, limits = np.abs(array).max(0), np.finfo(dtype)
    if size.max() > float(limits.max) ** 0.5 or 0 < size.max() < float(limits.tiny) ** 0.5:
        raise ValueError(
            f"{name} has values of size {size.max():.3g}, whose products {dtype} cannot hold. "
            "Change its units."
        )
    spread = (array - array[0]).std(0)  # exactly zero for a constant, however its mean rounds
    blurred = (float(limits.eps) * size > 1e-4 * spread) & (spread > 16 * _DOUBLE * size)
    if dtype == np.float32 and blurred.any():
        column = np.argmax(blurred)
        warnings.warn(
            f"float32 cannot resolve {name}: values of size {size[column]:.3g} vary by only "
            f"{spread[column]:.3g}. Subtract a constant, or call "
            "jax.config.update('jax_enable_x64', True) first.",
            stacklevel=4,
        )
