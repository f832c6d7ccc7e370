"""From the set that holds a core's slopes, to a bound on their length.

Ellipsoids are carried through the layers several times, in coordinates that stretch the directions
which decide the result.
"""

from typing import Protocol, Self

import numpy as np
from jax import Array

from cnfjax.models.affine_map import AffineMap
from cnfjax.models.lipschitz.slope_sets import SlopeSet, max_norm, tuned_max_norm
from cnfjax.numerics import contract, frozen, iterate, magnitude, namespace

MAX_AXES = 256
_PASSES = 6
# No direction counts for less than this, so undoing a stretch magnifies errors by its inverse.
_LEAST_STRETCH = 0.15


class HasSlopes(Protocol):
    """The part of a core that bounds its slopes."""

    def planes(self) -> tuple[Array, Array]: ...
    def precompose(self, change: AffineMap) -> Self: ...
    def slope_set(self, tight: bool) -> SlopeSet: ...


def quick_bound(core: HasSlopes) -> Array:
    """Never below `tight_bound`, and cheap enough for every step of training.

    This is part of the file format. Raw parameters with `lipschitz=` are divided by it at every
    call, so tuning it would change the values of saved ones. `tests/files/version2_binding` pins
    it. A better bound needs a new name, and a field that selects it.
    """
    slopes = core.slope_set(tight=False)
    return max_norm(slopes) + frozen(slopes.rounding)


def tight_bound(core: HasSlopes) -> Array:
    quick = quick_bound(core)
    if namespace(quick) is np and quick == np.inf:
        return quick
    is_wide = core.planes()[0].shape[1] > MAX_AXES
    bound = _on_leading_axes(core) if is_wide else _from_ellipsoids(core)
    xp = namespace(bound)
    return xp.minimum(quick, xp.where(xp.isnan(bound), xp.inf, bound))


def _from_ellipsoids(core: HasSlopes) -> Array:
    rounding = 2 * core.slope_set(tight=False).rounding / _LEAST_STRETCH
    xp = namespace(rounding)
    dim = core.planes()[0].shape[1]

    def enclose(state: tuple[Array, Array]) -> tuple[Array, Array]:
        """Fit the ellipsoids in coordinates that stretch the directions which decide the bound."""
        emphasis, least = state
        shares, axes = xp.linalg.eigh(emphasis)
        stretches = xp.sqrt(xp.maximum(shares / shares.max(), _LEAST_STRETCH**2))[None]
        stretched = core.precompose(AffineMap(lambda p: contract("nd,da->na", p, axes * stretches)))
        slopes = stretched.slope_set(tight=True)
        slopes = slopes._replace(
            centre=contract("a,da->d", slopes.centre, axes / stretches),
            rows=contract("na,da->nd", slopes.rows, axes / stretches),
            radius=slopes.radius / stretches.min(),
        )
        bound, found = tuned_max_norm(slopes)
        return frozen(0.7 * emphasis + 0.3 * found), xp.fmin(least, bound + rounding)

    start = xp.eye(dim, dtype=rounding.dtype) / dim, xp.full_like(rounding, xp.inf)
    return iterate(enclose, start, _PASSES)[1]


def _on_leading_axes(core: HasSlopes) -> Array:
    """`|p| <= |p Q| |Q| + |p - p Q Q^T|`, where `Q` spans most of the planes' slopes."""
    slopes = frozen(core.planes()[0])
    slopes = slopes / magnitude(slopes)
    xp = namespace(slopes)
    mixing = np.random.default_rng(0).normal(size=(len(slopes), MAX_AXES)).astype(slopes.dtype)
    axes = contract("nd,na->da", slopes, mixing)
    for _ in range(2):
        images = xp.linalg.qr(contract("nd,da->na", slopes, axes))[0]
        axes = xp.linalg.qr(contract("nd,na->da", slopes, images))[0]

    def along(p: Array) -> Array:
        return contract("nd,da->na", p, axes)

    inside = core.precompose(AffineMap(along))
    outside = core.precompose(AffineMap(lambda p: p - contract("na,da->nd", along(p), axes)))
    rounding = 2 * core.slope_set(tight=False).rounding
    # Gershgorin's bound on |Q|^2, since Q is all but orthonormal.
    stretch = xp.sqrt(abs(contract("da,db->ab", axes, axes)).sum(1).max())
    return _from_ellipsoids(inside) * stretch + quick_bound(outside) + rounding
