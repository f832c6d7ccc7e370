"""The file format: a tree as JSON that refers to named arrays. `docs/files.md` describes it."""

import dataclasses
from typing import Any

import jax
import numpy as np

from cnfjax import spaces
from cnfjax.models import CNF, Functional, Layer, MaxAffine, Params
from cnfjax.models.architectures.base import Direct, Unconstrained
from cnfjax.models.architectures.contextual import Contextual
from cnfjax.models.architectures.shaped import Shaped
from cnfjax.models.architectures.smooth import Smooth
from cnfjax.models.combination import Combination
from cnfjax.models.cores.composed import Composed
from cnfjax.models.cores.hull import Hull
from cnfjax.models.cores.integral import Integral
from cnfjax.models.cores.logsumexp import LogSumExp
from cnfjax.models.cores.maximum import Maximum
from cnfjax.models.cores.power import Power
from cnfjax.models.cores.quadratic import Quadratic
from cnfjax.models.cores.relu_mlp import ExtremumMLP, ReluMLP
from cnfjax.models.cores.smooth_norm import SmoothNorm
from cnfjax.models.cores.spectral import Spectral
from cnfjax.models.cores.sum import Sum
from cnfjax.models.domain import Domain
from cnfjax.models.expansion import Expansion
from cnfjax.models.ops import Edge
from cnfjax.models.params import Units
from cnfjax.models.partly_convex import PartlyConvex
from cnfjax.models.ranges import Shared
from cnfjax.models.retraction import Box, Limits
from cnfjax.models.shape import Shape
from cnfjax.models.stencil import Stencil
from cnfjax.models.template_params import Template, TemplateParams
from cnfjax.spaces import kernels

VERSION = 3

# These names, and those of the kinds' fields, are in users' files. A field that is added to a kind
# needs a default, which older files get. Any other change takes a migration.
KINDS: dict[str, type] = {
    "Functional": Functional,
    "MaxAffine": MaxAffine,
    "ReluMLP": ReluMLP,
    "ExtremumMLP": ExtremumMLP,
    "CNF": CNF,
    "Layer": Layer,
    "Sum": Sum,
    "Maximum": Maximum,
    "Pools": LogSumExp,
    "Norms": SmoothNorm,
    "Quadratic": Quadratic,
    "Power": Power,
    "Hull": Hull,
    "Edge": Edge,
    "Composed": Composed,
    "Integral": Integral,
    "Stencil": Stencil,
    "Shared": Shared,
    "Domain": Domain,
    "Spectral": Spectral,
    "PartlyConvex": PartlyConvex,
    "Combination": Combination,
    "TemplateParams": TemplateParams,
    "Template": Template,
    "Limits": Limits,
    "Box": Box,
    "Params": Params,
    "Units": Units,
    "Shape": Shape,
    "Direct": Direct,
    "Smooth": Smooth,
    "Shaped": Shaped,
    "Contextual": Contextual,
    "Expansion": Expansion,
    "Gaussian": kernels.Gaussian,
    "Matern": kernels.Matern,
    "Polynomial": kernels.Polynomial,
    "Euclidean": spaces.Euclidean,
    "Weighted": spaces.Weighted,
    "L2": spaces.L2,
    "Sobolev": spaces.Sobolev,
    "Gram": spaces.Gram,
    "RKHS": spaces.RKHS,
}


def encode(node: Any, path: str, arrays: dict[str, np.ndarray]) -> Any:
    """The JSON for a node. Its arrays go into `arrays`, under their paths."""
    if isinstance(node, np.ndarray | np.generic | jax.Array):
        arrays[path] = np.asarray(node)
        if arrays[path].dtype.kind not in "fiu":
            raise ValueError(f"{path} is {node.dtype}, which .npz lacks. Cast it to float32.")
        return {"array": path}
    if isinstance(node, bytes):
        return {"bytes": encode(np.frombuffer(node), path, arrays)}
    if node is None or isinstance(node, bool | int | float | str):
        return node
    if type(node) in (tuple, list):
        return [encode(item, f"{path}.{index}", arrays) for index, item in enumerate(node)]
    if type(node) is dict:
        return {"dict": {key: encode(v, f"{path}.{key}", arrays) for key, v in node.items()}}
    node = spaces.Euclidean() if node is spaces.Euclidean else node
    node = node.layout if isinstance(node, Unconstrained) else node
    name = next((name for name, kind in KINDS.items() if type(node) is kind), None)
    if name is None:
        raise ValueError(
            f"{path} is your own {type(node).__name__}. A file holds no code, so it could not be "
            "made again. Use a built-in kernel or basis, or spaces.Gram(space.matrix) for an RKHS."
        )
    fields = _fields(node)
    return {"kind": name} | {key: encode(v, f"{path}.{key}", arrays) for key, v in fields.items()}


def decode(node: Any, arrays: dict[str, np.ndarray]) -> Any:
    """With NumPy leaves, in the file's own precision."""
    if isinstance(node, list):
        return tuple(decode(item, arrays) for item in node)
    if not isinstance(node, dict):
        return node
    if "array" in node:
        return arrays[node["array"]]
    if "bytes" in node:
        return decode(node["bytes"], arrays).astype(np.float64).tobytes()
    if "dict" in node:
        return {key: decode(value, arrays) for key, value in node["dict"].items()}
    kind = KINDS[node["kind"]]
    fields = {name: decode(value, arrays) for name, value in node.items() if name != "kind"}
    roots = [fields.pop(name) for name in ("factor", "inverse") if issubclass(kind, spaces.Gram)]
    made = kind(**fields)
    if roots:
        made.set_factor(*roots)
    return made


def _fields(node: Any) -> dict[str, Any]:
    if isinstance(node, spaces.Gram):
        # Eigenvectors differ between machines, and a core is only right in its own coordinates.
        return node.arguments() | {"factor": node.factor, "inverse": node.inverse_factor}
    if isinstance(node, spaces.Space):
        return node.arguments()
    if isinstance(node, Units):
        return node._asdict()
    return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
