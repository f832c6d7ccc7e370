"""`fit` on ever more rows, beside plain Adam on one large pool: `python -m benchmarks.scaling`."""

import argparse
from functools import partial

import jax
import numpy as np
import optax

import cnfjax
from benchmarks import measure, targets
from benchmarks.training import train


def draw(count, seed=0):
    """The largest eigenvalue of an affine family of 4 x 4 matrices in 8 variables; 10% noise."""
    rng = np.random.default_rng(seed)
    family = rng.normal(size=(9, 4, 4))
    family = family + family.swapaxes(1, 2)
    x = rng.uniform(-1, 1, (count + targets.TEST_SIZE, 8))
    parts = np.array_split(x, -(-len(x) // 2**16))
    y = np.concatenate(
        [np.linalg.eigvalsh(family[0] + np.tensordot(p, family[1:], 1))[:, -1] for p in parts]
    )
    noisy = y[:count] + 0.1 * y.std() * rng.normal(size=count)
    return targets.Task(x[:count], noisy, x[count:], y[count:])


def with_fit(x, y, queries):
    return np.asarray(cnfjax.fit(x, y, progress=False)[0](queries))


def with_plain_adam(x, y, queries, steps=40_000):
    start = cnfjax.init_smooth(jax.random.key(0), 8, hinges=0, norms=0, logsumexps=0, planes=768)
    batches = np.random.default_rng(0).integers(len(x), size=(steps, 256), dtype=np.int32)
    scaled = np.float32(x / x.std()), np.float32((y - y.mean()) / y.std())
    optimizer = optax.adam(optax.cosine_decay_schedule(0.01, steps))
    params = jax.jit(partial(train, optimizer))(start, *scaled, batches)
    return y.mean() + y.std() * np.asarray(params(queries / x.std()))


def error_and_seconds(contender, count):
    x, y, queries, truth = draw(count)
    predicted, seconds = measure.timed(partial(contender, x, y, queries))
    return float(np.sqrt(np.mean((predicted - truth) ** 2)) / truth.std()), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=float, nargs="+", default=[1e4, 1e5, 1e6, 1e7])
    options = parser.parse_args()
    measure.print_machine()
    measure.print_header("rows", "data, GiB", "fit", "s", "peak GiB", "plain Adam", "s")
    for count in map(int, options.rows):
        ours, peak = measure.in_fresh_process(error_and_seconds, with_fit, count)
        peer, _ = measure.in_fresh_process(error_and_seconds, with_plain_adam, count)
        measure.print_row(f"{count:,}", 72 * count / 2**30, *ours, peak, *peer)


if __name__ == "__main__":
    main()
