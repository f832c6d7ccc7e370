"""A search for a chord on which a function is not convex."""

import functools
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from cnfjax.arguments import finite_array, positive_integer, positive_number
from cnfjax.certify.ascent import ascend
from cnfjax.certify.audit_problem import audit_problem
from cnfjax.certify.curvature import bent_chord, has_hessian
from cnfjax.certify.jensen import Function, columns_of, require_callable
from cnfjax.certify.sampling import CHORDS_PER_BLOCK, survey
from cnfjax.kernel import as_floats
from cnfjax.labels import in_column_order
from cnfjax.models import Model
from cnfjax.models.composition import without_domain
from cnfjax.spaces import Space
from cnfjax.spaces.base import batch_shape, read_space

_CHORDS_PER_HESSIAN = 32
_MOST_HESSIANS = 2048


class Witness(NamedTuple):
    """A chord and a place on it, in the order that `jensen_gap` takes them."""

    a: Array
    b: Array
    t: Array


class Audit(NamedTuple):
    """What `audit` found. Under `vmap`, each field has one entry for each function.

    Attributes:
        passed: Whether `max_gap <= tolerance`. That is evidence of convexity, not a proof.
        max_gap: The largest Jensen gap seen (of `-f`, if concave). A value that is not finite
            makes it infinite.
        max_slope: The largest slope seen, along chords or in gradients.
        witness: Where `max_gap` was seen.
        tolerance: The one that was stated or derived.
    """

    passed: Array
    max_gap: Array
    max_slope: Array
    witness: Witness
    tolerance: Array


def audit(
    f: Function,
    points: ArrayLike,
    *,
    key: Array,
    tolerance: float | Array | None = None,
    concave: bool = False,
    space: Space | None = None,
    chords: int = 2**16,
) -> Audit:
    """Look for a failure of convexity in the convex hull of some points.

    It tests random chords, then moves the most suspect ones to where they come nearest to failing.
    If `f` has second derivatives, it also looks for negative curvature at and between the points;
    a witness of that has its middle in the hull, and its ends may lie outside.
    It is a pure function, and its memory does not grow with `chords`.

    Args:
        f: A model, raw parameters, or a JAX callable of one element. A domain is convex, so a
            model is tested as its formula extends beyond it.
        points: At least two elements, along the first axis.
        key: A JAX random key.
        tolerance: The largest gap that passes. By default, what rounding can explain, judged from
            the dtype and from the values and slopes seen.
        concave: Test for concavity. A concave model is tested for that in any case.
        space: The norm for `max_slope`. By default a model's own, and otherwise the Euclidean.
        chords: At least so many random chords are tested.

    Examples:
        >>> import jax
        >>> from cnfjax import audit
        >>> points = jax.numpy.linspace(-2, 2, 9)
        >>> [bool(audit(f, points, key=jax.random.key(0)).passed) for f in (abs, jax.numpy.cos)]
        [True, False]
    """
    require_callable(f)
    if not isinstance(points, Array):  # which may be traced
        points = in_column_order("points", points, columns_of(f))
        checked = finite_array("points", points)
        points = checked.astype(np.float32) if np.asarray(points).dtype == np.float32 else checked
    (points,) = as_floats(points=points)
    if points.ndim == 0 or len(points) < 2 or points.size == 0:
        raise ValueError(f"points is shaped {points.shape}; a chord needs at least two rows.")
    if tolerance is not None:
        if not isinstance(tolerance, Array):
            tolerance = positive_number("tolerance", tolerance, or_zero=True)
        tolerance = jnp.asarray(tolerance, points.dtype)
    if isinstance(f, Model):
        batch_shape("points", points.shape, f.element_shape, "the model takes")
        space = f.frame.space if space is None else space
        concave = concave or f.frame.concave
    blocks = -(-positive_integer("chords", chords) // CHORDS_PER_BLOCK)
    settings = -1 if concave else 1, blocks, read_space(space, points.shape[1:], "points")
    if isinstance(f, Model):
        return _audit_model(without_domain(f), *settings, points, key, tolerance)
    # Traced afresh, since a cached trace would hide a change in what the callable refers to.
    return jax.jit(functools.partial(_audit, f, *settings))(points, key, tolerance)


# In TF32, the default on a GPU, the rounding of products would look like a failure of convexity.
@jax.default_matmul_precision("highest")
def _audit(
    f: Function,
    sign: int,
    blocks: int,
    space: Space,
    points: Array,
    key: Array,
    stated: Array | None,
) -> Audit:
    problem = audit_problem(f, points, sign, stated, space)
    found = lax.stop_gradient(survey(problem, key, blocks))
    tolerance = problem.tolerance(found.seen)
    ascent = lax.stop_gradient(ascend(problem, found.suspects.ends(), tolerance, key))

    gaps = jnp.concatenate([found.worst.scores, ascent.gaps])
    gap = gaps.max()
    ends = jnp.concatenate([found.worst.ends(), ascent.ends], 1)[:, jnp.argmax(gaps)]
    if has_hessian(problem):
        count = min(blocks * CHORDS_PER_BLOCK // _CHORDS_PER_HESSIAN, _MOST_HESSIANS)
        bent_gap, bent_ends = lax.stop_gradient(bent_chord(problem, tolerance, key, count))
        is_needed = (gap <= tolerance) & (bent_gap > tolerance)
        gap = jnp.where(is_needed, bent_gap, gap)
        ends = jnp.where(is_needed, bent_ends, ends)
    a, b = ends.reshape(2, *points.shape[1:])
    return Audit(
        passed=gap <= tolerance,
        max_gap=gap,
        max_slope=jnp.maximum(found.steepest, ascent.steepest),
        witness=Witness(a, b, jnp.asarray(0.5, points.dtype)),
        tolerance=tolerance,
    )


_audit_model = eqx.filter_jit(_audit)
