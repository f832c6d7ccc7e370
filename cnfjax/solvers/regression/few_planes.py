"""Regression with a given number of planes. The optimum is local.

L-BFGS fits a log-sum-exp of the planes as its temperature falls to zero, from several starts. Then
the least useful plane is tried again where the errors are largest. Much data joins in stages.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize

from cnfjax.arrays import Floats
from cnfjax.solvers.regression.problem import Problem

_TEMPERATURES = [0.3, 0.1, 0.03, 0.01, 0.0]
_STEPS = 40
_SCORES_PER_BLOCK = 2**16
# The search sees about so many rows for each parameter, and about so many scores in a step.
_ROWS_PER_PARAMETER, _WORK = 25, 2**20


class _Rows(NamedTuple):
    """`design` has a column for each row, and `weights` sum to 1."""

    design: Floats
    values: Floats
    weights: Floats

    def some(self, count: int, rng: np.random.Generator) -> "_Rows":
        if count >= len(self.values):
            return self
        rows = rng.choice(len(self.values), count, p=self.weights)
        return _Rows(self.design[:, rows], self.values[rows], np.full(count, 1 / count))


def solve_few(
    problem: Problem, count: int, effort: float, track: Callable[[Iterable[Any]], Iterable[Any]]
) -> tuple[Floats, Floats, int]:
    """The slopes and intercepts of at most `count` planes, and how many steps it took."""
    search, total = _Search(problem), len(problem.values)
    ones = np.ones((int(not problem.is_homogeneous), total))
    design = np.vstack([problem.points[problem.owners].T, ones])
    everything = _Rows(design, problem.values, problem.weights / problem.weights.sum())
    rows = everything.some(max(4096, _ROWS_PER_PARAMETER * count * len(design)), search.rng)
    tries = int(np.clip(effort * _WORK / (count * len(rows.values)), 1, 8 * effort + 1))
    least, best = np.inf, None
    for index in track(range(3 * tries if count > 1 else 1)):
        if best is None or index < tries:
            planes, temperatures = search.start(rows, count), _TEMPERATURES
        else:
            planes, temperatures = search.moved(rows, best), _TEMPERATURES[2:]
        for temperature in temperatures:
            planes, cost = search.descend(rows, planes, temperature, _STEPS)
        if best is None or cost < least:
            least, best = cost, planes
    assert best is not None
    while len(rows.values) < total:
        rows = everything.some(8 * len(rows.values), search.rng)
        best, _ = search.descend(rows, best, 0.0, _STEPS // (1 + (len(rows.values) > 2**18)))
    best, rank = search.admitted(best), search.rank
    if total * count <= 4 * _WORK:
        best = search.polished(rows, best, int(5 * _STEPS * effort))
    best = best[np.unique(_cells(everything, best)[1])]
    return best[:, :rank], best[:, rank:].sum(1), search.steps


def _blocks(rows: _Rows, count: int) -> list[slice]:
    size = max(64, _SCORES_PER_BLOCK // count)
    return [slice(start, start + size) for start in range(0, len(rows.values), size)]


def _cells(rows: _Rows, planes: Floats) -> tuple[Floats, np.ndarray]:
    """Each row's error, and its highest plane."""
    blocks = _blocks(rows, len(planes))
    cells = np.concatenate([(rows.design[:, part].T @ planes.T).argmax(1) for part in blocks])
    return rows.values - np.einsum("dn,nd->n", rows.design, planes[cells]), cells


class _Search:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.rng, self.steps = problem, np.random.default_rng(0), 0
        self.rank, self.ridge = problem.points.shape[1], problem.ridge.mean(0)

    def start(self, rows: _Rows, count: int) -> Floats:
        """The best plane, tilted toward random rows."""
        chosen = rows.design[:, self.rng.choice(len(rows.values), count, p=rows.weights)].T
        planes = 0.5 / self.rank**0.5 * chosen + 0.02 * self.rng.normal(size=chosen.shape)
        planes[:, : self.rank] += self.problem.trend
        planes[:, self.rank :] = -0.5
        return planes

    def moved(self, rows: _Rows, planes: Floats) -> Floats:
        """A plane that adds little becomes half of one whose cell has large errors."""
        (errors, cells), loss = _cells(rows, planes), self.problem.loss
        scores = planes @ rows.design
        second = np.partition(scores, -2, 0)[-2]
        losses, without = (rows.weights * loss(e) for e in (errors, rows.values - second))
        luck = self.rng.lognormal(0, 0.7, (2, len(planes)))
        spare = (np.bincount(cells, without - losses, len(planes)).clip(0) * luck[0]).argmin()
        needs = np.bincount(cells, losses, len(planes)) * luck[1]
        needs[spare] = -1
        cell = rows.design[:, cells == (needy := needs.argmax())]
        planes, tilt = planes.copy(), 0.1 * self.rng.normal(size=planes.shape[1]) / self.rank**0.5
        if cell.size:
            centre = cell.mean(1)
            lever = centre if self.problem.is_homogeneous else np.eye(len(tilt))[-1]
            tilt -= lever * (tilt @ centre) / (lever @ centre + 1e-300)
        planes[spare], planes[needy] = planes[needy] + tilt, planes[needy] - tilt
        return planes

    def descend(
        self, rows: _Rows, planes: Floats, temperature: float, steps: int, fineness: float = 1
    ) -> tuple[Floats, float]:
        """Each plane moves in the whitened coordinates of its own cell, where L-BFGS is quick."""
        few, (count, size) = rows.some(2**15, self.rng), planes.shape
        cells = _cells(few, planes)[1]
        weighted = few.design * np.sqrt(few.weights)
        moments = np.stack([(part := weighted[:, cells == k]) @ part.T for k in range(count)])
        moments += (0.003 + temperature) / count * np.eye(size)
        roots = np.linalg.inv(np.linalg.cholesky(moments))

        def moved(flat: Floats) -> Floats:
            return planes + (flat.reshape(count, 1, size) @ roots)[:, 0]

        def objective(flat: Floats) -> tuple[float, Floats]:
            cost, gradient = self._cost(rows, moved(flat), temperature, fineness)
            return cost, (roots @ gradient[..., None]).ravel()

        options = {"maxfun": steps, "maxiter": steps, "ftol": 0, "gtol": 1e-12}
        found = minimize(
            objective, np.zeros(planes.size), jac=True, method="L-BFGS-B", options=options
        )
        self.steps += found.nit
        return moved(found.x), float(found.fun)

    def admitted(self, planes: Floats) -> Floats:
        return np.hstack([self.problem.admit(planes[:, : self.rank]), planes[:, self.rank :]])

    def polished(self, rows: _Rows, planes: Floats, steps: int) -> Floats:
        """Descend under ever stiffer penalties, and keep each result only if it lowers the cost.

        `planes` must have the stated shape: from outside it, L-BFGS stalls far from the optimum.
        """
        for fineness in 10, 1000:
            found = self.admitted(self.descend(rows, planes, 0.0, steps, fineness)[0])
            planes = min(found, planes, key=lambda p: self._cost(rows, p, 0.0, 1000)[0])
        return planes

    def _cost(
        self, rows: _Rows, planes: Floats, temperature: float, fineness: float
    ) -> tuple[float, Floats]:
        """`fineness` stiffens the penalties for the shape, and sharpens the loss's corner."""
        loss = self.problem.loss
        loss = loss._replace(curvature=max(loss.curvature, (temperature + 0.02) / fineness))
        cost, gradient = 0.0, np.zeros_like(planes)
        for part in _blocks(rows, len(planes)):
            design = rows.design[:, part]
            scores = planes @ design
            fitted = scores.max(0)
            if temperature:
                shares = np.exp(np.maximum((scores - fitted) / temperature, -50))
                totals = shares.sum(0)
                fitted += temperature * np.log(totals / len(planes))
            else:
                totals = (shares := scores == fitted).sum(0)
            errors = rows.values[part] - fitted
            cost += float(rows.weights[part] @ loss(errors))
            gradient -= (
                shares @ (design * (rows.weights[part] * loss.derivative(errors) / totals)).T
            )
        penalty, pull = self._penalty(planes[:, : self.rank], fineness / (temperature + 0.03))
        gradient[:, : self.rank] += pull / len(planes)
        return cost + penalty / len(planes), gradient

    def _penalty(self, slopes: Floats, stiffness: float) -> tuple[float, Floats]:
        (normals, limits), radii = self.problem.halfspaces, self.problem.radii
        lengths = np.maximum(np.linalg.norm(normals, axis=0), 1e-12)
        excess = np.maximum(slopes @ normals - limits, 0) / lengths
        cost, pull = np.square(excess).sum(), excess / lengths @ normals.T
        if radii is not None:
            sizes = np.maximum(np.linalg.norm(slopes / radii, axis=1, keepdims=True), 1)
            cost += np.square(sizes - 1).sum()
            pull += (1 - 1 / sizes) * slopes / radii**2
        away = slopes - self.problem.trend
        cost = stiffness * cost + (self.ridge * away**2).sum()
        return cost / 2, stiffness * pull + self.ridge * away
