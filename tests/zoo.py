"""One small model of each kind. `python -m tests.zoo FOLDER NAME...` saves some, with values."""

import functools
import sys
from pathlib import Path

import jax
import numpy as np

import cnfjax
from cnfjax import Functional, MaxAffine, representer, spaces
from cnfjax.fitting.fit.symmetry import Group
from cnfjax.models.partly_convex import PartlyConvex
from cnfjax.models.retraction import Box, Limits
from tests.references import network, scrambled, smooth_model

GRID, KEY = np.array([0, 0.3, 1]), jax.random.key(0)


def _reconstruction(shape, sign=1, **options):
    rng = np.random.default_rng(0)
    x = 2 + rng.normal(size=(12, 2)) @ rng.normal(size=(2, int(np.prod(shape))))
    y = sign * (np.square(x).mean(1) - 7)
    return cnfjax.reconstruct(x.reshape(12, *shape), y, concave=sign < 0, **options)[0]


def _placed(core, space, **options):
    return Functional(
        core, space=space, origin=np.float32([1, -2, 0.5]), offset=np.float32(3), **options
    )


def _cold():
    model = smooth_model(1)
    for terms in model.terms:
        terms.temperatures[0] = 0
    return model


def _raw_smooth(**options):
    return cnfjax.init_smooth(KEY, 3, hinges=2, norms=1, logsumexps=0, planes=3, **options)


def _partly_convex():
    """As `fit` makes them, which would take long."""
    network = scrambled(_raw_smooth(context=2), 1)
    box = Box(*(np.float32(a) for a in ([0], [9], np.eye(3, 1), np.eye(1, 3), np.zeros(3))))
    arrays = map(np.float32, ([1], 2, np.eye(3)[::-1], np.eye(3), [1, 2], [0.5, 2]))
    limits = Limits(box, np.float32(0.5))
    return _placed(PartlyConvex((network,), *arrays, limits, columns=("u", "v")), None)


_MODELS = {
    "planes": lambda: MaxAffine(np.float32([1, -2, 9]), np.float32([0, 1, -np.inf])),
    "concave fields": lambda: _reconstruction((2, 3), -1, space=spaces.L2(([0, 1], GRID))),
    "subspace": lambda: _reconstruction((130,), space=spaces.Sobolev(np.arange(130) / 130)),
    "trainable planes": lambda: cnfjax.to_params(_reconstruction((3,), space=spaces.L2(GRID))),
    "relu": lambda: cnfjax.to_relu_mlp([-1.0, 1.0, 3.0], [-2.0, 0.0, 2.0], [2.0, 0.0, 2.0]),
    "raw uneven": lambda: scrambled(network("uneven"), 0),
    "network of rank two": lambda: cnfjax.constrain(scrambled(network("rank two"), 1)),
    "network in Gram": lambda: _placed(network("no skips"), spaces.Gram(np.ones((3, 3)))),
    "smooth in RKHS": lambda: _placed(
        smooth_model(0), spaces.RKHS(representer.Matern(), GRID), concave=True
    ),
    "cold and nested": lambda: _placed(
        _placed(_cold(), spaces.Euclidean(), concave=True), spaces.Weighted([1, 0, 4])
    ),
    "trainable smooth": lambda: cnfjax.to_params(_placed(smooth_model(2), None)),
    "raw smooth": lambda: _raw_smooth(monotone=[1, 0, -1], lipschitz=2),
    "strongly convex": lambda: _raw_smooth(strong_convexity=0.5),
    "raw monotone": lambda: scrambled(cnfjax.init(KEY, 3, widths=(3,), planes=4, monotone=1), 2),
    "trainable subspace": lambda: cnfjax.to_params(specimen("subspace")),
    "hull": lambda: cnfjax.convex_hull(
        np.sin(np.arange(36).reshape(12, 3) ** 2),
        np.cos(np.arange(12)),
        lipschitz=3,
        monotone=[1, 0, 0],
    )[0],
    "law-invariant": lambda: cnfjax.risk.measure(
        losses := np.sin(np.arange(18).reshape(6, 3) ** 2),
        np.log(np.exp(losses).mean(1)),
        law_invariant=True,
    )[0],
    "maximum of a sum": lambda: cnfjax.maximum(
        specimen("strongly convex") + specimen("network in Gram"), specimen("trainable smooth"), 9
    ),
}
_OTHERS = {
    "space": lambda: spaces.RKHS(representer.Polynomial(3), GRID),
    "named": lambda: _placed(smooth_model(0), None, columns=("c", "a", "b")),
    "raw with context": lambda: scrambled(_raw_smooth(context=2, lipschitz=2), 0),
    "partly convex": _partly_convex,
    "named raw": lambda: cnfjax.to_params(specimen("named")),
    "symmetric": lambda: Group(np.array([np.eye(3), -np.eye(3)])).mean_of(specimen("named")),
    "restricted shape": lambda: cnfjax.restrict(_reconstruction((3,), lipschitz=50), lower=-2.9),
    "integral of a power": lambda: cnfjax.integral(
        cnfjax.constrain(_raw_smooth(strong_convexity=0)), spaces.Sobolev(GRID), order=2
    ),
    "hull with an edge": lambda: cnfjax.convex_hull(
        x := 9 * np.sin(np.arange(60).reshape(20, 3) ** 2), np.exp(4 * x[:, 0])
    )[0],
    "combined with context": lambda: 2 * specimen("partly convex") + specimen("raw with context"),
    "trainable with context": lambda: cnfjax.to_params(specimen("partly convex")),
    "expansion": lambda: representer.solve(
        representer.Gaussian(0.5), GRID, GRID**2, basis="constant"
    )[0],
}
MODELS, EVERYTHING = list(_MODELS), [*_MODELS, *_OTHERS]
CONCAVE = {"concave fields", "smooth in RKHS", "cold and nested"}
CURVED = {"smooth in RKHS", "cold and nested", "trainable smooth"}
CURVED |= {"raw smooth", "strongly convex", "maximum of a sum", "hull"}


@functools.cache
def specimen(name):
    with jax.enable_x64(False):
        return (_MODELS | _OTHERS)[name]()


def probes(item):
    shape = getattr(item, "element_shape", ())
    return 3 * np.sin(np.arange(5 * np.prod(shape)) ** 2).reshape(5, *shape)


def values_of(item):
    if frame := getattr(item, "context_frame", None):
        return np.asarray(item(probes(item), probes(frame)))
    return np.asarray(getattr(item, "norm", item)(probes(item)))


if __name__ == "__main__":
    folder, names = Path(sys.argv[1]), sys.argv[2:]
    folder.mkdir(parents=True)
    for name in names:
        cnfjax.save(folder / f"{name.replace(' ', '_')}.npz", specimen(name))
    np.savez(folder / "values.npz", **{n.replace(" ", "_"): values_of(specimen(n)) for n in names})
