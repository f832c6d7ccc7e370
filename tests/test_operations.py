"""Every operation on every kind of model. What is refused stands in one table, with its reason."""

import functools
import runpy
import tempfile
from pathlib import Path

import cvxpy as cp
import jax
import numpy as np
import pytest
from scipy.optimize import linprog

import cnfjax
from cnfjax import MaxAffine
from cnfjax.fitting.fit.symmetry import Group

pytestmark = pytest.mark.quick_compile

RNG = np.random.default_rng(0)
SAMPLES = RNG.uniform(-2, 2, (20, 3))
X = RNG.uniform(-1, 1, (5, 3))
CONTEXT = np.array([0.7, -1.2])
MAPS = RNG.uniform(-0.5, 0.5, (2, 3, 3))
WALLS = {"lower": -2, "upper": [2, None, 3], "A_ub": [[1, 1, 1]], "b_ub": [3.5]}
KEY = jax.random.key(0)
PLANE = MaxAffine([[0.5, -1.0, 0.25]], [0.3])
FITTED = Path(__file__).parent / "files/version2_binding/fitted_with_context.npz"


def smooth(**options):
    params = cnfjax.init_smooth(KEY, 3, hinges=2, norms=1, logsumexps=1, planes=3, **options)
    rng = np.random.default_rng(1)
    return jax.tree.map(lambda leaf: leaf + np.float32(0.1 * rng.normal(size=leaf.shape)), params)


def bowl(driver, **options):
    return driver(SAMPLES, np.square(SAMPLES).mean(1), **options)[0]


KINDS = {
    "planes": lambda: bowl(cnfjax.reconstruct),
    "network": lambda: cnfjax.init(KEY, 3, widths=(3,), planes=4),
    "smooth": lambda: cnfjax.constrain(smooth()),
    "power": lambda: cnfjax.constrain(smooth(strong_convexity=0)),
    "monotone power with context": lambda: smooth(
        context=2, strong_convexity=0, monotone=[1, 0, -1]
    ),
    "hull": lambda: bowl(cnfjax.convex_hull, lipschitz=3),
    "strongly convex": lambda: bowl(cnfjax.reconstruct, strong_convexity=0.3),
    "bounded hull": lambda: cnfjax.convex_hull(
        x := np.vstack([SAMPLES, 3 * np.eye(3), -3 * np.eye(3)]), np.square(x).mean(1)
    )[0],
    "restricted": lambda: cnfjax.restrict(kind("planes"), **WALLS),
    "restricted raw": lambda: cnfjax.restrict(kind("network"), **WALLS),
    "composed": lambda: sum(cnfjax.compose(kind("restricted"), m, 0.1) for m in MAPS),
    "composed raw": lambda: (
        sum(cnfjax.compose(raw, m) for raw in [smooth()] for m in MAPS)
        + cnfjax.sum_squares(MAPS[0, :2], [0.3, 0])
    ),
    "symmetric": lambda: Group(np.array([np.eye(3), -np.eye(3)[::-1]])).mean_of(kind("smooth")),
    "integral": lambda: cnfjax.integral(
        cnfjax.compose(kind("planes"), MAPS[0, :, :2]), cnfjax.spaces.L2([0, 0.7, 2])
    ),
    "integral of raw": lambda: cnfjax.integral(smooth(), cnfjax.spaces.Sobolev([0, 1, 3]), order=2),
    "integral with context": lambda: cnfjax.integral(
        kind("raw with context"), cnfjax.spaces.L2([0, 1, 3]), window=3
    ),
    "composed with context": lambda: cnfjax.compose(
        cnfjax.restrict(kind("fitted with context"), **WALLS), MAPS[0], [0.1, 0, -0.2]
    ),
    "raw with context": lambda: smooth(context=2),
    "fitted with context": lambda: cnfjax.load(FITTED),
    "trainable with context": lambda: cnfjax.to_params(kind("fitted with context")),
    "combined with context": lambda: cnfjax.maximum(
        0.5 * kind("fitted with context") + kind("raw with context"), kind("planes") + 1
    ),
}
WITH_CONTEXT = {name for name in KINDS if "context" in name}
CURVED = {"smooth", "power", "hull", "strongly convex", "composed raw", "integral of raw"}
CURVED |= {"symmetric"}


@functools.cache
def kind(name):
    return KINDS[name]()


def values(model, x=X):
    return np.float64(model(x) if model.context_frame is None else model(x, CONTEXT))


def through_file(model, suffix, read):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model" + suffix)
        (cnfjax.save if suffix == ".npz" else cnfjax.export)(path, model)
        return read(path)


def algebra(operation, on_values):
    def check(model):
        result = operation(model)
        expected = on_values(values(model))
        np.testing.assert_allclose(values(result), expected, atol=1e-4)
        if model.context_frame is not None:
            np.testing.assert_allclose(result.at(CONTEXT)(X), expected, atol=1e-4)

    return check


def compose(model):
    matrix = MAPS.reshape(3, 6)
    x = np.c_[X, X[::-1]] / 2
    composed = cnfjax.compose(model, matrix, [0.1, 0.2, 0])
    expected = values(model, x @ matrix.T + [0.1, 0.2, 0])
    np.testing.assert_allclose(values(composed, x), expected, atol=1e-4)


def restrict(model):
    wall = np.median(X.sum(1)) + 1e-3
    expected = np.where(X.sum(1) <= wall, values(model), np.inf)
    restricted = cnfjax.restrict(model, A_ub=np.ones(3), b_ub=wall)
    for same in restricted, 2 * (restricted / 2), cnfjax.to_params(restricted):
        np.testing.assert_allclose(values(same), expected, atol=1e-4)


def epigraph(model):
    rows = cnfjax.epigraph(model)
    free = [(None, None)] * (rows.A_ub.shape[1] - 3)
    for x in [*X[:2], np.full(3, 9.0), np.array([-9.0, 9, -9])]:
        found = linprog(np.eye(3 + len(free))[3], *rows, bounds=[*np.c_[x, x], *free])
        value = np.inf if found.status == 2 else found.fun
        assert value == pytest.approx(values(model, x), abs=1e-4)


def anchor(model):
    anchored = cnfjax.anchor(model, X[0])
    assert values(anchored)[0] == pytest.approx(0, abs=1e-5)
    assert values(anchored)[1:].min() > -1e-5
    assert values(anchored).max() > 1e-3


def to_params(model):
    params = cnfjax.to_params(model)
    assert isinstance(params, cnfjax.Params)
    np.testing.assert_allclose(values(params), values(model), atol=1e-4)
    rng = np.random.default_rng(0)
    moved = jax.tree.map(lambda a: a - np.float32(0.3 * abs(rng.normal(size=a.shape))), params)
    assert abs(values(moved) - values(model)).max() > 1e-2
    chords = (values(moved) + values(moved, X[::-1])) / 2
    assert (values(moved, (X + X[::-1]) / 2) <= chords + 1e-5 * (1 + abs(chords))).all()


def save(model):
    np.testing.assert_array_equal(values(through_file(model, ".npz", cnfjax.load)), values(model))


def export_numpy(model):
    function = through_file(model, ".py", runpy.run_path)["model"]
    found = function(X) if model.context_frame is None else function(X, np.tile(CONTEXT, (5, 1)))
    np.testing.assert_allclose(found, values(model), atol=1e-4)


def export_lp(model):
    assert "plane0" in through_file(model, ".lp", Path.read_text)


def to_cvxpy(model):
    point = cp.Variable(3, value=X[1])
    context = model.context_frame and cp.Parameter(2, value=CONTEXT)
    expression = cnfjax.to_cvxpy(model, point, context)
    assert expression.is_convex()
    assert expression.is_dpp()
    assert expression.value == pytest.approx(values(model)[1], abs=1e-4)


def planes(model):
    slopes, intercepts = cnfjax.planes(model)
    np.testing.assert_allclose((X @ slopes.T + intercepts).max(1), values(model), atol=1e-4)


def lipschitz_bound(model):
    rates = abs(np.diff(values(model))) / np.linalg.norm(np.diff(X, axis=0), axis=1)
    assert rates.max() <= cnfjax.lipschitz_bound(model)


def solver(solve):
    def check(model):
        found = solve(model, lower=-1, upper=1)
        assert found.converged
        assert found.value == pytest.approx(values(model, found.x), abs=1e-4)
        assert found.bound <= found.value <= values(model).min()

    return check


def simplify(model):
    few, _ = cnfjax.simplify(model, X, tolerance=1e-3)
    np.testing.assert_allclose(few(X), values(model), atol=2e-3)


def audit(model):
    assert cnfjax.audit(model, X, key=KEY, chords=1).passed


OPERATIONS = {
    "negative": algebra(lambda f: 1 - f, lambda v: 1 - v),
    "multiple": algebra(lambda f: -2 * f, lambda v: -2 * v),
    "sum": algebra(lambda f: f + f + PLANE, lambda v: 2 * v + PLANE(X)),
    "maximum": algebra(
        lambda f: cnfjax.maximum(f, 3 * PLANE, 0.4), lambda v: v.clip(3 * PLANE(X)).clip(0.4)
    ),
    "minimum": algebra(lambda f: cnfjax.minimum(-f, -0.4), lambda v: -v.clip(0.4)),
    "minimize": solver(cnfjax.minimize),
    "argmin": solver(cnfjax.argmin),
} | {
    check.__name__: check
    for check in (
        *(anchor, to_params, save, export_numpy, export_lp, to_cvxpy),
        *(planes, lipschitz_bound, simplify, audit, compose, restrict, epigraph),
    )
}
OF_X_ALONE = {"minimize", "argmin", "export_lp", "planes", "lipschitz_bound", "simplify", "audit"}
OF_X_ALONE |= {"epigraph"}

# Operations, kinds, the message, and the reason.
REFUSALS = [
    (OF_X_ALONE, WITH_CONTEXT, "takes a context", "There is an answer for each context."),
    (
        {"export_lp", "epigraph"},
        CURVED,
        "not piecewise linear",
        "A linear program has no curved epigraph.",
    ),
    (
        {"planes"},
        {"network", "restricted raw", "composed", "integral", *CURVED},
        "not one maximum|rounds off",
        "It has no list of planes.",
    ),
    (
        {"export_numpy", "argmin"},
        {"hull"},
        "hull",
        "A value is an optimum, and has no formula.",
    ),
]
QUICK = {"planes", "strongly convex"}
QUICK_WITH_CONTEXT = {"sum", "save", "to_params"}


def cases():
    for name in KINDS:
        for operation in OPERATIONS:
            is_quick = name in QUICK and operation not in ("argmin", "audit")
            is_quick |= name == "raw with context" and operation in QUICK_WITH_CONTEXT
            yield pytest.param(operation, name, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(("operation", "name"), list(cases()))
def test_it_works_or_is_refused_for_a_reason(operation, name):
    model = kind(name)
    assert 0.03 < np.ptp(values(model)) < 30  # so that no tolerance hides an error
    for operations, kinds, message, _ in REFUSALS:
        if operation in operations and name in kinds:
            with pytest.raises(ValueError, match=message):
                OPERATIONS[operation](model)
            return
    OPERATIONS[operation](model)


def test_a_combination_with_a_context_keeps_the_rules_of_the_algebra():
    model = kind("raw with context")
    with pytest.raises(ValueError, match="convex model and a concave one"):
        model - kind("planes")
    with pytest.raises(ValueError, match="contexts must have the same columns"):
        model + smooth(context=3)
    assert cnfjax.minimize((model + 1).at(CONTEXT), lower=-1, upper=1).converged
