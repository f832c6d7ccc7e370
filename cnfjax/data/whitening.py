"""Uncorrelated, unit-variance coordinates for the affine hull of the samples."""

import warnings
from typing import NamedTuple

import numpy as np

from cnfjax.arrays import Floats
from cnfjax.data.samples import Samples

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
        points: The samples, shaped (N, rank).
        to_user: `slope @ to_user` is the shortest of the user's slopes that acts like `slope`.
        user: The Euclidean metric in the user's units.
        standard: That of the columns scaled to unit variance, which no change of units affects.
    """

    points: Floats
    to_user: Floats
    user: Metric
    standard: Metric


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
    return Whitening(centred @ to_user.T, to_user, user, Metric(rotation.T, strengths[kept]))


def warn_if_independent(samples: Samples) -> None:
    count = len(samples.starts_of_distinct_points())
    if count <= samples.points.shape[1] + 1 and count <= len(whiten(samples).to_user) + 1:
        warnings.warn(
            "The points are affinely independent, so any values look convex and the samples show "
            "no curvature. That takes more samples than dimensions.",
            stacklevel=3,
        )
