"""The maximum of finitely many planes, and the highest one of given slopes under some samples."""

from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from cnfjax.arguments import column_names
from cnfjax.kernel import Implementation, as_floats, max_affine
from cnfjax.models.affine_map import AffineMap
from cnfjax.models.constraints import BELOW_INFINITY, replace
from cnfjax.models.core import Core
from cnfjax.models.inputs import read_points
from cnfjax.models.lipschitz.slope_sets import SlopeSet, slope_set
from cnfjax.models.ops import Ops, T
from cnfjax.models.values import DENSE, Search
from cnfjax.numerics import flatten, lengths, namespace, norm_rounding, underflow


def _as_array(numbers: Any) -> Array:
    """`jnp.asarray`, which alone would wrap an integer too large for JAX's own."""
    if not any(isinstance(leaf, Array) for leaf in jax.tree.leaves(numbers)):
        array = np.asarray(numbers)
        if array.dtype.kind == "O" or (array.dtype.kind in "iu" and (abs(array) >= 2**31).any()):
            return read_points("a plane", numbers)
    return jnp.asarray(numbers)


class MaxAffine(Core):
    """`x -> max_j (x . slopes[j] + intercepts[j])`, which is convex whatever its arrays hold.

    Attributes:
        slopes: One slope for each plane, along the first axis, each shaped like an input.
        intercepts: Shaped `(K,)`. Minus infinity switches a plane off.
    """

    slopes: Array = eqx.field(converter=_as_array)
    intercepts: Array = eqx.field(metadata=BELOW_INFINITY, converter=_as_array)

    @property
    def element_shape(self) -> tuple[int, ...]:
        return self.slopes.shape[1:]

    @property
    def width(self) -> int:
        return self.slopes.size // len(self.slopes)

    @property
    def is_one_table(self) -> bool:
        return True

    def lower(self, ops: Ops[T], x: T) -> T:
        return ops.max_affine(flatten(self.slopes), self.intercepts, x)

    def evaluate(self, x: Array, search: Search = DENSE) -> Array:
        """In one call, since the kernel bounds its own memory."""
        return search(x, flatten(self.slopes), self.intercepts)

    def planes(self) -> tuple[Array, Array]:
        """Those that are switched off have a slope of zero."""
        is_off, xp = self.intercepts[:, None] == -np.inf, namespace(self.slopes, self.intercepts)
        return xp.where(is_off, 0, flatten(self.slopes)), self.intercepts

    def precompose(self, change: AffineMap) -> Self:
        is_off = self.intercepts == -np.inf
        finite = namespace(is_off).where(is_off, 0, self.intercepts)
        slopes, intercepts = change.planes(flatten(self.slopes), finite)
        intercepts = namespace(is_off, intercepts).where(is_off, -np.inf, intercepts)
        return replace(self, slopes=slopes, intercepts=intercepts)

    def add_affine(self, slope: Array | None, constant: Any = 0.0) -> Self:
        slopes = flatten(self.slopes) if slope is None else flatten(self.slopes) + slope[None]
        return replace(self, slopes=slopes, intercepts=self.intercepts + constant)

    def slope_set(self, tight: bool) -> SlopeSet:
        radius = self.lipschitz_bound()
        return slope_set(
            jnp.zeros_like(self.slopes[0]).ravel(), None, radius, jnp.zeros_like(radius)
        )

    def lipschitz_bound(self) -> Array:
        slopes, _ = self.planes()
        radius = lengths(slopes).max() * (1 + norm_rounding(slopes.shape[1], slopes.dtype))
        return radius + underflow(slopes, 2 * slopes.shape[1] ** 0.5)


def from_directions(
    directions: ArrayLike,
    x: ArrayLike,
    y: ArrayLike,
    *,
    implementation: Implementation = "auto",
    mesh: Mesh | None = None,
) -> MaxAffine:
    """For each direction, the highest plane of that slope under all the samples.

    `f(z) = max_m (p_m . z + min_n (y_n - p_m . x_n))`. For any data it is convex, no steeper
    than the longest direction, and at or below every sample. This is a pure function: it works
    under `jit`, `vmap` and `grad`, and checks shapes only. `reconstruct` checks the data.

    Args:
        directions: The slopes `p_m`, along the first axis.
        x: The points `x_n`, along the first axis.
        y: The values, shaped `(N,)`.
        implementation: See `max_affine`.
        mesh: See `max_affine`. Here the directions are the rows, and the samples the planes.

    Examples:
        >>> from cnfjax import from_directions
        >>> model = from_directions([-1.0, 1.0], [-2.0, 0.0, 2.0], [2.0, 0.0, 2.0])
        >>> float(model(-0.5))
        0.5
    """
    directions, points, values = read_formula(directions, x, y)
    conjugate = max_affine(
        flatten(directions), points, -values, implementation=implementation, mesh=mesh
    )
    return MaxAffine(directions, -conjugate)


def read_formula(directions: ArrayLike, x: ArrayLike, y: ArrayLike) -> tuple[Array, Array, Array]:
    """The directions shaped like samples, the flat points, and the values."""
    directions = read_points("directions", directions, column_names(x))
    directions, x, y = as_floats(
        directions=directions, x=read_points("x", x), y=read_points("y", y)
    )
    if x.ndim == 0 or x.size == 0 or y.shape not in ((len(x),), (len(x), 1)):
        raise ValueError(
            f"x is shaped {x.shape} and y {y.shape}; they need one row for each sample."
        )
    if (
        directions.ndim == 0
        or directions.size == 0
        or directions.size * len(x) != x.size * len(directions)
    ):
        raise ValueError(
            f"directions is shaped {directions.shape} and x {x.shape}; "
            "each direction must be shaped like a sample."
        )
    return directions.reshape(-1, *x.shape[1:]), flatten(x), y.ravel()
