"""`fit` on functionals of curves and fields, from 300 values: `python -m benchmarks.fields`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import cnfjax
from benchmarks import measure

COUNT = 300


def curves(count, points, seed):
    """They span 64 dimensions."""
    k = np.arange(1, 65)
    amplitudes = np.random.default_rng(seed).normal(size=(count, 64)) * k**-1.5 / 4
    return amplitudes @ np.cos(np.pi * np.outer(k, np.linspace(0, 1, points)))


def shifted_curves(count, points, seed):
    return curves(count, points, seed) + np.random.default_rng(seed + 9).normal(size=(count, 1)) / 4


def images(count, points, seed):
    """They span 100 dimensions."""
    k = np.arange(10)
    amplitudes = np.random.default_rng(seed).normal(size=(count, 10, 10)) / 5
    modes = np.cos(np.pi * np.outer(k, np.linspace(0, 1, points)))
    return modes.T @ (amplitudes / (1 + k**2 + k[:, None] ** 2)) @ modes


def slopes(u):
    """The forward differences from each cell's first corner."""
    cells = (slice(-1),) * u.ndim
    return jnp.stack([(jnp.roll(u, -1, a) - u)[cells] * (len(u) - 1) for a in range(u.ndim)])


def mean(u):
    return jnp.trapezoid(u, dx=1 / (len(u) - 1))


def loaded(u):
    return jnp.sqrt(1 + slopes(u) ** 2).mean() - mean(u * jnp.sin(5 * jnp.linspace(0, 1, len(u))))


GROWING = {"strong_convexity": 0}
LOCAL = {
    "the integral of abs(u')^3": (curves, 128, lambda u: (abs(slopes(u)) ** 3).mean() / 3, GROWING),
    "total variation": (images, 32, lambda u: jnp.sqrt((slopes(u) ** 2).sum(0) + 1e-12).mean(), {}),
    "the integral of exp(3 u)": (shifted_curves, 64, lambda u: mean(jnp.exp(3 * u)), GROWING),
    "bending, sqrt(1 + u''^2 / 400)": (
        curves,
        200,
        lambda u: jnp.hypot(1, jnp.diff(u, 2) * (len(u) - 1) ** 2 / 20).mean(),
        {},
    ),
    "arc length less a load": (curves, 100, loaded, {}),
}
GLOBAL = {
    "the maximum": (shifted_curves, 64, jnp.max, {}),
    "a norm of two moments": (shifted_curves, 64, lambda u: jnp.hypot(mean(u), u[0] + 1), {}),
}


def errors(model, truth, u):
    """The value's error over its spread, and the gradient's over its length."""
    found, exact = (jax.jit(jax.vmap(jax.value_and_grad(f)))(jnp.array(u)) for f in (model, truth))
    value = np.sqrt(np.mean(np.square(found[0] - exact[0]))) / np.std(exact[0])
    return float(value), float(np.linalg.norm(found[1] - exact[1]) / np.linalg.norm(exact[1]))


def run(name, local):
    draw, points, truth, options = (LOCAL | GLOBAL)[name]
    x = draw(COUNT, points, 0)
    coarse, fine = (
        cnfjax.spaces.L2((np.linspace(0, 1, n),) * (x.ndim - 1)) for n in (points, 2 * points)
    )
    y = np.asarray(jax.vmap(truth)(x))
    fit = partial(cnfjax.fit, x, y, space=coarse, local=local, progress=False, **options)
    (model, report), seconds = measure.timed(fit)
    kind = f"order {report.order}" + " + global" * report.has_global_part
    on_fine = errors(cnfjax.regrid(model, fine), truth, draw(200, 2 * points, 1))[0]
    found = errors(model, truth, draw(200, points, 1))
    return kind if report.local else "global", *found, on_fine, seconds


def main():
    measure.print_machine()
    measure.print_header("functional", "local=", "won", "value", "gradient", "twice the grid", "s")
    for name in LOCAL | GLOBAL:
        for local in None, False:
            measure.print_row(name, local, *measure.in_fresh_process(run, name, local)[0])


if __name__ == "__main__":
    main()
