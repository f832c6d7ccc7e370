"""Upper bounds on a model's Lipschitz constant."""

import equinox as eqx
from jax import Array

from cnfjax.models.base import Model, in_one_precision, require_model
from cnfjax.models.cores.cnf import CNF
from cnfjax.models.uncompiled import compiled_unless_in_numpy


def lipschitz_bound(model: Model) -> Array:
    """A proven upper bound on the model's Lipschitz constant, in the norm of its space.

    For a maximum of planes it is the largest norm of a slope, rounded up. For a network it comes
    from ellipsoids that hold each unit's slopes, and its gradient treats their tuning as fixed.

    Examples:
        >>> from cnfjax import MaxAffine, lipschitz_bound
        >>> round(float(lipschitz_bound(MaxAffine([[3.0, 4.0], [1.0, 0.0]], [0.0, 0.0]))), 4)
        5.0
    """
    require_model(model)
    return _lipschitz_bound(model)


def product_bound(model: Model) -> Array:
    """A loose bound for a CNF: the product of its layers' spectral norms.

    A skip adds its own norm at its layer. `lipschitz_bound` is usually many times smaller.

    Examples:
        >>> from cnfjax import MaxAffine, product_bound, to_cnf
        >>> round(float(product_bound(to_cnf(MaxAffine([-1.0, 2.0], [0.0, 0.0])))), 2)
        2.24
    """
    require_model(model)
    return _product_bound(model)


@compiled_unless_in_numpy
def _lipschitz_bound(model: Model) -> Array:
    return model.convex_core.lipschitz_bound()


@eqx.filter_jit
def _product_bound(model: Model) -> Array:
    network = in_one_precision(model).convex_core
    if not isinstance(network, CNF):
        raise ValueError(
            "product_bound is for a piecewise-linear network, such as `init`, `to_cnf` and "
            "`fit(strict=True)` make. `lipschitz_bound` takes any model."
        )
    return network.product_bound()
