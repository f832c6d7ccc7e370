"""The samples as whole fields, in the rows' shuffled order and in the units of training."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from cnfjax.arrays import Floats
from cnfjax.data.samples import Samples
from cnfjax.data.standard import Standard
from cnfjax.data.table import Table
from cnfjax.fitting.fit.folds import Shuffle
from cnfjax.models.stencil import Stencil


class Fields(NamedTuple):
    """
    Attributes:
        x: Flat, less the `level`.
        values: As in `Standard`.
        fixed: The part of those that a stated strong convexity gives.
        partials: Their partial derivatives without that part, if they were given.
    """

    x: Any
    values: Any
    fixed: Any
    partials: Any
    contexts: Any

    @classmethod
    def of(cls, table: Table, standard: Standard, shuffle: Shuffle, dtype: Any) -> "Fields":
        origin = level(table.summary).ravel()
        y_scale = standard.y_scale or 1
        space = table.summary.space
        mu = table.summary.stated.strong_convexity

        def of_block(block: Samples) -> Fields:
            x = block.x.minus(origin)
            fixed = 0 * block.values
            partials = block.partials
            if mu:
                points = space.to_coordinates(x)
                fixed = mu / 2 * np.square(points).sum(1)
                partials = None if partials is None else partials - mu * space.to_partials(points)
            partials = None if partials is None else partials / y_scale
            return cls(
                x, block.values / y_scale, fixed / y_scale, partials, standard.contexts(block)
            )

        blocks = map(of_block, table.blocks())
        return jax.tree.map(lambda *a: np.concatenate(a, dtype=dtype)[shuffle.order], *blocks)

    def take(self, rows: Any) -> "Fields":
        return jax.tree.map(lambda array: array[rows], self)


def level(samples: Samples) -> Floats:
    """Return the constant field at the mean of each channel, which is the same on any grid."""
    channels = Stencil(samples.space, 0, None).channels
    means = samples.origin.reshape(-1, channels).mean(0)
    return np.resize(means, math.prod(samples.origin.shape)).reshape(samples.origin.shape)


def about_level(samples: Samples) -> Samples:
    """Return them with that origin, to make a model of."""
    return dataclasses.replace(samples, origin=level(samples), basis=None)
