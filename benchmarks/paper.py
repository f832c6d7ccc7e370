"""The paper's Figure 3 and Table 1: `python -m benchmarks.paper`."""

from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax

import cnfjax
from benchmarks import measure
from benchmarks.training import train

RUNS, SAMPLES, TEST_SAMPLES, STEPS = 5, 1000, 200, 200
OPTIMIZER = optax.adam(0.03)
# The means in Table 1: parameter ratio, train MSE, test MSE and Jensen gap.
PAPER = {
    1: (0.323, 194.0, 180.1, 2.747e-5),
    20: (0.319, 420.8, 451.1, -6.683e-3),
    50: (0.312, 49.59, 61.97, -1.406e-2),
    100: (0.303, 39.14, 65.65, -1.048e-2),
}
UNSTATED = f"""
The paper does not state these, so its MSEs and ours are not on one scale. Our choices:
- Inputs: standard normal.
- Target: weights and biases uniform in [-1, 1] over the root of the fan-in; after the first
  layer, the weights' absolute values.
- CNF: 100 planes, 800 units pooled in pairs and one shared gate. That is an inference: it has the
  paper's 81,402 parameters at d = 1, and all four of its ratios.
- Training: full-batch Adam at 0.03 from `init`, on values scaled to unit variance.
- Jensen gap: the largest on {SAMPLES:,} random chords between samples, in float32. It is below
  zero unless a chord lies within one affine piece; then it is rounding."""


def draw_target(rng, dim):
    """Two hidden layers of 500 ReLUs."""
    layers = []
    for inputs, units in [(dim, 500), (500, 500), (500, 1)]:
        weights, biases = (rng.uniform(-1, 1, s) / inputs**0.5 for s in ((inputs, units), units))
        layers.append((np.abs(weights) if layers else weights, biases))

    def target(x):
        for weights, biases in layers[:-1]:
            x = np.maximum(x @ weights + biases, 0)
        return (x @ layers[-1][0] + layers[-1][1])[:, 0]

    return target, count_parameters(layers)


def count_parameters(tree):
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


def run(dim, seed):
    rng = np.random.default_rng([dim, seed])
    target, target_size = draw_target(rng, dim)
    x, queries = rng.normal(size=(SAMPLES, dim)), rng.normal(size=(TEST_SAMPLES, dim))
    y, truth = target(x), target(queries)
    params = cnfjax.init(
        jax.random.key(seed), dim, widths=(400,), planes=100, skips=False, shared_gates=True
    )
    params = train(
        OPTIMIZER, params, x, (y - y.mean()) / y.std(), np.tile(np.arange(SAMPLES), (STEPS, 1))
    )

    def model(points):
        return y.mean() + y.std() * np.asarray(params(points), np.float64)

    a, b = x, np.roll(x, 1, 0)
    gap = y.std() * float(cnfjax.jensen_gap(params, a, b, rng.random(len(a))).max())
    train_error, test_error = np.mean((model(x) - y) ** 2), np.mean((model(queries) - truth) ** 2)
    if (dim, seed) == (1, 0):
        draw_figure(target, model, queries)
    sizes = count_parameters(params), target_size
    return sizes, (train_error, test_error, gap, test_error**0.5 / truth.std())


def draw_figure(target, model, queries):
    line = np.linspace(queries.min(), queries.max(), 400)[:, None]
    figure, axes = plt.subplots(layout="constrained")
    axes.plot(line, target(line), color="0.7", linewidth=4, label="target")
    axes.plot(line, model(line), label=f"CNF after {STEPS} steps")
    axes.scatter(queries, model(queries), s=6, zorder=3, label="at the test points")
    axes.set(xlabel="x", ylabel="value")
    axes.legend()
    Path("build").mkdir(exist_ok=True)
    figure.savefig("build/figure3.png", dpi=120)


def main():
    measure.print_machine()
    names = "train MSE", "test MSE", "Jensen gap"
    paired = [column for name in names for column in (name, "paper")]
    measure.print_header("d", "parameters", "ratio", "paper", *paired, "test RMSE / spread")
    for dim, (ratio, *reported) in PAPER.items():
        sizes, results = zip(*(run(dim, seed) for seed in range(RUNS)), strict=True)
        *ours, relative = (f"{r.mean():.2g} ± {r.std():.1g}" for r in np.array(results).T)
        cells = [cell for pair in zip(ours, reported, strict=True) for cell in pair]
        size, target_size = sizes[0]
        measure.print_row(
            dim, f"{size:,} / {target_size:,}", size / target_size, ratio, *cells, relative
        )
    print(UNSTATED, "\n\nSaved build/figure3.png")


if __name__ == "__main__":
    main()
