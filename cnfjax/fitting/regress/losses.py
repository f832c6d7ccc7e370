"""The `loss`, `delta` and `quantile` arguments."""

from typing import Literal, get_args

from cnfjax.arguments import positive_number
from cnfjax.notices import brief
from cnfjax.solvers.regression.problem import Loss

LossName = Literal["squared", "huber", "quantile", "expectile", "log"]

# In standard deviations of normal noise, the Huber threshold that is 95% as efficient as squares.
HUBER_THRESHOLD = 1.345


def read_loss(name: str, delta: float | None, quantile: float | None, concave: bool) -> Loss:
    """Return the loss for values that are meant to be convex.

    Huber's with no `delta` is the median's, until the noise has been estimated. The log loss is
    a series of squared ones.
    """
    if not isinstance(name, str) or name not in get_args(LossName):
        raise ValueError(
            f"loss must be one of {get_args(LossName)}, not {brief(name)}: the gap needs a convex "
            "loss whose conjugate is known. `fit` takes any function."
        )
    options = ("delta", delta, ["huber"]), ("quantile", quantile, ["quantile", "expectile"])
    for option, value, owners in options:
        if value is not None and name not in owners:
            raise ValueError(
                f'{option} has no effect on the {name} loss. Pass loss="{owners[0]}" too.'
            )
    if name in ("squared", "log"):
        return Loss()
    if delta is not None:
        return huber(positive_number("delta", delta))
    level = 0.5 if quantile is None else positive_number("quantile", quantile)
    if level >= 1:
        raise ValueError(f"quantile must lie between 0 and 1, such as 0.9, not {level:g}.")
    if name == "expectile":
        return Loss(level=1 - level if concave else level)
    return Loss(0, -level, 1 - level) if concave else Loss(0, level - 1, level)


def huber(delta: float) -> Loss:
    return Loss(1, -delta, delta)
