"""What every model is: a pytree that evaluates itself, around a convex core."""

import abc
import math
from collections.abc import Callable
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from cnfjax.kernel import Implementation, as_floats
from cnfjax.models.numerics import contract
from cnfjax.models.slope_sets import SlopeSet

ArrayMap = Callable[[Array], Array]


class Model(eqx.Module):
    """Constructors check no values, because JAX calls them with tracers and placeholders."""

    @property
    @abc.abstractmethod
    def element_shape(self) -> tuple[int, ...]:
        """The shape of one input."""

    @abc.abstractmethod
    def _evaluate(self, x: Array, implementation: Implementation) -> Array:
        """Values at points whose element axes are flattened into the last one."""

    @abc.abstractmethod
    def _core(self) -> "Core":
        """A convex model with the same slopes, up to their sign."""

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
        rates = self._changed(Change(gain=0.0))._evaluate(jnp.vstack([-axes, axes]), "dense")
        return -rates[: len(axes)], rates[len(axes) :]

    def _map_constrained(self, positive: ArrayMap, gate: ArrayMap) -> Self:
        """Map the arrays that must not be negative, and those that must lie in [0, 1]."""
        return self

    def _core(self) -> "Core":
        return self


def apply(model: Model, x: ArrayLike, *, implementation: Implementation = "auto") -> Array:
    """Evaluate a model or raw parameters; `model(x)` is the same.

    Args:
        model: Any model, or what `init` or `to_params` returned.
        x: Elements shaped like the model's samples, after any leading batch axes.
        implementation: For a maximum of planes; see `max_affine`.

    Returns:
        One value for each element.
    """
    require_model(model)
    (x,) = as_floats(x=x)
    return _apply(model, x, implementation)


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
def _apply(model: Model, x: Array, implementation: Implementation) -> Array:
    shape = model.element_shape
    batch = x.shape[: max(0, x.ndim - len(shape))]
    if x.shape != batch + shape:
        raise ValueError(
            f"x is shaped {x.shape}, but the model takes elements shaped {shape} "
            "after any batch axes."
        )
    model, (x,) = in_one_precision(model, x)
    return model._evaluate(x.reshape(*batch, math.prod(shape)), implementation)
