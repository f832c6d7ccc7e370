"""A piecewise-linear core as a linear program."""

from collections.abc import Iterator

import numpy as np

from cnfjax.arrays import Floats
from cnfjax.interop.inequalities import inequalities, stages_of
from cnfjax.interop.program import Program, variables
from cnfjax.interop.stages import Stage
from cnfjax.solvers.linear import LinearProgram
from cnfjax.solvers.region import Attempt, Region


def attempts(program: Program, origin: Floats, region: Region, x: Floats) -> Iterator[Attempt]:
    """Yield ever better points, from a feasible `x`. The program takes `x - origin`."""
    stages = stages_of(program)
    matrix = inequalities(stages, region)
    constants = np.concatenate([stage.constants for stage in stages])
    linear = LinearProgram(matrix, constants, lambda x: variables(stages, x - origin), region)
    return linear.attempts(x, origin, first_units(stages))


def first_units(stages: list[Stage]) -> Floats:
    """For each variable, a change that moves the value by at most about 1."""
    effects = np.eye(1, stages[-1].matrix.shape[1] + 1, stages[-1].matrix.shape[1])[0]
    for stage in reversed(stages):
        matrix = stage.matrix
        rows, known = matrix.shape
        weights = np.repeat(effects[known : known + stage.runs], rows // stage.runs)
        entries = np.repeat(weights, np.diff(matrix.indptr)) * np.abs(matrix.data)
        np.maximum.at(effects, matrix.indices, entries)
    return 1 / np.where(effects > 0, effects, np.median(effects[effects > 0]))
