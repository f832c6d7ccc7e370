"""A model taken apart on the host, in float64, for conversion and export."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from cnfjax.arrays import Floats
from cnfjax.models.base import Change, Core, Model
from cnfjax.models.cores.cnf import CNF
from cnfjax.models.cores.max_affine import MaxAffine
from cnfjax.models.functional import Functional
from cnfjax.models.params import constrain
from cnfjax.spaces import Euclidean, Space
from cnfjax.spaces.base import read_space


class Parts(NamedTuple):
    """Those of one `Functional`, with a flat origin and a core of flat elements.

    Attributes:
        dtype: The model's own precision.
    """

    core: Core
    space: Space
    basis: Floats | None
    origin: Floats
    offset: float
    concave: bool
    dtype: np.dtype

    def changed(
        self, slopes: Callable[[Floats], Floats], gain: float = 1.0, shift: Any = None
    ) -> Self:
        """With a `Change` to its core."""
        if isinstance(self.core, MaxAffine):
            # In NumPy, so that nothing compiles for a new number of planes.
            old = np.asarray(self.core.slopes).reshape(len(self.core.slopes), -1)
            intercepts = np.asarray(self.core.intercepts) + (0 if shift is None else old @ shift)
            return self._replace(core=_host_planes(slopes(old), gain * intercepts))
        with jax.enable_x64(True):
            core = self.core._changed(Change(lambda p: slopes(np.asarray(p)), gain, shift))  # type: ignore[arg-type, return-value]
            return self._replace(core=jax.device_get(core))

    def in_coordinates(self) -> Self:
        """With no basis."""
        if (basis := self.basis) is None:
            return self
        return self.changed(lambda slopes: slopes @ basis)._replace(basis=None)

    def in_entries(self) -> Self:
        """With no basis and no space, so that slopes are partial derivatives."""
        flat = self.in_coordinates().changed(lambda slopes: slopes @ self.space.coordinate_matrix)
        return flat._replace(space=Euclidean(self.space.element_shape))

    def around_zero(self) -> Self:
        """With no basis, no space and no origin."""
        shifted = self.in_entries().changed(lambda slopes: slopes, shift=-self.origin)
        return shifted._replace(origin=0 * self.origin)

    def trainable(self) -> Self:
        """With no basis, and a core that has raw parameters."""
        parts = self.in_coordinates()
        if not isinstance(core := parts.core, MaxAffine):
            return parts
        with jax.enable_x64(True):
            network = CNF._of_maximum(core.slopes, core.intercepts, np.float64)
            return parts._replace(core=jax.device_get(network))


def unwrap(model: Model) -> Parts:
    """Planes that are switched off are left out."""
    with jax.numpy_dtype_promotion("standard"):
        dtype = np.dtype(jnp.promote_types(jnp.result_type(*jax.tree.leaves(model), float), "f4"))
    with jax.enable_x64(True):
        model = constrain(jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), model))
        return _parts(jax.device_get(model), dtype)


def _host_planes(slopes: Any, intercepts: Any) -> MaxAffine:
    """The constructor would make JAX arrays of them."""
    return jax.tree.unflatten(_planes_structure(), [slopes, intercepts])


@functools.cache
def _planes_structure() -> Any:
    return jax.tree.structure(jax.eval_shape(MaxAffine, 0.0, 0.0))


def _parts(model: Model, dtype: np.dtype) -> Parts:
    zero = np.zeros(model.element_shape).ravel()
    if not isinstance(model, Functional):
        if isinstance(model, MaxAffine):
            is_on = model.intercepts != -np.inf
            model = _host_planes(model.slopes[is_on], model.intercepts[is_on])
        whole = Parts(model._core(), Euclidean(model.element_shape), None, zero, 0.0, False, dtype)
        return whole if len(model.element_shape) == 1 else whole.changed(lambda slopes: slopes)
    inner, space = _parts(model.core, dtype), read_space(model.space, model.element_shape)
    if model.basis is not None or not isinstance(space, Euclidean):
        basis = None if model.basis is None else np.asarray(model.basis)
        inner = inner.around_zero() if inner.origin.any() else inner.in_entries()
        inner = inner._replace(space=space, basis=basis, origin=zero)
    return inner._replace(
        origin=inner.origin + (0 if model.origin is None else np.ravel(model.origin)),
        offset=(-1 if model.concave else 1) * inner.offset
        + (0.0 if model.offset is None else float(model.offset)),
        concave=inner.concave != model.concave,
    )
