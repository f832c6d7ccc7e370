"""`init_smooth`: the smooth family for a training loop, with any context and shape."""

import dataclasses
from typing import Any

from jax import Array
from numpy.typing import ArrayLike

from cnfjax.arguments import positive_integer, positive_number, read_monotone
from cnfjax.models.architectures.base import draw
from cnfjax.models.architectures.contextual import Contextual
from cnfjax.models.architectures.shaped import shaped
from cnfjax.models.architectures.smooth import Smooth
from cnfjax.models.params import Params


def init_smooth(
    key: Array,
    dim: int,
    *,
    context: int = 0,
    hinges: int = 32,
    norms: int = 8,
    logsumexps: int = 8,
    planes: int = 48,
    monotone: ArrayLike | None = None,
    lipschitz: float | None = None,
    strong_convexity: float | None = None,
) -> Params:
    """Raw parameters of a smooth network, convex for every value of their leaves.

    It is an affine function plus smooth maxima, norms and hinges of planes, as in `fit`, and so
    learns from gradients and has a Hessian. It always has a norm of rank `min(dim, 128)` and, up to
    128 dimensions, hinges along each axis. The start suits inputs and values of mean 0
    and variance 1, and Adam at a rate near 0.01.

    Args:
        key: A JAX random key.
        dim: The length of an input.
        context: The length of a context, likewise scaled, on which it may depend in any way. Call
            it as `params(x, context)`. Convexity and any shape hold for every context.
        hinges: How many terms `sqrt(z^2 + t^2)` of one plane `z`.
        norms: How many terms `sqrt(|z|^2 + t^2)` of four planes.
        logsumexps: How many terms `t log mean exp(z / t)` of eight planes.
        planes: How many planes one more, large log-sum-exp has. Each of these counts may be 0.
        monotone: +1 for increasing, -1 for decreasing, 0 for free; one for all entries or each.
        lipschitz: A bound on `lipschitz_bound`. Like `monotone`, it holds for any leaves.
        strong_convexity: Add a trainable quadratic whose eigenvalues are at least this. The model
            starts near `|x|^2 / 2`, and has no Lipschitz constant. With 0 it also has a trainable
            power, and may be `monotone`, which leaves the quadratic out.

    Examples:
        >>> import jax
        >>> from cnfjax import init_smooth
        >>> params = init_smooth(jax.random.key(0), 3, strong_convexity=0.5)
        >>> hessian = jax.jit(jax.hessian(params))(jax.numpy.ones(3))
        >>> bool(jax.numpy.linalg.eigvalsh(hessian).min() >= 0.5)
        True
    """
    dim = positive_integer("dim", dim)
    counts = {"hinges": hinges, "norms": norms, "logsumexps": logsumexps, "planes": planes}
    hinges, norms, logsumexps, planes = (
        positive_integer(name, count, or_zero=True) for name, count in counts.items()
    )
    is_monotone = read_monotone(monotone, (dim,)).any()
    mu = _read_strong_convexity(strong_convexity, lipschitz, is_monotone)
    has_power = mu == 0
    mu = None if is_monotone else mu
    architecture: Any = Smooth(
        tuple(shape for shape in ((1, planes), (logsumexps, 8)) if all(shape)),
        tuple(shape for shape in ((hinges, 1), (norms, 4)) if all(shape)),
        full_norm=True,
        column_hinges=True,
        strong_convexity=mu,
        accelerated=True,
        power=has_power,
    )
    context = positive_integer("context", context, or_zero=True)
    if context:
        inner = dataclasses.replace(architecture, strong_convexity=mu and 0.0)
        architecture = Contextual(
            inner, context, 12, tempered=False, rank=2, strong_convexity=mu or 0.0
        )
    parameterisation = shaped(architecture, dim, monotone, lipschitz)
    return Params(draw(architecture, key, dim), architecture=parameterisation)


def _read_strong_convexity(value: Any, lipschitz: Any, is_monotone: Any) -> float | None:
    if value is None:
        return None
    mu = positive_number("strong_convexity", value, or_zero=True)
    if lipschitz is not None or (mu and is_monotone):
        raise ValueError(
            "strong_convexity adds a quadratic, whose slopes have no bound. Leave out either it, "
            "or lipschitz and monotone; only strong_convexity=0 goes with monotone."
        )
    return mu
