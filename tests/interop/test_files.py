"""Files come back bit for bit, old ones keep opening, and bad ones say what is wrong."""

import io
import json
import pickle
import re
import zipfile
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest

from cnfjax import Functional, MaxAffine, from_cuts, load, save, spaces, to_params
from cnfjax.interop import schema
from tests.zoo import EVERYTHING, GRID, probes, specimen, values_of

pytestmark = pytest.mark.quick_compile

RELEASED = [
    p for p in sorted(Path(__file__).parents[1].glob("files/*/*.npz")) if p.stem != "values"
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.npz"


def rewrite(path, header=(), **changes):
    with np.load(path) as file:
        arrays = dict(file)
    arrays["header"] = json.dumps(json.loads(arrays["header"].item()) | dict(header)).encode()
    for name, change in changes.items():
        arrays[name] = change(arrays[name])
    np.savez(path, **arrays)


@pytest.mark.parametrize("file", RELEASED, ids=lambda p: f"{p.parent.name}-{p.stem}")
def test_files_of_every_released_version_open(file):
    with np.load(file.with_stem("values")) as values:
        np.testing.assert_allclose(values_of(load(file)), values[file.stem], rtol=2e-5, atol=2e-5)


def test_released_names_come_back():
    folder = Path(__file__).parents[1] / "files/version2"
    named, raw = load(folder / "named.npz"), load(folder / "named_raw.npz")
    assert named.columns == raw.units.columns == ("c", "a", "b")


def test_each_kind_has_a_released_file():
    headers = (np.load(file)["header"].item().decode() for file in RELEASED)
    assert set(re.findall(r'"kind": "(\w+)"', "".join(headers))) == set(schema.KINDS)
    assert {name.replace(" ", "_") for name in EVERYTHING} <= {file.stem for file in RELEASED}


@pytest.mark.parametrize("file", RELEASED, ids=lambda p: f"{p.parent.name}-{p.stem}")
def test_a_released_file_is_saved_again_whole(file, path):
    old = load(file)
    save(path, old)
    assert eqx.tree_equal(jax.tree.leaves(load(path)), jax.tree.leaves(old))
    assert jax.tree.structure(load(path)) == jax.tree.structure(old)
    assert json.loads(np.load(path)["header"].item())["version"] == schema.VERSION


@pytest.mark.parametrize("name", ["raw smooth", "raw uneven", "trainable planes", "planes"])
def test_stacked_models(name, path):
    one = specimen(name)
    stacked = jax.tree.map(
        lambda leaf: np.stack([leaf, 2 * leaf] * 3).reshape(3, 2, *leaf.shape), one
    )
    save(path, stacked)
    evaluate = jax.jit(jax.vmap(jax.vmap(lambda model: model(np.float32(probes(one))))))
    np.testing.assert_array_equal(evaluate(load(path)), evaluate(stacked))
    np.testing.assert_allclose(evaluate(load(path))[2, 0], values_of(one), atol=1e-4)


def test_a_model_keeps_float64(path):
    save(path, MaxAffine([0.1], [1e-50]))
    assert load(path)([0.0, 3.0]).tolist() == [1e-50, 0.1 * 3]


def test_raw_parameters_in_float64_open_whole_without_x64(path):
    with jax.enable_x64(True):
        save(path, to_params(MaxAffine([0.1], [1e-50])))
        assert isinstance(load(path).unconstrained.slopes, jax.Array)
    assert load(path)([0.0, 3.0]) == pytest.approx([1e-50, 0.1 * 3], rel=1e-15, abs=0)


def test_a_small_file_cannot_ask_for_much_memory(path):
    save(path, specimen("planes"))
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    claim = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        claim, {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10**6)}
    )
    for name in "header.npy", "model.slopes.npy":
        for content, method, message in [
            (entries[name] + bytes(10**6), zipfile.ZIP_BZIP2, "compressed|more bytes"),
            (claim.getvalue(), zipfile.ZIP_STORED, "too few bytes"),
        ]:
            with zipfile.ZipFile(path, "w") as archive:
                archive.writestr(name, content, method)
                for other in entries.keys() - {name}:
                    archive.writestr(other, entries[other])
            with pytest.raises(ValueError, match=message):
                load(path)


@pytest.mark.parametrize("depth", [600, 10**5])
def test_a_deeply_nested_header(depth, path):
    nested = "[" * depth + "]" * depth
    np.savez(path, header=f'{{"format": "cnfjax", "version": 1, "model": {nested}}}'.encode())
    with pytest.raises(ValueError, match="damaged"):
        load(path)


def test_a_failed_write_leaves_the_old_file(path, monkeypatch):
    save(path, specimen("planes"))
    before, negative = path.read_bytes(), specimen("network of rank two")
    negative = eqx.tree_at(lambda net: net.layers[1].weights, negative, replace_fn=lambda w: -w)
    own_kernel = spaces.RKHS(lambda s, t: 1 + s * t, GRID)
    for model, message in [
        (
            Functional(specimen("raw uneven"), space=own_kernel),
            "kernel is your own function.*no code",
        ),
        (negative, r"not admissible.*layers\.1\.weights"),
        ((specimen("planes"), None), "pair"),
    ]:
        with pytest.raises(ValueError, match=message):
            save(path, model)

    def full_disk(file, **arrays):
        file.write(b"PK")
        raise OSError("No space left on device")

    monkeypatch.setattr(np, "savez", full_disk)
    with pytest.raises(OSError, match="No space"):
        save(path, specimen("relu"))
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_truncated_and_damaged_files(path):
    save(path, specimen("concave fields"))
    whole = path.read_bytes()
    inside = whole.index(np.asarray(specimen("concave fields").core.slopes).tobytes())
    flipped = whole[:inside] + bytes([whole[inside] ^ 1]) + whole[inside + 1 :]
    for content in *(whole[:size] for size in (0, 2, 100, len(whole) // 2, -1)), flipped:
        path.write_bytes(content)
        with pytest.raises(ValueError, match="truncated or damaged"):
            load(path)


@pytest.mark.parametrize(
    "write",
    [
        lambda path: path.write_text("x,y\n1,2\n"),
        lambda path: path.write_bytes(pickle.dumps({"a": 1})),
        lambda path: np.savez(path, weights=np.ones(3)),
        lambda path: np.savez(path, header=np.array({"format": "cnfjax"})),
        lambda path: np.savez(path, header='{"format": "other", "version": 1}'),
    ],
)
def test_foreign_files(write, path):
    write(path)
    with pytest.raises(ValueError, match="not a cnfjax model file"):
        load(path)


@pytest.mark.parametrize(
    ("name", "header", "changes", "message"),
    [
        ("planes", {"version": 4}, {}, "version 4, from a newer cnfjax"),
        ("planes", {"model": {"kind": "os.system"}}, {}, "damaged"),
        ("planes", {}, {"model.slopes": lambda a: a[:2]}, "do not fit together"),
        ("planes", {}, {"model.intercepts": np.negative}, "intercepts has inf"),
        (
            "raw uneven",
            {},
            {"model.unconstrained.slopes": lambda a: a * np.nan},
            "slopes has a NaN",
        ),
        ("network of rank two", {}, {"model.layers.0.weights": np.negative}, "weights has -"),
        ("network of rank two", {}, {"model.layers.1.gates": lambda a: a + 1}, r"gates .*\[0, 1\]"),
        ("smooth in RKHS", {}, {"model.core.terms.1.weights": np.negative}, "not admissible"),
        ("smooth in RKHS", {}, {"model.space.factor": np.square}, "not a root"),
    ],
)
def test_newer_and_inadmissible_files(name, header, changes, message, path):
    save(path, specimen(name))
    rewrite(path, header, **changes)
    with pytest.raises(ValueError, match=message):
        load(path)


def test_saving_keeps_the_mode_and_errors_name_the_path(path):
    path.touch(0o600)
    save(path, specimen("planes"))
    assert path.stat().st_mode & 0o777 == 0o600
    for target, error in (
        (path.with_name("no") / "m.npz", FileNotFoundError),
        (path.parent, OSError),
    ):
        with pytest.raises(error) as caught:
            save(target, specimen("planes"))
        assert caught.value.filename == str(target)
        assert ".saving" not in str(caught.value)


def test_a_model_that_float32_cannot_resolve_is_kept_without_a_warning(path):
    model = from_cuts([1e9, 1e9 + 1], [0.0, 0.0], [-1.0, 1.0])
    save(path, model)
    assert load(path)(1e9 + 0.5) == -0.5
