"""The sizes that Theorem 5.1 prescribes for a uniform error."""

import math
from dataclasses import dataclass
from fractions import Fraction

from cnfjax.arguments import positive_integer, positive_number


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The result of `uniform_recipe`.

    Attributes:
        delta: Sample the function on a net of its domain with this distance.
        alpha: The directions may be confined to a subspace that is this close to the whole
            domain, once the domain is centred.
        eta: Take the directions from `ball_net(dim, lipschitz, eta)`.
        max_directions: The theorem's bound on how many directions such a net needs.
    """

    delta: float
    alpha: float
    eta: float
    max_directions: int


def uniform_recipe(*, lipschitz: float, diameter: float, epsilon: float, dim: int) -> Recipe:
    """What it takes for formula (3.1) to be within `epsilon` everywhere on a convex domain.

    For a convex function with that Lipschitz constant the error is at most
    `2 L delta + 2 L alpha + eta D`, which these sizes make three quarters of `epsilon`.

    Args:
        lipschitz: The function's Lipschitz constant L on the domain.
        diameter: The domain's diameter D.
        epsilon: The error to stay below.
        dim: The dimension of the space, or subspace, of the directions.

    Example:
        >>> from cnfjax import ball_net, box_net, reconstruct, uniform_recipe
        >>> recipe = uniform_recipe(lipschitz=2, diameter=2, epsilon=0.1, dim=1)
        >>> x = box_net(-1, 1, recipe.delta)
        >>> model, _ = reconstruct(x, x**2, directions=ball_net(1, 2, recipe.eta), lipschitz=2)
        >>> abs(float(model([0.3])) - 0.09) < 0.1
        True
    """
    lipschitz = positive_number("lipschitz", lipschitz)
    diameter, epsilon = positive_number("diameter", diameter), positive_number("epsilon", epsilon)
    per_dimension = 1 + 16 * Fraction(str(lipschitz)) * Fraction(str(diameter)) / Fraction(
        str(epsilon)
    )
    return Recipe(
        delta=epsilon / (4 * lipschitz),
        alpha=epsilon / (16 * lipschitz),
        eta=epsilon / (8 * diameter),
        max_directions=math.floor(per_dimension ** positive_integer("dim", dim)),
    )
