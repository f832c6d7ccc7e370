"""Fitted value iteration, beside a hand-written ICNN: `python -m benchmarks.refits`.

Both take the same backups, which are not timed. The truth is one convex program over all periods.
"""

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import optax

import cnfjax
from benchmarks import measure

STATES, ROUNDS, STEPS, BATCH = 1000, 25, 500, 128
DISCOUNT = 0.9


def system(seed):
    """Four states, and three actions on a simplex."""
    rng = np.random.default_rng(seed)
    turn = np.linalg.qr(rng.normal(size=(4, 4)))[0]
    return 0.8 * turn, 0.5 * rng.normal(size=(4, 3)), rng.normal(size=(STATES + 200, 4))


def stage_cost(x):
    return jnp.square(x).sum(-1) / 2 + 2 * jnp.maximum(x - 0.5, 0).sum(-1)


def exact_values(A, B, states):
    start = cp.Parameter(4)
    x = cp.Variable((4, ROUNDS + 1))
    u = cp.Variable((3, ROUNDS), nonneg=True)
    costs = cp.sum(cp.square(x[:, :-1]) / 2 + 2 * cp.pos(x[:, :-1] - 0.5), 0)
    costs += cp.sum(cp.square(u - 1 / 3), 0) / 2
    moves = [x[:, 0] == start, x[:, 1:] == A @ x[:, :-1] + B @ u, cp.sum(u, 0) == 1]
    problem = cp.Problem(cp.Minimize(DISCOUNT ** np.arange(ROUNDS) @ costs), moves)
    return np.array([problem.solve(cp.CLARABEL) for start.value in states])


@jax.jit
def backups(V, A, B, states):
    """By projected gradients, with steps that shrink."""

    def totals(u):
        return jnp.square(u - 1 / 3).sum(1) / 2 + DISCOUNT * V(states @ A.T + u @ B.T)

    def step(index, u):
        moved = u - 2 / (10 + index) * jax.grad(lambda u: totals(u).sum())(u)
        return jax.vmap(optax.projections.projection_simplex)(moved)

    u = jax.lax.fori_loop(0, 60, step, jnp.full((len(states), 3), 1 / 3))
    return stage_cost(states) + totals(u)


def icnn(params, x):
    hidden = jax.nn.softplus(x @ params["first"] + params["bias"][0])
    mixed = hidden @ jax.nn.softplus(params["mix"]) + x @ params["skip"] + params["bias"][1]
    value = jax.nn.softplus(mixed) @ jax.nn.softplus(params["out"]) + x @ params["slope"]
    return value + jnp.square(x @ params["root"]).sum(-1) + params["constant"]


@jax.jit
def train_icnn(params, x, y, batches):
    optimizer = optax.adam(optax.cosine_decay_schedule(0.02, STEPS))

    def step(carry, rows):
        gradient = jax.grad(lambda p: jnp.square(icnn(p, x[rows]) - y[rows]).mean())(carry[0])
        updates, state = optimizer.update(gradient, carry[1])
        return (optax.apply_updates(carry[0], updates), state), None

    return jax.lax.scan(step, (params, optimizer.init(params)), batches)[0][0]


def by_hand(V, x, y, rng, width=64):
    if V is None:
        normal = rng.normal(size=(2, 4, width)) / 2
        params = {"first": normal[0], "skip": normal[1], "bias": np.zeros((2, width))}
        params |= {"mix": rng.normal(-4, 1, (width, width)), "out": np.full(width, -4.0)}
        params |= {"slope": np.zeros(4), "root": np.eye(4) / 2, "constant": 0.0}
        V = jax.tree_util.Partial(icnn, jax.tree.map(np.float32, params))
    batches = rng.integers(len(x), size=(STEPS, BATCH))
    return jax.tree_util.Partial(icnn, train_icnn(V.args[0], x, y, batches))


def with_fit(V, x, y, rng):
    if V is None:
        V = cnfjax.init_smooth(jax.random.key(0), 4, strong_convexity=0)
    return cnfjax.fit(x, y, start=V, steps=STEPS, progress=False)[0]


def iterate(refit, A, B, states):
    """The last value function, and the seconds of all the refits."""
    rng = np.random.default_rng(0)
    V = None
    values = stage_cost(states)
    total = 0.0
    for _ in range(ROUNDS):
        if V is not None:
            values = backups(V, A, B, states)
        V, seconds = measure.timed(lambda V=V, y=values: refit(V, states, np.asarray(y), rng))
        total += seconds
    return V, total


def main():
    measure.print_machine()
    measure.print_header("seed", "error of `fit`", "of the ICNN", "s", "s of the ICNN", "ratio")
    for seed in 0, 0, 1, 2:  # the first row compiles
        A, B, states = system(seed)
        truth = exact_values(A, B, states[STATES:])
        errors = []
        times = []
        for refit in with_fit, by_hand:
            V, seconds = iterate(refit, A, B, np.float32(states[:STATES]))
            errors.append(float(np.sqrt(np.mean((V(states[STATES:]) - truth) ** 2)) / truth.std()))
            times.append(seconds)
        measure.print_row(seed, *errors, *times, times[0] / times[1])


if __name__ == "__main__":
    main()
