"""A ridge that tunes itself, with one strength for each array of parameters.

This is the evidence rule of MacKay, "Bayesian interpolation" (1992). An array's precision becomes
the number of its parameters that the data determines, over their squared distance from their prior
mean. So an array that the data does not need is pulled back and stays there. The gradients' second
moments stand in for the curvature.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

from cnfjax.numerics import namespace

_FIRST_PRECISION = 10.0
_FREE_PRECISION = 0.1
_FREE = "affine", "log_weights", "log_temperatures", "log_excess"
_MEMORY = 0.99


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
    """The state of `self_tuning_ridge`. All but the last two have an entry for each parameter.

    Attributes:
        means: The values toward which the ridge pulls.
        offsets: The parameters less their means, at the last step.
        moments: A running mean of the squared gradients.
        strengths: The penalty is `strengths . offsets^2 / 2`.
        groups: Group 0 keeps a weak, fixed ridge.
        precisions: One for each group.
        scale: See `Prior`.
    """

    means: Any
    offsets: Any
    moments: Any
    strengths: Any
    groups: Any
    is_plane: Any
    precisions: Any
    scale: Any

    def with_prior(self, prior: Prior) -> "Ridge":
        means = np.asarray(self.means) * ~(np.asarray(self.is_plane) & prior.sparse)
        return self._replace(means=means, scale=means.dtype.type(prior.scale))

    def retuned(self, noise: Array, observations: Array, batch_size: int) -> "Ridge":
        """For a loss that is the root of a mean, and so is about `noise` at its best."""
        # With such a loss, a batch's squared gradient is its curvature over its size.
        from_data = observations * batch_size * self.moments / (self.scale * noise**2)
        shares = from_data / (from_data + self.precisions[self.groups])
        determined, distances = jax.ops.segment_sum(
            jnp.stack([shares, self.offsets**2], 1), self.groups, len(self.precisions)
        ).T
        is_tuned = (np.arange(len(distances)) > 0) & self.moments.any()
        found = (determined / (distances + 1e-12)).clip(1e-2, 1e6)
        precisions = jnp.where(is_tuned, found, self.precisions)
        strengths = (self.scale * noise / observations * precisions)[self.groups]
        return self._replace(precisions=precisions, strengths=strengths)


def self_tuning_ridge() -> optax.GradientTransformation:
    """The penalty that `fit` trains under, for an `optimizer=` of your own to keep.

    It adds the gradient of a ridge on each array of parameters. `fit` sets the strengths from the
    held-out error as it trains; in any other loop they stay zero. They can be large, so follow it
    with an optimiser that scales its steps, as Adam does.

    Examples:
        >>> import optax
        >>> from cnfjax import self_tuning_ridge
        >>> optimizer = optax.chain(self_tuning_ridge(), optax.nadam(1e-2))
    """
    return optax.GradientTransformation(_initial, _penalised)


def map_ridges(function: Callable[[Ridge], Ridge], state: Any) -> Any:
    """An optimiser's state, with each ridge in it changed."""
    return jax.tree.map(lambda n: function(n) if _is_ridge(n) else n, state, is_leaf=_is_ridge)


def has_ridge(state: Any) -> bool:
    return any(map(_is_ridge, jax.tree.leaves(state, _is_ridge)))


def _is_ridge(node: Any) -> bool:
    return isinstance(node, Ridge)


def _initial(params: Any) -> Ridge:
    paths, leaves = zip(*jax.tree.leaves_with_path(params), strict=True)
    keys = [[getattr(entry, "key", None) for entry in path] or [None] for path in paths]
    groups = [0 if key[-1] in _FREE else group for group, key in enumerate(keys, 1)]
    planes = [key[-1] in ("planes", "projection") and "full_norm" not in key for key in keys]
    sizes = [leaf.size for leaf in leaves]
    means = namespace(*leaves).concatenate([leaf.ravel() for leaf in leaves])
    zeros = np.zeros(means.shape, means.dtype)
    precisions = np.array([_FREE_PRECISION] + [_FIRST_PRECISION] * len(leaves), means.dtype)
    labels = np.repeat(np.array(groups, np.int32), sizes), np.repeat(planes, sizes)
    return Ridge(means, zeros, zeros, zeros, *labels, precisions, means.dtype.type(1))


def _penalised(gradients: Any, ridge: Ridge, params: Any) -> tuple[Any, Ridge]:
    gradient, as_tree = ravel_pytree(gradients)
    offsets = ravel_pytree(params)[0] - ridge.means
    moments = _MEMORY * ridge.moments + (1 - _MEMORY) * gradient**2
    penalised = as_tree(gradient + ridge.strengths * offsets)
    return penalised, ridge._replace(offsets=offsets, moments=moments)
