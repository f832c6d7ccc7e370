"""Timing, checking and printing, shared by the benchmarks."""

import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import jax
import numpy as np


def print_machine():
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, {os.cpu_count()} CPU cores")


def print_row(*cells):
    print(
        "| " + " | ".join(f"{c:.3g}" if isinstance(c, float) else str(c) for c in cells) + " |",
        flush=True,
    )


def print_header(*names):
    print()
    print_row(*names)
    print_row(*["---"] * len(names))


def timed(function):
    start = time.perf_counter()
    result = jax.block_until_ready(function())
    return result, time.perf_counter() - start


def compiled(function, *arguments):
    """A call with its arguments on the device, and the seconds that tracing and compiling took."""
    arguments = jax.device_put(arguments)
    jax.clear_caches()
    executable, seconds = timed(lambda: jax.jit(function).lower(*arguments).compile())
    return partial(executable, *arguments), seconds


def race(calls, rounds, pause=0.0):
    """Each call's result and best time. They take turns, so a slow spell hits them all.

    `pause` lets one library's threads stop spinning before the next one runs.
    """
    results, best = {}, dict.fromkeys(calls, np.inf)
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(pause)
            results[name], seconds = timed(call)
            best[name] = min(best[name], seconds)
    return results, best


def check(name, values, x, slopes, intercepts):
    """The largest error against float64 on some rows, relative to the terms that make a score."""
    rows = np.linspace(0, len(x) - 1, 64).astype(int)
    x, slopes, intercepts = (np.asarray(a, np.float64) for a in (x[rows], slopes, intercepts))
    best = np.array([(slopes @ row + intercepts).argmax() for row in x])
    exact = (x * slopes[best]).sum(1) + intercepts[best]
    size = (np.abs(x * slopes[best]).sum(1) + np.abs(intercepts[best])).max()
    error = float(np.abs(np.asarray(values)[rows] - exact).max() / size)
    if not error < 2e-6:
        raise AssertionError(f"{name} is off by {error:.2g}")
    return error


def random_table(size, dim, rows=None):
    rng = np.random.default_rng(0)
    shapes = (rows or size, dim), (size, dim), (size,)
    return tuple(rng.standard_normal(shape, np.float32) for shape in shapes)


def in_fresh_process(function, *arguments):
    """The result, with nothing compiled beforehand, and the process's peak memory in GiB."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_with_peak_memory, function, *arguments).result()


def _with_peak_memory(function, *arguments):
    result = function(*arguments)
    # Linux only. `getrusage` would report the parent's peak if that is higher.
    peak = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    return result, int(peak) / 2**20
