"""Audits pass what is convex, and find a witness for what is not."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given

from cnfjax import Functional, MaxAffine, audit, constrain, jensen_gap, to_params
from tests.references import network, scrambled, seeds

pytestmark = pytest.mark.quick_compile

KEY = jax.random.key(0)
POINTS = np.random.default_rng(0).uniform(-1, 1, (200, 3)).astype(np.float32)
MATRIX = np.random.default_rng(1).normal(size=(16, 3)).astype(np.float32)
CONVEX = [
    lambda x: x @ x,
    lambda x: MATRIX[0] @ x + 1,
    lambda x: (MATRIX @ x).max(),
    lambda x: jnp.abs(MATRIX @ x).sum(),
    lambda x: jnp.linalg.norm(x),
    lambda x: jax.nn.logsumexp(MATRIX @ x),
    lambda x: jnp.sqrt(1 + x @ x) - 1,
    lambda x: 0 * x[0],
    network("pairs"),
]


@jax.jit
def audit_convex(choice, factor, points, key):
    return audit(lambda x: factor * jax.lax.switch(choice, CONVEX, x), points, key=key)


def dent(x, centre, depth=2e-3, width=0.015):
    return x @ x + depth * jnp.exp(-jnp.square((x - centre) / width).sum())


@jax.jit
def audit_dent(centre, key):
    return audit(lambda x: dent(x, centre), POINTS, key=key, chords=2**17)


def test_jensen_gap_against_a_closed_form():
    a, b, t = POINTS[:9], POINTS[9:18], np.linspace(0, 1, 9, dtype=np.float32)
    gaps = jensen_gap(CONVEX[0], a, b, t)
    np.testing.assert_allclose(gaps, -t * (1 - t) * np.square(a - b).sum(1), atol=1e-6)

    with pytest.raises(ValueError, match="one t a chord"):
        jensen_gap(CONVEX[0], a[0], b[0], t)

    model = MaxAffine(np.eye(3), np.zeros(3))
    between = (t[:, None] * a + (1 - t[:, None]) * b).max(1)
    expected = between - t * a.max(1) - (1 - t) * b.max(1)
    np.testing.assert_allclose(jensen_gap(model, a, b, t), expected, atol=1e-6)
    assert jensen_gap(model, a, b, 0.5)[4] == pytest.approx(expected[4], abs=1e-6)
    np.testing.assert_allclose(jensen_gap(model, a[4], b[4], t)[4], expected[4], atol=1e-6)


@pytest.mark.parametrize("choice", range(len(CONVEX)))
@pytest.mark.slow
def test_convex_functions_pass_at_every_scale(choice):
    for index, scale in enumerate([1e-6, 1e-3, 1.0, 1e3, 1e6]):
        cases = [(1.0, scale * POINTS), (scale, POINTS), (1.0, POINTS + np.float32(scale**0.5))]
        for factor, points in [*cases, (1.0, POINTS * np.float32([scale, 1, 1 / scale]))]:
            assert audit_convex(choice, factor, points, jax.random.key(index)).passed


@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e6])
def test_concave_functions_fail_at_every_scale(scale):
    for choice in (0, 2, 4):
        assert not audit_convex(choice, -scale, POINTS, KEY).passed
        assert not audit_convex(choice, -1.0, scale * POINTS, KEY).passed


CANCELLING = {
    "softplus": lambda x: jnp.log(1 + jnp.exp(x - 8)),
    "rescaled": lambda x: 1e5 * jnp.log(1 + jnp.exp(x - 12)),
    "log cosh": lambda x: 1e4 * jnp.log(jnp.cosh(x / 100)),
    "logistic loss": jax.jit(lambda x: -jnp.log(jax.nn.sigmoid(9 + x))),
    "log sum exp": lambda x: jax.nn.logsumexp(jnp.stack([0 * x, x - 9, -x - 9])),
    "hyperbola": lambda x: 0.7 * (jnp.sqrt(1e6 + x * x) - 1e3),
}


@pytest.mark.parametrize(
    "name", ["softplus", *(pytest.param(n, marks=pytest.mark.slow) for n in list(CANCELLING)[1:])]
)
def test_rounding_inside_a_function_is_no_dent(name):
    f, points = CANCELLING[name], jnp.linspace(-1, 1, 50)
    fine = np.linspace(-1, 1, 10_001, dtype=np.float32)
    rounded = np.asarray(jax.vmap(f)(fine))
    with jax.enable_x64(True):
        error = float(np.abs(np.asarray(jax.vmap(f)(fine.astype(float))) - rounded).max())

    @jax.jit
    def passes(depth):
        return audit(lambda x: f(x) + depth * jnp.exp(-((x / 0.003) ** 2)), points, key=KEY).passed

    assert passes(0.0)
    assert not passes(100 * error)


def test_a_model_is_audited_for_its_own_sign():
    convex = MaxAffine(MATRIX, np.zeros(16))
    concave = Functional(convex, concave=True)
    for model in concave, to_params(concave), Functional(concave, concave=True):
        assert audit(model, POINTS, key=KEY, chords=1).passed
    assert not audit(convex, POINTS, key=KEY, chords=1, concave=True).passed


def test_the_largest_slope_is_near_the_constant_and_not_above():
    longest = np.linalg.norm(MATRIX, axis=1).max()
    assert 0.9 * longest < audit_convex(2, 1.0, POINTS, KEY).max_slope <= longest * (1 + 1e-6)


@pytest.mark.slow
def test_an_ordinary_mlp_fails_with_a_witness():
    mlp = eqx.nn.MLP(3, "scalar", 16, 2, key=KEY)
    found = audit(mlp, POINTS, key=KEY)
    assert not found.passed
    assert jensen_gap(mlp, *found.witness) == pytest.approx(float(found.max_gap), rel=1e-3)


@pytest.mark.slow
def test_one_vmap_finds_the_networks_with_a_negative_weight():
    def unclipped(network):
        return lambda x: network.evaluate(x[None])[0]

    model = constrain(network("no skips"))
    is_spoiled = np.arange(1000) % 7 == 3
    rows = np.resize(model.layers[-1].weights, (1000, 1, 6))
    rows[is_spoiled, 0, np.arange(is_spoiled.sum()) % 6] = -0.05
    stacked = jax.vmap(lambda row: eqx.tree_at(lambda m: m.layers[-1].weights, model, row))(rows)
    found = jax.vmap(lambda m: audit(unclipped(m), 3 * POINTS, key=KEY, chords=2000))(stacked)
    np.testing.assert_array_equal(found.passed, ~is_spoiled)


@given(seed=seeds)
def test_raw_parameters_pass_whatever_their_leaves(seed):
    params = scrambled(network("pairs"), seed, 10.0 ** (seed % 5 - 1))
    assert audit(params, POINTS, key=jax.random.key(seed), chords=4000).passed


def test_a_narrow_dent_is_caught_where_as_many_random_chords_miss():
    caught = by_chance = 0
    random_gaps = jax.jit(
        jax.vmap(lambda c, *chord: jensen_gap(lambda x: dent(x, c), *chord), (None, 0, 0, 0))
    )
    for seed in range(20):
        rng = np.random.default_rng(seed)
        centre = np.float32(rng.uniform(-0.5, 0.5, 3))
        found = audit_dent(centre, jax.random.key(seed))
        caught += bool(not found.passed and np.abs(found.witness.a - centre).max() < 0.1)
        a, b = rng.choice(POINTS, (2, 150_000))
        gaps = random_gaps(centre, a, b, np.float32(rng.random(150_000)))
        by_chance += bool(gaps.max() > found.tolerance)
    assert caught >= 18
    assert by_chance <= 2


def test_climbing_finds_one_concave_direction_among_forty():
    rng = np.random.default_rng(0)
    axes = np.linalg.qr(rng.normal(size=(40, 40)))[0]
    hessian = np.float32(axes * np.append(-0.2, np.ones(39)) @ axes.T)
    assert not audit(lambda x: x @ hessian @ x, rng.normal(size=(500, 40)), key=KEY).passed


def test_a_nan_at_one_point_fails():
    found = audit(lambda x: jnp.where((x == POINTS[77]).all(), jnp.nan, x @ x), POINTS, key=KEY)
    assert not found.passed
    assert found.max_gap == np.inf


def test_the_search_stays_in_the_hull_where_the_function_is_defined():
    simplex = np.eye(4).reshape(4, 2, 2)

    def entropy(p):
        return jnp.where(jnp.abs(p.sum() - 1) < 1e-4, jax.scipy.special.entr(p).sum(), jnp.nan)

    found = audit(entropy, simplex, key=KEY, concave=True)
    assert found.passed
    assert found.witness.a.shape == (2, 2)


def test_a_function_without_a_gradient_and_a_stated_tolerance():
    def staircase(x):
        return jax.lax.while_loop(lambda stair: stair < x, lambda stair: stair + 1, 0.0)

    @jax.jit
    def with_tolerance(tolerance):
        return audit(staircase, np.arange(5), key=KEY, tolerance=tolerance)

    assert not audit(staircase, np.arange(5), key=KEY).passed
    assert [bool(with_tolerance(t).passed) for t in (0.49, 0.51)] == [False, True]


@pytest.mark.slow
def test_double_precision_sees_what_single_cannot(x64):
    for dtype in (np.float32, np.float64):
        found = audit(lambda x: x[0] - 1e-9 * x @ x, dtype(POINTS), key=KEY)
        assert bool(found.passed) == (dtype is np.float32)


def test_memory_does_not_grow_with_the_chords():
    def temporary(chords):
        run = jax.jit(lambda key: audit(CONVEX[0], POINTS, key=key, chords=chords).passed)
        return run.lower(KEY).compile().memory_analysis().temp_size_in_bytes

    assert temporary(10**9) < 2**20


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"f": (network("pairs"), None)}, "return a pair"),
        ({"f": lambda x: x}, "one real number for each row"),
        ({"points": POINTS[:1]}, "at least two rows"),
        ({"points": [[0, 0, 0], [0, np.nan, 0]]}, "points has a NaN.* row 1"),
        ({"f": network("pairs"), "points": POINTS.T}, r"\(3, 200\).*\(3,\)"),
        ({"tolerance": -1}, "tolerance must be"),
        ({"chords": 0}, "chords must be"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        audit(**{"f": CONVEX[0], "points": POINTS, "key": KEY, **arguments})


def test_negative_curvature_at_one_extreme_point_is_found_in_any_units():
    points = np.random.default_rng(2).normal(size=(1500, 6))
    corner = points[np.linalg.norm(points, axis=1).argmax()]
    units = np.float32(10.0 ** np.arange(-3, 3))

    def bowl(depth, x):
        steps = x / units - np.float32(corner)
        return jnp.square(x / units).sum() + depth * jnp.exp(-jnp.square(steps / 0.02).sum())

    def audited(depth):
        return audit(functools.partial(bowl, depth), np.float32(points * units), key=KEY)

    found = jax.vmap(audited)(np.float32([0, 0.05]))
    assert found.passed.tolist() == [True, False]
    a, b, t = (part[1] for part in found.witness)
    assert jensen_gap(functools.partial(bowl, 0.05), a, b, t) > found.tolerance[1]


def test_curvature_beyond_the_hull_or_across_it_is_no_failure():
    assert audit(jnp.sin, np.linspace(np.pi, 2 * np.pi, 50, dtype=np.float32), key=KEY).passed
    in_plane = np.float32(POINTS[:, :2] @ [[1, 0, 1], [0, 1, 0]])
    assert audit(lambda x: x @ x - 9 * (x[0] - x[2]) ** 2, in_plane, key=KEY).passed
