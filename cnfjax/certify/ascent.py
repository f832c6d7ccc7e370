"""An audit's second search: from suspect chords to worse ones, inside the points' convex hull."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from cnfjax.certify.audit_problem import AuditProblem, midpoint_gaps, violation_score
from cnfjax.numerics import contract, magnitude

MOVES = 64
_TARGETS = 32


class AscentState(NamedTuple):
    """One chord a lane. `ends` and `uphill`, the score's gradient there, are (2, lanes, d)."""

    ends: Array
    uphill: Array
    gaps: Array
    scores: Array
    steps: Array
    steepest: Array


def ascend(problem: AuditProblem, ends: Array, tolerance: Array, key: Array) -> AscentState:
    """Raise each chord's violation score. A move that helps is kept, and lengthens the next one.

    Each end moves toward an average of random points that lie uphill of it, so it cannot leave the
    hull. If the function has no derivative, a random direction stands in for uphill.
    """
    points = problem.points
    spreads = problem.spreads[None, None]
    draws = jax.random.bits(key, (MOVES, _TARGETS), jnp.uint32)
    differentiable = problem.can_trace(jax.grad(lambda x: problem.evaluate(x).sum()))

    def move(index: Array, state: AscentState) -> AscentState:
        targets = points[draws[index] % len(points)]
        centre = targets.mean(0, keepdims=True)
        offsets = targets - centre
        uphill = state.uphill
        if not differentiable:
            uphill = (
                jnp.resize(jnp.stack([offsets, jnp.roll(offsets, 1, 0)]), uphill.shape) / spreads
            )
        uphill = uphill / magnitude(uphill)
        rises = contract("eld,ad->ela", uphill, offsets / spreads[0])
        rises -= (uphill * (state.ends - centre[None]) / spreads).sum(2, keepdims=True)
        shares = jnp.maximum(rises, 0)
        # The end with less to gain moves less.
        totals = shares.sum(2, keepdims=True)
        shares, totals = (a / magnitude(totals, 0) for a in (shares, totals))
        shift = contract("ela,ad->eld", shares, offsets) - totals * (state.ends - centre[None])
        trial = state.ends + jnp.where(index == 0, 0, state.steps[None, :, None] * shift)

        stops = jnp.concatenate([trial, trial[:1] + (trial[1:] - trial[:1]) / 2])
        if differentiable:
            values, pullback = jax.vjp(problem.evaluate, stops)
            slopes = jnp.nan_to_num(pullback(jnp.ones_like(values))[0], posinf=0, neginf=0)
        else:
            values = problem.evaluate(stops)
            slopes = jnp.zeros_like(stops)
        gaps = midpoint_gaps(values[0], values[2], values[1])
        span = (trial[0] - trial[1]) / spreads[0]
        scores = violation_score(gaps, tolerance, jnp.square(span).sum(1))
        stretch = jnp.nan_to_num(-2 * jnp.minimum(scores, 0)[:, None] * span)
        trial_uphill = (slopes[2:] - slopes[:2]) / 2 * spreads + jnp.stack([stretch, -stretch])

        better = scores > state.scores
        return AscentState(
            jnp.where(better[None, :, None], trial, state.ends),
            jnp.where(better[None, :, None], trial_uphill, state.uphill),
            jnp.where(better, gaps, state.gaps),
            jnp.where(better, scores, state.scores),
            jnp.where(better, 2 * state.steps, 0.6 * state.steps).clip(1e-4, 0.5),
            jnp.maximum(state.steepest, problem.space.dual_norms(slopes).max()),
        )

    # The first move stays put, and only measures.
    unknown = jnp.full(ends.shape[1], -jnp.inf, ends.dtype)
    steps = jnp.full_like(unknown, 0.01)
    zero = jnp.zeros((), ends.dtype)
    return lax.fori_loop(0, MOVES, move, AscentState(ends, 0 * ends, unknown, unknown, steps, zero))
