"""`optimize` beside Kelley's and the plain level method: `python -m benchmarks.oracles`."""

import time

import cvxpy as cp
import numpy as np
from scipy import sparse
from scipy.linalg import hilbert
from scipy.optimize import Bounds, linprog, minimize

import cnfjax
from benchmarks import measure
from benchmarks.reconstruction import WORST_DAYS, daily_losses

GAP, BUDGET = 1e-4, 500


def two_stage(seed, plants=15, markets=25, scenarios=40):
    """Build capacity, then ship under random demand and outages."""
    rng = np.random.default_rng(seed)
    cost = rng.uniform(5, 7, plants)
    distances = rng.random((plants, 1, 2)) - rng.random((markets, 2))
    demand = (rng.uniform(40, 100, markets) * rng.lognormal(0, 0.3, (scenarios, markets))).ravel()
    supply = sparse.vstack([sparse.diags(row) for row in rng.uniform(0.6, 1, (scenarios, plants))])
    freight = np.append(2 + 50 * np.linalg.norm(distances, axis=2), np.full(markets, 80))
    shipped, served = (
        sparse.block_diag([block] * scenarios)
        for block in (
            np.kron(np.eye(plants, plants + 1), np.ones(markets)),
            np.tile(np.eye(markets), plants + 1),
        )
    )

    def recourse(x):
        found = linprog(
            np.tile(freight, scenarios) / scenarios, shipped, supply @ x[0], served, demand
        )
        return found.fun, supply.T @ found.ineqlin.marginals

    return recourse, {"lower": np.zeros(plants), "upper": np.full(plants, 400.0), "cost": cost}


def portfolio(losses, worst=WORST_DAYS):
    def cvar(x):
        tail = losses[np.argpartition(losses @ x[0], -worst)[-worst:]].mean(0)
        return tail @ x[0], tail

    ones = np.ones(losses.shape[1])
    return cvar, {"lower": 0 * ones, "upper": ones, "A_eq": ones[None], "b_eq": [1]}


def least_squares(dim):
    """Smooth and badly conditioned, which takes many cuts."""
    rng = np.random.default_rng(0)
    matrix, aim = rng.normal(size=(dim, dim)) / np.arange(1, dim + 1) ** 0.5, rng.normal(size=dim)

    def oracle(x):
        residual = matrix @ x[0] - aim
        return 1 + residual @ residual / 2, matrix.T @ residual

    return oracle, {"lower": -np.ones(dim), "upper": np.ones(dim)}


def least_deviations(dim):
    """Sharp at its minimum, in a generous box."""
    rng = np.random.default_rng(0)
    matrix, aim = rng.normal(size=(3 * dim, dim)), rng.normal(size=3 * dim)

    def oracle(x):
        residual = matrix @ x[0] - aim
        return abs(residual).sum(), np.sign(residual) @ matrix

    return oracle, {"lower": np.full(dim, -30.0), "upper": np.full(dim, 100.0)}


def _largest(*pieces):
    """The oracle of a maximum of smooth functions, differentiated by a complex step."""

    def oracle(x):
        values = np.vstack([piece(x[0][:, None] + 1e-30j * np.eye(x.size)) for piece in pieces])
        top = values[values[:, 0].real.argmax()]
        return top[0].real, top.imag / 1e-30

    return oracle


def classical():
    """Convex test problems of nonsmooth optimisation: an oracle, a dimension and a minimum each."""
    i = np.arange(1, 11.0)
    forms = [np.triu(np.exp(i[:, None] / i) * np.cos(i[:, None] * i) * np.sin(k), 1) for k in i[:5]]
    forms = np.array([a + a.T for a in forms])
    forms += (np.outer(abs(np.sin(i[:5])), i / 10) + abs(forms).sum(2))[:, None] * np.eye(10)
    linear = np.exp(i / i[:5, None]) * np.sin(i * i[:5, None])
    squares = np.array([[1, 1, 2, 1], [11, 11, 12, 11], [11, 21, 12, 21], [11, 11, 12, 1]])
    firsts = np.array([[-5, -5, -21, 7], [5, -15, -11, -3], [-15, -5, -21, -3], [15, -15, -21, -3]])
    tilts = np.array([[0, 0], [40, 10], [10, 20]])
    matrix = hilbert(30)

    def cb(x, first):
        a, b = x[:-1], x[1:]
        return np.array([first(a, b), (2 - a) ** 2 + (2 - b) ** 2, 2 * np.exp(b - a)])

    def cb3(x):
        return cb(x, lambda a, b: a**4 + b**2)

    def lq(x):
        a, b = x[:-1], x[1:]
        return np.array([-a - b, -a - b + a**2 + b**2 - 1])

    def summed(terms):
        return np.take_along_axis(terms, terms.real.argmax(0)[None, :, :1], 0)[0].sum(0)

    problems = {
        "CB2": (lambda x: cb(x, lambda a, b: a**2 + b**4)[:, 0], 2, 1.9522245),
        "CB3": (lambda x: cb3(x)[:, 0], 2, 2),
        "DEM": (lambda x: [5 * x[0] + x[1], x[1] - 5 * x[0], (x**2).sum(0) + 4 * x[1]], 2, -3),
        "QL": (lambda x: (x**2).sum(0) - tilts @ x + [[0], [40], [60]], 2, 7.2),
        "LQ": (lambda x: lq(x)[:, 0], 2, -(2**0.5)),
        "Mifflin 1": (lambda x: [-x[0], 20 * ((x**2).sum(0) - 1) - x[0]], 2, -1),
        "Rosen-Suzuki": (lambda x: squares @ x**2 + firsts @ x - [[0], [80], [100], [50]], 4, -44),
        "MAXQUAD": (lambda x: (x * (forms @ x)).sum(1) - linear @ x, 10, -0.8414083),
        "MAXQ": (lambda x: x**2, 20, 0),
        "MAXL": (lambda x: np.vstack([x, -x]), 20, 0),
        "Goffin": (lambda x: len(x) * x - x.sum(0), 30, 0),
        "MXHILB": (lambda x: np.vstack([matrix @ x, -matrix @ x]), 30, 0),
        "L1HILB": (lambda x: summed(np.array([matrix @ x, -matrix @ x])), 30, 0),
        "chained LQ": (lambda x: summed(lq(x)), 10, -9 * 2**0.5),
        "chained CB3 I": (lambda x: summed(cb3(x)), 10, 18),
        "chained CB3 II": (lambda x: cb3(x).sum(1), 10, 18),
    }
    return {name: (_largest(f), dim, least) for name, (f, dim, least) in problems.items()}


def classical_box(dim):
    """A box whose centre is no minimiser, and has no two entries alike."""
    return {"lower": np.linspace(-9, -5, dim), "upper": np.linspace(11, 13, dim)}


def cutting_planes(oracle, level, lower, upper, cost=0, A_eq=None, b_eq=None):
    """The calls of Kelley's method; or of one that projects the best point halfway to the bound."""
    x, z, t = (lower + upper) / 2, cp.Variable(len(lower), bounds=[lower, upper]), cp.Variable()
    rows, best, cuts = [] if A_eq is None else [A_eq @ z == b_eq], (np.inf, None), []
    x = x if A_eq is None else x / x.sum()
    for calls in range(1, BUDGET + 1):
        value, slope = oracle(x[None])
        value, slope = value + np.sum(cost * x), slope + cost
        best = min(best, (value, x), key=lambda pair: pair[0])
        cuts.append(np.append(slope, value - slope @ x))
        heights = np.array(cuts)[:, :-1] @ z + np.array(cuts)[:, -1]
        bound = cp.Problem(cp.Minimize(t), [heights <= t, *rows]).solve(cp.HIGHS)
        if best[0] - bound <= GAP * abs(best[0]):
            return calls
        if level:
            distance = cp.Minimize(cp.sum_squares(z - best[1]))
            cp.Problem(distance, [heights <= (best[0] + bound) / 2, *rows]).solve(cp.CLARABEL)
        x = z.value.clip(lower, upper)
    return f"over {BUDGET}"


def run(oracle, problem, budget=BUDGET):
    """The result, and the ms for each call that were not the oracle's."""
    inside = []

    def timed(x):
        answer, seconds = measure.timed(lambda: oracle(x))
        inside.append(seconds)
        return answer

    start = time.perf_counter()
    found = cnfjax.optimize(timed, **problem, gap=GAP, budget=budget, progress=False)
    return found, 1e3 * (time.perf_counter() - start - sum(inside)) / found.calls


def problems():
    found = {f"two stages, seed {seed}": two_stage(seed) for seed in range(5)}
    return found | {"CVaR of 20 stocks": portfolio(daily_losses(20))}


def from_values(oracle, dim):
    """The least value that `optimize` and COBYQA find from values alone."""
    box = classical_box(dim)
    found = cnfjax.optimize(lambda x: [oracle(row[None])[0] for row in x], **box, progress=False)
    options = {"maxfev": BUDGET, "final_tr_radius": 1e-12}
    bounds = Bounds(box["lower"], box["upper"])
    middle = (bounds.lb + bounds.ub) / 2
    peer = minimize(
        lambda z: oracle(z[None])[0], middle, (), "COBYQA", bounds=bounds, options=options
    )
    return found, peer.fun


def published():
    measure.print_header(
        "classical problem", "d", "published minimum", "calls", "status", "above it",
        "from values: calls", "above it", "COBYQA, above it",
    )  # fmt: skip
    for name, (oracle, dim, least) in classical().items():
        found, _ = run(oracle, classical_box(dim))
        row = [name, dim, f"{least:.8g}", found.calls, found.status, found.value - least]
        if dim <= 20:
            found, peer = from_values(oracle, dim)
            row += [found.calls, found.value - least, peer - least]
        measure.print_row(*row)


def main():
    measure.print_machine()
    others = {"a quadratic, d = 20": least_squares(20), "an l1 fit, d = 30": least_deviations(30)}
    measure.print_header("problem", "calls", "plain level", "Kelley", "overhead, ms a call")
    for name, (oracle, problem) in (problems() | others).items():
        found, overhead = run(oracle, problem)
        peers = (cutting_planes(oracle, level, **problem) for level in (True, False))
        measure.print_row(name, found.calls, *peers, overhead)

    published()

    oracle, problem = least_squares(200)
    x = np.random.default_rng(0).uniform(-1, 1, (2000, 200))
    samples = x, *map(np.array, zip(*(oracle(row[None]) for row in x), strict=True))
    measure.print_header("d, from 2,000 cuts", "calls", "status", "overhead, ms a call")
    found, overhead = run(oracle, problem | {"samples": samples}, budget=50)
    measure.print_row(200, found.calls, found.status, overhead)

    model = cnfjax.from_cuts(
        *(part[:1, ..., :20] if part.ndim > 1 else part[:1] for part in samples)
    )
    seconds = []
    for row in range(1, 500):
        cut = x[row, None, :20], samples[1][row, None], samples[2][row, None, :20]
        new, making = measure.timed(lambda cut=cut: cnfjax.from_cuts(*cut))
        model, adding = measure.timed(lambda model=model, new=new: cnfjax.maximum(model, new))
        seconds.append((making, adding))
    measure.print_header("up to 500 cuts, d", "from_cuts, ms", "maximum, ms")
    measure.print_row(20, *1e3 * np.median(seconds, 0))


if __name__ == "__main__":
    main()
