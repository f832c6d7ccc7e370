"""A partly convex model's program as CVXPY parameters, which follow the context's."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from cnfjax.arrays import Floats
from cnfjax.interop.program import split_in_entries
from cnfjax.models import Model
from cnfjax.models.base import Core
from cnfjax.models.cores.power import Power
from cnfjax.models.cores.quadratic import Quadratic
from cnfjax.models.cores.smooth import SmoothTerms
from cnfjax.models.cores.sum import Sum
from cnfjax.precision import in_float64, run_in_float64


class Block(NamedTuple):
    """The planes of one stage as CVXPY expressions, with a temperature for each plane."""

    slopes: Any
    constants: Any
    temperatures: Any


def model_at(model: Model, context: Any) -> Model:
    """Fix the context in float64, whatever JAX's precision is."""
    return run_in_float64(in_float64(model).at, context)


def usual_context(model: Model, context: Any) -> Floats:
    """Return the samples' mean context, in the shape of this CVXPY expression."""
    if context.variables():
        raise ValueError("context must be a CVXPY parameter: the model is not convex in it.")
    frame = model.context_frame
    if frame is None or frame.origin is None or frame.size != context.size:
        return np.zeros(context.shape)  # `at` names any mismatch
    return np.reshape(frame.origin, context.shape)


def following(model: Model, context: Any, unit: float) -> list[Block]:
    """Return a block for each stage and then for the output, for the core divided by `unit`.

    The model is a sum of terms of its input, so nothing else in its program depends on the context.
    """
    import cvxpy as cp

    callback = _Callback(model, context, unit)
    blocks = callback.blocks_at(usual_context(model, context))
    # One parameter, since CVXPY checks each one again in every solve.
    rows = cp.CallbackParam(callback, np.vstack(blocks).shape)
    ends = np.cumsum([len(block) for block in blocks])
    parts = [rows[end - len(block) : end] for block, end in zip(blocks, ends, strict=True)]
    return [Block(part[:, :-2], part[:, -2], part[:, -1]) for part in parts]


@dataclasses.dataclass(eq=False)
class _Callback:
    """The parameter's callback. Unlike a closure, it is copied and pickled with its context."""

    model: Model
    context: Any
    unit: float
    last_context: Floats | None = None
    last_rows: Floats | None = None

    def __call__(self) -> Floats | None:
        if self.context.value is None:
            return None
        context = np.array(self.context.value, float)
        if self.last_context is None or not np.array_equal(context, self.last_context):
            self.last_rows = np.vstack(self.blocks_at(context))
            self.last_context = context
        return self.last_rows

    def blocks_at(self, context: Floats) -> list[Floats]:
        """Read the numbers of `Program.of` from the terms, since it takes longer than a solve."""
        core = split_in_entries(model_at(self.model, context))[1]
        return self._blocks_of(core)

    def _blocks_of(self, core: Core) -> list[Floats]:
        if not isinstance(core, Sum) or not all(
            isinstance(t, SmoothTerms | Quadratic | Power) for t in core.terms
        ):
            raise ValueError(
                "The context moves more than this model's smooth terms, which CVXPY cannot follow. "
                "Pass numbers as the context, or anchor and wrap each part before combining them."
            )
        blocks = []
        for term in core.terms:
            slopes, constants = term.planes()
            if isinstance(term, SmoothTerms):
                count = len(slopes) // len(term.weights)
                block = np.column_stack([slopes, constants, term.temperatures.repeat(count)])
                blocks.append(block * term.weights.repeat(count)[:, None] / self.unit)
            elif isinstance(term, Power):
                *inner, base = self._blocks_of(term.base)
                shift = np.hstack([0 * core.slope, np.log(2) * term.temperature, 0])
                blocks += [*inner, np.vstack([base, 0 * base]), shift[None] / self.unit]
            else:  # a sum of squares
                blocks.append(np.column_stack([slopes, constants, 0 * constants]) / self.unit**0.5)
        return [*blocks, np.hstack([core.slope, core.intercept, 0])[None] / self.unit]
