"""A warning for samples that bend the wrong way, which a fit would silently flatten."""

import warnings

import numpy as np

from cnfjax.arrays import Floats
from cnfjax.data.samples import Samples
from cnfjax.data.standard import Standard

_MAX_ROWS, _MAX_AXES = 20_000, 32


def warn_if_bent_wrongly(samples: Samples, standard: Standard, residuals: Floats) -> None:
    """Warn if, along some direction, the values curve down and the model has missed that.

    Either sign alone would mislead: noise or a skewed design can tilt the first, and a model that
    curves too much gives the second.
    """
    rows = np.arange(0, len(residuals), -(-len(residuals) // _MAX_ROWS))
    points, root = standard.points[rows], np.sqrt(samples.weights[rows])[:, None]
    affine = np.column_stack([np.ones(len(rows)), points]) * root
    freedom = len(rows) - affine.shape[1] - 1
    if freedom < 1 or not standard.gain:
        return
    targets = np.column_stack([standard.values[rows], residuals[rows] / standard.gain]) * root
    trend = np.linalg.lstsq(affine, targets[:, 0])[0][1:]
    columns = points @ standard.decoder[:, :_MAX_AXES]
    squares = np.square(np.column_stack([points @ trend, points[:, :_MAX_AXES], columns]))
    bowls = np.column_stack([squares, np.square(points).sum(1)]) * root

    whole = np.column_stack([targets, bowls])
    beyond_affine = whole - affine @ np.linalg.lstsq(affine, whole)[0]
    sizes = np.linalg.norm(beyond_affine, axis=0)
    unit = beyond_affine / np.maximum(sizes, 1e-9 * np.linalg.norm(whole, axis=0) + 1e-300)
    downward = np.minimum(*(-unit[:, :2].T @ unit[:, 2:])).max()
    is_significant = downward**2 * freedom > 16 * (1 - downward**2)
    is_visible = downward * sizes[1] > 0.01 * np.linalg.norm(targets[:, 0])
    if downward > 0.2 and is_significant and is_visible:
        shape, remedy = ("concave", "leave out") if samples.concave else ("convex", "pass")
        warnings.warn(
            f"The data does not look {shape}: it bends the other way, which the model cannot "
            f"follow. If it bends that way in every direction, {remedy} concave=True.",
            stacklevel=3,
        )
