"""Adam with a ridge that tunes itself, one strength for each array of parameters.

This is MacKay's evidence rule. An array's precision becomes the number of its parameters that the
data determines, over their squared distance from their prior mean. So an array that the data does
not need is pulled back and stays there. Adam's second moments stand in for the curvature.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from cnfjax.arrays import Floats, Indices

_PEAK_RATE = 0.02
_FIRST_PRECISION, _FREE_PRECISION = 10.0, 0.1
_FREE = "affine", "log_weights", "log_temperatures"
_DECAY = 0.99
ADAM = optax.scale_by_adam(b2=_DECAY)


class Prior(NamedTuple):
    """
    Attributes:
        scale: 1 is the rule as derived. It overrates how many parameters are determined, so less
            often suits data without noise.
        sparse: Pull planes to zero, which removes terms, and not to their start.
    """

    scale: float
    sparse: bool = False


class Ridge(NamedTuple):
    """
    Attributes:
        means: Those of the prior, for each parameter.
        groups: Each parameter's group. Group 0 keeps a weak, fixed ridge.
        precisions: One for each group.
    """

    means: Floats
    groups: Indices
    precisions: Floats
    prior_scale: float

    @classmethod
    def initial(cls, start: Any, prior: Prior) -> "Ridge":
        means, groups = [], []
        for group, (path, leaf) in enumerate(jax.tree.leaves_with_path(start), 1):
            part, name = (getattr(path[index], "key", None) for index in (0, -1))
            is_sparse = prior.sparse and name in ("planes", "projection") and part != "full_norm"
            means.append(np.ravel(leaf) * np.float64(not is_sparse))
            groups.append(np.full(leaf.size, 0 if name in _FREE else group))
        precisions = np.append(_FREE_PRECISION, np.full(np.hstack(groups).max(), _FIRST_PRECISION))
        return cls(np.hstack(means), np.hstack(groups), precisions, prior.scale)

    def weight_decay(self, error: float, observations: float) -> Floats:
        """The ridge's curvature, on the scale of a loss that is the root of a mean."""
        return (self.prior_scale * error / observations * self.precisions)[self.groups]

    def retuned(
        self, flat: Floats, curvatures: Floats, error: float, observations: float
    ) -> "Ridge":
        from_data = observations * curvatures / (self.prior_scale * error**2)
        determined = np.bincount(
            self.groups, from_data / (from_data + self.precisions[self.groups])
        )
        distances = np.bincount(self.groups, np.square(flat - self.means))
        precisions = (determined / (distances + 1e-12)).clip(1e-2, 1e6)
        return self._replace(precisions=np.append(_FREE_PRECISION, precisions[1:]))


def adam_step(
    flat: Array, gradient: Array, state: Any, steps: Array, means: Array, decay: Array
) -> tuple[Array, Any]:
    """The ridge acts implicitly, so that no strength of it can make a step unstable."""
    taken = state.count.astype(flat.dtype)
    warm_up, cool_down = (taken + 1) / (0.03 * steps + 1), (steps - taken) / (0.7 * steps)
    rate = _PEAK_RATE * jnp.minimum(1, jnp.minimum(warm_up, cool_down))
    update, state = ADAM.update(gradient, state)
    reach = rate / (jnp.sqrt(state.nu / (1 - _DECAY ** (taken + 1))) + 1e-8)
    return means + (flat - rate * update - means) / (1 + reach * decay), state
