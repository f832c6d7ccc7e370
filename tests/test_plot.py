"""What is drawn is the model's own numbers."""

from unittest.mock import Mock

import numpy as np
import pytest
from matplotlib.figure import Figure

import cnfjax
from cnfjax.fitting.fit.report import History
from tests.zoo import specimen

pytestmark = pytest.mark.quick_compile

X = np.random.default_rng(0).uniform(-1, 1, (30, 2))


@pytest.fixture
def ax():
    return Figure().subplots()


def test_a_slice_has_the_curve_the_samples_the_band_and_the_planes(ax):
    x = np.linspace(1, 3, 5)
    model, _ = cnfjax.reconstruct(x, -(x**2), concave=True)
    options = {"samples": (x, -(x**2)), "lipschitz": 6, "show_planes": True}
    assert cnfjax.plot.slice(model, 1, 3, ax=ax, **options) is ax
    curve, *lines = (line.get_xydata() for line in ax.lines)
    np.testing.assert_allclose(curve[:, 1], model(curve[:, 0]), atol=1e-5)
    lowest = np.min([np.interp(curve[:, 0], *line.T) for line in lines], axis=0)
    np.testing.assert_allclose(lowest, curve[:, 1], atol=1e-5)
    dots, band = ax.collections
    np.testing.assert_allclose(dots.get_offsets(), np.column_stack([x, -(x**2)]))
    assert band.get_paths()[0].contains_points([(1.25, -(1.25**2)), (1.25, -2)]).tolist() == [
        True,
        False,
    ]


@pytest.mark.parametrize("name", ["concave fields", "smooth in RKHS"])
def test_contours_are_level_lines(name, ax):
    model = specimen(name)
    assert cnfjax.plot.contours(model, 0, 4, entries=(2, 0), ax=ax) is ax
    lines = ax.collections[-1]
    level, path = lines.levels[len(lines.levels) // 2], lines.get_paths()[len(lines.levels) // 2]
    points = np.full((5, np.prod(model.element_shape)), 2.0)
    points[:, [2, 0]] = path.vertices[:5]
    np.testing.assert_allclose(model(points.reshape(5, *model.element_shape)), level, atol=5e-3)


def test_directions_and_history(ax):
    model = cnfjax.from_directions(net := cnfjax.ball_net(2, 2, 1), X, np.square(X).sum(1))
    assert cnfjax.plot.directions(model, lipschitz=2, ax=ax) is ax
    np.testing.assert_allclose(ax.collections[0].get_offsets(), net, atol=1e-6)
    with pytest.raises(ValueError, match="two of the model's 1 entries"):
        cnfjax.plot.directions(specimen("planes"))
    report = Mock(cnfjax.FitReport, history=History([1, 2], [0.5, 0.2], [0.6, 0.4]))
    assert cnfjax.plot.history(report, ax=ax).lines[1].get_ydata().tolist() == [0.6, 0.4]
