"""`prox`, `conjugate` and `argmin` beside Clarabel and L-BFGS: `python -m benchmarks.calculus`."""

import contextlib
import time

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import optax

import cnfjax
from benchmarks import measure
from benchmarks.queries import DIM, JOBS, draw_queries, models_to_solve

CHECKED = 200


def by_clarabel(model, job, queries):
    """The solutions at a tight tolerance if it gets there, and the seconds at the default one."""
    x, vector = cp.Variable(DIM), cp.Parameter(DIM)
    extra = cp.sum_squares(x - vector) / 2 if job == "prox" else -vector @ x
    box = [x >= -1, x <= 1] if job == "argmin" else []
    problem = cp.Problem(cp.Minimize(cnfjax.to_cvxpy(model, x) + extra), box)
    seconds, solutions = [], []
    for vector.value in np.float64(queries):
        start = time.perf_counter()
        problem.solve(cp.CLARABEL, tol_gap_abs=1e-8, tol_gap_rel=1e-8)
        seconds.append(time.perf_counter() - start)
        solutions.append(x.value)
        with contextlib.suppress(cp.SolverError):
            problem.solve(cp.CLARABEL, tol_gap_abs=1e-13, tol_gap_rel=1e-13)
            solutions[-1] = x.value
    return np.array(solutions), np.median(seconds)


def by_lbfgs(model, job, queries):
    """50 steps of optax's, with its line search."""

    def solve(vector):
        def objective(x):
            return model(x) + (jnp.square(x - vector).sum() / 2 if job == "prox" else -vector @ x)

        def step(carry, _):
            x, state = carry
            value, slope = optax.value_and_grad_from_state(objective)(x, state=state)
            change, state = lbfgs.update(
                slope, state, x, value=value, grad=slope, value_fn=objective
            )
            return (x + change, state), None

        lbfgs, start = optax.lbfgs(), vector if job == "prox" else 0 * vector
        return jax.lax.scan(step, (start, lbfgs.init(start)), length=50)[0][0]

    return jax.vmap(solve)(queries)


def compare(name, model, job):
    queries = draw_queries(model, job)
    call, compiling = measure.compiled(JOBS[job], model, queries)
    calls = {"ours": call}
    if job != "argmin":
        calls["L-BFGS"] = measure.compiled(
            lambda m, q: by_lbfgs(m, job, q), model, queries[:CHECKED]
        )[0]
    results, seconds = measure.race(calls, rounds=2)
    ours = seconds["ours"] / len(queries)
    with jax.enable_x64(True):
        doubled = jax.tree.map(np.float64, (model, queries))
        exact, clarabel = by_clarabel(doubled[0], job, doubled[1][:CHECKED])
        fine = np.asarray(JOBS[job](*doubled).x)

    def errors(x):
        """Beyond the queries that Clarabel solved, against our own answers in float64."""
        return np.abs(np.asarray(x) - np.vstack([exact, fine[CHECKED:]])[: len(x)]).max(1)

    peer = ("", "")
    if "L-BFGS" in calls:
        peer = seconds["L-BFGS"] / CHECKED / ours, float(np.median(errors(results["L-BFGS"])))
    measure.print_row(
        name,
        job,
        int(results["ours"].converged.sum()),
        int((errors(results["ours"].x) <= 1e-3).sum()),
        float(errors(results["ours"].x).max()),
        float(errors(fine).max()),
        1e3 * ours,
        clarabel / ours,
        *peer,
        compiling,
    )


def solve_wide(dim):
    params = cnfjax.init_smooth(jax.random.key(0), dim)
    points = np.random.default_rng(0).standard_normal((8, dim), np.float32)
    found, seconds = measure.timed(lambda: cnfjax.prox(params, points))
    residual = found.x + jax.vmap(jax.grad(params))(found.x) - points
    return int(found.converged.sum()), float(np.abs(residual).max()), seconds


def main():
    measure.print_machine()
    measure.print_header(
        *("model", "job", "converged", "within 1e-3", "worst error", "in float64", "ms a query"),
        *("speed-up on Clarabel", "on L-BFGS", "its median error", "compile, s"),
    )
    for name, model in models_to_solve().items():
        for job in JOBS:
            compare(name, model, job)
    measure.print_header("d", "converged of 8", "residual", "s, with compiling", "peak GiB")
    result, peak = measure.in_fresh_process(solve_wide, 2000)
    measure.print_row(2000, *result, peak)


if __name__ == "__main__":
    main()
