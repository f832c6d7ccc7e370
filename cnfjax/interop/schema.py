"""The file format: a tree as JSON that refers to named arrays. `docs/files.md` describes it."""

from typing import Any

import jax
import numpy as np

from cnfjax import spaces
from cnfjax.models import CNF, Functional, Layer, MaxAffine, Params
from cnfjax.models.cores.relu_mlp import ExtremumMLP, ReluMLP
from cnfjax.models.cores.sum import LogSumExp, SmoothNorm, Sum
from cnfjax.models.expansion import Expansion
from cnfjax.models.params import Units
from cnfjax.spaces import kernels

VERSION = 2

# These names are in users' files. Changing one takes a new version and a migration.
_KINDS: dict[str, tuple[type, str]] = {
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
    "Gram": (spaces.Gram, "matrix"),
    "RKHS": (spaces.RKHS, "kernel centers"),
}
# Version 2 adds the field `columns` to these. It is written only where there are names.
_NAMED = Functional, Units, Expansion
_NAMES = {kind: name for name, (kind, _) in _KINDS.items()}


def version_of(node: Any) -> int:
    """The oldest version that holds this JSON, so that older releases open all that they can."""
    if not isinstance(node, dict):
        return 1
    return 2 if "columns" in node else max(map(version_of, node.values()))


def encode(node: Any, path: str, arrays: dict[str, np.ndarray]) -> Any:
    """The JSON for a node. Its arrays go into `arrays`, under their paths."""
    if isinstance(node, np.ndarray | np.generic | jax.Array):
        arrays[path] = np.asarray(node)
        if arrays[path].dtype.kind not in "fiu":
            raise ValueError(f"{path} is {node.dtype}, which .npz lacks. Cast it to float32.")
        return {"array": path}
    if node is None or isinstance(node, bool | int | float | str):
        return node
    if node is spaces.Euclidean:
        node = spaces.Euclidean()
    if type(node) in (tuple, list):
        return [encode(item, f"{path}.{index}", arrays) for index, item in enumerate(node)]
    if type(node) not in _NAMES:
        raise ValueError(
            f"{path} is your own {type(node).__name__}. A file holds no code, so it could not be "
            "made again. Use a built-in kernel or basis, or spaces.Gram(space.matrix) for an RKHS."
        )
    name = _NAMES[type(node)]
    if isinstance(node, spaces.Space):
        # Eigenvectors differ between machines, and a core is only right in its own coordinates.
        roots = (
            {"factor": node.factor, "inverse": node.inverse_factor}
            if isinstance(node, spaces.Gram)
            else {}
        )
        fields = node.arguments() | roots
    else:
        fields = {field: getattr(node, field) for field in _KINDS[name][1].split()}
    if isinstance(node, _NAMED) and node.columns is not None:
        fields["columns"] = node.columns
    return {"kind": name} | {key: encode(v, f"{path}.{key}", arrays) for key, v in fields.items()}


def decode(node: Any, arrays: dict[str, np.ndarray]) -> Any:
    """With NumPy leaves, in the file's own precision."""
    if isinstance(node, list):
        return tuple(decode(item, arrays) for item in node)
    if not isinstance(node, dict):
        return node
    if "array" in node:
        return arrays[node["array"]]
    kind, names = _KINDS[node["kind"]]
    fields = names.split() + ["columns"] * (kind in _NAMED and "columns" in node)
    with jax.enable_x64(True):
        made = kind(**{name: decode(node[name], arrays) for name in fields})
    if isinstance(made, spaces.Gram):
        made.set_factor(decode(node["factor"], arrays), decode(node["inverse"], arrays))
    return made if isinstance(made, Units) else jax.device_get(made)
