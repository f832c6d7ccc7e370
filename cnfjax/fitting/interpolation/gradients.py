"""Estimates of the gradient at each sample, from the values alone.

A cubic radial spline (Fasshauer, "Meshfree Approximation Methods with Matlab", 2007) passes through
nearby samples. Its metric is picked by leave-one-out error, and stretches the directions in which
the slope varies, but not those so faint that they may be noise. Where the values span many orders
of magnitude, the small ones get splines of their own.
"""

from collections.abc import Iterator

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from cnfjax.arrays import Floats, Indices
from cnfjax.data.whitening import Whitening
from cnfjax.fitting.interpolation.bulk import LOW_DIMENSION
from cnfjax.progress import Track

_PATCH_SIZE = 1000
# Samples that lie this densely in few dimensions need only small patches, with a quadratic tail.
_DENSE = 4000
_SMALL_PATCH_PER_AXIS = 48
# Where those do worst, as at the tip of a cone, so many cells get a large patch after all.
_HARD_CELLS = 4
_RIDGE = 1e-8  # of the mean kernel value; nearly dependent samples blow up without it
_METRIC_ROUNDS = 3
_FAINT = 1e-2
_SCALES = 5
_SCALE_RATIO = 1e-3


def estimate_gradients(whitening: Whitening, values: Floats, track: Track) -> Floats:
    """Differentiate cubic splines through overlapping patches of the samples."""
    points = whitening.points[:, : whitening.rank]
    rank = whitening.rank
    patch_size = max(_PATCH_SIZE, 4 * rank)
    spread_out = np.unique(np.linspace(0, len(points) - 1, patch_size).astype(int))
    metric = _learn_metric(
        points[spread_out], values[spread_out], whitening.standard.matrix[:rank, :rank]
    )
    placed = points @ metric
    gradients = np.empty_like(points)

    def estimate(cell: Indices, near: Indices, size: int, has_squares: bool) -> float:
        """Fill up the cell with those of the `near` samples that are nearest to its box."""
        own = placed[cell]
        near = np.setdiff1d(near, cell, assume_unique=True)
        around = placed[near]
        distances = np.linalg.norm(around - around.clip(own.min(0), own.max(0)), axis=1)
        distances += 1e-3 * np.linalg.norm(around - own.mean(0), axis=1)
        patch = np.append(cell, near[distances.argsort()[: size - len(cell)]])
        estimates, error = _spline(points[patch], values[patch], metric, has_squares)
        gradients[cell] = estimates[: len(cell)]
        return error

    everywhere = np.arange(len(points))
    cells = list(_cells(placed, everywhere, patch_size // (1 + (len(points) > patch_size))))
    if rank <= LOW_DIMENSION and len(points) > _DENSE:
        small = _SMALL_PATCH_PER_AXIS * max(rank, 2)
        tree = KDTree(placed, balanced_tree=False)
        errors = np.zeros(len(cells))
        for index, cell in enumerate(track(cells, "estimating slopes")):
            for part in _cells(placed, cell, small // 2):
                _, near = tree.query(placed[part].mean(0), 2 * small)
                errors[index] += estimate(part, near, small, True)
        cells = [cells[index] for index in np.argsort(-errors)[:_HARD_CELLS]]
    for cell in track(cells, "estimating slopes"):
        estimate(cell, everywhere, patch_size, False)
    return gradients


def estimate_at_each_scale(whitening: Whitening, values: Floats, track: Track) -> Floats:
    """A spline's errors are on the scale of its largest values. So where many samples lie far
    below those, their gradients come from a spline that leaves the large ones out."""
    gradients = estimate_gradients(whitening, values, track)
    heights = values - values.min()
    level = heights.max()
    for _ in range(_SCALES):
        level *= _SCALE_RATIO
        is_low = heights < level / 3
        is_near = heights < 10 * level
        # The lowest samples of a smooth bowl or a flat floor are served well already.
        if (
            is_low.sum() < max(len(values) / 20, 4 * whitening.rank + 4)
            or not heights[is_low].any()
        ):
            break
        near = whitening._replace(points=whitening.points[is_near])
        gradients[is_low] = estimate_gradients(near, values[is_near], track)[is_low[is_near]]
    return gradients


def _learn_metric(points: Floats, values: Floats, standard: Floats) -> Floats:
    """Start from standardised or whitened distances, and stretch the directions in which the slope
    varies. Each change must predict left-out values clearly better."""
    rank = points.shape[1]
    if rank < 2 or len(points) < 2 * rank + 4:
        return standard
    metric = standard
    gradients, error = _spline(points, values, standard)
    # Unless whitening helps, the faintest axes are taken for noise, and no stretch revives them.
    singular_values = np.linalg.norm(standard, axis=0)
    damping = (
        standard
        / np.hypot(singular_values, _FAINT * singular_values.max())
        @ (standard / singular_values).T
    )
    for attempt in range(1 + _METRIC_ROUNDS):
        if error <= 1e-9 * values.std():
            break
        variances, axes = np.linalg.eigh(np.cov(gradients.T))
        stretches = axes * (variances / variances.max() + 1e-6) ** 0.25
        proposal = damping @ stretches if attempt else np.eye(rank)
        proposal_gradients, proposal_error = _spline(points, values, proposal)
        if proposal_error < 0.95 * error:
            metric = proposal
            gradients = proposal_gradients
            error = proposal_error
            damping = damping if attempt else np.eye(rank)
        elif attempt:
            break
    return metric


def _spline(
    points: Floats, values: Floats, metric: Floats, has_squares: bool = False
) -> tuple[Floats, float]:
    """Gradients of the interpolant `sum_j w_j |(x - x_j) @ metric|^3 + tail`, and its mean
    leave-one-out error (Rippa's formula)."""
    count, rank = points.shape
    points = points - points.mean(0)
    radius = np.sqrt(np.square(points).sum(1).mean()) or 1.0
    points = points / radius
    placed = points @ metric
    distances = cdist(placed, placed)
    kernel = distances**2 * distances
    first, second = np.triu_indices(rank * has_squares)
    tail = np.column_stack([np.ones(count), points, points[:, first] * points[:, second]])
    ridge = _RIDGE * (kernel.mean() or 1.0)
    # The small block keeps the system regular when a patch spans fewer dimensions than the data.
    inverse = np.linalg.inv(
        np.block([[kernel + ridge * np.eye(count), tail], [tail.T, -1e-13 * np.eye(tail.shape[1])]])
    )
    coefficients = inverse[:, :count] @ (values - values.mean())
    weights = coefficients[:count]
    linear, products = np.split(coefficients[count + 1 :], [rank])
    quadratic = np.zeros((rank, rank))
    quadratic[first, second] = products
    factors = 3 * distances * weights
    gradients = (factors.sum(1)[:, None] * placed - factors @ placed) @ metric.T + linear
    gradients += points @ (quadratic + quadratic.T)
    left_out = np.abs(weights) / np.maximum(np.abs(inverse.diagonal()[:count]), 1e-100)
    return gradients / radius, float(left_out.mean())


def _cells(points: Floats, members: Indices, size: int) -> Iterator[Indices]:
    if len(members) <= size:
        yield members
        return
    axis = points[members].std(0).argmax()
    count = -(-len(members) // size)
    middle = len(members) * (count // 2) // count
    for side in np.split(members[np.argsort(points[members, axis], kind="stable")], [middle]):
        yield from _cells(points, side, size)
