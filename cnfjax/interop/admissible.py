"""Whether a tree that came from outside keeps the promises of its type."""

import contextlib
import dataclasses
from typing import Any

import equinox as eqx
import jax
import numpy as np

from cnfjax.models import Model
from cnfjax.models.expansion import Expansion
from cnfjax.models.ranges import Constraint
from cnfjax.notices import silenced

_MISFITS = AssertionError, AttributeError, IndexError, KeyError, TypeError, ValueError


def check_admissible(tree: Any, stacked: int = 0) -> None:
    """Raises a `ValueError` that names the first array that is not.

    The first `stacked` axes of every leaf run over separate models, as for `vmap`.
    """
    check_values(tree)
    try:
        _check_shapes(_first(tree, stacked))
    except _MISFITS as error:
        raise ValueError(f"its arrays do not fit together ({error})") from None


def stacked_axes(tree: Any) -> int:
    """The fewest leading axes without which the arrays fit together; 0 if none do."""
    for count in range(1 + min(map(np.ndim, jax.tree.leaves(tree)), default=0)):
        with contextlib.suppress(*_MISFITS):
            _check_shapes(_first(tree, count))
            return count
    return 0


def _first(tree: Any, stacked: int) -> Any:
    if len({np.shape(leaf)[:stacked] for leaf in jax.tree.leaves(tree)}) > 1:
        raise ValueError("they are stacked along axes of different lengths")
    return jax.tree.map(lambda leaf: np.asarray(leaf)[(0,) * stacked], tree) if stacked else tree


def _check_shapes(tree: Any) -> None:
    if isinstance(tree, Model):
        element = tree.element_shape
        columns = tree.frame.columns
        context = None
        frame = tree.context_frame
        if frame is not None:
            _check_names(frame.element_shape, frame.columns)
            context = np.zeros(frame.element_shape, np.float32)
        with silenced():  # no value is rounded here
            jax.eval_shape(type(tree).__call__, tree, np.zeros(element, np.float32), context)
    elif isinstance(tree, Expansion):
        element = tree.centers.shape[1:]
        columns = tree.columns
        jax.eval_shape(lambda f: f(f.centers[0]), tree)
    else:
        return
    _check_names(element, columns)


def _check_names(element: tuple[int, ...], columns: Any) -> None:
    if columns is not None and list(map(type, columns)) != [str] * np.prod(element, dtype=int):
        raise ValueError(f"columns must have a name for each entry of an input shaped {element}")


def check_values(tree: Any, path: str = "", constraint: Constraint | None = None) -> None:
    """A module's fields declare their ranges, and its `check` raises for anything else."""
    if isinstance(tree, eqx.Module):
        for field in dataclasses.fields(tree):
            if not field.metadata.get("static"):
                rule = field.metadata.get("constraint")
                check_values(getattr(tree, field.name), f"{path}{field.name}.", rule)
        if hasattr(tree, "check"):
            tree.check()
    elif type(tree) is tuple:
        for index, item in enumerate(tree):
            check_values(item, f"{path}{index}.")
    else:
        for keys, leaf in jax.tree.leaves_with_path(tree):
            name = (path + jax.tree_util.keystr(keys, simple=True, separator=".")).rstrip(".")
            _check_array(name, np.asarray(leaf, np.float64), constraint)


def _check_array(name: str, values: np.ndarray, constraint: Constraint | None) -> None:
    if constraint is None:
        if not np.isfinite(values).all():
            raise ValueError(f"{name} has a NaN or an infinity")
        return
    low = constraint.low
    high = constraint.high
    is_allowed = (values < np.inf) | constraint.is_extended
    outside = values[~((low <= values) & (values <= high) & is_allowed)]
    if len(outside):
        raise ValueError(f"{name} has {outside[0]:g}, outside [{low:g}, {high:g}]")
