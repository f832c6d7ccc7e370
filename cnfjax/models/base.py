"""What every model is: a pytree that evaluates itself and bounds its own slopes."""

import abc
import math

import equinox as eqx
from jax import Array
from jax.typing import ArrayLike

from cnfjax.kernel import Implementation, as_floats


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
    def _lipschitz_bound(self) -> Array: ...

    def __call__(self, x: ArrayLike) -> Array:
        return apply(self, x)

    def __hash__(self) -> int:
        # `jax.jit(model)` hashes its function, and arrays cannot be hashed by value.
        return id(self)


def apply(model: Model, x: ArrayLike, *, implementation: Implementation = "auto") -> Array:
    """Evaluate a model; `model(x)` is the same.

    Args:
        model: What `reconstruct` or `from_directions` returned.
        x: Elements shaped like the model's samples, after any leading batch axes.
        implementation: See `max_affine`.

    Returns:
        One value for each element.
    """
    _require_model(model)
    (x,) = as_floats(x=x)
    return _apply(model, x, implementation)


def lipschitz_bound(model: Model) -> Array:
    """A proven upper bound on the model's Lipschitz constant, in the Euclidean norm.

    For a maximum of planes it is the largest norm of a slope, rounded up.
    """
    _require_model(model)
    return _lipschitz_bound(model)


@eqx.filter_jit
def _lipschitz_bound(model: Model) -> Array:
    return model._lipschitz_bound()


@eqx.filter_jit
def _apply(model: Model, x: Array, implementation: Implementation) -> Array:
    shape = model.element_shape
    batch = x.shape[: max(0, x.ndim - len(shape))]
    if x.shape != batch + shape:
        raise ValueError(
            f"x is shaped {x.shape}, but the model takes elements shaped {shape} "
            "after any batch axes."
        )
    return model._evaluate(x.reshape(*batch, math.prod(shape)), implementation)


def _require_model(model: object) -> None:
    if not isinstance(model, Model):
        raise ValueError(
            f"model must be a cnfjax model, not a {type(model).__name__}. "
            "`reconstruct` returns a pair: model, report."
        )
