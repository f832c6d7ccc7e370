"""The maximum of finitely many planes, and formula (3.1), which builds one from samples."""

import math

import equinox as eqx
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from cnfjax.kernel import Implementation, as_floats, max_affine
from cnfjax.models.base import Model


class MaxAffine(Model):
    """`x -> max_j (x . slopes[j] + intercepts[j])`, which is convex whatever its arrays hold.

    Attributes:
        slopes: One slope for each plane, along the first axis, each shaped like an input.
        intercepts: Shaped `(K,)`. Minus infinity switches a plane off.
    """

    slopes: Array = eqx.field(converter=jnp.asarray)
    intercepts: Array = eqx.field(converter=jnp.asarray)

    @property
    def element_shape(self) -> tuple[int, ...]:
        return self.slopes.shape[1:]

    def _evaluate(self, x: Array, implementation: Implementation) -> Array:
        return max_affine(x, _flatten(self.slopes), self.intercepts, implementation=implementation)

    def _lipschitz_bound(self) -> Array:
        (slopes,) = as_floats(slopes=_flatten(self.slopes))
        slopes = jnp.where(self.intercepts[:, None] == -jnp.inf, 0, slopes)
        # Scaling keeps the squares in range. The root has no slope at zero, so must not see it.
        scale = lax.stop_gradient(jnp.abs(slopes).max())
        squares = jnp.square(slopes / jnp.where(scale == 0, 1, scale)).sum(1)
        largest = jnp.where(scale == 0, 1, squares[jnp.argmax(squares)])
        return scale * jnp.sqrt(largest) * (1 + norm_rounding(slopes.shape[1], slopes.dtype))


def from_directions(
    directions: ArrayLike, x: ArrayLike, y: ArrayLike, *, implementation: Implementation = "auto"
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

    Example:
        >>> from cnfjax import from_directions
        >>> model = from_directions([-1.0, 1.0], [-2.0, 0.0, 2.0], [2.0, 0.0, 2.0])
        >>> float(model(-0.5))
        0.5
    """
    directions, x, y = as_floats(directions=directions, x=x, y=y)
    if x.ndim == 0 or x.size == 0 or y.shape not in ((len(x),), (len(x), 1)):
        raise ValueError(
            f"x is shaped {x.shape} and y {y.shape}; they need one row for each sample."
        )
    if directions.ndim == 0 or directions.size == 0 or directions[0].size != x[0].size:
        raise ValueError(
            f"directions is shaped {directions.shape} and x {x.shape}; "
            "each direction must be shaped like a sample."
        )
    conjugate = max_affine(
        _flatten(directions), _flatten(x), -y.ravel(), implementation=implementation
    )
    return MaxAffine(directions.reshape(-1, *x.shape[1:]), -conjugate)


def norm_rounding(dim: int, dtype: jnp.dtype) -> float:
    """A bound on the relative rounding error of a Euclidean norm, in any order of summation."""
    return (dim / 4 + 3) * float(jnp.finfo(dtype).eps)


def _flatten(elements: Array) -> Array:
    return elements.reshape(len(elements), math.prod(elements.shape[1:]))
