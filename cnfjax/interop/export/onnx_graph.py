"""A model as an ONNX graph."""

import json

import numpy as np

from cnfjax.interop.export.lowering import graph_of, inputs_of
from cnfjax.models import Model

# Old enough for most runtimes.
_OPSET, _IR_VERSION = 18, 8


def written(model: Model) -> bytes:
    from onnx import helper, numpy_helper

    graph, inputs, nodes = graph_of(model), inputs_of(model), []
    for result, operation, names in graph.steps:
        outputs, attributes = ["value" if result == graph.steps[-1].result else result], {}
        if operation.startswith("Reduce"):
            names, attributes = [*names, graph.constant([-1], "axis", np.int64)], {"keepdims": 0}
        elif operation in ("Concat", "Gather"):
            attributes = {"axis": 1}
        elif operation == "TopK":
            outputs.append(f"{result}_order")
        kind = "Reshape" if operation == "Runs" else operation
        nodes.append(helper.make_node(kind, names, outputs, **attributes))
    dtype = helper.np_dtype_to_tensor_dtype(graph.dtype)
    whole = helper.make_graph(
        nodes,
        "cnfjax",
        [
            helper.make_tensor_value_info(n, dtype, ["batch", *f.element_shape])
            for n, f in inputs.items()
        ],
        [helper.make_tensor_value_info("value", dtype, ["batch"])],
        [numpy_helper.from_array(array, name) for name, array in graph.arrays.items()],
    )
    opsets = [helper.make_opsetid("", _OPSET)]
    made = helper.make_model(
        whole, producer_name="cnfjax", opset_imports=opsets, ir_version=_IR_VERSION
    )
    helper.set_model_props(
        made, {f"columns of {n}": json.dumps(f.columns) for n, f in inputs.items() if f.columns}
    )
    return made.SerializeToString()
