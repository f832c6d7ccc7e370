"""Sums, multiples, maxima and minima of models, which are models again."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from cnfjax.models import merging
from cnfjax.models.base import Model, Operators, require_model
from cnfjax.models.combination import OPERATIONS, Combination
from cnfjax.models.inputs import read_element


def maximum(*terms: Model | ArrayLike) -> Model:
    """The pointwise maximum of convex models and numbers.

    If every model is a maximum of planes, so is the result. It is never below any of the numbers.

    Examples:
        >>> from cnfjax import MaxAffine, maximum
        >>> call = maximum(MaxAffine([1.0], [-100.0]), 0)
        >>> call([90.0, 130.0]).tolist()
        [0.0, 30.0]
    """
    return _combined("maximum", *terms)


def minimum(*terms: Model | ArrayLike) -> Model:
    """The pointwise minimum of concave models and numbers, as `maximum` is of convex ones.

    Examples:
        >>> from cnfjax import MaxAffine, minimum
        >>> minimum(MaxAffine([2.0], [0.0]), 5)([1.0, 9.0]).tolist()
        [2.0, 5.0]
    """
    return _combined("minimum", *terms)


def anchor(model: Model, at: ArrayLike = 0.0) -> Model:
    """The model less its tangent plane at a point, so that its minimum is 0, at that point.

    A concave model has its maximum there. At a kink, the plane is that of `jax.grad(model)`. All
    slopes shift by that plane's, so a monotone model does not stay monotone.

    Args:
        model: Any model or raw parameters.
        at: Shaped like an input, or one number for every entry.

    Examples:
        >>> from cnfjax import MaxAffine, anchor
        >>> anchor(MaxAffine([1.0, 3.0], [5.0, 3.0]), at=2.0)([0.0, 2.0, 4.0]).tolist()
        [2.0, 0.0, 0.0]
    """
    require_model(model)
    if model.context_frame is None:
        return merging.anchor(model, at)
    return Combination.of("anchor", [model], [read_element("at", at, model.frame)])


def plus(model: Model, other: Any) -> Model:
    return _combined("sum", model, other)


def times(model: Model, factor: Any) -> Model:
    if model.context_frame is None or isinstance(factor, Model):
        return merging.times(model, factor)
    model, (number,) = merging.with_numbers(model, [factor])
    if isinstance(factor, jax.core.Tracer):
        return Combination.of(
            "multiple", [model], factor=number * jnp.where(number < 0, jnp.nan, 1)
        )
    multiple = Combination.of("multiple", [model], factor=abs(number))
    return Combination.of("negative", [multiple]) if np.less(factor, 0) else multiple


def _combined(operation: str, *terms: Any) -> Model:
    models = [term for term in terms if isinstance(term, Model)]
    if all(model.context_frame is None for model in models):
        return OPERATIONS[operation](*terms)
    numbers = [term for term in terms if not isinstance(term, Model)]
    return Combination.of(operation, *merging.with_numbers(models, numbers))


Operators.plus = plus
Operators.times = times
