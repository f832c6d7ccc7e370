"""The representer theorem, and its tool against scikit-learn and CVXPY."""

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from sklearn.gaussian_process import kernels
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics.pairwise import polynomial_kernel, rbf_kernel
from sklearn.svm import SVC

from cnfjax import reconstruct
from cnfjax.representer import Gaussian, Matern, Polynomial, embed, solve
from cnfjax.spaces import RKHS
from tests.references import relative_rmse, seeds

pytestmark = [pytest.mark.quick_compile, pytest.mark.usefixtures("x64")]

RNG = np.random.default_rng(0)
X, QUERIES = RNG.uniform(-1, 1, (2, 40, 2))
Y = np.sin(3 * X[:, 0]) + X[:, 1] + 0.3 * RNG.normal(size=40)
LABELS = np.sign(Y - 0.4)


@pytest.mark.parametrize(
    ("kernel", "theirs"),
    [
        (Gaussian(0.5), lambda a, b: rbf_kernel(a, b, gamma=2)),
        *((Matern(0.7, nu), kernels.Matern(0.7, nu=nu)) for nu in (0.5, 1.5, 2.5)),
        (Polynomial(3, 0.5), lambda a, b: polynomial_kernel(a, b, 3, 1, 0.5)),
        (lambda s, t: jnp.exp(s @ t), lambda a, b: np.exp(a @ b.T)),
    ],
)
def test_squared_loss_is_kernel_ridge(kernel, theirs):
    ridge = KernelRidge(alpha=0.03, kernel="precomputed").fit(theirs(X, X), Y)
    f, _ = solve(kernel, X, Y, regularizer=0.03)
    np.testing.assert_allclose(jax.jit(f)(QUERIES), ridge.predict(theirs(QUERIES, X)), atol=1e-8)


@pytest.mark.parametrize("cost", [0.3, 100])
def test_hinge_loss_with_a_constant_is_the_support_vector_machine(cost):
    machine = SVC(C=cost, gamma=2, tol=1e-9).fit(X, LABELS)
    f, _ = solve(Gaussian(0.5), X, LABELS, loss="hinge", regularizer=0.5 / cost, basis="constant")
    np.testing.assert_allclose(f(QUERIES), machine.decision_function(QUERIES), atol=1e-4)


@pytest.mark.parametrize("basis", [None, "affine"])
@pytest.mark.parametrize("case", ["squared", "hinge", "logistic", "no kernel part"])
def test_each_objective_reaches_the_optimum(case, basis):
    factor = np.linalg.cholesky(kernels.Matern(0.7)(X))
    weights, free = cp.Variable(40), cp.Variable(3)
    predicted = factor @ weights + (np.c_[np.ones(40), X] @ free if basis else 0)
    margins, squares = cp.multiply(LABELS, predicted), cp.sum_squares(predicted - LABELS)
    options, objective = {
        "squared": ({}, squares + cp.sum_squares(weights)),
        "hinge": ({"loss": "hinge"}, cp.sum(cp.pos(1 - margins)) + cp.sum_squares(weights)),
        "logistic": (
            {"loss": lambda p, y: jax.nn.softplus(-y * p), "regularizer": lambda norm: norm / 2},
            cp.sum(cp.logistic(-margins)) + cp.norm(weights) / 2,
        ),
        "no kernel part": ({"regularizer": lambda n: 99 * n}, squares + 99 * cp.norm(weights)),
    }[case]
    best = cp.Problem(cp.Minimize(objective)).solve(cp.CLARABEL)
    f, report = solve(Matern(0.7), X, LABELS, basis=basis, **options)
    assert report.objective == pytest.approx(best, rel=1e-6)
    assert case == "hinge" or np.abs(f(X) - predicted.value).max() < 2e-3


def test_the_basis_is_not_penalised():
    f, report = solve(Gaussian(), X, 5 - 7e3 * X[:, 0] ** 2, basis=lambda t: [1e6, t[0] ** 2])
    np.testing.assert_allclose(f.basis_coefficients, [5e-6, -7e3])
    assert report.norm < 1e-8


@given(seed=seeds)
def test_a_part_orthogonal_to_the_representers_only_raises_the_objective(seed):
    points = np.vstack([X, QUERIES])
    matrix, extra = kernels.Matern(0.7)(points), np.random.default_rng(seed).normal(size=40)
    f, report = solve(Matern(0.7), X, Y)
    part = np.append(-np.linalg.solve(matrix[:40, :40], matrix[:40, 40:] @ extra), extra)
    space, both = RKHS(Matern(0.7), points), np.pad(f.coefficients, (0, 40)) + part
    loss = np.square(space.evaluate(both, X) - Y).sum()
    assert loss == pytest.approx(report.loss)
    assert loss + space.norm(both) ** 2 - report.objective == pytest.approx(part @ matrix @ part)
    assert part @ matrix @ part > 1e-3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"basis": lambda t: [1, t[0], 1 - t[0]]}, "3 functions but rank 2"),
        ({"basis": "linear"}, "basis must be"),
        ({"basis": [jnp.sin]}, "basis must be"),
        ({"loss": "hinge"}, r"\+1 or -1, but row 0"),
        ({"loss": "absolute"}, "loss must be"),
        ({"loss": lambda p, y: jnp.log(-(p**2))}, "must be finite"),
        ({"regularizer": lambda norm: -norm}, "increasing"),
        ({"regularizer": -1}, "regularizer must be"),
        ({"kernel": lambda s, t: s * t}, "one number for two points"),
        ({"y": Y[1:]}, r"\(40, 2\) and y \(39,\)"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        solve(**{"kernel": Gaussian(), "x": X, "y": Y, **options})


def test_an_embedded_curve_is_the_best_of_the_whole_space():
    space = RKHS(Matern(0.7), np.vstack([X, QUERIES]))
    (element,) = embed(space, [X], [Y], regularizer=0.1)
    f, _ = solve(Matern(0.7), X, Y, regularizer=0.1)
    np.testing.assert_allclose(space.evaluate(element, QUERIES / 2), f(QUERIES / 2), atol=1e-8)
    with pytest.raises(ValueError, match="Curve 1 has points"):
        embed(space, [X, X], [Y, Y[1:]])


def test_scattered_curves_go_end_to_end():
    rng, fine = np.random.default_rng(0), np.linspace(0, 1, 201)
    shapes = rng.uniform(-1, 1, (200, 3))
    times = [rng.random(rng.integers(20, 40)) for _ in shapes]
    observed = [np.polyval(shape, t) for shape, t in zip(shapes, times, strict=True)]
    y = np.array([np.trapezoid(np.exp(np.polyval(shape, fine)), fine) for shape in shapes])
    space = RKHS(Gaussian(0.6), np.linspace(0, 1, 12))
    x = embed(space, times, observed)
    with jax.enable_x64(False):
        model, _ = reconstruct(x[:150], y[:150], space=space, tolerance=5e-3)
        assert relative_rmse(model(x[150:]), y[150:]) < 0.05
