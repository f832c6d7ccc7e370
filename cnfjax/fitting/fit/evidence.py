"""Adam with a ridge that tunes itself, one strength for each array of parameters.

This is MacKay's evidence rule. An array's precision becomes the number of its parameters that the
data determines, over their squared distance from their anchor. So an array that the data does not
need is pulled back and stays there. Adam's second moments stand in for the curvature.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from cnfjax.arrays import Floats, Indices

_PEAK_RATE = 0.02
_FIRST_PRECISION, _FREE_PRECISION = 10.0, 0.1
_DECAY = 0.99
ADAM = optax.scale_by_adam(b2=_DECAY)


class Ridge(NamedTuple):
    """
    Attributes:
        anchors: Where each parameter is pulled to.
        groups: Each parameter's group. Group 0 keeps a weak, fixed ridge.
        precisions: One for each group.
        caution: 1 is the rule as derived. It overrates how many parameters are determined, so less
            often suits data without noise.
    """

    anchors: Floats
    groups: Indices
    precisions: Floats
    caution: float

    @classmethod
    def initial(cls, anchors: Floats, groups: Indices, caution: float) -> "Ridge":
        precisions = np.append(_FREE_PRECISION, np.full(groups.max(), _FIRST_PRECISION))
        return cls(anchors, groups, precisions, caution)

    def pulls(self, error: float, observations: float) -> Floats:
        """The ridge's curvature, on the scale of a loss that is the root of a mean."""
        return (self.caution * error / observations * self.precisions)[self.groups]

    def retuned(
        self, flat: Floats, curvatures: Floats, error: float, observations: float
    ) -> "Ridge":
        from_data = observations * curvatures / (self.caution * error**2)
        determined = np.bincount(
            self.groups, from_data / (from_data + self.precisions[self.groups])
        )
        distances = np.bincount(self.groups, np.square(flat - self.anchors))
        precisions = (determined / (distances + 1e-12)).clip(1e-2, 1e6)
        return self._replace(precisions=np.append(_FREE_PRECISION, precisions[1:]))


def adam_step(
    flat: Array, gradient: Array, state: Any, steps: Array, anchors: Array, pulls: Array
) -> tuple[Array, Any]:
    """The ridge acts implicitly, so that no strength of it can make a step unstable."""
    taken = state.count.astype(flat.dtype)
    warm_up, cool_down = (taken + 1) / (0.03 * steps + 1), (steps - taken) / (0.7 * steps)
    rate = _PEAK_RATE * jnp.minimum(1, jnp.minimum(warm_up, cool_down))
    update, state = ADAM.update(gradient, state)
    reach = rate / (jnp.sqrt(state.nu / (1 - _DECAY ** (taken + 1))) + 1e-8)
    return anchors + (flat - rate * update - anchors) / (1 + reach * pulls), state
