"""A finite group of linear maps, under which a model is to be invariant.

The networks train on the images of the samples. The model is then their mean over the group, which
is invariant whatever they have learned, and as convex as they are.
"""

import dataclasses
import functools
import operator
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import sparse

from cnfjax.arguments import finite_array
from cnfjax.arrays import Floats, Indices
from cnfjax.data.numbers import Numbers, read_numbers
from cnfjax.data.reading import Given
from cnfjax.labels import in_column_order, is_pandas_dataframe
from cnfjax.models import Functional, Model
from cnfjax.models.composition import compose
from cnfjax.models.frame import Frame
from cnfjax.models.partly_convex import PartlyConvex
from cnfjax.models.ranges import Shared
from cnfjax.models.shape import Shape
from cnfjax.models.template_params import TemplateParams
from cnfjax.precision import in_float64

MAX_ORDER = 1024
_MAX_ENTRIES = 2**25
# Beyond so many rows or numbers, each sample gets only some of its images.
_MAX_ROWS = 2**17
_MAX_NUMBERS = 2**24
# Images that differ by this share are the same, so that float32's matrices close.
_SAME = 1e-5


class Group(NamedTuple):
    """Its matrices on flat elements, of which the first is the identity."""

    matrices: Floats

    @classmethod
    def generated_by(cls, symmetry: Any, given: Given) -> "Group":
        x = given.x.take(np.s_[:]).nearest
        generators = _read_generators(symmetry, given)
        size = x.shape[1]
        # Two maps that agree at a random point are the same.
        units = abs(x).max(0)
        units[units == 0] = units.max() or 1
        probe = units * np.random.default_rng(0).uniform(1, 2, size)
        most = min(MAX_ORDER, max(_MAX_ENTRIES // size**2, 2))
        matrices = [np.eye(size)]
        images = probe[None]
        products = []
        for matrix in matrices:
            for generator in generators:
                terms = abs(generator) @ (abs(matrix) @ probe)
                image = generator @ (matrix @ probe)
                is_same = (abs(images - image) <= _SAME * terms).all(1)
                products.append(is_same.argmax() if is_same.any() else len(matrices))
                if is_same.any():
                    continue
                if len(matrices) == most or not abs(image / probe).max() < 1e50:
                    raise ValueError(
                        f"symmetry generates more than {most:,} maps, which is the limit for "
                        f"{size} entries. For all rotations, pass invariants as x, or a finite "
                        "subgroup. Give each matrix to at least seven digits."
                    )
                matrices.append(generator @ matrix)
                images = np.vstack([images, image])
        for index, places in enumerate(np.reshape(products, (len(matrices), -1)).T):
            if len(set(places)) < len(matrices):
                raise ValueError(
                    f"Matrix {index} of symmetry has no inverse, so it is no symmetry."
                )
        return cls(np.array(matrices))

    def narrowed(self, shape: Shape) -> Shape:
        """Return a shape for the networks, such that their mean over the group has this one."""
        low, high = self._closed_box(shape)
        if shape.lipschitz is None and not shape.strong_convexity:
            return dataclasses.replace(shape, low=low, high=high)
        # The mean of squared lengths over the group; 1 in every direction if it keeps lengths.
        lifts = shape.space.from_coordinates(np.eye(shape.space.coordinate_matrix.shape[0]))
        maps = [shape.space.to_coordinates(lifts @ matrix.T) for matrix in self.matrices]
        gains = np.linalg.eigvalsh(np.mean([m @ m.T for m in maps], 0))
        least = gains[gains > 1e-12][0]
        return dataclasses.replace(
            shape,
            low=low,
            high=high,
            lipschitz=shape.lipschitz and shape.lipschitz / gains[-1] ** 0.5 / (1 + 1e-9),
            strong_convexity=shape.strong_convexity and shape.strong_convexity / least,
        )

    def _closed_box(self, shape: Shape) -> tuple[Floats, Floats]:
        """With a slope `p`, the function has `p @ matrix` too. So entries that trade places share
        their bounds."""
        low = shape.low.copy()
        high = shape.high.copy()
        if not shape.bounded.any():
            return low, high
        maps = np.where(
            abs(self.matrices) > 1e-7 * abs(self.matrices).max(1)[:, None], self.matrices, 0
        )
        which, source, target = np.nonzero(maps)
        factors = maps[which, source, target]
        is_alone = np.count_nonzero(maps, 1)[which, target] == 1
        ends = np.sort([shape.low[target] / factors, shape.high[target] / factors], 0)
        np.maximum.at(low, source[is_alone], ends[0, is_alone])
        np.minimum.at(high, source[is_alone], ends[1, is_alone])
        is_broken = (low > high) | ((low == high) & (shape.low < shape.high))
        reach = np.zeros((2, *maps.shape[:2]))
        ends = np.sort([factors * low[source], factors * high[source]], 0)
        for side, terms in zip(reach, ends, strict=True):
            np.add.at(side, (which, target), terms)
        slack = 1e-9 * np.nan_to_num(abs(reach), posinf=0).sum(0)
        is_broken |= ((reach[0] < low - slack) | (reach[1] > high + slack)).any(0)
        if is_broken.any():
            raise ValueError(
                f"symmetry contradicts monotone or slope_bounds in entry {is_broken.argmax()}: it "
                "maps slopes within those bounds to slopes outside them. Leave out one of the two."
            )
        return low, high

    def images(self, given: Given, rng: np.random.Generator) -> Given:
        """Return the rows again for each map; if they are too many, for some maps at random."""
        count = len(given.weights)
        order, size, _ = self.matrices.shape
        copies = int(np.clip(min(_MAX_ROWS, _MAX_NUMBERS // size) // count, 1, order))
        # The choice follows from the point, so that the order of the rows changes nothing.
        x = given.x.take(np.s_[:]).nearest
        ranks = np.argsort(np.lexsort(x.T))
        shifts = rng.integers(order, size=count)[ranks] * (copies < order)
        chosen = ((shifts + rng.permutation(order)[:copies, None]) % order).ravel()
        rows = np.tile(np.arange(count), copies)

        def moved(part: Numbers, matrices: np.ndarray) -> Floats:
            array = part.nearest.reshape(count, size, -1)[rows]
            for index, matrix in enumerate(matrices):
                array[chosen == index] = matrix @ array[chosen == index]
            return array

        def repeated(part: Numbers) -> Numbers:
            return part._replace(nearest=part.nearest[rows], remainders=part.remainders[rows])

        points = moved(given.x, self.matrices).reshape(-1, *given.x.nearest.shape[1:])
        slopes = observed = None
        if given.slopes:
            slopes = read_numbers(
                "gradients", moved(given.slopes, np.linalg.inv(self.matrices).mT)[..., 0]
            )
        if given.observed:
            observed = repeated(given.observed)
            jacobians = given.observed._replace(nearest=given.observed.nearest[:, :-1])
            observed.nearest[:, :-1] = moved(jacobians, self.matrices)
        precision = given.x.precision.max(keepdims=True)
        return Given(
            Numbers(points, np.zeros(points.shape), precision, given.x.columns),
            repeated(given.y),
            slopes,
            given.weights[rows],
            given.space,
            given.context and repeated(given.context),
            observed,
        )

    def orbits(self, x: Floats) -> Indices:
        """Label flat points so that those which are images of each other share a label."""
        units = abs(x).max(0)
        direction = np.random.default_rng(0).normal(size=len(units)) / np.where(units, units, 1)
        keys = functools.reduce(np.maximum, (x @ row for row in direction @ self.matrices))
        order = np.argsort(keys)
        is_new = np.diff(keys[order], prepend=-np.inf) > min(_SAME, 0.1 / len(x)) * np.ptp(keys)
        return np.cumsum(is_new)[np.argsort(order)]

    def mean_of(self, model: Model) -> Functional:
        frame = in_float64(model).frame
        shape = frame.element_shape
        origin = np.zeros(shape) if frame.origin is None else frame.origin
        lifts = frame.space.from_coordinates(np.eye(frame.space.coordinate_matrix.shape[0])).T
        terms = [compose(model, m @ lifts, m @ origin.ravel()) for m in self.matrices]
        while len(terms) > 1:
            terms = [
                functools.reduce(operator.add, terms[i : i + 2]) for i in range(0, len(terms), 2)
            ]
        outer = Frame(shape, frame.space, origin, columns=frame.columns, outgrows=frame.outgrows)
        return Functional.of(outer, terms[0] / len(self.matrices))

    def unwrapped(self, start: Model, given: Given) -> Model:
        """Return the model of which `start` is the mean over this group, or else `start` itself."""

        def is_inner(node: Any) -> bool:
            has_context = isinstance(node, Functional) and isinstance(node.core, PartlyConvex)
            return has_context or isinstance(node, Shared)

        plain = start.constrained() if isinstance(start, TemplateParams) else start
        node = next(filter(is_inner, jax.tree.leaves(plain, is_inner)), plain)
        inner = node.model if isinstance(node, Shared) else node
        if inner is plain or inner.element_shape != start.element_shape:
            return start
        rows = given.x.nearest[:8], given.context and given.context.nearest[:8]
        change = self.mean_of(inner)(*rows) - start(*rows)
        return inner if np.ptp(change) <= 1e-4 * np.ptp(start(*rows)) else start


def _read_generators(symmetry: Any, given: Given) -> Floats:
    element = given.x.nearest.shape[1:]
    size = given.x.nearest[0].size
    is_list = isinstance(symmetry, list | tuple) and all(np.ndim(item) > 1 for item in symmetry)
    columns = given.x.columns
    matrices = []
    for matrix in symmetry if is_list else [symmetry]:
        if is_pandas_dataframe(matrix):
            order = in_column_order("the index of symmetry", matrix.index.to_series(), columns)
            matrix = in_column_order("symmetry", matrix.loc[list(np.asarray(order))], columns)
        array = finite_array("symmetry", matrix.toarray() if sparse.issparse(matrix) else matrix)
        if not (
            array.shape[-2:] == (size, size)
            or array.shape[-2 * len(element) :] == 2 * element
            or size == 1
        ):
            raise ValueError(
                f"symmetry has an array shaped {array.shape}, but needs matrices shaped "
                f"{size, size}, which act on the flat rows of x."
            )
        matrices += list(array.reshape(-1, size, size))
    return np.array(matrices or [np.eye(size)])
