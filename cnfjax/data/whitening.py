"""Uncorrelated, unit-variance coordinates for the affine hull of the samples."""

import warnings
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from cnfjax.arrays import Floats
from cnfjax.data.samples import Samples
from cnfjax.data.shapes import Shape
from cnfjax.solvers.subgradient import Walls

# A column this small beside the largest is what is left of a zero, such as sin(pi).
_NEGLIGIBLE = 1e-14
# When slopes are compared by length, no column counts as more than this many times wider than
# the narrowest: double precision could not weigh the two against each other.
_MAX_SCALE_RATIO = 1e9


class Metric(NamedTuple):
    """A way to measure whitened points and slopes: stretch each of some orthonormal axes."""

    axes: Floats
    scales: Floats

    @property
    def matrix(self) -> Floats:
        return self.axes * self.scales

    def slopes(self, whitened: Floats) -> Floats:
        """Coordinates of slopes that go with the points `whitened_points @ matrix`."""
        return whitened @ self.axes / self.scales

    def lengths(self, whitened: Floats) -> Floats:
        return np.linalg.norm(self.slopes(whitened), axis=-1)


class Whitening(NamedTuple):
    """
    Attributes:
        points: The samples, one a row.
        to_user: `slope @ to_user` is the shortest of the user's slopes that acts like `slope`.
        user: The Euclidean metric in the user's units.
        standard: That of the columns scaled to unit variance, which no change of units affects.
        rank: That of the samples. Along any further coordinates the points are zero.
    """

    points: Floats
    to_user: Floats
    user: Metric
    standard: Metric
    rank: int


def whiten(samples: Samples) -> Whitening:
    """Directions in which the samples vary by no more than their rounding are left out."""
    centred = samples.points - samples.points.mean(0)
    spread = centred.std(0)
    varies = spread > np.maximum(2 * samples.point_step, _NEGLIGIBLE * spread.max())
    spread = spread[varies]
    standard = centred[:, varies] / spread / np.sqrt(len(centred))
    _, strengths, axes = np.linalg.svd(standard, full_matrices=False)
    noise = np.sqrt(axes**2 @ (samples.point_step[varies] / spread) ** 2)
    kept = strengths > np.maximum(noise, 1e-13 * strengths.max(initial=0))

    capped = np.minimum(spread, _MAX_SCALE_RATIO * spread.min(initial=np.inf))
    factor = strengths[kept, None] * axes[kept] * capped
    rotation, scales, user_axes = np.linalg.svd(factor, full_matrices=False)
    to_user = np.zeros((len(scales), centred.shape[1]))
    to_user[:, varies] = user_axes / scales[:, None] * (capped / spread)
    user = Metric(np.eye(len(scales)), scales)
    scaled = Metric(rotation.T, strengths[kept])
    return Whitening(centred @ to_user.T, to_user, user, scaled, len(scales))


def widen(hull: Whitening, samples: Samples, shape: Shape) -> tuple[Whitening, Walls]:
    """Add the directions across the hull that a slope may need in order to stay in its box.

    They change nothing at the samples. Without them, (1, 0) on a simplex would be (0.5, -0.5).
    """
    widths = np.ptp(samples.points, axis=0)
    varies = hull.to_user.any(0)
    widths = np.where(varies, widths, widths[varies].min() if varies.any() else 1.0)
    entries = np.flatnonzero(shape.bounded)
    if hull.rank < len(widths) and len(entries):
        basis = np.linalg.qr(hull.to_user.T).Q
        across = -basis[entries] @ basis.T
        across[np.arange(len(entries)), entries] += 1
        _, strengths, axes = np.linalg.svd(across, full_matrices=False)
        axes = axes[strengths > 1e-10][: len(widths) - hull.rank]
        scales, extra = np.linalg.norm(axes * widths, axis=1), np.eye(len(axes))
        hull = Whitening(
            np.pad(hull.points, ((0, 0), (0, len(axes)))),
            np.vstack([hull.to_user, axes / scales[:, None]]),
            Metric(block_diag(hull.user.axes, extra), np.append(hull.user.scales, scales)),
            Metric(
                block_diag(hull.standard.axes, extra), np.append(hull.standard.scales, extra.sum(0))
            ),
            hull.rank,
        )
    # On this scale, crossing every wall by some amount moves a plane by less than that amount.
    normals = (hull.to_user * widths)[:, entries] * len(entries)
    limits = np.concatenate([(side * widths)[entries] for side in (shape.high, -shape.low)])
    exists = np.isfinite(limits)
    return hull, Walls(np.hstack([normals, -normals])[:, exists], len(entries) * limits[exists])


def warn_if_independent(samples: Samples) -> None:
    count = len(samples.starts_of_distinct_points())
    if count <= samples.points.shape[1] + 1 and count <= whiten(samples).rank + 1:
        warnings.warn(
            "The points are affinely independent, so any values look convex and the samples show "
            "no curvature. That takes more samples than dimensions.",
            stacklevel=3,
        )
