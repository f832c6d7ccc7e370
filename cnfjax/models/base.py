"""What every model is: a pytree that evaluates itself, around a convex core."""

import abc
import functools
import math
from collections.abc import Callable
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from cnfjax.kernel import Implementation, as_floats, max_affine, search_named, sharded
from cnfjax.models import inputs
from cnfjax.models.lipschitz.slope_sets import SlopeSet
from cnfjax.numerics import contract
from cnfjax.spaces import Space
from cnfjax.spaces.base import batch_shape

ArrayMap = Callable[[Array], Array]
# `max_affine`, with its options chosen.
Maximum = Callable[[Array, Array, Array], Array]
DENSE: Maximum = functools.partial(max_affine, implementation="dense")


class Model(eqx.Module):
    """Constructors check no values, because JAX calls them with tracers and placeholders."""

    @property
    @abc.abstractmethod
    def element_shape(self) -> tuple[int, ...]:
        """The shape of one input."""

    @abc.abstractmethod
    def _evaluate(self, x: Array, maximum: Maximum) -> Array:
        """Values at points whose element axes are flattened into the last one."""

    @abc.abstractmethod
    def _core(self) -> "Core":
        """A convex model with the same slopes, up to their sign and a choice of coordinates."""

    @property
    def _space(self) -> Space | None:
        """None if it is Euclidean."""
        return None

    @property
    def _columns(self) -> tuple[str, ...] | None:
        """The names of an input's entries, if they have any."""
        return None

    @property
    def _is_concave(self) -> bool:
        return False

    def _centred(self) -> tuple["Model", tuple[ArrayLike, ...]]:
        """A model that gives the same values at `x - sum(origins)`, and those origins."""
        return self, ()

    @property
    def _is_table(self) -> bool:
        """Whether nearly all its work is one call of the kernel."""
        return False

    def _coordinates(self, directions: Array) -> Array:
        """From rows in the coordinates of `_core` to those of the space."""
        return directions

    def __call__(self, x: ArrayLike) -> Array:
        return apply(self, x)

    def __hash__(self) -> int:
        # `jax.jit(model)` hashes its function, and arrays cannot be hashed by value.
        return id(self)

    def __eq__(self, other: object) -> bool:
        # JAX's caches compare functions while tracing, where comparing arrays would fail.
        return self is other


class Change(NamedTuple):
    """Turns a core `f` into `x -> gain * f(A x + shift)`.

    Scaling a core's slopes, intercepts and temperatures together scales its values, so this
    touches no weight. `slopes` maps flat rows `p` to `gain * p A`.
    """

    slopes: ArrayMap = lambda slopes: slopes
    gain: Array | float = 1.0
    shift: Array | None = None

    def intercepts(self, intercepts: Array, slopes: Array) -> Array:
        if self.shift is not None:
            intercepts = intercepts + contract("...d,d->...", slopes, self.shift)
        return self.gain * intercepts


class Core(Model):
    """A convex, Lipschitz function whose only contact with its input is through planes."""

    @abc.abstractmethod
    def _planes(self) -> tuple[Array, Array]:
        """The flat slopes and the intercepts of those planes."""

    @abc.abstractmethod
    def _changed(self, change: Change) -> Self:
        """The result takes flat elements."""

    @abc.abstractmethod
    def _slope_set(self, tight: bool) -> SlopeSet:
        """A set that holds every subgradient; unless `tight`, one cheap enough to train with."""

    @abc.abstractmethod
    def _raised(self, amount: float) -> Self:
        """Plus a constant."""

    def _tilted(self, slope: Array) -> Self:
        """Plus a linear function. A core that is trained has this."""
        raise NotImplementedError

    def _slope_range(self) -> tuple[Array, Array]:
        """The least and the greatest of each partial derivative, which it takes far out."""
        slopes, _ = self._planes()
        axes = jnp.eye(slopes.shape[1], dtype=slopes.dtype)
        rates = self._changed(Change(gain=0.0))._evaluate(jnp.vstack([-axes, axes]), DENSE)
        return -rates[: len(axes)], rates[len(axes) :]

    def _map_constrained(self, positive: ArrayMap, gate: ArrayMap) -> Self:
        """Map the arrays that must not be negative, and those that must lie in [0, 1]."""
        return self

    def _core(self) -> "Core":
        return self


def apply(
    model: Model, x: ArrayLike, *, implementation: Implementation = "auto", mesh: Mesh | None = None
) -> Array:
    """Evaluate a model or raw parameters; `model(x)` is the same.

    Args:
        model: Any model, or what `init` or `to_params` returned.
        x: Elements shaped like the model's samples, after any leading batch axes. A frame is read
            by the names of its columns, if the model has them.
        implementation: For a maximum of planes; see `max_affine`.
        mesh: Devices to share the work. A maximum of planes is split as in `max_affine`; any other
            model is copied to each device, and the rows are split.

    Returns:
        One value for each element.
    """
    require_model(model)
    search_named(implementation)
    points = inputs.gather("x", x, model._columns)
    batch_shape("x", points.shape, model.element_shape, "the model takes")
    model, origins = model._centred() if inputs.needs_rounding(points) else (model, ())
    points = inputs.rounded("x", points, origins)
    return _apply(model, points, implementation, sharded.read_mesh(mesh, (model, points)))


def require_model(model: object, name: str = "model") -> None:
    if not isinstance(model, Model):
        raise ValueError(
            f"{name} must be a cnfjax model, not a {type(model).__name__}. "
            "Drivers such as `reconstruct` return a pair: model, report."
        )


def in_one_precision(model: Model, *arrays: Array) -> tuple[Model, list[Array]]:
    leaves, structure = jax.tree.flatten(model)
    cast = as_floats(**{f"array {i}": array for i, array in enumerate([*leaves, *arrays])})
    return jax.tree.unflatten(structure, cast[: len(leaves)]), cast[len(leaves) :]


@eqx.filter_jit
def _apply(model: Model, x: Array, implementation: Implementation, mesh: Mesh | None) -> Array:
    shape = model.element_shape
    model, (x,) = in_one_precision(model, x)

    def evaluate(x: Array, model: Model, mesh: Mesh | None = None) -> Array:
        maximum = functools.partial(max_affine, implementation=implementation, mesh=mesh)
        return model._evaluate(
            x.reshape(*x.shape[: x.ndim - len(shape)], math.prod(shape)), maximum
        )

    if mesh is None:
        return sharded.on_explicit_rows(evaluate, x, model, x.ndim - len(shape))
    if model._is_table:
        return evaluate(x, model, mesh)
    return sharded.map_rows(evaluate, mesh, x, model, x.ndim - len(shape))
