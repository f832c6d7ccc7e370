"""Models from lower planes, and few planes under any model."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from cnfjax.arguments import positive_integer, positive_number
from cnfjax.arrays import Floats
from cnfjax.batches import in_blocks
from cnfjax.data.numbers import read_numbers
from cnfjax.data.reading import read_given
from cnfjax.fitting.interpolation.thinning import few_planes
from cnfjax.host.kernel import HostKernel
from cnfjax.host.progress import tracker
from cnfjax.models import Core, Functional, MaxAffine, Model
from cnfjax.models.base import require_model
from cnfjax.models.frame import Frame
from cnfjax.models.on_host import precision_of, split_on_host
from cnfjax.notices import warn
from cnfjax.precision import rounded_down
from cnfjax.spaces.base import batch_shape

_ROWS_PER_CALL = 256
_BISECTIONS = 8


def from_cuts(
    x: ArrayLike, y: ArrayLike, gradients: ArrayLike, *, concave: bool = False
) -> Functional:
    """`z -> max_i (y_i + gradients_i . (z - x_i))`, or the minimum if `concave`.

    The cuts need not be tangent, nor agree with each other, and none is dropped. Rounding lowers
    them. `maximum` adds more, and `simplify` thins them.

    Examples:
        >>> from cnfjax import from_cuts, maximum
        >>> model = maximum(from_cuts([0.0], [1.0], [-1.0]), from_cuts([2.0], [1.0], [1.0]))
        >>> model([0.0, 1.0, 3.0]).tolist()
        [1.0, 0.0, 2.0]
    """
    if gradients is None:
        raise ValueError(
            "gradients must hold a slope for each cut. For values alone, `reconstruct`."
        )
    given, dtype = read_given(x, y, gradients, None, None), np.dtype(jnp.result_type(float))
    points, values, slopes = (part.take(np.s_[:]) for part in given[:3] if part)
    with np.errstate(over="ignore", invalid="ignore"):
        origin, offset = (part.centre(dtype, exact=True) for part in (points, values))
        element, sign = given.x.nearest.shape[1:], -1 if concave else 1
        frame = Frame(element, given.space, origin.reshape(element), offset[0], bool(concave))
        cuts = points.minus(origin), sign * values.minus(offset)[:, 0], sign * slopes.nearest
        model = _model(frame._replace(columns=points.columns), *cuts, dtype)
    if not all(np.isfinite(np.asarray(leaf)).all() for leaf in jax.tree.leaves(model)):
        raise ValueError(f"The cuts hold numbers beyond {dtype}. Change the units of x or y.")
    return model


def _model(frame: Frame, points: Floats, values: Floats, slopes: Floats, dtype: np.dtype) -> Any:
    """Each plane passes through its point, or just below it."""
    rounded = slopes.astype(dtype)
    intercepts = rounded_down(values - np.einsum("nd,nd->n", rounded.astype(float), points), dtype)
    model = Functional.of(frame, MaxAffine(*jax.device_put((rounded, intercepts))))
    return jax.device_put(jax.tree.map(lambda leaf: np.asarray(leaf, dtype), model))


@dataclass(frozen=True, kw_only=True)
class SimplificationReport:
    """The second result of `simplify`.

    Attributes:
        planes: How many it kept.
        max_error: The most that the result falls short of the model at the points, as both
            evaluate in their own precision.
    """

    planes: int
    max_error: float

    def __str__(self) -> str:
        return f"{self.planes:,} planes, within {self.max_error:.3g} of the model at the points"


def simplify(
    model: Model, points: ArrayLike, *, tolerance: float = 0.0, max_planes: int | None = None
) -> tuple[Functional, SimplificationReport]:
    """Few planes that are never above a convex model, and near it at some points.

    A maximum of planes keeps some of its own. Any other model gives its tangents at the points, and
    so can enter a linear program. For a concave model the planes are never below it.

    Args:
        model: Any model or raw parameters.
        points: Where it must stay close, shaped like inputs after any batch axes.
        tolerance: How close, in the units of its values, beyond their rounding.
        max_planes: The most to keep. If that is too few for a `tolerance` above 0, it warns.

    Examples:
        >>> from cnfjax import from_cuts, simplify
        >>> cuts = from_cuts([-1.0, 0.0, 1.0], [1.0, -5.0, 1.0], [-1.0, 0.0, 1.0])
        >>> print(simplify(cuts, [-2.0, 0.0, 2.0])[1])
        2 planes, within 0 of the model at the points
    """
    require_model(model)
    tolerance = positive_number("tolerance", tolerance, or_zero=True)
    most = np.inf if max_planes is None else positive_integer("max_planes", max_planes)
    (frame, core), dtype = split_on_host(model), precision_of(model)
    given = read_numbers("points", points, frame.columns)
    batch_shape("points", given.nearest.shape, frame.element_shape, "the model takes")
    if not given.nearest.size:
        raise ValueError("points is empty; pass those at which the planes must stay close.")
    placed = frame.to_core(given.minus(frame.origin).reshape(-1, frame.size))
    placed = placed[np.lexsort(placed.T[::-1])]  # the cover's first sweep goes in this order
    kernel = HostKernel("auto", tracker(False))
    if core.is_one_table:
        slopes, intercepts = map(np.asarray, core.planes())
        values, nearest = kernel.best_planes(placed, slopes, intercepts, "")
    else:
        values, slopes, intercepts = _tangents(core, placed, dtype)
        nearest = np.arange(len(placed))
    sizes = (np.abs(placed * slopes[nearest]).sum(1) + np.abs(intercepts[nearest])).max()
    floor = tolerance + 2 * float(np.finfo(dtype).eps) * sizes

    cover = partial(few_planes, placed, values, slopes, intercepts, nearest, kernel=kernel)

    # Aiming a little closer leaves room for the rounding of an evaluation.
    kept = cover(max(floor - tolerance, 2 * tolerance - floor))
    if is_capped := len(kept) > most:
        kept = nearest[[len(nearest) // 2]]
        high = (values - placed @ slopes[kept[0]] - intercepts[kept[0]]).max()
        low = max(floor, 1e-6 * high)
        for _ in range(_BISECTIONS):
            found = cover(gap := (low * high) ** 0.5)
            if len(found) <= most:
                kept, high = found, gap
            else:
                low = gap
    simple = _model(frame, 0 * slopes[kept], intercepts[kept], slopes[kept], dtype)

    x, remainders = (part.reshape(-1, frame.size) for part in given[:2])
    wanted, reached = (kernel.values(f, x, remainders) for f in (model, simple))
    error = max(0.0, float((frame.sign * (wanted - reached)).max()))
    if is_capped and 0 < tolerance < error:
        warn(f"With max_planes={most} the error is {error:.3g}, above tolerance={tolerance:g}.")
    return simple, SimplificationReport(planes=len(kept), max_error=error)


def _tangents(core: Core, points: Floats, dtype: np.dtype) -> tuple[Any, Any, Any]:
    """The values; and planes in `dtype`, lowered by as much as rounding tilts them there."""
    with jax.enable_x64(True):
        values, exact = in_blocks(partial(_values_and_slopes, core), points, _ROWS_PER_CALL)
    slopes = exact.astype(dtype).astype(float)
    intercepts = values - (slopes * points).sum(1) - abs(slopes - exact) @ np.ptp(points, axis=0)
    return values, slopes, intercepts


@jax.jit
def _values_and_slopes(core: Core, x: Array) -> tuple[Array, Array]:
    values, pullback = jax.vjp(core.evaluate, x)
    return values, pullback(jnp.ones_like(values))[0]
