"""A cutting-plane loop, which refits for each new row: `python -m benchmarks.loops`."""

import resource
import time

import numpy as np

from benchmarks import measure
from cnfjax import minimize, reconstruct

DIM, FIRST, LAST = 15, 20, 220


def main():
    rng = np.random.default_rng(0)
    root, centre = rng.normal(size=(DIM, DIM)), rng.uniform(-0.5, 0.5, DIM)
    x, rounds = rng.uniform(-1, 1, (FIRST - 1, DIM)), []
    point = np.zeros(DIM)
    for _ in range(FIRST, LAST + 1):
        x = np.vstack([x, point])
        images = (x - centre) @ root
        y, gradients = np.square(images).sum(1), 2 * images @ root.T
        start = time.perf_counter()
        model, _ = reconstruct(x, y, gradients=gradients, progress=False)
        middle = time.perf_counter()
        found = minimize(model, lower=-1, upper=1)
        end = time.perf_counter()
        assert found.status == "optimal"
        point = np.asarray(found.x)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10  # Linux counts in KiB
        rounds.append((1e3 * (middle - start), 1e3 * (end - middle), 1e3 * (end - start), peak))

    measure.print_machine()
    measure.print_header(
        "N", "reconstruct, ms", "minimize, ms", "round, ms", "slowest round, ms", "peak memory, MiB"
    )
    sizes, rounds = np.arange(FIRST, LAST + 1), np.array(rounds)
    for part in [[0], *np.array_split(np.arange(1, len(sizes)), 4)]:
        span = f"{sizes[part[0]]} to {sizes[part[-1]]}" if len(part) > 1 else sizes[0]
        measure.print_row(span, *rounds[part, :3].mean(0), *rounds[part, 2:].max(0))


if __name__ == "__main__":
    main()
