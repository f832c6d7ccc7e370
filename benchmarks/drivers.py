"""The drivers beside the bare work that they need: `python -m benchmarks.drivers`.

`--release` names a commit of this repository, against which first calls and the hull are timed.
"""

import argparse
import subprocess
import sys
import tempfile
from functools import partial

import jax
import numpy as np
from scipy.optimize import linprog
from scipy.spatial import ConvexHull
from scipy.special import logsumexp

import cnfjax
from benchmarks import measure

reconstruct = partial(cnfjax.reconstruct, progress=False)


def bowl(count, dim, seed=0):
    """Points and values of a function whose curvature varies."""
    x = np.random.default_rng(seed).uniform(-1, 1, (count, dim))
    weights = np.random.default_rng(9).normal(size=(dim, 6))
    return x, logsumexp(2 * x @ weights, axis=1) + 0.2 * np.square(x).sum(1)


def tangents():
    x = np.random.default_rng(0).uniform(-1, 1, (2**20, 2))
    return x, np.square(x).sum(1), 2 * x


def first_call():
    x, y, gradients = tangents()
    return measure.timed(partial(reconstruct, x, y, gradients=gradients))[1]


def from_values(count, dim):
    """The seconds of a warm call, and the test error."""
    results, seconds = measure.race({0: partial(reconstruct, *bowl(count, dim))}, rounds=2)
    model, report = results[0]
    assert report.converged
    queries, truth = bowl(10_000, dim, seed=1)
    return seconds[0], float(np.sqrt(np.mean((model(queries) - truth) ** 2)))


def hull_values():
    model, _ = cnfjax.convex_hull(*bowl(20_000, 2))
    queries = 0.98 * bowl(10_000, 2, seed=1)[0]
    results, seconds = measure.race({0: partial(model, queries)}, rounds=2)
    return np.asarray(results[0]), seconds[0]


def in_release(commit, function, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", commit, "cnfjax"])
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        sys.path.insert(0, folder)
        found, _ = measure.in_fresh_process(function, *arguments)
        sys.path.remove(folder)
    return found


def row(work, beside, ours, theirs):
    measure.print_row(work, beside, ours, theirs, ours / theirs)


def race(work, beside, ours, theirs, rounds, repeats=1):
    def repeated(call):
        return lambda: [call() for _ in range(repeats)][-1]

    results, seconds = measure.race({0: repeated(ours), 1: repeated(theirs)}, rounds)
    row(work, beside, seconds[0] / repeats, seconds[1] / repeats)
    return results[0], results[1]


def small_model():
    x, y = bowl(300, 5)
    model, _ = reconstruct(x, y)
    slopes, intercepts = cnfjax.planes(model)
    point = x[0]
    calls = partial(model, point), lambda: (slopes @ point + intercepts).max()
    np.testing.assert_allclose(*race("300 planes at one row", "NumPy", *calls, 9, 1000))

    rows = np.column_stack([slopes, -np.ones(len(slopes))])
    bounds = [(-1, 1)] * 5 + [(None, None)]
    ours = partial(cnfjax.minimize, model, lower=-1, upper=1)
    theirs = partial(linprog, np.eye(6)[-1], rows, -intercepts, bounds=bounds)
    found, solved = race("`minimize` of it in a box", "`linprog`", ours, theirs, 9, 20)
    np.testing.assert_allclose(found.value, solved.fun)


def large_tables(release):
    x, y, gradients = tangents()
    table = jax.device_put(jax.tree.map(np.float32, (x, gradients, -y)))
    kernel = partial(cnfjax.max_affine, *table)
    ours = partial(reconstruct, x, y, gradients=gradients)
    race("`reconstruct`, 2^20 gradients", "one float32 `max_affine`", ours, kernel, 3)
    first, _ = measure.in_fresh_process(first_call)
    row("its first call", "the release", first, in_release(release, first_call))

    x, y = bowl(100_000, 2)
    qhull = partial(ConvexHull, np.column_stack([x, y]))
    race("`reconstruct`, 1e5 values", "Qhull", partial(reconstruct, x, y), qhull, 3)

    x, y = bowl(20_000, 2)
    qhull = partial(ConvexHull, np.column_stack([x, y]))
    race("`convex_hull`, 20,000 points", "Qhull", partial(cnfjax.convex_hull, x, y), qhull, 4)
    values, seconds = hull_values()
    released, released_seconds = in_release(release, hull_values)
    np.testing.assert_allclose(values, released, atol=1e-4)
    row("that hull at 10,000 points", "the release", seconds, released_seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release", default="dc5f753")
    release = parser.parse_args().release
    measure.print_machine()
    measure.print_header("work", "beside", "s", "its s", "ratio")
    small_model()
    large_tables(release)

    measure.print_header(
        "d", "1e5 values, s", "test error / the release's", "1e6 values, s", "ratio", "peak GiB"
    )
    for dim in (2, 3):
        (seconds, error), _ = measure.in_fresh_process(from_values, 10**5, dim)
        _, released_error = in_release(release, from_values, 10**5, dim)
        (longer, _), peak = measure.in_fresh_process(from_values, 10**6, dim)
        measure.print_row(dim, seconds, error / released_error, longer, longer / seconds, peak)


if __name__ == "__main__":
    main()
