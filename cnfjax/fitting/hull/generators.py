"""The samples and the stated shape, as the points and the rays that generate a hull."""

from typing import NamedTuple

import numpy as np

from cnfjax.arrays import Floats, Indices
from cnfjax.data.samples import Samples
from cnfjax.models import Core
from cnfjax.models.domain import Domain
from cnfjax.models.shape import Shape
from cnfjax.solvers.hull import LowerHull, nearest_allowed_slope

# Two numbers that differ by this share of their size are the same, up to float64's arithmetic.
SAME = 1e-13


class Built(NamedTuple):
    """A hull's core, how many samples it keeps, and any ends that the core does not hold."""

    core: Core
    vertices: int
    domain: Domain | None = None


class Generators(NamedTuple):
    """Samples and rays, in the coordinates that the hull is solved in.

    Attributes:
        rays, rises: The slope bounds, as `rays @ slope <= rises`.
        rounding: How far rounding may have moved a point, in each coordinate.
        homogeneous: Whether each sample is a ray from zero.
    """

    points: Floats
    values: Floats
    rays: Floats
    rises: Floats
    rounding: Floats | float
    homogeneous: bool

    def take(self, rows: Indices) -> "Generators":
        return self._replace(points=self.points[rows], values=self.values[rows])

    def hull(self) -> LowerHull:
        values = np.append(self.values, self.rises)
        if not self.homogeneous:
            return LowerHull(self.points, values, self.rays)
        zero = np.zeros((1, self.points.shape[1]))
        return LowerHull(zero, np.append(0, values), np.vstack([self.points, self.rays]))


def slope_rays(samples: Samples, shape: Shape) -> tuple[Floats, Floats]:
    """Write the slope bounds as `rays @ slope <= rises`, with rays as long as their columns."""
    widths = np.ptp(samples.centred, axis=0)
    widths = np.where(widths > 0, widths, widths.max() or 1)
    limits = np.stack([-shape.low, shape.high])
    sides, entries = np.nonzero(np.isfinite(limits))
    steps = np.zeros((len(entries), len(widths)))
    steps[np.arange(len(entries)), entries] = (2 * sides - 1) * widths[entries]
    return samples.space.to_coordinates(steps), limits[sides, entries] * widths[entries]


def values_of_cone(generators: Generators, samples: Samples, rate: float | None) -> Floats:
    """Check that a linear function of the stated shape lies under the samples.

    Without one, their conical hull is minus infinity. Values that miss one only by the data's noise
    come back raised to it.
    """
    rays = np.vstack([generators.points, generators.rays])
    for slack in 0, samples.noise:
        rises = np.append(generators.values + slack, generators.rises)
        found = nearest_allowed_slope(rays, rises, np.zeros(rays.shape[1]))
        if found.slope is not None and np.linalg.norm(found.slope) <= (rate or np.inf):
            return np.maximum(generators.values, generators.points @ found.slope)
    if found.slope is not None:
        raise ValueError(
            f"No homogeneous function with lipschitz={rate:g} bounds these samples. The smallest "
            f"constant that does is {np.linalg.norm(found.slope):.6g}."
        )
    rows = np.sort(samples.rows[found.rows[found.rows <= len(samples.rows)] - 1])
    raise ValueError(
        f"No homogeneous function of the stated shape bounds rows {rows.tolist()}, so their "
        "conical hull is infinite everywhere. Check those rows, or leave out homogeneous=True."
    )
