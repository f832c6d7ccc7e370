"""`regress` beside CVXPY, at scale and on real data: `python -m benchmarks.regression`."""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks import measure
from benchmarks.programs import convex_regression
from benchmarks.reconstruction import cvar_samples
from cnfjax import regress


def noisy_bowl(count, dim):
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (count, dim))
    return x, np.square(x).sum(1) + 0.3 * rng.normal(size=count)


def job(x, y, options):
    (model, report), seconds = measure.timed(lambda: regress(x, y, progress=False, **options))
    assert report.converged
    return np.asarray(model(x)), report, seconds


def print_job(name, x, y, **options):
    (predicted, report, seconds), peak = measure.in_fresh_process(job, x, y, options)
    measure.print_row(name, f"{report.objective:.8g}", report.gap, report.iterations, seconds, peak)
    return predicted


def real_jobs(folder):
    firms = pd.read_csv(folder / "finnish_electricity_firms.csv")
    print_job("89 firms", firms[["OPEX", "CAPEX"]].values, firms.Energy, concave=True, monotone=1)
    wages = pd.read_csv(folder / "cps1988_wages.csv")
    print_job("25,631 wages", wages[["Education", "Experience"]].values, wages.Wage, concave=True)
    calls = pd.read_csv(folder / "spx_options_2013-04-19.csv")
    strikes, bid, ask = (calls[name].to_numpy() for name in ("strike", "bid.c", "ask.c"))
    prices = print_job(
        "171 calls", strikes, (bid + ask) / 2, weights=(ask - bid) ** -2, slope_bounds=(-1, 0)
    )
    print(f"{((bid <= prices) & (prices <= ask)).sum()} prices are between bid and ask")


def held_out_error(seed, **options):
    (x, y, _), (queries, truth, _) = cvar_samples(5, 500, seed), cvar_samples(5, 1000, 100 + seed)
    noisy = y + np.random.default_rng(seed).normal(0, 0.05, 500)
    model, _ = regress(x, noisy, progress=False, **options)
    return np.sqrt(np.mean(np.square(np.asarray(model(queries)) - truth)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder with the firms, wages and calls")
    folder = parser.parse_args().data
    measure.print_machine()

    x, y = noisy_bowl(300, 4)
    calls = {"regress": lambda: job(x, y, {})[1].objective, "full": lambda: convex_regression(x, y)}
    objectives, seconds = measure.race(calls, rounds=2, pause=0.5)
    measure.print_header(
        "N = 300, d = 4", "regress, s", "Clarabel, s", "speed-up", "objectives differ by"
    )
    difference = abs(objectives["regress"] / objectives["full"] - 1)
    measure.print_row("", *seconds.values(), seconds["full"] / seconds["regress"], difference)

    measure.print_header("job", "objective", "gap", "iterations", "s, with compiling", "peak GiB")
    print_job("N = 5,000, d = 4", *noisy_bowl(5000, 4))
    print_job("N = 1,000, d = 4, quantile 0.9", *noisy_bowl(1000, 4), loss="quantile", quantile=0.9)
    if folder:
        real_jobs(folder)

    measure.print_header("CVaR-5 with noise of 0.05", "median test RMSE", "best seed", "worst seed")
    for options in {}, {"lipschitz": 5.48}, {"ridge": 0.02}:
        errors = [held_out_error(seed, **options) for seed in range(10, 15)]
        measure.print_row(options or "no options", np.median(errors), min(errors), max(errors))


if __name__ == "__main__":
    main()
