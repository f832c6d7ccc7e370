"""When the temperature rises and falls. Arrays are shaped (1, problems).

The *level* is how much of the objective the smoothing of one unit may cost. A unit of weight `w`
in the core has the temperature `level / w`, so nothing depends on how its layers are scaled.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

# The first level is this share of the objective's size, for each unit.
_HOT = 0.05
# The level falls by this factor at first, and faster after each step that stays centred.
_COOLING = 0.35
_FASTEST = 1e-3
# The Newton decrement, in levels, below which a point is centred.
_CENTRED = 0.3


class Schedule(NamedTuple):
    """`cooling` is the next factor on the level; it is 1 until the level has first fallen."""

    level: Array
    cooling: Array

    def cooler(self, coldest: Array) -> Array:
        return jnp.maximum(self.level * jnp.minimum(self.cooling, _COOLING), coldest)

    def hotter(self, coldest: Array, size: Array, fall: Array, is_warm: bool) -> Array:
        """What the level should be at least. `size` and the last step's `fall` are per unit.

        A warm start begins cold. From any start, a step that gains many levels shows that the
        answer is far off, and that smoothing more will reach it sooner.
        """
        first = 10 * coldest if is_warm else _HOT * size
        later = jnp.where(self.cooling == 1, jnp.maximum(fall / 10, coldest), coldest)
        return jnp.where(self.level == 0, first, later)

    def distance(self, decrement: Array, units: int) -> Array:
        """From the smoothed problem's solution. It is below 1 at a centred point."""
        return decrement / (_CENTRED * units ** (1 / 3) * self.level)

    def after(self, level: Array, is_cooled: Array) -> "Schedule":
        faster = jnp.maximum(jnp.minimum(self.cooling, _COOLING) ** 1.25, _FASTEST)
        return Schedule(level, jnp.where(is_cooled, faster, self.cooling**0.7))
