"""The hull of one column, by its chords."""

from typing import Any

import numpy as np

from cnfjax.arrays import Floats
from cnfjax.data.samples import Samples
from cnfjax.fitting.hull.generators import SAME, Built, Generators, slope_rays, values_of_cone
from cnfjax.models import MaxAffine
from cnfjax.models.domain import Domain
from cnfjax.models.shape import Shape
from cnfjax.precision import DOUBLE, relative_rounding
from cnfjax.solvers.hull import typical_sizes


def of_one_column(samples: Samples, shape: Shape, homogeneous: bool) -> Built:
    """Build the hull of one column as a maximum of planes."""
    order = np.lexsort((samples.values, samples.points[:, 0]))
    points, lowest = np.unique(samples.points[order, 0], return_index=True)
    rows = order[lowest]
    beyond = _slopes_beyond(samples, shape)
    if homogeneous:
        rays = slope_rays(samples, shape)
        generators = Generators(samples.points, samples.values, *rays, 0, True)
        values = values_of_cone(generators, samples, shape.lipschitz)[rows]
        # The lowest ray on each side of zero.
        low = (values[points < 0] / points[points < 0]).max(initial=-np.inf)
        high = (values[points > 0] / points[points > 0]).min(initial=np.inf)
        sides = beyond.clip(low, high)
        slopes = _allowed(sides, shape)
        planes: Any = slopes[:, None], np.zeros(len(slopes))
        vertices = int(np.isfinite([low, high]).sum())
        return Built(MaxAffine(*planes), vertices, _ends(samples, np.zeros(2), sides))

    corners = _lower_chain(points.tolist(), samples.values[rows].tolist())
    points = points[corners]
    values = samples.values[rows[corners]]
    chords = np.diff(values) / np.diff(points)
    is_wide = np.diff(points) > SAME * np.abs(points[1:])
    rate = shape.lipschitz or _steepest(chords[is_wide], shape)
    slopes = _allowed(np.append(chords.clip(-rate, rate), beyond), shape)
    touching = np.searchsorted(chords, slopes)
    intercepts = values[touching] - slopes * points[touching]
    # The rounding of a plane through one huge value must not lift it above the next sample.
    rounding = 4 * DOUBLE * (np.abs(intercepts) + np.abs(values[touching]))
    is_coarse = rounding > SAME * typical_sizes(values[:, None])
    planes = slopes[:, None], intercepts - is_coarse * rounding
    x = samples.x.nearest
    ends = _ends(samples, np.array([x.min(), x.max()]), beyond)
    return Built(MaxAffine(*planes), len(points), ends)


def _slopes_beyond(samples: Samples, shape: Shape) -> Floats:
    """Return the slope to the left and to the right. Where the hull ends it is infinite."""
    rays, rises = slope_rays(samples, shape)
    slopes = np.array([-np.inf, np.inf])
    slopes[(rays[:, 0] > 0).astype(int)] = rises / rays[:, 0]
    rate = shape.lipschitz or np.inf
    return slopes.clip(-rate, rate)


def _ends(samples: Samples, ends: Floats, slopes: Floats) -> Domain | None:
    """Return an interval with those of the `ends` at which the slope is infinite."""
    if np.isfinite(slopes).all():
        return None
    rounding = relative_rounding(samples.x.nearest) * np.abs(ends)
    rounding = np.maximum(
        rounding,
        (ends != 0) * samples.point_step / samples.space.to_coordinates(np.ones((1, 1)))[0],
    )
    bounds = np.where(np.isinf(slopes), ends + np.array([-1, 1]) * rounding, [-np.inf, np.inf])
    return Domain(bounds[:1], bounds[1:])


def _lower_chain(x: list[float], y: list[float]) -> list[int]:
    """Return the corners of the lower hull of sorted points, by Andrew's monotone chain."""
    corners = [0]
    slopes = [-np.inf]  # of the chord that ends at each corner
    for new in range(1, len(x)):
        while (slope := (y[new] - y[corners[-1]]) / (x[new] - x[corners[-1]])) <= slopes[-1]:
            corners.pop()
            slopes.pop()
        corners.append(new)
        slopes.append(slope)
    return corners


def _steepest(chords: Floats, shape: Shape) -> float:
    return float(np.abs(shape.project(np.append(chords, 0)[:, None])).max())


def _allowed(slopes: Floats, shape: Shape) -> Floats:
    finite = slopes[np.isfinite(slopes)]
    return np.unique(shape.rounded((finite if len(finite) else np.zeros(1))[:, None]))
