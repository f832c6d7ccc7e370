"""The answers as the user gets them: arrays from which a search resumes, and a model."""

import contextlib
from typing import Any

import numpy as np

from cnfjax.arguments import finite_array, real_array
from cnfjax.arrays import Floats
from cnfjax.data.numbers import read_numbers, read_values
from cnfjax.fitting.cuts import from_cuts
from cnfjax.fitting.reconstruct.driver import reconstruct
from cnfjax.fitting.refine.evaluations import as_array
from cnfjax.labels import require_same_rows
from cnfjax.models import Functional
from cnfjax.models.domain import Domain
from cnfjax.models.ranges import replace
from cnfjax.notices import silenced
from cnfjax.oracles.answers import Answers
from cnfjax.oracles.costly import Costly
from cnfjax.oracles.polytope import Polytope


def samples_of(answers: Answers) -> tuple[Floats, ...]:
    """Return the arrays that `Optimization.samples` describes."""
    refused, (normals, limits) = answers.refused
    x = np.vstack([*answers.points, refused])
    count = len(answers.points)

    def arrays(function: Costly) -> list[Floats]:
        values, slopes = (function.sign * table for table in function.given(*x.shape))
        if function is answers.objective:
            values[count:] = function.sign * np.inf
            slopes[count:] = normals[:, None]
        shape = (len(x), function.parts) if function.parts > 1 else (len(x),)
        tables = values.reshape(shape), slopes.reshape(*shape, *answers.element)
        return list(map(_in_type, tables, function.precisions))

    y, gradients, *others = (array for f in answers.functions for array in arrays(f))
    x = x.reshape(-1, *answers.element)
    if len(refused) or others:
        return x, y, gradients, np.append(np.zeros(count), limits), *others
    return (x, y, gradients) if answers.objective.given_slopes else (x, y)


def _in_type(array: Floats, precision: float) -> Floats:
    numbers = read_numbers("", np.zeros(array.shape))
    return as_array(numbers._replace(nearest=array, precision=np.array([precision])))


def enter_samples(answers: Answers, samples: Any) -> None:
    lengths = 2, 3, *range(4, 5 + 2 * len(answers.limits), 2)
    if not isinstance(samples, tuple | list) or len(samples) not in lengths:
        raise ValueError(
            "samples must be (x, y), (x, y, gradients), or the `samples` of a result with no more "
            "constraints than these."
        )
    if np.size(samples[0]) == np.size(samples[1]) == 0:
        return
    require_same_rows(**dict(zip(("x", "y", "gradients"), samples, strict=False)))
    x = read_numbers("x", samples[0], answers.columns).nearest
    if not x.ndim or x.shape[1:] != answers.element:
        raise ValueError(
            f"The points in samples are shaped {x.shape[1:]}, and the others {answers.element}."
        )
    x = x.reshape(len(x), -1)
    if len(samples) < 4:
        read_values("y", samples[1])
        pairs = [(*samples, None)[1:3]]
    else:
        is_refused = np.isinf(real_array("y", samples[1]).reshape(len(x), -1)).any(1)
        _, y, slopes, limits, *others = map(np.asarray, samples)
        normals = finite_array("samples", slopes.reshape(len(x), -1, x.shape[1])[is_refused, 0])
        limits = finite_array("samples", limits[is_refused])
        answers.refusals += zip(x[is_refused], normals, limits, strict=True)
        x, *arrays = (array[~is_refused] for array in (x, y, slopes, *others))
        pairs = list(zip(arrays[::2], arrays[1::2], strict=True))
    answers.points += list(x)
    rows = range(len(x))
    for function, (values, gradients) in zip(
        answers.functions, pairs if rows else (), strict=False
    ):
        function.enter_values("the values in samples", rows, values)
        if gradients is not None and not np.isnan(real_array("gradients", gradients)).all():
            name = "the gradients in samples"
            function.enter_slopes(name, rows, gradients, x.shape[1], answers.columns)


def model_of(answers: Answers, polytope: Polytope | None) -> Functional | None:
    """Return the model of the oracle's values, which is infinite beyond the feasibility cuts."""
    model = _of_values(answers)
    if polytope is None:
        matrix, limits = answers.refused[1]
    else:
        matrix, room = answers.feasibility(polytope, polytope.inside, 1)
        limits = room + matrix @ polytope.inside
    if model is None or not len(limits):
        return model
    return replace(model, domain=Domain(A_ub=matrix, b_ub=limits))


def _of_values(answers: Answers) -> Functional | None:
    """Return the cuts, or planes through values alone; `None` if there is no such model."""
    oracle = answers.objective
    rows = np.isfinite(answers.totals) if oracle.lacks_gradients else oracle.has_cut
    if not rows.any():
        return None
    x: Any = read_numbers("x", answers.x[rows].reshape(-1, *answers.element))
    x = x._replace(columns=answers.columns)
    y = _in_type(oracle.sign * oracle.values[rows].sum(1), oracle.precisions[0])
    concave = oracle.sign < 0
    # The best point is an answer even if the values are not convex, or too large to model.
    with contextlib.suppress(ValueError), silenced():
        if oracle.lacks_gradients:
            tolerance = 2 * oracle.parts * oracle.tolerance
            return reconstruct(x, y, concave=concave, tolerance=tolerance, progress=False)[0]
        slopes = oracle.sign * oracle.slopes[rows].sum(1).reshape(x.nearest.shape)
        return from_cuts(x, y, slopes, concave=concave)
    return None
