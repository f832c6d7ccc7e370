"""Planes through zero, for a function with `f(t x) = t f(x)`.

A plane that touches such a function at `x`, and stays under it at `x / 2` and `3 x / 2`, has no
intercept. So with those samples added, the usual search finds the slopes and checks the data.
"""

import dataclasses

import numpy as np

from cnfjax.data.contradictions import Contradiction
from cnfjax.data.numbers import Numbers
from cnfjax.data.reading import Given, samples_of
from cnfjax.data.samples import Samples, distinct_rows
from cnfjax.fitting.interpolation.planes import (
    Planes,
    ReconstructionProblem,
    check_size,
    from_gradients,
    from_values,
)
from cnfjax.fitting.interpolation.repair import subgradients

_MULTIPLES = np.array([1, 0.5, 1.5])


def through_samples(problem: ReconstructionProblem, directions: Numbers | None = None) -> Planes:
    """Return planes of the stated shape, by the method that suits what is known."""
    if problem.shape.homogeneous:
        return through_zero(problem)
    if problem.samples.partials is not None:
        return from_gradients(problem, problem.samples.partials)
    return from_values(problem, directions)


def through_zero(problem: ReconstructionProblem) -> Planes:
    """The samples are not centred."""
    samples, shape, allowance, kernel = problem
    lengths = np.linalg.norm(samples.whitening.points, axis=1)
    is_off = (lengths == 0) & (abs(samples.values) > allowance + samples.noise)
    if is_off.any():
        raise Contradiction(
            f"homogeneous=True needs y = 0 where x is 0, as in row {samples.rows[is_off][0]}."
        )
    if not lengths.any():
        return Planes(shape.rounded(shape.least_norm_slope[None]), np.zeros(1), 0.0)
    rays, is_own = _along_rays(samples, np.flatnonzero(lengths), lengths)
    try:
        if rays.partials is not None:
            found = from_gradients(problem._replace(samples=rays), rays.partials)
            return found._replace(intercepts=0 * found.intercepts, own=None)
        check_size(rays, int(shape.bounded.sum()))
        chosen = subgradients(rays, shape, allowance / 4, kernel)
    except Contradiction as error:
        raise Contradiction(
            f"With homogeneous=True each row stands for its multiples. {error}"
        ) from None
    slopes = shape.rounded(chosen.slopes[is_own])
    slopes = slopes[distinct_rows(slopes)[0]]
    return Planes(slopes, np.zeros(len(slopes)), chosen.lipschitz, chosen.repair)


def _along_rays(
    samples: Samples, rows: np.ndarray, lengths: np.ndarray
) -> tuple[Samples, np.ndarray]:
    """Three samples on each ray, and which are the middle ones.

    Those have one length, since how far out a sample lies says nothing.
    """
    factors = np.outer(_MULTIPLES, lengths[rows].mean() / lengths[rows]).reshape(-1, 1)
    rows = np.tile(rows, len(_MULTIPLES))

    def scaled(like: Numbers, array: np.ndarray) -> Numbers:
        return like._replace(nearest=array, remainders=0 * array)

    # With `alpha`, the points have been moved onto their subspace.
    moved = samples.space.from_coordinates(samples.points) if samples.residual else samples.elements
    x = scaled(samples.x, (factors * moved[rows]).reshape(-1, *samples.origin.shape))
    y = scaled(samples.y, samples.sign * factors[:, 0] * samples.values[rows])
    slopes = (
        None
        if samples.partials is None
        else scaled(samples.y, samples.sign * samples.partials[rows])
    )
    given = Given(x, y, slopes, np.ones(len(rows)), samples.space)
    rays = samples_of(given, samples.stated)
    renamed = dataclasses.replace(
        rays, rows=samples.rows[rows[rays.rows]], gradient_step=samples.gradient_step
    )
    return renamed, rays.rows < len(rows) // len(_MULTIPLES)
