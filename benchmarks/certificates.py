"""The Lipschitz bounds' slack and the audits' speed: `python -m benchmarks.certificates`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

import cnfjax
from benchmarks import measure, targets
from benchmarks.training import train
from cnfjax.certify import ascent, sampling

KEY = jax.random.key(0)
OPTIMIZER = optax.adam(optax.cosine_decay_schedule(0.01, 3000))
NETWORKS = [
    ("bowls6", {"widths": (32,)}),
    ("bowls6", {"widths": (32,) * 15, "skips": False}),
    ("eigenvalue10", {}),
    ("planes12", {"widths": (16, 16), "groups": 4}),
    ("network16", {"widths": (48,) * 4}),
    ("entropic30", {"skips": False, "groups": 1}),
    ("lookback64", {}),
]


def bounds():
    measure.print_header("task", "depth", "test error", "upper / lower", "product / lower", "s")
    ratios = []
    for name, options in NETWORKS:
        x, y, queries, truth = targets.TASKS[name](0)
        x, queries = ((points - x.mean(0)) / x.std(0) for points in (x, queries))
        y, truth = ((values - y.mean()) / y.std() for values in (y, truth))
        batches = np.random.default_rng(0).integers(len(x), size=(3000, 128))
        params = train(OPTIMIZER, cnfjax.init(KEY, x.shape[1], **options), x, y, batches)
        lower = float(cnfjax.lipschitz_lower_bound(params).value)
        upper, seconds = measure.timed(lambda params=params: cnfjax.lipschitz_bound(params))
        ratios.append([float(upper) / lower, float(cnfjax.product_bound(params)) / lower])
        error = np.sqrt(np.mean((np.asarray(params(queries)) - truth) ** 2)) / truth.std()
        measure.print_row(name, len(params.unconstrained.layers), error, *ratios[-1], seconds)
    measure.print_row("median", "", "", *np.median(ratios, 0).tolist(), "")


def bare_evaluations(params, points, chords):
    """As many values and gradients as an audit takes, in batches of the same sizes."""
    blocks = -(-chords // sampling.CHORDS_PER_BLOCK)
    for_values = jnp.resize(points, (sampling.STOPS * sampling.LANES, points.shape[1]))
    for_gradients = for_values[: 3 * sampling.LANES]

    def gradient(shift):
        value, slopes = jax.value_and_grad(lambda x: params(x).sum())(for_gradients + shift)
        return value + slopes.sum()

    values = jax.lax.map(lambda shift: params(for_values + shift).sum(), jnp.linspace(0, 1, blocks))
    return values.sum() + jax.lax.map(gradient, jnp.linspace(0, 1, ascent.MOVES)).sum()


def audits():
    measure.print_header(
        "networks", "d", "chords each", "audit, ms", "bare, ms", "share of the bare rate"
    )
    for count, dim, chords in [(1, 2, 2**16), (1, 20, 2**16), (1, 64, 2**16), (1000, 8, 2**16)]:
        stacked = jax.vmap(lambda key, dim=dim: cnfjax.init(key, dim))(jax.random.split(KEY, count))
        points = np.random.default_rng(0).normal(size=(1000, dim))
        jobs = {
            "audit": lambda p, x, n=chords: cnfjax.audit(p, x, key=KEY, chords=n),
            "bare": lambda p, x, n=chords: bare_evaluations(p, x, n),
        }
        params = stacked if count > 1 else jax.tree.map(lambda leaf: leaf[0], stacked)
        calls = {
            name: measure.compiled(jax.vmap(job, (0, None)) if count > 1 else job, params, points)[
                0
            ]
            for name, job in jobs.items()
        }
        results, seconds = measure.race(calls, rounds=1 if count > 1 else 20)
        if not results["audit"].passed.all():
            raise AssertionError("a convex network failed its audit")
        times = [1e3 * seconds[name] for name in jobs]
        measure.print_row(count, dim, chords, *map(round, times), times[1] / times[0])


def network(weights, x):
    hidden = jax.nn.softplus(weights["first"] @ x + weights["biases"][0])
    hidden = weights["middle"] @ hidden + weights["skips"] @ x + weights["biases"][1]
    return weights["last"] @ jax.nn.softplus(hidden)


def free_networks(count, dim, slack, width=16):
    """They are convex with no `slack`, which is how far their inner weights may fall below zero."""
    rng = np.random.default_rng(0)
    weights = {
        "first": rng.normal(size=(count, width, dim)) / dim**0.5,
        "skips": rng.normal(size=(count, width, dim)) / dim**0.5,
        "biases": rng.normal(size=(count, 2, width)),
        "middle": (abs(rng.normal(size=(count, width, width))) - slack) / width,
        "last": (abs(rng.normal(size=(count, width))) - slack) / width,
    }
    return jax.tree.map(np.float32, weights)


def by_audit(weights, points):
    return ~cnfjax.audit(partial(network, weights), points, key=KEY).passed


def by_hessians(weights, points):
    spectra = jnp.linalg.eigvalsh(jax.vmap(jax.hessian(partial(network, weights)))(points))
    return spectra.min() < -1e-5 * abs(spectra).max()


def by_midpoints(weights, points):
    a, b = points[jax.random.randint(KEY, (2, 2**16), 0, len(points))]
    values = jax.vmap(jax.vmap(partial(network, weights)))(jnp.stack([a, (a + b) / 2, b]))
    return (values[1] - (values[0] + values[2]) / 2).max() > 1e-5 * abs(values).max()


def catches():
    checks = {"audit": by_audit, "Hessians": by_hessians, "midpoints": by_midpoints}
    times = (f"{name}, ms" for name in checks)
    measure.print_header("d", "slack", *checks, "by Hessians alone", *times)
    for dim, slacks in (8, (0, 0.2, 0.3, 0.4)), (24, (0, 0.03, 0.1)):
        points = np.float32(np.random.default_rng(1).normal(size=(2048, dim)))
        sweeps = {name: jax.jit(jax.vmap(check, (0, None))) for name, check in checks.items()}
        for slack in slacks:
            weights = free_networks(50, dim, slack)
            calls = {name: partial(sweep, weights, points) for name, sweep in sweeps.items()}
            flags, seconds = measure.race(calls, rounds=2)
            counts = [*flags.values(), flags["Hessians"] & ~flags["audit"]]
            times = (round(1e3 * time / 50, 1) for time in seconds.values())
            measure.print_row(dim, slack, *(int(count.sum()) for count in counts), *times)


if __name__ == "__main__":
    measure.print_machine()
    bounds()
    audits()
    catches()
