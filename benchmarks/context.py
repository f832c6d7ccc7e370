"""Partly convex models beside lpcf and a PICNN: `python -m benchmarks.context [--lpcf PYTHON]`."""

import argparse
import contextlib
import itertools
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import cvxpy as cp
import jax
import numpy as np
import optax

import cnfjax
from benchmarks import context_peers, context_tasks, measure


def by_lpcf(python, **data):
    with tempfile.TemporaryDirectory() as folder:
        paths = Path(folder, "data.npz"), Path(folder, "predictions.npy")
        np.savez(paths[0], **data)
        subprocess.run([python, context_peers.__file__, *paths], check=True, capture_output=True)
        return np.load(paths[1])


def solve_times(model, x, contexts):
    """The median ms to solve again and to rebuild, and how many of 30 minima Clarabel failed."""
    variable, context = cp.Variable(x.shape[1]), cp.Parameter(contexts.shape[1])

    def problem(given):
        box = [variable >= x.min(0), variable <= x.max(0)]
        return cp.Problem(cp.Minimize(cnfjax.to_cvxpy(model, variable, given)), box)

    compiled, seconds = problem(context), []
    for context.value in contexts[:30]:
        calls = (
            lambda: compiled.solve(cp.CLARABEL),
            lambda: problem(context.value).solve(cp.CLARABEL),
        )
        with contextlib.suppress(cp.SolverError):
            seconds.append([measure.timed(call)[1] for call in calls])
    return *1e3 * np.median(seconds, 0), 30 - len(seconds)


def compare(task, lpcf, **options):
    (x, c, y), (queries, contexts, truth) = context_tasks.draw(task)
    jax.clear_caches()
    (model, _), seconds = measure.timed(
        partial(cnfjax.fit, x, y, context=c, progress=False, **options)
    )
    parts = {
        "x": (x, x),
        "c": (c, c),
        "y": (y, y),
        "queries": (queries, x),
        "contexts": (contexts, c),
    }
    scaled = {name: (a - like.mean(0)) / like.std(0) for name, (a, like) in parts.items()}
    peers = [] if options else [context_peers.picnn] + [partial(by_lpcf, lpcf)] * bool(lpcf)
    found = [model(queries, contexts), *(y.mean() + y.std() * peer(**scaled) for peer in peers)]
    errors = [float(np.sqrt(np.mean((values - truth) ** 2)) / truth.std()) for values in found]
    again, rebuilt, failures = solve_times(model, x, contexts)
    name = task.__name__ + "".join(f", `{key}={value}`" for key, value in options.items())
    measure.print_row(
        name, *[*errors, "", ""][:3], seconds, again, rebuilt, again / rebuilt, failures
    )


def time_steps(dim, batch, **shape):
    """The ms for a step of Adam, without a context and with one of four entries."""
    rng, optimizer = np.random.default_rng(0), optax.adam(0.01)
    x, c = (rng.standard_normal((100, batch, size), np.float32) for size in (dim, 4))

    def step(carry, rows):
        gradient = jax.grad(lambda p: ((p(*rows) - abs(rows[0]).mean(1)) ** 2).mean())(carry[0])
        updates, state = optimizer.update(gradient, carry[1])
        return (optax.apply_updates(carry[0], updates), state), None

    def train(params, rows):
        return jax.lax.scan(step, (params, optimizer.init(params)), rows)[0][0]

    calls = {
        size: measure.compiled(
            train, cnfjax.init_smooth(jax.random.key(0), dim, context=size, **shape), rows
        )[0]
        for size, rows in ((0, (x,)), (4, (x, c)))
    }
    plain, moved = (10 * seconds for seconds in measure.race(calls, rounds=5)[1].values())
    measure.print_row(dim, batch, *shape or ["none"], plain, moved, moved / plain)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lpcf", help="a Python that has lpcf")
    lpcf = parser.parse_args().lpcf
    measure.print_machine()
    measure.print_header("d", "batch", "shape", "ms a step", "with a context", "ratio")
    for dim, batch in itertools.product((2, 8, 64), (128, 1024)):
        time_steps(dim, batch)
    time_steps(8, 128, monotone=1)
    time_steps(8, 128, lipschitz=1)
    measure.print_header(
        "task", "cnfjax", "PICNN", "lpcf", "s", "re-solve, ms", "rebuild", "ratio", "failures"
    )
    for task in context_tasks.TASKS:
        compare(task, lpcf)
    compare(context_tasks.pendulum4, lpcf, strong_convexity=0)


if __name__ == "__main__":
    main()
