"""A model as a Python module that needs only NumPy."""

import textwrap

import numpy as np

from cnfjax.interop.export.lowering import graph_of, inputs_of
from cnfjax.models import Model

_OPERATORS = {"Add": "+", "Sub": "-", "Mul": "*", "Div": "/", "Pow": "**", "MatMul": "@"}
_OPERATORS |= {
    "Equal": "==",
    "Less": "<",
    "LessOrEqual": "<=",
    "Greater": ">",
    "GreaterOrEqual": ">=",
}
_FUNCTIONS = {"Neg": "negative", "Max": "maximum", "Min": "minimum", "Reshape": "reshape"}
_FUNCTIONS |= {name: name.lower() for name in ("Abs", "Exp", "Log", "Sqrt", "Where")}
_FORMS = {name: f"{{0}} {symbol} {{1}}" for name, symbol in _OPERATORS.items()}
_FORMS |= {name: f"np.{function}({{all}})" for name, function in _FUNCTIONS.items()}
_FORMS |= {f"Reduce{name}": f"{{0}}.{name.lower()}(axis=-1)" for name in ("Max", "Mean", "Sum")}
_FORMS |= {
    "Concat": "np.hstack([{all}])",
    "Gather": "{0}[:, {1}]",
    "Runs": "{0}.reshape(len({0}), {1}, {2})",
    "Sigmoid": "(1 + np.tanh({0} / 2)) / 2",
    "TopK": "-np.sort(-{0})",
}

_MODULE = '''"""A {shape} function of x, exported by cnfjax. It computes in float64."""

import numpy as np
from numpy import inf

# For each input, the shape of one element, and the names of its entries.
INPUTS = {inputs}


def model({names}):
    """A value for each element, after any batch axes. A data frame is read by name."""
    arrays = [_read(name, given) for name, given in zip(INPUTS, [{names}])]
    batch = np.broadcast_shapes(*(array.shape[:-1] for array in arrays))
    if 0 in batch:
        return np.zeros(batch)
    return _rows(*(np.broadcast_to(a, batch + a.shape[-1:]) for a in arrays)).reshape(batch)


def _read(name, given):
    shape, columns = INPUTS[name]
    labels = [str(label) for label in getattr(given, "columns", [])]
    array = np.asarray(given, float)
    if columns and set(columns) & set(labels) and labels != columns:
        if sorted(labels) != sorted(columns):
            raise ValueError(f"{{name}} must have the columns {{columns}}, not {{labels}}.")
        array = array[:, [labels.index(column) for column in columns]]
    batch = array.shape[: array.ndim - len(shape)]
    if array.shape != batch + shape:
        raise ValueError(f"{{name}} is shaped {{array.shape}}, but must end in {{shape}}.")
    return array.reshape(*batch, int(np.prod(shape)))


def _rows({names}):
{steps}
    return {result}


{arrays}
'''


def written(model: Model) -> bytes:
    graph, inputs = graph_of(model), inputs_of(model)
    short = {
        name: repr(array.tolist())
        for name, array in graph.arrays.items()
        if array.size <= 3 and (array.dtype.kind == "i" or not array.ndim)
    }

    def line(result: str, operation: str, names: list[str]) -> str:
        if operation == "Runs":
            names = [names[0], *map(str, graph.arrays[names[1]][1:])]
        names = [short.get(name, name) for name in names]
        return f"    {result} = " + _FORMS[operation].format(*names, all=", ".join(names))

    # `ascii` writes any name as a string literal, so it can never be code.
    described = {
        name: (f.element_shape, f.columns and list(f.columns)) for name, f in inputs.items()
    }
    return _MODULE.format(
        shape="concave" if model.frame.concave else "convex",
        inputs=ascii(described),
        names=", ".join(inputs),
        steps="\n".join(line(*step) for step in graph.steps),
        result=graph.steps[-1].result,
        arrays="\n".join(
            _literal(name, a) for name, a in graph.arrays.items() if name not in short
        ),
    ).encode()


def _literal(name: str, array: np.ndarray) -> str:
    """With the fewest digits that give each number back."""
    numbers = textwrap.fill(", ".join(map(str, array.ravel())), 100, break_on_hyphens=False)
    return f"{name} = np.array([\n{numbers}\n], np.{array.dtype}).reshape({array.shape})"
