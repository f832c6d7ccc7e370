"""Upper bounds on a model's Lipschitz constant."""

import equinox as eqx
import jax.numpy as jnp
from jax import Array, lax

from cnfjax.models.base import Change, Core, Model, in_one_precision, require_model
from cnfjax.models.cores.cnf import CNF
from cnfjax.models.cores.max_affine import MaxAffine
from cnfjax.models.lipschitz import slope_sets
from cnfjax.models.lipschitz.slope_sets import spectral_norm
from cnfjax.numerics import contract

_MAX_TIGHT_DIM = 256
_PASSES = 6
# No direction counts for less than this, so undoing a warp magnifies errors by at most its inverse.
_LEAST_STRETCH = 0.15


def lipschitz_bound(model: Model) -> Array:
    """A proven upper bound on the model's Lipschitz constant, in the norm of its space.

    For a maximum of planes it is the largest norm of a slope, rounded up. For a network it comes
    from ellipsoids that hold each unit's slopes, and its gradient treats their tuning as fixed.

    Example:
        >>> from cnfjax import MaxAffine, lipschitz_bound
        >>> round(float(lipschitz_bound(MaxAffine([[3.0, 4.0], [1.0, 0.0]], [0.0, 0.0]))), 4)
        5.0
    """
    require_model(model)
    return _lipschitz_bound(model)


def product_bound(model: Model) -> Array:
    """The paper's bound for a CNF (Lemma 5.5): the product of its layers' spectral norms.

    A skip adds its own norm at its layer. `lipschitz_bound` is usually many times smaller.
    """
    require_model(model)
    return _product_bound(model)


def quick_bound(core: Core) -> Array:
    """Never below `lipschitz_bound`, and cheap enough for every step of training."""
    slopes = core._slope_set(tight=False)
    return slope_sets.max_norm(slopes) + slopes.rounding


@eqx.filter_jit
def _lipschitz_bound(model: Model) -> Array:
    core = in_one_precision(model)[0]._core()
    if isinstance(core, MaxAffine):
        return core._slope_set(tight=False).radius
    dim, quick = core._planes()[0].shape[1], quick_bound(core)
    if dim > _MAX_TIGHT_DIM:
        return quick
    rounding = 2 * core._slope_set(tight=False).rounding / _LEAST_STRETCH

    def enclose(emphasis: Array, _: None) -> tuple[Array, Array]:
        """Fit the ellipsoids in coordinates that stretch the directions which decide the bound."""
        shares, axes = jnp.linalg.eigh(emphasis)
        stretches = jnp.sqrt(jnp.maximum(shares / shares.max(), _LEAST_STRETCH**2))[None]
        warped = core._changed(Change(lambda p: contract("nd,da->na", p, axes * stretches)))
        slopes = warped._slope_set(tight=True)
        slopes = slopes._replace(
            centre=contract("a,da->d", slopes.centre, axes / stretches),
            rows=contract("na,da->nd", slopes.rows, axes / stretches),
            radius=slopes.radius / stretches.min(),
        )
        bound, found = slope_sets.tuned_max_norm(slopes)
        return lax.stop_gradient(0.7 * emphasis + 0.3 * found), bound + rounding

    _, bounds = lax.scan(enclose, jnp.eye(dim, dtype=quick.dtype) / dim, None, _PASSES)
    return jnp.minimum(quick, jnp.where(jnp.isnan(bounds), jnp.inf, bounds).min())


@eqx.filter_jit
def _product_bound(model: Model) -> Array:
    network = in_one_precision(model)[0]._core()
    if not isinstance(network, CNF):
        raise ValueError(
            "product_bound is for a Definition 2.2 network, such as `init`, `to_cnf` and "
            "`fit(strict=True)` make. `lipschitz_bound` takes any model."
        )
    bound = spectral_norm(network._planes()[0])
    for layer in network.layers:
        if layer.weights is not None:
            bound = bound * spectral_norm(layer.weights)
        if layer.skips is not None:
            bound = bound + spectral_norm(network._in_full(layer.skips))
    return bound + network._underflow()
