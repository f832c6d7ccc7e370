"""From a model to a `Graph` of `x`, and of `context` if it takes one."""

from typing import Any

import jax
import numpy as np

from cnfjax.interop.export.graph import Graph
from cnfjax.interop.export.tracing import traced
from cnfjax.interop.program import split_in_entries
from cnfjax.models import Model
from cnfjax.models.base import in_one_precision
from cnfjax.models.frame import Frame
from cnfjax.models.on_host import precision_of


def inputs_of(model: Model) -> dict[str, Frame]:
    context = model.context_frame
    return {"x": model.frame} | ({} if context is None else {"context": context})


def graph_of(model: Model) -> Graph:
    """Its last step gives a value for each row."""
    graph = Graph(precision_of(model))

    def centred(name: str, frame: Frame) -> str:
        rows = graph.reshaped(name, frame.size)
        if frame.origin is None or not np.any(frame.origin):
            return rows
        return graph.call("Sub", rows, graph.constant(np.ravel(frame.origin), "origin"))

    matrix: Any = None
    if model.context_frame is None:
        frame, core = split_in_entries(model)
        matrix = None if frame.basis is None else frame.space.to_partials(frame.basis)
        value = core.lower(graph, graph.affine(matrix, None, centred("x", frame)))
    else:
        frame, context = jax.device_get(model).frame, model.context_frame
        matrix = None if frame.keeps_entries else np.asarray(frame.to_core(np.eye(frame.size))).T
        rows = graph.affine(matrix, None, centred("x", frame)), centred("context", context)
        sizes = frame.size if matrix is None else len(matrix), context.size
        value = traced(graph, lambda *a: in_one_precision(model).core_values(*a), rows, sizes)
    offset = graph.constant(0 if frame.offset is None else frame.offset, "offset")
    graph.reshaped(graph.call("Sub" if frame.concave else "Add", offset, value))
    return graph
