"""The dense kernel beside FAISS, KeOps and blocked NumPy: `python -m benchmarks.dense`."""

from functools import partial

import faiss
import jax
import numpy as np
import threadpoolctl
from pykeops.numpy import LazyTensor

from benchmarks import measure
from cnfjax import max_affine

SIZE = 16_384
NUMPY_BLOCKS = [(128, 2048), (512, 1024), (1024, 4096)]


def blocked_numpy(rows, planes, block):
    best, scores = np.full(len(rows), -np.inf, np.float32), np.empty(block, np.float32)
    for i in range(0, len(rows), block[0]):
        part = best[i : i + block[0]]
        for j in range(0, len(planes), block[1]):
            np.matmul(rows[i : i + block[0]], planes[j : j + block[1]].T, out=scores)
            np.maximum(part, scores.max(1), out=part)
    return best


def with_faiss(rows, planes):
    return faiss.knn(rows, planes, 1, faiss.METRIC_INNER_PRODUCT)[0][:, 0]


def with_keops(rows, planes):
    return (LazyTensor(rows[:, None]) | LazyTensor(planes[None])).max(axis=1)[:, 0]


def main():
    measure.print_machine()
    for pool in threadpoolctl.ThreadpoolController().select(user_api="blas").info():
        print("{prefix} {version}: the {architecture} kernel, {num_threads} threads".format(**pool))
    value = partial(max_affine, implementation="dense")
    gradient = jax.value_and_grad(lambda *table: value(*table).sum(), (0, 1, 2))
    measure.print_header(
        "d", "dense, ms", "compile, s", "NumPy", "FAISS", "KeOps", "speed-up on the fastest",
        "in an outer jit / dense", "vmap / batch", "with gradient / value", "error",
    )  # fmt: skip
    for dim in (2, 8, 32, 128, 512):
        x, slopes, intercepts = table = measure.random_table(SIZE, dim)
        # The peers get the intercept folded into the product, outside their time.
        folded = (
            np.column_stack([x, np.ones_like(intercepts)]),
            np.column_stack([slopes, intercepts]),
        )
        in_jit, compile_seconds = measure.compiled(value, *table)
        calls = {
            "dense": partial(value, *jax.device_put(table)),
            "jit": in_jit,
            "vmap": measure.compiled(jax.vmap(value, (0, None, None)), *table)[0],
            "gradient": measure.compiled(gradient, *table)[0],
            "FAISS": partial(with_faiss, *folded),
            **{block: partial(blocked_numpy, *folded, block) for block in NUMPY_BLOCKS},
        }
        if dim <= 8:  # beyond that it is slower still, and takes minutes
            calls["KeOps"] = partial(with_keops, *folded)
        results, seconds = measure.race(calls, rounds=5 if dim > 128 else 9, pause=0.15)
        by_x = results["gradient"][1][0]
        np.testing.assert_allclose(
            (by_x * x).sum() + results["gradient"][1][2] @ intercepts,
            results["dense"].sum(),
            rtol=1e-4,
        )
        errors = {
            name: measure.check(name, results[name], *table) for name in calls if name != "gradient"
        }
        numpy = min(seconds[block] for block in NUMPY_BLOCKS)
        ours, peers = seconds["dense"], [numpy, seconds["FAISS"], seconds.get("KeOps")]
        measure.print_row(
            dim, round(1e3 * ours), compile_seconds, *(round(1e3 * s) if s else "" for s in peers),
            min(filter(None, peers)) / ours, seconds["jit"] / ours,
            seconds["vmap"] / seconds["jit"], seconds["gradient"] / seconds["jit"], errors["dense"],
        )  # fmt: skip


if __name__ == "__main__":
    main()
