"""The maximum of finitely many planes, and formula (3.1), which builds one from samples."""

import dataclasses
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
from cnfjax.models.base import Change, Core, Maximum
from cnfjax.models.inputs import read_points
from cnfjax.models.lipschitz.slope_sets import SlopeSet, slope_set
from cnfjax.numerics import flatten, lengths, norm_rounding, underflow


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
    intercepts: Array = eqx.field(converter=_as_array)

    @property
    def element_shape(self) -> tuple[int, ...]:
        return self.slopes.shape[1:]

    @property
    def _is_table(self) -> bool:
        return True

    def _evaluate(self, x: Array, maximum: Maximum) -> Array:
        return maximum(x, flatten(self.slopes), self.intercepts)

    def _planes(self) -> tuple[Array, Array]:
        return jnp.where(
            self.intercepts[:, None] == -jnp.inf, 0, flatten(self.slopes)
        ), self.intercepts

    def _changed(self, change: Change) -> Self:
        slopes, is_off = flatten(self.slopes), self.intercepts == -jnp.inf
        intercepts = change.intercepts(jnp.where(is_off, 0, self.intercepts), slopes)
        return dataclasses.replace(
            self, slopes=change.slopes(slopes), intercepts=jnp.where(is_off, -jnp.inf, intercepts)
        )

    def _raised(self, amount: float) -> Self:
        return dataclasses.replace(self, intercepts=self.intercepts + amount)

    def _slope_set(self, tight: bool) -> SlopeSet:
        slopes, _ = self._planes()
        radius = lengths(slopes).max() * (1 + norm_rounding(slopes.shape[1], slopes.dtype))
        radius = radius + underflow(slopes, 2 * slopes.shape[1] ** 0.5)
        return slope_set(jnp.zeros_like(slopes[0]), None, radius, 0 * radius)


def from_directions(
    directions: ArrayLike,
    x: ArrayLike,
    y: ArrayLike,
    *,
    implementation: Implementation = "auto",
    mesh: Mesh | None = None,
) -> MaxAffine:
    """Formula (3.1): for each direction, the highest plane of that slope under all the samples.

    `f(z) = max_m (p_m . z + min_n (y_n - p_m . x_n))`. For any data it is convex, no steeper
    than the longest direction, and at or below every sample. This is a pure function: it works
    under `jit`, `vmap` and `grad`, and checks shapes only. `reconstruct` checks the data.

    Args:
        directions: The slopes `p_m`, along the first axis.
        x: The points `x_n`, along the first axis.
        y: The values, shaped `(N,)`.
        implementation: See `max_affine`.
        mesh: See `max_affine`. Here the directions are the rows, and the samples the planes.

    Example:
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
