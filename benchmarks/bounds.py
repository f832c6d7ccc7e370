"""The width and the cost of certified intervals, and `refine`: `python -m benchmarks.bounds`."""

import numpy as np

from benchmarks import measure
from benchmarks.programs import largest_interpolant
from benchmarks.reconstruction import cvar_samples
from cnfjax import bounds, envelope, refine


def cvar_job(stocks, seed):
    """The constant is the longest gradient at any sample or query."""
    (x, y, gradients), (queries, truth, others) = (
        cvar_samples(stocks, count, number) for count, number in ((500, seed), (1000, 100 + seed))
    )
    lipschitz = np.linalg.norm(np.vstack([gradients, others]), axis=1).max()
    return x, y, gradients, queries, truth, lipschitz


def mean_widths(stocks, seed):
    x, y, gradients, queries, truth, lipschitz = cvar_job(stocks, seed)
    widths = []
    for slopes in (None, gradients):
        lower, upper = bounds(queries, x, y, lipschitz=lipschitz, gradients=slopes, progress=False)
        assert ((lower <= truth) & (truth <= upper)).all()
        widths.append((upper - lower).mean())
    farthest = np.linalg.norm(queries[:, None] - x, axis=2).min(1).max()
    return *widths, 2 * lipschitz * farthest, truth.std()


def milliseconds(stocks):
    x, y, _, queries, _, lipschitz = cvar_job(stocks, 0)
    options = {"lipschitz": lipschitz, "progress": False}
    peer = largest_interpolant(x, y, lipschitz)
    calls = {
        "envelope": lambda: envelope(queries, x, y, **options).value,
        "bounds": lambda: bounds(queries, x, y, **options),
        "peer": lambda: [peer(query) for query in queries[:50]],
    }
    results, seconds = measure.race(calls, rounds=3, pause=0.2)
    np.testing.assert_allclose(results["envelope"][:50], results["peer"], atol=1e-6)
    return seconds["envelope"], seconds["bounds"], seconds["peer"] * 20


def kinked_functions(dim):
    rng = np.random.default_rng(0)
    slopes, intercepts = rng.normal(size=(8, dim)), rng.normal(size=8) / 4
    steepest = np.linalg.norm(slopes, axis=1).max()
    yield "8 planes", lambda x: (x @ slopes.T + intercepts).max(1), steepest
    yield "cone and crease", lambda x: np.linalg.norm(x - 0.1, axis=1) + np.abs(x[:, 0]), 2
    yield "bowl and crease", lambda x: np.square(x).sum(1) / 2 + np.abs(x[:, 0]), 1 + dim**0.5


def uniform_calls(function, candidates, lipschitz, error, seed):
    """The fewest uniform draws that certify `error`. More draws never widen an interval."""
    drawn, too_few, enough = np.random.default_rng(seed).permutation(candidates), 1, len(candidates)
    while enough > 1.03 * too_few + 1:
        count = max(too_few + 1, round((too_few * enough) ** 0.5))
        x = drawn[:count]
        lower, upper = bounds(candidates, x, function(x), lipschitz=lipschitz, progress=False)
        too_few, enough = (too_few, count) if (upper - lower).max() <= error else (count, enough)
    return enough


def main():
    measure.print_machine()
    measure.print_header("mean width", "from values", "with gradients", "2 L delta", "spread of y")
    for stocks in (5, 20):
        widths = [mean_widths(stocks, seed) for seed in range(5 if stocks == 5 else 1)]
        measure.print_row(f"CVaR-{stocks}", *np.median(widths, axis=0))

    measure.print_header("ms a query", "envelope", "bounds", "Clarabel", "speed-up of the envelope")
    for stocks in (5, 20):
        ours, both, peer = milliseconds(stocks)
        measure.print_row(f"CVaR-{stocks}", ours, both, peer, peer / ours)

    measure.print_header("function", "d", "certified error", "calls", "uniform draws", "ratio")
    for dim in (2, 3):
        candidates = np.random.default_rng(0).uniform(-1, 1, (1000, dim))
        for name, function, lipschitz in kinked_functions(dim):
            _, report = refine(function, candidates, budget=40, lipschitz=lipschitz, progress=False)
            error, calls = report.error_bound, report.calls
            draws = np.median(
                [uniform_calls(function, candidates, lipschitz, error, s) for s in range(3)]
            )
            measure.print_row(name, dim, error, calls, int(draws), calls / draws)


if __name__ == "__main__":
    main()
