"""Uncorrelated, unit-variance coordinates for the affine hull of the samples."""

import warnings
from typing import NamedTuple

import numpy as np

from cnfjax.data.arguments import Floats
from cnfjax.data.samples import Samples

# When slopes are compared by length, no column counts as more than this many times wider than
# the narrowest: double precision could not weigh the two against each other.
_MAX_SCALE_RATIO = 1e7


class Whitening(NamedTuple):
    """The axes are the principal ones, so a slope's length is `|slope / scales|`.

    Attributes:
        points: The samples, shaped (N, rank).
        scales: The samples' standard deviation along each axis, in the user's units.
        to_user: `slope @ to_user` is the shortest of the user's slopes that acts like `slope`.
        to_standard: `points @ to_standard` has the distances of the standardised columns.
    """

    points: Floats
    scales: Floats
    to_user: Floats
    to_standard: Floats


def whiten(samples: Samples) -> Whitening:
    """Directions in which the samples vary by no more than their rounding are left out."""
    centred = samples.points - samples.points.mean(0)
    spread = centred.std(0)
    varies = spread > 2 * samples.point_step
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
    return Whitening(centred @ to_user.T, scales, to_user, rotation.T * strengths[kept])


def warn_if_independent(samples: Samples) -> None:
    count = len(samples.starts_of_distinct_points())
    if count <= samples.points.shape[1] + 1 and count <= len(whiten(samples).scales) + 1:
        warnings.warn(
            "The points are affinely independent, so any values look convex and the samples show "
            "no curvature. That takes more samples than dimensions.",
            stacklevel=3,
        )
