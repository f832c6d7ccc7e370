"""The driver that makes the largest convex function under the data."""

import dataclasses

import numpy as np
from numpy.typing import ArrayLike

from cnfjax.arrays import Floats
from cnfjax.data.reading import read_given, samples_of
from cnfjax.fitting.hull.chords import of_one_column
from cnfjax.fitting.hull.facets import of_columns
from cnfjax.kernel.host import HostKernel
from cnfjax.models import Functional, lipschitz_bound
from cnfjax.models.evaluation import values_at
from cnfjax.models.ranges import replace
from cnfjax.models.shape import SlopeBounds, read_shape
from cnfjax.spaces import Space

_MAX_COLUMNS = 4096


@dataclasses.dataclass(frozen=True, kw_only=True)
class HullReport:
    """The second result of `convex_hull`. Printing it gives a summary.

    Attributes:
        lipschitz: A proven bound on the model's Lipschitz constant, where it is finite. It is
            loose if the facets are too many to list.
        gaps: For each row, how far `y` is above the model, or below it if `concave`.
        vertices: How many samples the model keeps.
    """

    lipschitz: float
    gaps: Floats = dataclasses.field(repr=False)
    vertices: int

    def __str__(self) -> str:
        lines = [
            f"Hull of {len(self.gaps):,} rows, on {self.vertices:,} of them",
            f"  largest gap to a row  {self.gaps.max():.3g}",
            f"  Lipschitz bound       {self.lipschitz:.6g}",
        ]
        return "\n".join(lines)


def convex_hull(
    x: ArrayLike,
    y: ArrayLike,
    *,
    lipschitz: float | None = None,
    monotone: ArrayLike | None = None,
    slope_bounds: SlopeBounds | None = None,
    concave: bool = False,
    homogeneous: bool = False,
    strong_convexity: float | None = None,
    space: Space | None = None,
) -> tuple[Functional, HullReport]:
    """Return the largest convex function under the data, which need not be convex itself.

    `f(z) = min over the simplex of  weights . y  subject to  weights . x = z`. If `y` comes from a
    convex function, the model is never below it. It is infinite outside the convex hull of `x`, as
    widened by any stated shape and by the rounding of the data.

    Args:
        x: The points, along the first axis.
        y: One value for each point.
        lipschitz: The steepest that it may be. It is then finite everywhere, at a cost of
            `lipschitz * |z - weights . x|`.
        monotone: +1 for increasing, -1 for decreasing, 0 for free; one for all entries or each.
        slope_bounds: `(low, high)` for the partial derivatives; each `None`, a number or a row.
        concave: The least concave function above the data. With `monotone=1`, the frontier of
            data envelopment analysis (DEA).
        homogeneous: `f(t x) = t f(x)` for `t >= 0`. The weights then need not sum to 1, which
            gives the conical hull, and DEA with constant returns to scale.
        strong_convexity: `f(x) - strong_convexity * |x|^2 / 2` is convex. Such a function has no
            bound on its slopes, and is not homogeneous.
        space: The Hilbert space of the rows of `x`, from `cnfjax.spaces`; Euclidean by default.

    Returns:
        The model and a report.

    Examples:
        >>> from cnfjax import convex_hull
        >>> model, report = convex_hull([-8, -3, -1, 0], [9, 0, 7, 4])
        >>> round(float(model(-1.5)), 4), report.gaps.round(3).tolist()
        (2.0, [0.0, 0.0, 4.333, 0.0])
    """
    given = read_given(x, y, None, None, space)
    shape = read_shape(
        given.space,
        given.x.columns,
        concave=concave,
        lipschitz=lipschitz,
        monotone=monotone,
        slope_bounds=slope_bounds,
        homogeneous=homogeneous,
        strong_convexity=strong_convexity,
    )
    samples = samples_of(given, shape, exact=True).flattened()
    dim = samples.points.shape[1]
    if dim > _MAX_COLUMNS:
        raise ValueError(f"x has {dim:,} columns; a hull takes {_MAX_COLUMNS:,}.")
    built = (of_one_column if dim == 1 else of_columns)(samples, shape, homogeneous)
    model = replace(samples.model(built.core), domain=built.domain)
    rows = given.x.take(np.s_[:])
    heights = values_at(model, HostKernel(), rows.nearest, rows.remainders)
    gaps = samples.sign * (given.y.nearest.ravel() - heights)
    return model, HullReport(
        lipschitz=float(lipschitz_bound(model)),
        gaps=gaps.clip(0) + 0.0,
        vertices=built.vertices,
    )
