"""The kernel on a GPU, beside tiled XLA and chunked PyTorch: `python -m benchmarks.gpu`.

It needs only the checkout, the library's dependencies and PyTorch. `--small` runs the same steps
on tiny tables on a CPU, with the fused kernel interpreted and no PyTorch.
"""

import argparse
import json
import os
from functools import partial
from pathlib import Path

import jax
import numpy as np
import optax

from benchmarks import measure
from benchmarks.pruning import quadratic, tangent_table
from benchmarks.training import train
from cnfjax import audit, init, jensen_gap, max_affine
from cnfjax.kernel import dense, fused
from cnfjax.kernel.fused import Tiling

# An H100's rates, in operations a second: bfloat16 as measured on large products; float32 nominal.
TENSOR_RATE, FLOAT32_RATE = 798e12, 66.9e12
DENSE_TILES = [(2048, 2048), (32768, 4096)]
TILINGS = [Tiling(128, 128, 64, 8, 2), Tiling(128, 64, 64, 4, 2), Tiling(64, 64, 64, 4, 2)]


def calculated_limit(size, dim):
    """Seconds for the six products on tensor cores, or for plain float32 if that is less."""
    columns = 16 * -(-6 * dim // 16)
    return 2 * size**2 * min(columns / TENSOR_RATE, (dim + 1) / FLOAT32_RATE)


def check_implementations(size, dims):
    measure.print_header("d", "implementation", "error of the value", "of the winning plane")
    for dim in dims:
        x, slopes, intercepts = table = measure.random_table(size + 37, dim, rows=size - 11)
        for implementation in ("dense", "gpu", "pruned")[: 3 if dim == 2 else 2]:
            function = partial(max_affine, implementation=implementation)
            by_x = np.asarray(jax.grad(lambda x, f=function, t=table: f(x, *t[1:]).sum())(x))
            planes = {slope.tobytes(): plane for plane, slope in enumerate(slopes)}
            winners = [planes[slope.tobytes()] for slope in by_x]
            scores = (x.astype(float) * by_x).sum(1) + intercepts[winners]
            errors = [measure.check(implementation, v, *table) for v in (function(*table), scores)]
            measure.print_row(dim, implementation, *errors)
            yield {"dim": dim, "implementation": implementation, "errors": errors}


def sweep_tiles(size, dims, count):
    measure.print_header("d", "tiles; the first of each kind is the default", "ms")
    for dim in dims:
        table = measure.random_table(size, dim)
        searches = {
            **{
                t: partial(fused.search, tiling=t)
                for t in [fused.tiling_for(dim), *TILINGS[:count]]
            },
            **{
                t: partial(dense.search_in_tiles, tile=t)
                for t in [dense.ACCELERATOR_TILE, *DENSE_TILES[:count]]
            },
        }
        calls = {
            t: measure.compiled(partial(s, locate=False), *table)[0] for t, s in searches.items()
        }
        results, seconds = measure.race(calls, rounds=3)
        for tile in calls:
            measure.check(tile, results[tile].value, *table)
            measure.print_row(dim, tile, 1e3 * seconds[tile])
            yield {"dim": dim, "size": size, "tile": str(tile), "seconds": seconds[tile]}


def with_torch(x, slopes, intercepts):
    import torch

    torch.set_float32_matmul_precision("highest")
    x, slopes, intercepts = (torch.from_numpy(a).cuda() for a in (x, slopes, intercepts))
    x = torch.column_stack([x, torch.ones_like(x[:, 0])])
    planes = torch.column_stack([slopes, intercepts]).T
    return lambda: torch.cat(
        [(rows @ planes).amax(1) for rows in x.split(2**30 // len(slopes))]
    ).cpu()


def race_peers(size, dims, small):
    measure.print_header(
        f"d, at {size:,} squared", "fused, ms", "tiled XLA", "PyTorch", "speed-up on the faster",
        "fused / calculated limit", "with gradient / value", "compile, s", "error",
    )  # fmt: skip
    value = partial(max_affine, implementation="gpu")
    gradient = jax.value_and_grad(lambda *table: value(*table).sum(), (0, 1, 2))
    for dim in dims:
        table = measure.random_table(size, dim)
        ours, compile_seconds = measure.compiled(value, *table)
        results, seconds = measure.race(
            {"fused": ours, "gradient": measure.compiled(gradient, *table)[0]}, 3
        )
        peers = {"XLA": measure.compiled(partial(max_affine, implementation="dense"), *table)[0]}
        if not small:
            peers["PyTorch"] = with_torch(*table)
        peer_results, peer_seconds = measure.race(peers, rounds=2)
        errors = {
            n: measure.check(n, v, *table)
            for n, v in {"fused": results["fused"], **peer_results}.items()
        }
        ours = seconds["fused"]
        measure.print_row(
            dim, round(1e3 * ours), *(round(1e3 * s) for s in peer_seconds.values()),
            min(peer_seconds.values()) / ours, ours / calculated_limit(size, dim),
            seconds["gradient"] / ours, compile_seconds, errors["fused"],
        )  # fmt: skip
        yield {"dim": dim, "size": size, "seconds": seconds | peer_seconds, "errors": errors}


def race_pruning(size):
    measure.print_header("tangent planes, d = 2", "ms")
    table = tangent_table(quadratic, "uniform", 2, size)
    names = ("auto", "gpu", "pruned")
    calls = {n: measure.compiled(partial(max_affine, implementation=n), *table)[0] for n in names}
    results, seconds = measure.race(calls, rounds=2)
    for name in names:
        measure.check(name, results[name], *table)
        measure.print_row(name, 1e3 * seconds[name])
    return seconds


def race_networks(small):
    """Products that fell back to TF32 would show as a Jensen gap of about 1e-3 of the values."""
    measure.print_header("default CNFs on 8 inputs", "result")
    count, rows = (2, 64) if small else (1000, 4096)
    sizes, keys = (
        {"widths": (2,), "planes": 4} if small else {},
        jax.random.split(jax.random.key(0), count),
    )
    many = jax.jit(jax.vmap(lambda key: init(key, 8, **sizes)))(keys)
    one, x = jax.tree.map(lambda leaf: leaf[0], many), measure.random_table(rows, 8)[0]
    y, optimizer, batches = (
        np.abs(x).sum(1) - 6.4,
        optax.adam(1e-2),
        np.tile(np.arange(rows), (100, 1)),
    )

    gap = float(jax.jit(jensen_gap)(one, x, x + x[::-1] / 100, 0.5).max() / np.abs(one(x)).max())
    audits = jax.vmap(partial(audit, points=x, key=keys[0], chords=1 if small else 2**16))
    calls = {
        "audit": measure.compiled(audits, many)[0],
        "training": measure.compiled(partial(train, optimizer), one, x, y, batches)[0],
    }
    results, seconds = measure.race(calls, rounds=2)
    if not (gap < 1e-5 and results["audit"].passed.all()):
        raise AssertionError(f"A CNF is not convex here: a relative Jensen gap of {gap:.2g}")
    figures = {
        "largest Jensen gap / value": gap,
        f"audit of {count} networks, s": seconds["audit"],
        f"training step on {rows} rows, s": seconds["training"] / len(batches),
    }
    for row in figures.items():
        measure.print_row(*row)
    return figures


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--output", type=Path, default=Path("build/gpu.json"))
    options = parser.parse_args(arguments)
    small = options.small
    if small:
        fused.INTERPRET = True
    else:
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # PyTorch needs memory too
    dims = (2,) if small else (2, 8, 32, 128)
    measure.print_machine()
    figures = {
        "device": jax.devices()[0].device_kind,
        "jax": jax.__version__,
        "checks": list(
            check_implementations(200 if small else 5000, dims if small else (*dims, 300))
        ),
        "networks": race_networks(small),
        "tiles": list(sweep_tiles(200 if small else 2**17, dims, 1 if small else None)),
        "peers": list(race_peers(200 if small else 2**20, dims, small)),
        "pruning": race_pruning(200 if small else 2**20),
    }
    options.output.parent.mkdir(parents=True, exist_ok=True)
    options.output.write_text(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
