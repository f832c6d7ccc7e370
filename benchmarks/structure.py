"""Symmetry, feature maps and log errors: `python -m benchmarks.structure --data FOLDER`."""

import argparse
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

import cnfjax
from benchmarks import measure

fit = partial(cnfjax.fit, progress=False)
SEEDS = 7
FOLDS = 5


def yield_function(s):
    return ((s - np.roll(s, 1, 1)) ** 8).sum(1) ** (1 / 8) + 0.2 * np.sqrt(1 + s.sum(1) ** 2)


def yield_error(seed, **options):
    rng = np.random.default_rng(seed)
    x, queries = rng.normal(size=(100, 3)), rng.normal(size=(2000, 3))
    model, _ = fit(x, yield_function(x) + 0.02 * rng.normal(size=100), **options)
    truth = yield_function(queries)
    return np.sqrt(np.mean((model(queries) - truth) ** 2)) / truth.std()


def invariants(F):
    C = F.T @ F
    second = (jnp.trace(C) ** 2 - jnp.trace(C @ C)) / 2
    return jnp.stack([jnp.trace(C) - 3, second - 3, jnp.linalg.det(F) - 1])


def energy(F):
    a, b, j = invariants(F)
    return 1.25 * jnp.exp(0.4 * a) + 0.2 * b + 2 * j**2 - 1.8 * jnp.log(1 + j)


def deformed(rng, count):
    """Invariants, their Jacobians and the stresses, at random stretches along random axes."""
    logs = rng.uniform(-0.5, 0.5, (20 * count, 3))
    logs = logs[abs(np.exp(logs.sum(1)) - 1) < 0.2][:count]
    axes = Rotation.random(count, rng=rng).as_matrix()
    F = np.float32(axes * np.exp(logs)[:, None] @ axes.mT)
    return [
        np.float64(jax.vmap(f)(F)) for f in (invariants, jax.jacobian(invariants), jax.grad(energy))
    ]


def predicted(model, x, jacobians):
    return np.einsum("nd,nd...->n...", jax.vmap(jax.grad(model))(np.float32(x)), jacobians)


def stress_error(seed, row_by_row=False):
    rng = np.random.default_rng(seed)
    x, jacobians, stresses = deformed(rng, 500)
    stresses += 0.01 * stresses.std() * rng.normal(size=stresses.shape)
    if row_by_row:
        solved = stresses.reshape(500, 1, 9) @ np.linalg.pinv(jacobians.reshape(500, 3, 9))
        model, _ = fit(x, gradients=solved[:, 0])
    else:
        model, _ = fit(x, gradients=stresses, jacobians=jacobians)
    *queries, truth = deformed(rng, 1000)
    return np.linalg.norm(predicted(model, *queries) - truth) / np.linalg.norm(truth)


def ogden(params, stretches):
    """The nominal stresses of an incompressible sheet."""
    moduli, powers = np.split(params, 2)
    thickness = 1 / stretches.prod(1, keepdims=True)
    return (stretches[..., None] ** powers - thickness[..., None] ** powers) @ moduli / stretches


def rubber(file):
    """The errors of the stresses on held-out rows, in MPa."""
    stretches, stresses = np.hsplit(np.loadtxt(file, delimiter=",", skiprows=1), 2)
    thickness = 1 / stretches.prod(1, keepdims=True)
    # The lengths of F and of its cofactor are convex in those, unlike powers below 1 of them.
    lengths = [np.linalg.norm(np.hstack([stretches, thickness]) ** p, axis=1) for p in (1, -1)]
    x = np.transpose(lengths)
    slopes = [p * (stretches ** (2 * p) - thickness ** (2 * p)) / stretches for p in (1, -1)]
    jacobians = np.stack(slopes, 1) / x[..., None]
    folds = np.random.default_rng(0).permutation(len(x)) % FOLDS
    errors = {"Ogden, three terms": [], "fit": [], "fit, monotone": []}
    for fold in range(FOLDS):
        held, used = folds == fold, folds != fold
        found = least_squares(
            lambda params, used=used: (ogden(params, stretches) - stresses)[used].ravel(),
            [0.63, 0.0012, -0.01, 1.3, 5, -2],
        )
        errors["Ogden, three terms"].append((ogden(found.x, stretches) - stresses)[held])
        for name, signs in ("fit", None), ("fit, monotone", 1):
            options = {"gradients": stresses[used], "jacobians": jacobians[used], "monotone": signs}
            model, _ = fit(x[used], **options)
            errors[name].append((predicted(model, x, jacobians) - stresses)[held])
    return {name: np.sqrt(np.mean(np.vstack(parts) ** 2)) for name, parts in errors.items()}


def firms(file):
    table = pd.read_csv(file)
    x = table[["Energy", "Length", "Customers"]]
    options = {"loss": "log", "monotone": 1, "homogeneous": True, "ridge": 0, "progress": False}
    call = partial(cnfjax.regress, x, table.TOTEX, covariates=table[["PerUndGr"]], **options)
    (_, report), seconds = measure.timed(call)
    return f"{report.coefficients['PerUndGr']:.4f}", f"{report.objective:.5f}", seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path)
    folder = parser.parse_args().data
    measure.print_machine()
    group = [-np.eye(3), np.eye(3)[[1, 0, 2]], np.eye(3)[[1, 2, 0]]]
    jobs = {
        "a yield function": yield_error,
        "with `symmetry`": partial(yield_error, symmetry=group),
        "stresses, solved row by row": partial(stress_error, row_by_row=True),
        "with `jacobians`": stress_error,
    }
    measure.print_header("error", "median", "best", "worst")
    for name, job in jobs.items():
        errors = list(map(job, range(SEEDS)))
        measure.print_row(name, np.median(errors), min(errors), max(errors))
    if folder is not None:
        measure.print_header("Kawabata's rubber", "held-out RMSE, MPa")
        for row in rubber(folder / "kawabata.csv").items():
            measure.print_row(*row)
        measure.print_header("coefficient", "sum of squares", "s")
        measure.print_row(*firms(folder / "finnish_electricity_firms.csv"))


if __name__ == "__main__":
    main()
