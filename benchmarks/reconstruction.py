"""`reconstruct` on real prices and on large samples: `python -m benchmarks.reconstruction`."""

from importlib.metadata import distribution

import numpy as np
import pandas as pd

from benchmarks import measure
from cnfjax import from_directions, reconstruct

WORST_DAYS = 163  # 5% of the days


def daily_losses(stocks):
    file = distribution("skfolio").locate_file("skfolio/datasets/data/sp500_dataset.csv.gz")
    prices = pd.read_csv(file, index_col=0).loc["2010":].iloc[:, :stocks]
    return -100 * prices.pct_change().dropna().to_numpy()


def cvar_samples(stocks, count, seed):
    """Random long-only portfolios, their CVaR in %, and its gradients along the simplex."""
    losses = daily_losses(stocks)
    weights = np.random.default_rng(seed).dirichlet(np.ones(stocks), count)
    gradients = np.array(
        [losses[np.argpartition(losses @ w, -WORST_DAYS)[-WORST_DAYS:]].mean(0) for w in weights]
    )
    return weights, (gradients * weights).sum(1), gradients - gradients.mean(1, keepdims=True)


def held_out_errors(stocks, seed):
    x, y, gradients = cvar_samples(stocks, 500, seed)
    queries, truth, _ = cvar_samples(stocks, 1000, 100 + seed)
    rng = np.random.default_rng(seed)
    random = rng.normal(size=x.shape)
    random -= random.mean(1, keepdims=True)
    random /= np.linalg.norm(random, axis=1, keepdims=True)
    random *= np.linalg.norm(gradients, axis=1).max() * rng.random((500, 1)) ** (1 / (stocks - 1))
    models = (
        reconstruct(x, y)[0],
        reconstruct(x, y, gradients=gradients)[0],
        from_directions(random, x, y),
    )
    return [
        np.sqrt(np.mean((np.asarray(model(queries)) - truth) ** 2)) / truth.std()
        for model in models
    ]


def from_values(stocks, count):
    x, y, _ = cvar_samples(stocks, count, 0)
    return timed_reconstruction(x, y)


def from_gradients(count, dim, tolerance):
    x = np.random.default_rng(0).uniform(-1, 1, (count, dim))
    return timed_reconstruction(x, np.square(x).sum(1), gradients=2 * x, tolerance=tolerance)


def timed_reconstruction(x, y, **options):
    (model, report), seconds = measure.timed(lambda: reconstruct(x, y, progress=False, **options))
    error = float(np.abs(np.asarray(model(x[:2000]), np.float64) - y[:2000]).max())
    assert report.converged
    assert error <= (options.get("tolerance") or 1e-5)
    return seconds, report.planes, report.max_error


def main():
    measure.print_machine()
    measure.print_header(
        "test RMSE / standard deviation",
        "from values",
        "worst seed",
        "true gradients",
        "random directions",
    )
    for stocks in (5, 20):
        errors = np.array([held_out_errors(stocks, seed) for seed in range(5)])
        median = np.median(errors, axis=0)
        measure.print_row(f"CVaR-{stocks}", median[0], errors[:, 0].max(), *median[1:])

    measure.print_header(
        "job", "s, with compiling", "planes", "largest error on the samples", "peak GiB"
    )
    for name, *job in [
        ("CVaR-5, 500 values", from_values, 5, 500),
        ("CVaR-20, 500 values", from_values, 20, 500),
        ("CVaR-20, 20,000 values", from_values, 20, 20_000),
        ("quadratic, d = 2, 2^20 gradients", from_gradients, 2**20, 2, None),
        ("the same, tolerance 1e-3", from_gradients, 2**20, 2, 1e-3),
        ("quadratic, d = 1, 8,000 gradients, tolerance 1e-4", from_gradients, 8000, 1, 1e-4),
    ]:
        figures, peak = measure.in_fresh_process(*job)
        measure.print_row(name, *figures, peak)


if __name__ == "__main__":
    main()
