"""Saving and loading, with no pickle."""

import contextlib
import json
import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import jax
import numpy as np

from cnfjax.interop import schema
from cnfjax.interop.admissible import check_admissible, stacked_axes
from cnfjax.models import Model
from cnfjax.models.expansion import Expansion
from cnfjax.notices import warn
from cnfjax.spaces import Space

Saved = Model | Space | Expansion

_FORMAT = "cnfjax"
_ZIP_START = b"PK\x03\x04"


def save(path: str | os.PathLike[str], model: Saved) -> None:
    """Write a model, raw parameters, a space or an expansion to one `.npz` file, at exactly `path`.

    The file is replaced in one step, so a failed write leaves the old one whole. It keeps its mode.
    Models that are stacked for `vmap` are saved as they are.

    Raises:
        ValueError: For what could not be loaded again: a kernel or basis that is your own callable,
            or weights that are not finite or not admissible.

    Examples:
        >>> import os, tempfile
        >>> from cnfjax import MaxAffine, save
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     save(f"{folder}/model.npz", MaxAffine([-1.0, 2.0], [0.0, 0.0]))
        ...     os.listdir(folder)
        ['model.npz']
    """
    if not isinstance(model, Saved):
        raise ValueError(
            f"model must be a cnfjax model or space, not a {type(model).__name__}. The order is "
            "save(path, model), and drivers return a pair: model, report."
        )
    arrays: dict[str, Any] = {}
    tree = schema.encode(model, "model", arrays)
    header = {"format": _FORMAT, "version": schema.version_of(tree), "model": tree}
    if stacked := stacked_axes(model):
        header |= {"version": schema.VERSION, "stacked": stacked}
    try:
        check_admissible(model, stacked)
    except ValueError as error:
        raise ValueError(f"model is not admissible, so it was not saved: {error}.") from None
    with replacing(path) as file:
        np.savez(file, header=np.array(json.dumps(header).encode()), **arrays)


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file that takes the place and the mode of `path` once it is whole."""
    target = Path(path).resolve()
    try:
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".saving-") as folder:
            with open(draft := Path(folder, "model"), "wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
    except OSError as error:
        if error.filename is None:
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def load(path: str | os.PathLike[str]) -> Any:
    """What `save` wrote, bit for bit. With x64 off, float64 arrays are rounded, with a warning.

    Raises:
        ValueError: Says whether the file is truncated or damaged, not from cnfjax, from a newer
            release, or holds weights that are not admissible.

    Examples:
        >>> import tempfile
        >>> from cnfjax import MaxAffine, load, save
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     save(f"{folder}/model.npz", MaxAffine([-1.0, 2.0], [0.0, 0.0]))
        ...     float(load(f"{folder}/model.npz")(3.0))
        6.0
    """
    header, arrays = _read(path)
    try:
        model = schema.decode(header["model"], arrays)
        if not isinstance(model, Saved):
            raise TypeError("it holds no model")
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"{path} is damaged: its header and arrays do not agree ({error!r})."
        ) from None
    try:
        check_admissible(model, header.get("stacked", 0))
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"{path} holds a model that is not admissible: {error}.") from None

    leaves = [leaf for leaf in jax.tree.leaves(model) if isinstance(leaf, np.ndarray)]
    doubles = [leaf[np.isfinite(leaf)] for leaf in leaves if leaf.dtype == np.float64]
    if doubles and jax.dtypes.canonicalize_dtype(np.float64) != np.float64:
        remedy = "Call jax.config.update('jax_enable_x64', True) first to keep it whole."
        if any((np.abs(leaf) > np.finfo(np.float32).max).any() for leaf in doubles):
            raise ValueError(f"{path} holds float64 numbers beyond the range of float32. {remedy}")
        warn(f"{path} holds a float64 model, now rounded to float32. {remedy}")
    return jax.tree.map(lambda a: jax.device_put(a) if isinstance(a, np.ndarray) else a, model)


def _read(path: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    foreign = ValueError(f"{path} is not a cnfjax model file.")
    with open(path, "rb") as file:
        if not _ZIP_START.startswith(file.read(len(_ZIP_START))):
            raise foreign
        file.seek(0)
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                header = _header(archive)
                is_readable = header is not None and header["version"] <= schema.VERSION
                arrays = dict(archive) if is_readable else {}
        except (
            EOFError,
            OSError,
            RuntimeError,
            ValueError,
            zipfile.BadZipFile,
            zlib.error,
        ) as error:
            raise ValueError(f"{path} is truncated or damaged: {error}.") from None
    if header is None:
        raise foreign
    if not is_readable:
        raise ValueError(
            f"{path} has format version {header['version']}, from a newer cnfjax. This one reads "
            f"up to version {schema.VERSION}; upgrade it."
        )
    return header, arrays


def _header(archive: Any) -> dict[str, Any] | None:
    """None unless it is ours."""
    try:
        header = json.loads(archive["header"].item())
        return header if header["format"] == _FORMAT and header["version"] >= 1 else None
    except (AttributeError, KeyError, TypeError, ValueError):
        return None
