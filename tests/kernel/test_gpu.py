"""What is particular to the GPU paths. They meet the common contract in `test_kernel.py`."""

import json
import subprocess
import sys
from functools import partial
from unittest import mock

import jax
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from benchmarks import gpu as benchmark
from cnfjax import argmax_affine, max_affine
from cnfjax.kernel import fused, gpu, hopper
from tests.kernel.test_kernel import KINDS, make_table, needs_gpu, search
from tests.references import assert_is_maximum, scores


@needs_gpu
@pytest.mark.parametrize("dim", [2, 5, 8, 10, 16, 32, 40, 64, 80, 100, 128, 150])
def test_every_tiling(dim):
    for seed, kind in enumerate(KINDS):
        table = make_table(kind, np.random.default_rng(seed), dim, 530, 700)
        assert_is_maximum(table, *search(table, "gpu"))


@needs_gpu
@pytest.mark.parametrize("dim", [2, 8, 32, 128])
def test_buffers_are_refilled_in_step(dim):
    """Each program makes many copies, and a race between them would change a winner."""
    x, *planes = benchmark.tied_table(20_000, dim, np.float32)
    value, index = search((np.tile(x[:1000], (200, 1)), *planes), "gpu")
    exact = scores(x[:1000], *planes)
    np.testing.assert_array_equal(value, np.tile(exact.max(1), 200))
    np.testing.assert_array_equal(index, np.tile(exact.argmax(1), 200))


def test_the_reduction_across_ragged_blocks(monkeypatch):
    monkeypatch.setattr(fused, "_ROWS_PER_CALL", 50)
    monkeypatch.setattr(fused, "_GROUPS_PER_CALL", 32)
    table = benchmark.tied_table(700, 5, np.float32)
    value, index = jax.jit(partial(fused.search, locate=True))(*table)
    np.testing.assert_array_equal(value, scores(*table).max(1))
    np.testing.assert_array_equal(index, scores(*table).argmax(1))


@pytest.mark.skipif(not hasattr(plgpu, "InterpretGPUParams"), reason="this JAX cannot interpret it")
@pytest.mark.parametrize("dim", [2, 11])
def test_the_hopper_kernel_in_the_interpreter(monkeypatch, dim):
    monkeypatch.setattr(hopper, "_MIN_PROGRAMS", 1)
    monkeypatch.setattr(hopper, "tiling_for", lambda dim: hopper.Tiling(64, 16, 2, 2, 2))
    table = make_table("far below", np.random.default_rng(0), dim, 70, 90)
    with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)):
        found = jax.jit(partial(hopper.search, locate=True))(*table)
    assert_is_maximum(table, *map(np.asarray, found))


@pytest.mark.parametrize(("rows", "planes"), [(2**26, 2**10), (100, 2**27)])
def test_the_hopper_grid_is_within_cudas_limits(rows, planes):
    """Pallas reverses the grid, so all its axes but the last are CUDA's short y and z."""
    shapes = (rows, 2), (planes, 2), (planes,)
    table = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    with mock.patch.object(plgpu, "kernel", wraps=plgpu.kernel) as kernel:
        jax.eval_shape(partial(hopper.search, locate=True), *table)
    *short_axes, _ = kernel.call_args.kwargs["grid"]
    assert max(short_axes) <= 65_535


def test_the_three_parts_add_up_exactly():
    rng = np.random.default_rng(0)
    numbers = (rng.normal(size=1000) * 10.0 ** rng.uniform(-25, 37, 1000)).astype(np.float32)
    numbers[:3] = np.finfo(np.float32).min, -np.inf, 0
    parts = jax.jit(hopper._split)(numbers)
    np.testing.assert_array_equal(sum(np.asarray(part, np.float64) for part in parts), numbers)


@pytest.mark.parametrize(
    ("implementation", "is_hopper", "dim", "dtype", "expected"),
    [
        ("gpu", True, 2, "float32", "tensor cores"),
        ("auto", True, 2, "float32", "reduction"),
        ("gpu", True, 128, "float32", "tensor cores"),
        ("gpu", True, 129, "float32", "products"),
        ("gpu", True, 2, "float64", "reduction"),
        ("dense", True, 3, "float32", "reduction"),
        ("gpu", False, 4, "float32", "reduction"),
        ("auto", False, 32, "float32", "products"),
    ],
)
def test_each_card_gets_its_path(monkeypatch, implementation, is_hopper, dim, dtype, expected):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(gpu, "is_hopper", lambda: is_hopper)
    size = 2**16 + 1  # which no other test has traced
    table = [jax.ShapeDtypeStruct(shape, dtype) for shape in ((size, dim), (size, dim), (size,))]
    with jax.enable_x64(dtype == "float64"):
        traced = jax.jit(partial(argmax_affine, implementation=implementation)).trace(*table)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    path = "products" if "dot_general" in text else "reduction"
    assert ("tensor cores" if "mosaic_gpu" in text else path) == expected


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="there is a GPU")
def test_no_fallback_without_a_gpu():
    with pytest.raises(ValueError, match="needs a GPU"):
        max_affine(np.ones(5), np.ones((3, 5)), np.ones(3), implementation="gpu")


@pytest.mark.slow
def test_pallas_is_imported_only_on_use():
    program = """
import sys, cnfjax
print(cnfjax.max_affine([2.0], [[3.0]], [1.0]), "jax.experimental.pallas" in sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == "7.0 False\n"


@pytest.mark.slow
@pytest.mark.quick_compile
@jax.numpy_dtype_promotion("standard")  # for optax
def test_the_benchmark_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(jax, "clear_caches", lambda: None)  # other tests need theirs
    benchmark.main(["--small", "--output", str(tmp_path / "gpu.jsonl")])
    lines = (tmp_path / "gpu.jsonl").read_text().splitlines()
    checks, tiles, launch, kernel, *others = map(json.loads, lines)
    reconstruction, networks, fitting, calculus, denoising = others
    assert max(tiles["error"], launch["error"]) < 2e-6
    assert denoising["steps"] > 0
    assert checks["tied rows, all right"] > 100
    assert kernel["device"] == jax.devices()[0].device_kind
    assert reconstruction["largest error on the samples"] < 1e-5
    assert networks["largest Jensen gap / value"] < 1e-5
    assert 0 < fitting["error"] < 10
    assert calculus["share converged"] == 1


def test_a_failing_step_of_the_benchmark_does_not_stop_the_rest(tmp_path, monkeypatch):
    def broken(small):
        raise RuntimeError("out of memory")

    monkeypatch.setattr(benchmark, "STEPS", (broken, benchmark.check_long_launch))
    with pytest.raises(SystemExit, match="failed: broken"):
        benchmark.main(["--small", "--output", str(tmp_path / "gpu.jsonl")])
    failure, launch = map(json.loads, (tmp_path / "gpu.jsonl").read_text().splitlines())
    assert "out of memory" in failure["failed"]
    assert launch["error"] < 2e-6
