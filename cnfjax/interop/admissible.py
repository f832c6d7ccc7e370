"""Whether a tree that came from outside keeps the promises of its type."""

from typing import Any

import jax
import numpy as np

from cnfjax.models import CNF, Functional, Layer, MaxAffine, Model, Params, apply, partitions
from cnfjax.models.cores.sum import Sum
from cnfjax.models.expansion import Expansion


def check_admissible(tree: Any) -> None:
    """Raises a `ValueError` that names the first array that is not."""
    _check_values(tree, "")
    try:
        if isinstance(tree, Model):
            jax.eval_shape(apply, tree, np.zeros(tree.element_shape, np.float32))
            _check_columns(tree._columns, tree.element_shape)
        elif isinstance(tree, Expansion):
            jax.eval_shape(lambda f: f(f.centers[0]), tree)
            _check_columns(tree.columns, tree.centers.shape[1:])
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        raise ValueError(f"its arrays do not fit together ({error})") from None


def _check_columns(columns: Any, element: tuple[int, ...]) -> None:
    if columns is not None and list(map(type, columns)) != [str] * np.prod(element, dtype=int):
        raise ValueError(f"columns must have a name for each entry of an input shaped {element}")


def _check_values(tree: Any, path: str) -> None:
    if isinstance(tree, Functional):
        _require_finite(path, {"origin": tree.origin, "offset": tree.offset, "basis": tree.basis})
        if tree.basis is not None and np.linalg.norm(np.asarray(tree.basis, float), 2) > 1 + 1e-6:
            raise ValueError(f"{path}basis is not orthonormal, so no Lipschitz bound would hold")
        _check_values(tree.core, path + "core.")
    elif isinstance(tree, MaxAffine):
        _require_range(path + "intercepts", tree.intercepts, -np.inf, np.finfo(float).max)
        _require_finite(path, {"slopes": tree.slopes})
    else:
        _require_finite(path, tree)
    if isinstance(tree, CNF):
        for index, layer in enumerate(tree.layers):
            _check_layer(layer, f"{path}layers.{index}.")
    elif isinstance(tree, Sum):
        for index, terms in enumerate(tree.terms):
            _require_range(f"{path}terms.{index}.weights", terms.weights, 0, np.inf)
            _require_range(f"{path}terms.{index}.temperatures", terms.temperatures, 0, np.inf)
    elif isinstance(tree, Params) and tree.units is not None:
        _require_range(path + "units.gain", tree.units.gain, 0, np.inf)


def _check_layer(layer: Layer, path: str) -> None:
    _require_range(path + "weights", layer.weights, 0, np.inf)
    _require_range(path + "gates", layer.gates, 0, 1)
    partitions.read_groups([layer.groups], 1)


def _require_finite(prefix: str, tree: Any) -> None:
    for path, leaf in jax.tree.leaves_with_path(tree):
        if not np.isfinite(leaf).all():
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            raise ValueError(f"{prefix}{name} has a NaN or an infinity")


def _require_range(name: str, array: Any, low: float, high: float) -> None:
    values = np.asarray(() if array is None else array, np.float64)
    if len(outside := values[~((low <= values) & (values <= high))]):
        raise ValueError(f"{name} has {outside[0]:g}, outside [{low:g}, {high:g}]")
