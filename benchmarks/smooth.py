"""`init_smooth` beside a softplus ICNN, in one plain optax loop: `python -m benchmarks.smooth`."""

import argparse
import runpy
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

import cnfjax
from benchmarks import measure, targets

STEPS, BATCH = 2000, 256


def icnn(key, dim, widths=(64, 64, 32)):
    """Softplus layers with input skips. Raw weights pass through a softplus too."""
    rng, layers = np.random.default_rng(np.asarray(jax.random.key_data(key))), []
    for inputs, units in zip((0, *widths), (*widths, 1), strict=True):
        mixing = rng.normal(size=(inputs, units)) / 2 - np.log(max(inputs, 1))
        skips = rng.normal(size=(dim, units)) / dim**0.5 * (units > 1)
        layers.append((mixing, skips, np.full(units, -0.8 if inputs else 0.0)))
    return jax.tree.map(np.float32, layers)


def icnn_values(layers, x):
    hidden = x[:, :0]
    for mixing, skips, biases in layers:
        units = hidden @ jax.nn.softplus(mixing) + x @ skips + biases[None]
        hidden = jax.nn.softplus(units)
    return units[:, 0]


def values_of(params, x):
    return params(x) if isinstance(params, cnfjax.Params) else icnn_values(params, x)


def gradients_of(params, x):
    return jax.grad(lambda x: values_of(params, x).sum())(x)


@partial(jax.jit, static_argnums=0)
def train(predict, params, x, y, rate):
    optimizer = optax.adam(optax.cosine_decay_schedule(rate, STEPS))

    def step(carry, rows):
        gradient = jax.grad(lambda p: jnp.square(predict(p, x[rows]) - y[rows]).mean())(carry[0])
        updates, state = optimizer.update(gradient, carry[1])
        return (optax.apply_updates(carry[0], updates), state), None

    batches = jax.random.randint(jax.random.key(0), (STEPS, BATCH), 0, len(x))
    return jax.lax.scan(step, (params, optimizer.init(params)), batches)[0][0]


def trained(starts, x, y, rate):
    """The parameters, and the microseconds of a step."""
    data = np.float32(x), np.float32(y)
    calls = {name: partial(train, values_of, start, *data, rate) for name, start in starts.items()}
    found, seconds = measure.race(calls, rounds=2)
    return found, {name: 1e6 * time / STEPS for name, time in seconds.items()}


def relative_error(found, truth):
    return float(np.linalg.norm(np.asarray(found) - truth) / np.linalg.norm(truth))


def stresses(seed, count=1000):
    """Strains `e`, and the gradient and Hessian of the energy `exp(0.15 e C e) / 0.3`."""
    strains = np.random.default_rng(seed).uniform(-1.7, 1.7, (count, 3))
    moduli = np.array([[1.2, 0.4, 0.0], [0.4, 0.8, 0.1], [0.0, 0.1, 0.5]])

    def energy(strain):
        return jnp.exp(0.15 * strain @ moduli @ strain) / 0.3

    derivatives = jax.grad(energy), jax.hessian(energy)
    return np.float32(strains), *(np.asarray(jax.vmap(d)(strains)) for d in derivatives)


def learn_from_gradients(rate):
    measure.print_header("from gradients alone", "stress error", "worst", "Hessian error", "worst")
    (x, stress, _), (queries, truth, hessians) = stresses(0), stresses(1)
    second = jax.jit(jax.vmap(jax.hessian(lambda p, e: values_of(p, e[None])[0], 1), (None, 0)))
    for name, start in ("init_smooth", cnfjax.init_smooth), ("ICNN", icnn):
        errors = []
        for seed in range(5):
            params = train(gradients_of, start(jax.random.key(seed), 3), x, stress, rate)
            found = (
                (jax.jit(gradients_of)(params, queries), truth),
                (second(params, queries), hessians),
            )
            errors.append([relative_error(*pair) for pair in found])
        measure.print_row(name, *np.ravel([np.median(errors, 0), np.max(errors, 0)], "F").tolist())


def learn_from_values(tasks, key, rate):
    measure.print_header("task", "init_smooth", "ICNN", "step, µs", "over the ICNN's")
    for name, draw in tasks.items():
        x, y, queries, truth = draw(0)
        centre, spread, dim = x.mean(0), np.where(x.std(0) > 0, x.std(0), 1), x.shape[1]
        starts = {"smooth": cnfjax.init_smooth(key, dim), "ICNN": icnn(key, dim)}
        found, times = trained(starts, (x - centre) / spread, (y - y.mean()) / y.std(), rate)
        rows = np.float32((queries - centre) / spread)
        predicted = (y.mean() + y.std() * jax.jit(values_of)(p, rows) for p in found.values())
        errors = (float(np.sqrt(np.mean(np.square(p - truth))) / truth.std()) for p in predicted)
        measure.print_row(name, *errors, times["smooth"], times["smooth"] / times["ICNN"])


def time_shapes(key, rate):
    shapes = {"plain": {}, "monotone": {"monotone": 1}, "lipschitz": {"lipschitz": 2}}
    shapes["both"] = shapes["monotone"] | shapes["lipschitz"]
    measure.print_header("d", "plain step, µs", *list(shapes)[1:])
    for dim in 5, 64:
        x = np.random.default_rng(0).normal(size=(2000, dim))
        starts = {name: cnfjax.init_smooth(key, dim, **shape) for name, shape in shapes.items()}
        plain, *others = trained(starts, x, np.logaddexp(0, x[:, 0]), rate)[1].values()
        measure.print_row(dim, plain, *(time / plain for time in others))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", help="a Python file with its own TASKS, like targets.py")
    parser.add_argument("--rate", type=float, default=0.01)
    options = parser.parse_args()
    tasks = runpy.run_path(options.tasks)["TASKS"] if options.tasks else targets.TASKS
    measure.print_machine()
    learn_from_gradients(options.rate)
    learn_from_values(tasks, jax.random.key(0), options.rate)
    time_shapes(jax.random.key(0), options.rate)


if __name__ == "__main__":
    main()
