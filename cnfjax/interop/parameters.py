"""A partly convex model's program as CVXPY parameters, which follow the context's."""

import functools
from typing import Any

import numpy as np

from cnfjax.arrays import Floats
from cnfjax.interop.program import split_in_entries
from cnfjax.models import Model
from cnfjax.models.ops import Ops


def following(model: Model, context: Any) -> list[tuple[Any, Any, Any]]:
    """For each stage and then the output: the input's columns, the constants and the temperatures.

    The model's stages read only its input, and nothing else in its program depends on the context.
    """
    import cvxpy as cp

    def blocks_at(numbers: Floats) -> list[Floats]:
        core, ops = split_in_entries(model.at(numbers.reshape(context.shape)))[1], _Blocks()
        ops.record(core.lower(ops, np.zeros(0)), np.zeros(1))
        return ops.blocks

    @functools.lru_cache(1)
    def table_at(numbers: bytes) -> Floats:
        return np.vstack(blocks_at(np.frombuffer(numbers)))

    def value() -> Floats | None:
        given = context.value
        return None if given is None else table_at(np.asarray(given, np.float64).tobytes())

    # One parameter, since CVXPY checks each one again in every solve.
    blocks = blocks_at(np.zeros(context.size))
    table = cp.CallbackParam(value, np.vstack(blocks).shape, name="context")
    ends = np.cumsum([len(block) for block in blocks])
    parts = (table[end - len(block) : end] for block, end in zip(blocks, ends, strict=True))
    return [(part[:, :-2], part[:, -2], part[:, -1]) for part in parts]


class _Blocks(Ops[Any]):
    """Rows of slopes, a constant and a temperature. `Program.of` would take longer than a solve."""

    def __init__(self) -> None:
        self.blocks: list[Floats] = []

    def record(self, h: Floats, temperatures: Floats, weights: Any = 1.0) -> Floats:
        copies = len(h) // len(temperatures)
        block = np.column_stack([h, temperatures.repeat(copies)])
        self.blocks.append(
            np.broadcast_to(weights, len(temperatures)).repeat(copies)[:, None] * block
        )
        return np.zeros_like(h[:1])

    def affine(self, matrix: Any, constants: Any, h: Floats) -> Floats:
        return np.column_stack([matrix, constants])

    def add(self, a: Floats, b: Floats) -> Floats:
        return a + b

    def sum_squares(self, h: Floats) -> Floats:
        return self.record(h, np.zeros(1))

    def concatenate(self, *_: Any) -> Any:
        raise NotImplementedError("A partly convex model is a sum of smooth terms.")

    logsumexp = smooth_norm = record  # type: ignore[assignment]
    group_max = max_affine = lower_hull = concatenate  # type: ignore[assignment]
