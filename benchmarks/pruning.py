"""`"auto"` beside `"dense"` on large tables, and peak memory: `python -m benchmarks.pruning`."""

from functools import partial

import jax
import numpy as np
from scipy.special import logsumexp, softmax

from benchmarks import measure
from cnfjax import MaxAffine, apply, max_affine

SIZE = 2**18


def quadratic(points, rng):
    return np.square(points).sum(1), 2 * points


def log_sum_exp(points, rng):
    weights = rng.normal(size=(points.shape[1], 12))
    values = logsumexp(points @ weights, axis=1) + 0.1 * np.square(points).sum(1)
    return values, softmax(points @ weights, axis=1) @ weights.T + 0.2 * points


def tangent_table(function, law, dim, size=SIZE, rank=None):
    """Queries, and tangent planes at as many other points, from a subspace of that rank."""
    rng = np.random.default_rng(0)
    shape = (2, size, rank or dim)
    x, points = rng.uniform(-1, 1, shape) if law == "uniform" else rng.normal(size=shape)
    if rank:
        basis = np.linalg.qr(rng.normal(size=(dim, rank)))[0].T
        x, points = x @ basis, points @ basis
    values, slopes = function(points, rng)
    return tuple(a.astype(np.float32) for a in (x, slopes, values - (slopes * points).sum(1)))


def cases():
    for dim in (1, 2, 3, 4):
        yield f"d = {dim}, quadratic, uniform", tangent_table(quadratic, "uniform", dim)
        yield f"d = {dim}, log-sum-exp, uniform", tangent_table(log_sum_exp, "uniform", dim)
        yield f"d = {dim}, quadratic, normal", tangent_table(quadratic, "normal", dim)
    yield "d = 32, log-sum-exp on a plane", tangent_table(log_sum_exp, "uniform", 32, rank=2)
    yield "d = 8, quadratic, normal", tangent_table(quadratic, "normal", 8)
    yield "d = 32, random planes", measure.random_table(SIZE // 2, 32)
    x, slopes, intercepts = measure.random_table(SIZE, 2)
    yield "d = 2, every plane tied", (x, 0 * slopes + 1, 0 * intercepts)


def with_gradient(implementation):
    value = partial(max_affine, implementation=implementation)
    return jax.value_and_grad(lambda *table: value(*table).sum(), (0, 1, 2))


def huge_table(implementation):
    table = tangent_table(quadratic, "uniform", 2, 2**20)
    call, _ = measure.compiled(with_gradient(implementation), *table)
    (_, (by_x, _, _)), seconds = measure.timed(call)
    x, by_x = table[0], np.asarray(by_x)
    measure.check(implementation, (by_x * x - np.square(by_x) / 4).sum(1), *table)
    return seconds


def first_call(implementation, dim):
    table = jax.device_put(tangent_table(quadratic, "uniform", dim))
    return measure.timed(partial(max_affine, *table, implementation=implementation))[1]


def main():
    measure.print_machine()
    measure.print_header(
        "table", "dense, s", "auto, s", "speed-up", "compile, s", "with gradient / value", "error"
    )
    for name, table in cases():
        auto, compile_seconds = measure.compiled(max_affine, *table)
        calls = {
            "dense": measure.compiled(partial(max_affine, implementation="dense"), *table)[0],
            "auto": auto,
            "gradient": measure.compiled(with_gradient("auto"), *table)[0],
        }
        results, seconds = measure.race(calls, rounds=1 if table[0].shape[1] > 4 else 3)
        measure.check(name, results["dense"], *table)
        np.testing.assert_allclose(results["auto"], results["dense"], rtol=1e-5, atol=1e-5)
        measure.print_row(
            name, seconds["dense"], seconds["auto"], seconds["dense"] / seconds["auto"],
            compile_seconds, seconds["gradient"] / seconds["auto"],
            measure.check(name, results["auto"], *table),
        )  # fmt: skip

    measure.print_header("d", "first call of dense, s", "of auto, s", "ratio")
    for dim in (1, 2, 3, 4):
        dense, auto = (measure.in_fresh_process(first_call, n, dim)[0] for n in ("dense", "auto"))
        measure.print_row(dim, dense, auto, auto / dense)

    measure.print_header("2^20 planes, d = 8, 1,000 rows", "compile, s")
    x, *planes = measure.random_table(2**20, 8, rows=1000)
    model = MaxAffine(*planes)
    measure.print_row("jit(apply)(model, x)", measure.compiled(apply, model, x)[1])
    measure.print_row("jit(model)(x)", measure.compiled(model, x)[1])
    lookup = measure.compiled(lambda j: sum(jax.numpy.take(part, j) for part in planes), 0)
    measure.print_row("one look-up in the same constants", lookup[1])

    measure.print_header("2^20 x 2^20, d = 2, value and gradient", "s", "peak GiB of the process")
    for implementation in ("auto", "dense"):
        measure.print_row(implementation, *measure.in_fresh_process(huge_table, implementation))


if __name__ == "__main__":
    main()
