"""The kernel beside tiled XLA and PyTorch, and the drivers, on a GPU: `python -m benchmarks.gpu`.

It needs only the checkout, the library's dependencies and PyTorch. Each result is printed and added
to the output file as it comes. `--small` runs the steps on tiny tables, with no GPU or PyTorch.
"""

import argparse
import json
import os
import time
import traceback
from functools import partial
from pathlib import Path

import jax
import numpy as np
import optax

from benchmarks import denoiser, measure, scaling
from benchmarks.pruning import quadratic, with_gradient
from benchmarks.queries import JOBS, draw_queries, models_to_solve
from benchmarks.training import train
from cnfjax import argmax_affine, audit, fit, init, jensen_gap, max_affine, prox, reconstruct
from cnfjax.kernel import dense


def tied_table(size, dim, dtype):
    """Small integers, so that every score is exact and most rows have several winners."""
    rng = np.random.default_rng(0)
    points = rng.integers(-3, 4, (size // 4, dim))[rng.integers(size // 4, size=size + 37)]
    x = points[: size - 11] + points[11:size]
    return tuple(a.astype(dtype) for a in (x, points, -np.square(points).sum(1)))


def check_results(small):
    """Values and winners of a random table, and every tie of an integer one, against float64."""
    size = 200 if small else 5000
    cases = [(dim, "float32") for dim in (2, 8, 32, 128, 300)] + [(2, "float64"), (32, "float64")]
    for dim, dtype in cases[: 1 if small else None]:
        table = [a.astype(dtype) for a in measure.random_table(size + 37, dim, rows=size - 11)]
        x, slopes, intercepts = (a.astype(float) for a in table)
        ties = tied_table(size, dim, dtype)
        exact = ties[0].astype(float) @ ties[1].T.astype(float) + ties[2]
        for name in ["dense"] if small else ["dense", "gpu"]:
            with jax.enable_x64(dtype == "float64"):
                (values, winners), (tied_values, tied_winners) = (
                    [np.asarray(f(*t, implementation=name)) for f in (max_affine, argmax_affine)]
                    for t in (table, ties)
                )
            np.testing.assert_array_equal(tied_values, exact.max(1))
            np.testing.assert_array_equal(tied_winners, exact.argmax(1))
            scores = (x * slopes[winners]).sum(1) + intercepts[winners]
            yield {
                "d": dim,
                "type": dtype,
                "implementation": name,
                "error of the value": measure.check(name, values, *table),
                "of the winner": measure.check(name, scores, *table),
                "tied rows, all right": int(((exact == tied_values[:, None]).sum(1) > 1).sum()),
            }


def with_tiled_xla(*table):
    """One matrix product and one maximum for each tile, which passes through memory."""
    return dense.search_in_tiles(*table, False, dense.ACCELERATOR_TILE).value


def with_torch(x, slopes, intercepts):
    import torch

    torch.set_float32_matmul_precision("highest")
    x, slopes, intercepts = (torch.from_numpy(a).cuda() for a in (x, slopes, intercepts))
    x = torch.column_stack([x, torch.ones_like(x[:, 0])])
    planes = torch.column_stack([slopes, intercepts]).T
    return lambda: torch.cat(
        [(rows @ planes).amax(1) for rows in x.split(2**30 // len(slopes))]
    ).cpu()


def time_against_tiles(small):
    size, ours = (200, "dense") if small else (2**20, "gpu")
    for dim in (2,) if small else (2, 8, 32):
        table = measure.random_table(size, dim)
        calls = {
            "gpu": measure.compiled(partial(max_affine, implementation=ours), *table)[0],
            "tiled XLA": measure.compiled(with_tiled_xla, *table)[0],
        }
        results, seconds = measure.race(calls, rounds=2)
        yield {
            f"d, at {size:,} squared": dim,
            "speed-up on tiled XLA": seconds["tiled XLA"] / seconds["gpu"],
            "error": max(measure.check(name, results[name], *table) for name in calls),
        }


def check_long_launch(small):
    """One launch of very many rows, where limits on a grid or on an index would show."""
    rows, ours = (300, "dense") if small else (2**23 + 1000, "gpu")
    for dim in (2,) if small else (2, 32):
        table = measure.random_table(500, dim, rows=rows)
        values = max_affine(*table, implementation=ours)
        yield {f"d, at {rows:,} rows": dim, "error": measure.check(ours, values, *table)}


def time_kernel(small):
    size, ours = (200, "dense") if small else (2**20, "gpu")
    cases = [(dim, "float32") for dim in (2, 8, 32, 128)] + [(2, "float64"), (8, "float64")]
    for dim, dtype in cases[: 1 if small else None]:
        table = [a.astype(dtype) for a in measure.random_table(size, dim)]
        with jax.enable_x64(dtype == "float64"):
            call, compiling = measure.compiled(partial(max_affine, implementation=ours), *table)
            calls = {
                "gpu": call,
                "auto": measure.compiled(max_affine, *table)[0],
                "dense": measure.compiled(partial(max_affine, implementation="dense"), *table)[0],
                "tiled XLA": measure.compiled(with_tiled_xla, *table)[0],
                **({} if small else {"PyTorch": with_torch(*table)}),
                "gradient": measure.compiled(with_gradient(ours), *table)[0],
            }
            results, seconds = measure.race(calls, rounds=2)
        gradient = seconds.pop("gradient")
        errors = {name: measure.check(name, results[name], *table) for name in seconds}
        yield {
            f"d, at {size:,} squared": dim,
            "type": dtype,
            **{f"{name}, ms": round(1e3 * time) for name, time in seconds.items()},
            "speed-up on tiled XLA": seconds["tiled XLA"] / seconds["gpu"],
            "with gradient / value": gradient / seconds["gpu"],
            "compile, s": compiling,
            "error": errors["gpu"],
        }


def time_reconstruction(small):
    count = 200 if small else 2**20
    for dim in (2,) if small else (2, 8):
        x = np.random.default_rng(0).uniform(-1, 1, (count, dim))
        y, gradients = quadratic(x, None)
        jax.clear_caches()
        (model, _), seconds = measure.timed(partial(reconstruct, x, y, gradients=gradients))
        error = float(np.abs(np.asarray(model(x)) - y).max())
        if not error < 1e-4:
            raise AssertionError(f"The reconstruction misses its samples by {error:.2g}")
        yield {
            f"d, from {count:,} gradients": dim,
            "s, with compiling": seconds,
            "largest error on the samples": error,
        }


def time_networks(small):
    """Products that fell back to TF32 would show as a Jensen gap of about 1e-3 of the values."""
    count, rows = (2, 64) if small else (1000, 4096)
    sizes = {"widths": (2,), "planes": 4} if small else {}
    keys = jax.random.split(jax.random.key(0), count)
    many = jax.jit(jax.vmap(lambda key: init(key, 8, **sizes)))(keys)
    one, x = jax.tree.map(lambda leaf: leaf[0], many), measure.random_table(rows, 8)[0]
    y = np.abs(x).sum(1) - 6.4
    optimizer = optax.adam(1e-2)
    batches = np.tile(np.arange(rows), (100, 1))

    gap = float(jax.jit(jensen_gap)(one, x, x + x[::-1] / 100, 0.5).max() / np.abs(one(x)).max())
    audits = jax.vmap(partial(audit, points=x, key=keys[0], chords=1 if small else 2**16))
    calls = {
        "audit": measure.compiled(audits, many)[0],
        "training": measure.compiled(partial(train, optimizer), one, x, y, batches)[0],
    }
    results, seconds = measure.race(calls, rounds=2)
    if not (gap < 1e-5 and results["audit"].passed.all()):
        raise AssertionError(f"A CNF is not convex here: a relative Jensen gap of {gap:.2g}")
    yield {
        "largest Jensen gap / value": gap,
        f"audit of {count} CNFs, s": seconds["audit"],
        f"training step on {rows} rows, ms": 1e3 * seconds["training"] / len(batches),
    }


def time_fit(small):
    """The second call has other rows, and should compile nothing."""
    tiny = {"architecture": partial(init, widths=(2,), planes=4), "steps": 2}
    for count in (100,) if small else (2000, 10**6):
        x, y, queries, truth = scaling.draw(count)
        train_on = partial(fit, progress=False, **(tiny if small else {}))
        (model, _), first = measure.timed(partial(train_on, x, y))
        _, second = measure.timed(partial(train_on, x[count // 10 :], y[count // 10 :]))
        yield {
            "rows for fit": count,
            "s, with compiling": first,
            "s, again": second,
            "error": float(np.sqrt(np.mean((model(queries) - truth) ** 2)) / truth.std()),
        }


def time_calculus(small):
    """Checked against the same queries in float64 on the CPU."""
    for name, model in models_to_solve(small).items():
        for job in ["prox"] if small else JOBS:
            queries = draw_queries(model, job, 4 if small else 2**16)
            call, compiling = measure.compiled(JOBS[job], model, queries)
            results, seconds = measure.race({job: call}, rounds=2)
            with jax.enable_x64(not small), jax.default_device(jax.devices("cpu")[0]):
                exact = JOBS[job](*jax.tree.map(np.float64, (model, queries[:64]))).x
            errors = np.abs(np.asarray(results[job].x[:64]) - np.asarray(exact)).max(1)
            if not np.median(errors) < 1e-3:
                raise AssertionError(f"{job} of {name} is off by {np.median(errors):.2g}")
            yield {
                f"model, for {len(queries):,} queries": name,
                "job": job,
                "share converged": float(np.mean(results[job].converged)),
                "worst error": float(errors.max()),
                "ms a query": 1e3 * seconds[job] / len(queries),
                "compile, s": compiling,
            }


def time_denoising(small):
    """The regulariser is untrained. The point is checked against its own first-order condition."""
    rng = np.random.default_rng(0)
    params = denoiser.initial(rng)
    for shape in [(9, 9)] if small else [(321, 481), (1024, 1024)]:
        noisy = denoiser.with_noise(np.float32(np.indices(shape).sum(0) // 40 % 2), rng)
        model = jax.jit(denoiser.regulariser, static_argnums=1)(params, shape)
        call, compiling = measure.compiled(prox, model, noisy)
        results, seconds = measure.race({"prox": call}, rounds=2)
        found = results["prox"]
        error = float(np.abs(found.x - noisy + jax.jit(jax.grad(model))(found.x)).max())
        if not (found.converged and error < 2e-3):
            raise AssertionError(f"The prox of an image misses its condition by {error:.2g}")
        yield {
            "pixels to denoise": f"{shape[0]} x {shape[1]}",
            "steps": int(found.steps),
            "ms": 1e3 * seconds["prox"],
            "compile, s": compiling,
        }


# The first two hold the checks and the figures that matter most.
STEPS = (
    check_results,
    time_against_tiles,
    check_long_launch,
    time_kernel,
    time_reconstruction,
    time_networks,
    time_fit,
    time_calculus,
    time_denoising,
)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--output", type=Path, default=Path("build/gpu.jsonl"))
    options = parser.parse_args(arguments)
    if not options.small:
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # PyTorch needs memory too
    start = time.perf_counter()
    measure.print_machine()
    machine = {"device": jax.devices()[0].device_kind, "jax": jax.__version__}
    options.output.parent.mkdir(parents=True, exist_ok=True)
    failed = []
    with options.output.open("w") as output:
        for step in STEPS:
            label = {"step": step.__name__} | machine
            try:
                for number, result in enumerate(step(options.small)):
                    if number == 0:
                        measure.print_header(*result)
                    measure.print_row(*result.values())
                    print(json.dumps(label | result), file=output, flush=True)
            except Exception as error:  # time on a GPU is too scarce to lose the other steps
                traceback.print_exc()
                print(json.dumps(label | {"failed": repr(error)}), file=output, flush=True)
                failed.append(step.__name__)
    print(f"\nIn all, {time.perf_counter() - start:.0f} s")
    if failed:
        raise SystemExit(f"These steps failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
