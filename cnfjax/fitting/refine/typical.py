"""The candidate whose tangent would help the most others.

A tangent's error is about half the squared distance from its point, in the metric of the Hessian.
So this is the greedy step of k-medoids, in the Hessian that best explains the gradients so far.
"""

import numpy as np
from scipy.spatial.distance import cdist

from cnfjax.arrays import Floats

_COMPARED = 1024
# With fewer distinct gradients than this share, the function has few planes, and they lie far out.
_DISTINCT = 0.9


def most_typical(candidates: Floats, x: Floats, gradients: Floats) -> int | None:
    """Return its row; `None` if no tangent is likely to help another candidate."""
    if len(np.unique(gradients, axis=0)) < _DISTINCT * len(x):
        return None
    rows = np.random.default_rng(len(x)).permutation(len(candidates))[:_COMPARED]
    units = np.ptp(candidates, 0)
    units[units == 0] = 1
    left, sizes, axes = np.linalg.svd((x - x.mean(0)) / units, full_matrices=False)
    kept = sizes > 1e-6 * sizes[0]
    axes = axes[kept]
    hessian = (left[:, kept] / sizes[kept]).T @ (gradients * units) @ axes.T
    curvatures, turns = np.linalg.eigh(hessian + hessian.T)
    metric = (axes / units).T @ turns * np.sqrt(abs(curvatures))
    points = candidates[rows] @ metric
    errors = cdist(points, x @ metric, "sqeuclidean").min(1)
    gains = (errors - cdist(points, points, "sqeuclidean")).clip(0)
    np.fill_diagonal(gains, 0)
    return int(rows[gains.sum(1).argmax()]) if gains.any() else None
