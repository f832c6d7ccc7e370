"""Models and queries for the convex calculus, on data of spread 1."""

import jax
import numpy as np

import cnfjax

DIM = 8
JOBS = {
    "prox": cnfjax.prox,
    "conjugate": cnfjax.conjugate,
    "argmin": lambda model, slopes: cnfjax.argmin(model, cost=-slopes, lower=-1, upper=1),
}


def models_to_solve(small=False):
    x = np.random.default_rng(0).normal(size=(10 if small else 2000, DIM))
    touching = np.float32(x[:500])
    models = {"500 planes": cnfjax.MaxAffine(touching, -np.square(touching).sum(1) / 2)}
    if not small:
        y = np.sqrt(1 + np.square(x).sum(1)) + np.abs(x[:, 0] - x[:, 1]) + np.logaddexp(0, x[:, 2])
        models["init"] = cnfjax.init(jax.random.key(0), DIM)
        models["fit"] = cnfjax.fit(x, y, progress=False)[0]
    return models


def draw_queries(model, job, count=1000):
    """Points; or averages of the model's slopes, so that the conjugate is finite."""
    rng, mixed = np.random.default_rng(1), 2 * DIM
    points = rng.standard_normal((count * mixed, DIM), np.float32)
    if job == "prox":
        return points[:count]
    # An average of at most d slopes lies on a face, where many points are optimal.
    slopes = np.reshape(jax.jit(jax.vmap(jax.grad(model)))(points), (count, mixed, DIM))
    return np.float32(np.einsum("nk,nkd->nd", rng.dirichlet(np.ones(mixed), count), slopes))
