"""The file format: a tree as JSON that refers to named arrays. `docs/shipping.md` describes it."""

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
from cnfjax.models.cores.hull import Hull
from cnfjax.models.cores.logsumexp import LogSumExp
from cnfjax.models.cores.maximum import Maximum
from cnfjax.models.cores.quadratic import Quadratic
from cnfjax.models.cores.relu_mlp import ExtremumMLP, ReluMLP
from cnfjax.models.cores.smooth_norm import SmoothNorm
from cnfjax.models.cores.spectral import Spectral
from cnfjax.models.cores.sum import Sum
from cnfjax.models.expansion import Expansion
from cnfjax.models.params import Units
from cnfjax.models.partly_convex import PartlyConvex
from cnfjax.models.retraction import Box, Limits
from cnfjax.spaces import kernels

VERSION = 2

# These names, and those of the fields, are in users' files. A field that is added to a kind needs
# a default, which older files get. Any other change takes a new version and a migration.
_VERSION_1: dict[str, tuple[type, str]] = {
    "Functional": (Functional, "core space origin offset concave basis"),
    "MaxAffine": (MaxAffine, "slopes intercepts"),
    "ReluMLP": (ReluMLP, "slopes intercepts maximum minimum"),
    "ExtremumMLP": (ExtremumMLP, "inputs minimum"),
    "CNF": (CNF, "slopes intercepts layers basis"),
    "Layer": (Layer, "weights biases gates skips groups"),
    "Sum": (Sum, "slope intercept terms"),
    "Pools": (LogSumExp, "slopes intercepts temperatures weights"),
    "Norms": (SmoothNorm, "slopes intercepts temperatures weights"),
    "Params": (Params, "unconstrained units"),
    "Units": (Units, "element_shape origin scales offset gain concave space"),
    "Expansion": (Expansion, "centers coefficients basis_coefficients kernel basis"),
    "Gaussian": (kernels.Gaussian, "length_scale"),
    "Matern": (kernels.Matern, "length_scale nu"),
    "Polynomial": (kernels.Polynomial, "degree offset"),
    "Euclidean": (spaces.Euclidean, "shape"),
    "Weighted": (spaces.Weighted, "weights"),
    "L2": (spaces.L2, "grid"),
    "Sobolev": (spaces.Sobolev, "grid"),
    "Gram": (spaces.Gram, "matrix factor inverse"),
    "RKHS": (spaces.RKHS, "kernel centers factor inverse"),
}
KINDS: dict[str, type] = {name: kind for name, (kind, _) in _VERSION_1.items()} | {
    "Quadratic": Quadratic,
    "Maximum": Maximum,
    "Direct": Direct,
    "Smooth": Smooth,
    "Shaped": Shaped,
    "Contextual": Contextual,
    "PartlyConvex": PartlyConvex,
    "Limits": Limits,
    "Box": Box,
    "Hull": Hull,
    "Spectral": Spectral,
}


def version_of(node: Any) -> int:
    """The oldest version that holds this JSON, so that older releases open all that they can."""
    if isinstance(node, list):
        return max(map(version_of, node), default=1)
    if not isinstance(node, dict) or "array" in node:
        return 1
    fields = _fields_in_version_1(node.get("kind"))
    if not fields or not set(node) <= {"kind", *fields}:
        return 2
    if any(term["kind"] not in ("Pools", "Norms") for term in node.get("terms", ())):
        return 2
    return version_of(list(node.values()))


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
    fields = _fields(node, _fields_in_version_1(name))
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
    with jax.enable_x64(True):
        made = kind(**fields)
    if roots:
        made.set_factor(*roots)
    return made if isinstance(made, Units) else jax.device_get(made)


def _fields(node: Any, required: list[str]) -> dict[str, Any]:
    """The required ones, and all others that differ from their defaults."""
    if isinstance(node, spaces.Gram):
        # Eigenvectors differ between machines, and a core is only right in its own coordinates.
        return node.arguments() | {"factor": node.factor, "inverse": node.inverse_factor}
    if isinstance(node, spaces.Space):
        return node.arguments()
    if isinstance(node, Units):
        defaults = dict.fromkeys(node._fields, dataclasses.MISSING) | node._field_defaults
    else:
        defaults = {field.name: field.default for field in dataclasses.fields(node)}
    return {
        name: getattr(node, name)
        for name, default in defaults.items()
        if name in required or not _is_default(getattr(node, name), default)
    }


def _is_default(value: Any, default: Any) -> bool:
    return type(value) is type(default) and value == default


def _fields_in_version_1(name: Any) -> list[str]:
    return _VERSION_1[name][1].split() if name in _VERSION_1 else []
