"""The small simplex method against HiGHS."""

import numpy as np
import pytest
from scipy.optimize import linprog

from cnfjax.solvers.simplex import lowest_vertex


@pytest.mark.parametrize("seed", range(12))
def test_it_finds_the_minimum_and_its_proof_or_declines(seed):
    rng = np.random.default_rng(seed)
    dim = 2 + seed % 6
    matrix, limits = rng.normal(size=(3 * dim, dim)), rng.normal(1, 1, 3 * dim)
    cost = np.eye(dim)[-1]
    expected = linprog(cost, matrix, limits, bounds=(None, None))
    found = lowest_vertex(matrix, limits)
    assert (found is not None) == expected.success
    if expected.success:
        np.testing.assert_allclose(found[0], expected.x, atol=1e-9)
        np.testing.assert_allclose(found[1], -expected.ineqlin.marginals, atol=1e-9)
