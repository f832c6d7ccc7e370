"""What is particular to the fused kernel. It meets the common contract in `test_kernel.py`."""

import json
import subprocess
import sys

import jax
import numpy as np
import pytest

from benchmarks import gpu as benchmark
from cnfjax import max_affine
from cnfjax.kernel import fused
from tests.references import assert_is_maximum
from tests.test_kernel import make_table, search


@pytest.mark.parametrize("dim", [8, 40, 150])
def test_every_layout_of_the_operands(dim):
    table = make_table("switched off", np.random.default_rng(0), dim, 130, 700)
    assert_is_maximum(table, *search(table, "gpu"))


def test_each_program_folds_several_tiles(monkeypatch):
    monkeypatch.setattr(fused, "_MIN_PROGRAMS", 4)
    table = make_table("tangents", np.random.default_rng(0), 2, 131, 900)
    assert_is_maximum(table, *search(table, "gpu"))


def test_the_three_parts_add_up_exactly():
    rng = np.random.default_rng(0)
    numbers = (rng.normal(size=1000) * 10.0 ** rng.uniform(-25, 37, 1000)).astype(np.float32)
    numbers[:3] = np.finfo(np.float32).min, -np.inf, 0
    parts = jax.jit(fused._split)(numbers)
    np.testing.assert_array_equal(sum(np.asarray(part, np.float64) for part in parts), numbers)


def test_float64_is_refused(x64):
    with pytest.raises(ValueError, match="float32 only"):
        max_affine(np.ones(2), np.ones((3, 2)), np.ones(3), implementation="gpu")


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="there is a GPU")
def test_no_fallback_without_a_gpu(monkeypatch):
    monkeypatch.setattr(fused, "INTERPRET", False)
    with pytest.raises(ValueError, match=r"needs (an NVIDIA GPU|Pallas)"):
        max_affine(np.ones(5), np.ones((3, 5)), np.ones(3), implementation="gpu")


def test_the_library_works_without_the_triton_back_end():
    program = """
import sys
sys.modules["jax.experimental.pallas.triton"] = None
import cnfjax
print(cnfjax.max_affine([2.0], [[3.0]], [1.0]))
cnfjax.max_affine([2.0], [[3.0]], [1.0], implementation="gpu")
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == "7.0\n"
    assert "which this JAX lacks" in result.stderr


@pytest.mark.quick_compile
@jax.numpy_dtype_promotion("standard")  # for optax
def test_the_benchmark_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(fused, "INTERPRET", True)  # so that the benchmark's own setting is undone
    monkeypatch.setattr(jax, "clear_caches", lambda: None)  # other tests need theirs
    benchmark.main(["--small", "--output", str(tmp_path / "gpu.json")])
    figures = json.loads((tmp_path / "gpu.json").read_text())
    assert figures["networks"]["largest Jensen gap / value"] < 1e-5
    assert figures["device"] == jax.devices()[0].device_kind
    assert {check["implementation"] for check in figures["checks"]} == {"dense", "pruned", "gpu"}
