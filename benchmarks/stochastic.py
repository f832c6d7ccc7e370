"""`optimize` with limits, scenarios, whole units and noise: `python -m benchmarks.stochastic`."""

from functools import partial

import cvxpy as cp
import highspy
import numpy as np
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, milp

import cnfjax
from benchmarks import measure
from benchmarks.oracles import portfolio
from benchmarks.reconstruction import WORST_DAYS, daily_losses

PLANTS, MARKETS, MOST, UNIT = 15, 25, 400.0, 200.0


def optimize(oracle, **options):
    return cnfjax.optimize(oracle, progress=False, **options)


class Capacity:
    """Build capacity, then ship under random demand and outages."""

    def __init__(self, seed):
        self.rng = rng = np.random.default_rng(seed)
        self.cost = rng.uniform(5, 7, PLANTS)
        distances = np.linalg.norm(rng.random((PLANTS, 1, 2)) - rng.random((MARKETS, 2)), axis=2)
        self.prices = np.append(2 + 50 * distances, np.full(MARKETS, 80))
        self.demand = rng.uniform(40, 100, MARKETS)
        shipped = np.kron(np.eye(PLANTS, PLANTS + 1), np.ones(MARKETS))
        self.rows = sparse.csr_array(np.vstack([shipped, np.tile(np.eye(MARKETS), PLANTS + 1)]))
        self.box = {"lower": 0, "upper": MOST, "cost": self.cost}
        self.solver = solver = highspy.Highs()
        solver.silent()
        count, size = self.rows.shape
        solver.addVars(size, np.zeros(size), np.full(size, np.inf))
        solver.changeColsCost(size, np.arange(size), self.prices)
        rows = self.rows.nnz, self.rows.indptr[:-1], self.rows.indices, self.rows.data
        solver.addRows(count, np.zeros(count), np.zeros(count), *rows)

    def draw(self, count):
        demand = self.demand * self.rng.lognormal(0, 0.3, (count, MARKETS))
        return demand, self.rng.uniform(0.6, 1, (count, PLANTS))

    def parts(self, x, scenarios):
        """Each scenario's share of the mean cost at one point, and its gradient."""
        values, slopes = [], []
        for demand, uptime in zip(*scenarios, strict=True):
            for row, limit in enumerate(np.append(uptime * x[0], demand)):
                self.solver.changeRowBounds(row, -np.inf if row < PLANTS else limit, limit)
            self.solver.run()
            values.append(self.solver.getObjectiveValue())
            slopes.append(uptime * self.solver.getSolution().row_dual[:PLANTS])
        return np.array([values]) / len(values), np.array([slopes]) / len(values)

    def mean(self, x, scenarios):
        return tuple(part.sum(1) for part in self.parts(x, scenarios))

    def extensive(self, scenarios):
        """The least cost in whole units, as one program over all scenarios."""
        demand, uptime = scenarios
        count = len(demand)
        supply = np.vstack([-UNIT * np.eye(PLANTS + MARKETS, PLANTS) * row for row in uptime])
        matrix = sparse.hstack([sparse.csr_array(supply), sparse.block_diag([self.rows] * count)])
        sides = (np.hstack([np.full(uptime.shape, side), demand]).ravel() for side in (-np.inf, 0))
        is_whole = np.arange(matrix.shape[1]) < PLANTS
        return milp(
            np.append(UNIT * self.cost, np.tile(self.prices, count) / count),
            integrality=is_whole,
            bounds=Bounds(0, np.where(is_whole, MOST / UNIT, np.inf)),
            constraints=LinearConstraint(matrix, *sides),
            options={"mip_rel_gap": 1e-4},
        ).fun


def limits():
    losses = daily_losses(20)
    cvar, simplex = portfolio(losses)
    returns = -252 * losses.mean(0)
    measure.print_header(
        "CVaR at most", "gradients", "calls", "status", "CVaR", "return", "the LP's return"
    )
    for limit in 2.2, 2.4:
        z = cp.Variable(20, nonneg=True)
        rows = [cp.sum(z) == 1, cp.sum_largest(losses @ z, WORST_DAYS) <= WORST_DAYS * limit]
        best = cp.Problem(cp.Maximize(returns @ z), rows).solve(cp.HIGHS)
        constraints = {
            "yes": lambda x, limit=limit: (cvar(x)[0] - limit, cvar(x)[1]),
            "no": lambda x, limit=limit: np.sort(x @ losses.T)[:, -WORST_DAYS:].mean(1) - limit,
        }
        for name, constraint in constraints.items():
            found = optimize(None, cost=returns, concave=True, constraint=constraint, **simplex)
            risk = cvar(found.x[None])[0]
            figures = f"{risk:.6f}", f"{found.value:.4f}", f"{best:.4f}"
            measure.print_row(limit, name, found.calls, found.status, *figures)


def scenarios():
    measure.print_header(
        "scenarios", "seed", "calls with one cut", "with a cut each", "s", "one cut, from a start"
    )
    for count, seed in [(40, seed) for seed in range(5)] + [(1000, 0)]:
        job = Capacity(seed)
        fixed = job.draw(count)
        mean, parts = (partial(oracle, scenarios=fixed) for oracle in (job.mean, job.parts))
        whole = optimize(mean, **job.box)
        found, seconds = measure.timed(partial(optimize, parts, **job.box))
        np.testing.assert_allclose(found.value, whole.value, 2e-4)
        near = optimize(mean, **job.box, start=found.x * job.rng.uniform(0.97, 1.03, PLANTS))
        measure.print_row(count, seed, whole.calls, found.calls, seconds, near.calls)


def whole_units(seeds=range(3)):
    measure.print_header("whole units, seed", "calls", "status", "s", "extensive MILP, s", "ratio")
    for seed in seeds:
        job = Capacity(seed)
        fixed = job.draw(40)

        def oracle(units, job=job, fixed=fixed):
            values, slopes = job.parts(UNIT * units, fixed)
            return values, UNIT * slopes

        box = {"lower": 0, "upper": MOST / UNIT, "cost": UNIT * job.cost}
        found, seconds = measure.timed(partial(optimize, oracle, **box, integrality=1))
        least, theirs = measure.timed(partial(job.extensive, fixed))
        np.testing.assert_allclose(found.value, least, 2e-4)
        measure.print_row(seed, found.calls, found.status, seconds, theirs, seconds / theirs)


def noise():
    measure.print_header(
        "40 calls of 40 fresh scenarios, seed", "above the least cost, %", "worst of five",
        "errors of the value, in standard errors",
    )  # fmt: skip
    for seed in range(3):
        job = Capacity(seed)
        many = job.draw(2000)
        least = optimize(partial(job.parts, scenarios=many), **job.box).value
        excesses, scores = [], []
        for _ in range(5):
            found = optimize(
                lambda x, job=job: job.mean(x, job.draw(40)), **job.box, noisy=True, budget=40
            )
            truth = job.mean(found.x[None], many)[0].item() + job.cost @ found.x
            excesses.append(100 * (truth / least - 1))
            scores.append(f"{(found.value - truth) / found.standard_error:.1f}")
        measure.print_row(seed, np.median(excesses), max(excesses), ", ".join(scores))


def main():
    measure.print_machine()
    limits()
    scenarios()
    whole_units()
    noise()


if __name__ == "__main__":
    main()
