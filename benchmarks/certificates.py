"""The Lipschitz bounds' slack and the audits' speed: `python -m benchmarks.certificates`."""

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


if __name__ == "__main__":
    measure.print_machine()
    bounds()
    audits()
