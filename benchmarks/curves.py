"""Functionals of curves, and learned risk measures: `python -m benchmarks.curves`."""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import logsumexp

from benchmarks import measure
from benchmarks.reconstruction import WORST_DAYS, daily_losses
from cnfjax import reconstruct, risk, spaces


def relative_error(model, x, y):
    return float(np.sqrt(np.mean(np.square(np.asarray(model(x)) - y))) / y.std())


def yield_curve_errors(file, seed):
    """A 30-year bond with a coupon of 4, plus the area of the curve above 4%."""
    rates, years = pd.read_csv(file, index_col=0).to_numpy(), np.r_[0.25, 0.5, 1:31]
    payments = 4.0 * (years >= 1) + 100 * (years == 30)
    y = np.exp(-years * rates / 100) @ payments + np.trapezoid(np.maximum(rates - 4, 0), years)
    train, test = np.split(np.random.default_rng(seed).permutation(len(y)), [500])
    model, _ = reconstruct(rates[train], y[train], space=spaces.L2(years), progress=False)
    return relative_error(model, rates[test], y[test])


def fine_grid(noise, alpha):
    grid, rng, orders = np.linspace(0, 1, 10_000), np.random.default_rng(0), np.arange(10)
    x = rng.uniform(-1, 1, (2200, 10)) / (1 + orders) @ np.cos(np.pi * orders[:, None] * grid)
    x += noise * rng.normal(size=x.shape)
    y = np.trapezoid(np.logaddexp(0, x), grid)
    options = {"space": spaces.L2(grid), "alpha": alpha, "progress": False}
    (model, report), seconds = measure.timed(lambda: reconstruct(x[200:], y[200:], **options))
    return report.dimension, report.residual, relative_error(model, x[:200], y[:200]), seconds


def risk_jobs():
    rng = np.random.default_rng(0)
    for name, x, worst in [
        ("5 stocks, 3,269 days", rng.dirichlet(np.ones(5), 1500) @ daily_losses(5).T, WORST_DAYS),
        ("any loss in 5 scenarios", rng.normal(size=(1500, 5)), 2),
        ("any loss in 20 scenarios", rng.normal(size=(1500, 20)), 4),
    ]:
        yield name, "expected shortfall", x, np.sort(x)[:, -worst:].mean(1), True
        yield name, "entropic", x, 2 * logsumexp(x / 2, axis=1, b=1 / x.shape[1]), False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder with the ECB's yield curves")
    folder = parser.parse_args().data
    measure.print_machine()
    if folder:
        errors = [yield_curve_errors(folder / "ecb_yield_curves.csv", seed) for seed in range(10)]
        measure.print_header("test RMSE / standard deviation", "median", "best", "worst")
        measure.print_row("yield curves", np.median(errors), min(errors), max(errors))

    measure.print_header("2,000 curves on 10,000 points", "d", "residual", "error", "s", "peak GiB")
    for name, *job in ("ten modes", 0, None), ("with noise of 0.01, alpha=0.02", 0.01, 0.02):
        figures, peak = measure.in_fresh_process(fine_grid, *job)
        measure.print_row(name, *figures, peak)

    measure.print_header("500 positions", "measure", "test RMSE / standard deviation", "s")
    for name, kind, x, y, coherent in risk_jobs():
        (model, _), seconds = measure.timed(
            lambda x=x, y=y, c=coherent: risk.measure(x[:500], y[:500], coherent=c, progress=False)
        )
        measure.print_row(name, kind, relative_error(model, x[500:], y[500:]), seconds)

    measure.print_header("law-invariant, scenarios", "measure", "the same error", "s")
    for scenarios in 20, 1000:
        x = np.random.default_rng(0).normal(size=(1500, scenarios))
        tail, entropic = np.sort(x)[:, -scenarios // 5 :], logsumexp(x, axis=1, b=1 / scenarios)
        for kind, y in ("expected shortfall", tail.mean(1)), ("entropic", entropic):
            (model, _), seconds = measure.timed(
                lambda x=x, y=y: risk.measure(x[:500], y[:500], law_invariant=True, progress=False)
            )
            measure.print_row(scenarios, kind, relative_error(model, x[500:], y[500:]), seconds)


if __name__ == "__main__":
    main()
