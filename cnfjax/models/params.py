"""Raw parameters: pytrees that are convex for every value of their leaves."""

import dataclasses
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from cnfjax.models.base import Change, Core, Maximum, Model, require_model
from cnfjax.models.functional import Functional
from cnfjax.spaces import Space


class Units(NamedTuple):
    """Constants, not leaves, that turn `f` into `offset ± gain * f(z / scales)`.

    Here `z` is `x - origin` in the coordinates of the space.
    """

    element_shape: tuple[int, ...]
    origin: tuple[float, ...]
    scales: tuple[float, ...]
    offset: float
    gain: float
    concave: bool
    space: Space | None = None
    columns: tuple[str, ...] | None = None

    def place(self, core: Core) -> Functional:
        dtype = jax.tree.leaves(core)[0].dtype
        factors = jnp.asarray([[self.gain / scale for scale in self.scales]], dtype)
        return Functional(
            core._changed(Change(lambda slopes: slopes * factors, self.gain)),
            space=self.space,
            origin=jnp.asarray(self.origin, dtype).reshape(self.element_shape),
            offset=jnp.asarray(self.offset, dtype),
            concave=self.concave,
            columns=self.columns,
        )


class Params(Model):
    """What `init` and `to_params` return. Every leaf is a floating-point array, free to train.

    Attributes:
        unconstrained: Laid out like the model, with weights before their softplus and gates before
            their sigmoid. It is no model itself.
        units: Those of the data, from `to_params`, so that the leaves can be of order one.
    """

    unconstrained: Core
    units: Units | None = eqx.field(default=None, static=True)

    @property
    def element_shape(self) -> tuple[int, ...]:
        return (self.unconstrained if self.units is None else self.units).element_shape

    @property
    def _space(self) -> Space | None:
        return None if self.units is None else self.units.space

    @property
    def _columns(self) -> tuple[str, ...] | None:
        return None if self.units is None else self.units.columns

    @property
    def _is_concave(self) -> bool:
        return self.units is not None and self.units.concave

    def _centred(self) -> tuple[Model, tuple[ArrayLike, ...]]:
        if (units := self.units) is None:
            return self, ()
        centred = Params(self.unconstrained, units._replace(origin=(0.0,) * len(units.origin)))
        return centred, (np.reshape(units.origin, units.element_shape),)

    def _evaluate(self, x: Array, maximum: Maximum) -> Array:
        return constrain(self)._evaluate(x, maximum)

    def _core(self) -> Core:
        return constrain(self)._core()


def constrain(params: Model) -> Model:
    """The admissible weights that raw parameters stand for: softplus weights and sigmoid gates.

    Parameters from `init` give a `CNF`. Those that `to_params` made of a driver's model give a
    `Functional` again. A model that is already admissible comes back as it is.

    Example:
        >>> import jax
        >>> from cnfjax import constrain, init
        >>> network = constrain(init(jax.random.key(0), 3))
        >>> bool(network.layers[0].weights.min() >= 0)
        True
    """
    require_model(params, "params")
    if isinstance(params, Functional):
        return dataclasses.replace(params, core=constrain(params.core))
    if not isinstance(params, Params):
        return params
    core = params.unconstrained._map_constrained(jax.nn.softplus, jax.nn.sigmoid)
    return core if params.units is None else params.units.place(core)


def unconstrain(core: Core) -> Params:
    """The inverse of `constrain`. Weights of 0 and gates of 0 or 1 move just inside their range."""
    return Params(core._map_constrained(inverse_softplus, _logit))


def inverse_softplus(positive: Array) -> Array:
    positive = jnp.maximum(positive, 1e-12)
    return positive + jnp.log(-jnp.expm1(-positive))


def _logit(gates: Array) -> Array:
    return jax.scipy.special.logit(gates.clip(1e-5, 1 - 1e-5))
