"""The Levenberg-Marquardt method, under a ridge that follows the held-out error.

See Moré, "The Levenberg-Marquardt algorithm: implementation and theory" (1977).
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from cnfjax.arrays import Floats

_TRIALS = 8


class Iterate(NamedTuple):
    """The errors are roots of mean losses."""

    flat: Floats
    training_error: float
    error: float


class LeastSquares(NamedTuple):
    """
    Attributes:
        training, held_out: The mean loss, of flat parameters.
        linearised: Half the training loss's Gauss-Newton matrix, and half its gradient.
        readings: How many numbers it is trained on.
    """

    training: Callable[[Floats], float]
    held_out: Callable[[Floats], float]
    linearised: Callable[[Floats], tuple[Floats, Floats]]
    readings: float


def iterates(problem: LeastSquares, flat: Floats, mean: Floats, patience: int) -> Iterator[Iterate]:
    """Yield the start, and each step until so many have not lowered the held-out error.

    The ridge is that of a standard normal prior around `mean`, with that error for the noise.
    """
    loss = problem.training(flat)
    least = problem.held_out(flat)
    yield Iterate(flat, loss**0.5, least**0.5)
    damping = 1e-2 * least**0.5 + 1e-12
    shares = np.ones(len(flat))
    last = 0 * flat
    waited = 0
    while waited < patience and np.isfinite(loss + least):
        ridge = least / problem.readings
        curvature, slope = problem.linearised(flat)
        slope = slope + ridge * (flat - mean)
        cost = loss + ridge * np.square(flat - mean).sum()
        for _ in range(_TRIALS):
            step = -np.linalg.solve(curvature + np.diag(ridge + damping * shares), slope)
            trial = flat + step
            new = problem.training(trial)
            if new + ridge * np.square(trial - mean).sum() < cost:
                # A parameter that keeps its direction is held back by damping that others need.
                shares = (shares * np.where(step * last > 0, 0.6, 2)).clip(1e-4, 1)
                flat, loss, last = trial, new, step
                damping = max(damping / 3, 1e-13)
                break
            damping *= 4
        held_out = problem.held_out(flat)
        yield Iterate(flat, loss**0.5, held_out**0.5)
        least, waited = (held_out, 0) if held_out < least else (least, waited + 1)


def as_vector(tree: Any) -> Floats:
    """Unlike `ravel_pytree`, this compiles nothing."""
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)], dtype=float)
