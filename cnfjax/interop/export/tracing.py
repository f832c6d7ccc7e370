"""A JAX function of single rows, as steps of a `Graph`.

What a context does to a model is no operation of `Ops`. So it is traced, and whatever does not
depend on the rows is computed here. Every other array is kept flat, and truth values as 0 and 1.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from cnfjax.interop.export.graph import Graph

_SAME_NAMES = "add", "sub", "mul", "div", "neg", "abs", "max", "min", "exp", "log", "sqrt"
_ELEMENTWISE = {name: name.title() for name in _SAME_NAMES}
_ELEMENTWISE |= {"logistic": "Sigmoid", "and": "Min", "or": "Max"}
_COMPARISONS = {
    "eq": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
}
_REDUCTIONS = {"reduce_sum": "ReduceSum", "reduce_max": "ReduceMax", "reduce_or": "ReduceMax"}
# These only move numbers, so running them on indices shows where each one goes.
_MOVES = {"broadcast_in_dim", "concatenate", "pad", "reshape", "slice", "split", "squeeze", "stack"}
_MOVES |= {"tile", "transpose", "unstack"}
# The last two are only used to ask whether a number is zero.
_UNCHANGED = {"copy", "stop_gradient", "bitcast_convert_type", "shift_left"}


def traced(
    graph: Graph, function: Callable[..., Any], rows: Sequence[str], sizes: Sequence[int]
) -> str:
    with jax.enable_x64(graph.dtype == np.float64), jax.numpy_dtype_promotion("standard"):
        closed = jax.make_jaxpr(function)(*(np.zeros((1, size), graph.dtype) for size in sizes))
        return _Translator(graph, rows[0]).run(closed, rows)[0]


class _Translator:
    """A value is a NumPy constant, or the name of an array shaped (batch, size)."""

    def __init__(self, graph: Graph, x: str) -> None:
        self.graph, self.zeros = graph, graph.call("Mul", graph.gathered(x, [0]), 0)

    def run(self, closed: Any, arguments: Sequence[Any]) -> list[Any]:
        jaxpr = closed.jaxpr
        known = dict(
            zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments], strict=True)
        )

        def read(variables: Any) -> list[Any]:
            return [v.val if isinstance(v, Literal) else known[v] for v in variables]

        for equation in jaxpr.eqns:
            inputs, params = read(equation.invars), equation.params
            if inner := params.get("call_jaxpr") or params.get("jaxpr"):
                results = self.run(inner, inputs)
            elif not any(variable.aval.size for variable in equation.outvars):
                results = [np.zeros(v.aval.shape, v.aval.dtype) for v in equation.outvars]
            elif not any(isinstance(item, str) for item in inputs):
                results = _evaluated(equation, inputs)
            elif equation.primitive.name in _MOVES:
                results = self._moved(equation, inputs)
            else:
                results = [self._computed(equation, inputs)]
            known.update(zip(equation.outvars, results, strict=True))
        return read(jaxpr.outvars)

    def _moved(self, equation: Any, inputs: list[Any]) -> list[Any]:
        shapes = [variable.aval.shape for variable in equation.invars]
        sizes = list(map(math.prod, shapes))
        indices = np.split(np.arange(sum(sizes), dtype=np.int32), np.cumsum(sizes)[:-1])
        parts = [
            item if isinstance(item, str) else self.graph.add(self.zeros, self._flat(item))
            for item, size in zip(inputs, sizes, strict=True)
            if size
        ]
        joined = parts[0] if len(parts) == 1 else self.graph.concatenate(parts)
        places = _evaluated(equation, list(map(np.reshape, indices, shapes)))
        return [
            self._taken(joined, sum(sizes), p) if p.size else np.zeros(p.shape, self.graph.dtype)
            for p in places
        ]

    def _taken(self, h: str, size: int, places: np.ndarray) -> str:
        is_same = np.array_equal(places.ravel(), np.arange(size))
        return h if is_same else self.graph.gathered(h, places.ravel())

    def _flat(self, item: Any) -> str:
        return item if isinstance(item, str) else self.graph.constant(np.ravel(item))

    def _arranged(self, item: Any, shape: tuple[int, ...], *groups: Sequence[int]) -> str:
        """With one axis for each group of its axes."""
        order = [axis for group in groups for axis in group]
        lengths = [math.prod(shape[axis] for axis in group) for group in groups]
        if not isinstance(item, str):
            return self.graph.constant(np.transpose(item, order).reshape(lengths), "weights")
        places = np.arange(math.prod(shape)).reshape(shape).transpose(order)
        return self.graph.reshaped(self._taken(item, places.size, places), *lengths)

    def _computed(self, equation: Any, inputs: list[Any]) -> str:
        call, name, params = self.graph.call, equation.primitive.name, equation.params
        shapes, result = [v.aval.shape for v in equation.invars], equation.outvars[0].aval

        def others(shape: tuple[int, ...], *used: Sequence[int]) -> list[int]:
            return [axis for axis in range(len(shape)) if not any(axis in group for group in used)]

        if name == "dot_general":
            (left, right), batches = params["dimension_numbers"]
            a = self._arranged(
                inputs[0], shapes[0], batches[0], others(shapes[0], left, batches[0]), left
            )
            b = self._arranged(
                inputs[1], shapes[1], batches[1], right, others(shapes[1], right, batches[1])
            )
            return self.graph.reshaped(call("MatMul", a, b), result.size)
        if name in _REDUCTIONS:
            axes = params["axes"]
            return call(
                _REDUCTIONS[name],
                self._arranged(inputs[0], shapes[0], others(shapes[0], axes), axes),
            )

        def spread(item: Any, shape: tuple[int, ...]) -> str:
            if (size := math.prod(shape)) == 1:
                return self._flat(item)
            if not isinstance(item, str):
                return self._flat(np.broadcast_to(item, result.shape))
            return self._taken(
                item, size, np.broadcast_to(np.arange(size).reshape(shape), result.shape)
            )

        flat = list(map(spread, inputs, shapes))
        if name in _ELEMENTWISE:
            return call(_ELEMENTWISE[name], *flat)
        if name in _COMPARISONS:
            return call("Where", call(_COMPARISONS[name], *flat), 1, 0)
        if name == "ne" or (name == "convert_element_type" and result.dtype == bool):
            return call("Where", call("Equal", *[*flat, 0][:2]), 0, 1)
        if name == "select_n":
            return call("Where", call("Equal", flat[0], 0), *flat[1:])
        if name in ("square", "integer_pow"):
            return call("Pow", flat[0], params.get("y", 2))
        if name in _UNCHANGED or name == "convert_element_type":
            return flat[0]
        raise ValueError(f"No format has JAX's {name}. Export `model.at(context)`.")


def _evaluated(equation: Any, inputs: list[Any]) -> list[np.ndarray]:
    results = equation.primitive.bind(*map(jax.device_put, inputs), **equation.params)
    return list(map(np.asarray, results if equation.primitive.multiple_results else [results]))
