"""Compile the kernel for an H100 and an A100 without either: `make gpu-compile`.

It fails if a table is held, registers spill, tensor cores go unused or the split is optimised away.
"""

import os
import re
import subprocess
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks import measure
from cnfjax import argmax_affine, max_affine
from cnfjax.kernel import fused, gpu

SIZE = 2**18
CUDA = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
DESCRIPTION = """
gpu_device_info {{
  cuda_compute_capability {{ {capability} }} core_count: {cores} fpus_per_core: {units}
  shared_memory_per_core: {shared} shared_memory_per_block_optin: {shared_per_block}
  shared_memory_per_block: 49152 registers_per_core_limit: 65536 registers_per_block_limit: 65536
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  device_memory_size: 80000000000 memory_bandwidth: 2000000000000 l2_cache_size: 40000000
  clock_rate_ghz: 1.4
}}
platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 10 }} device_description_str: "{name}"
"""
# Name, capability, cores, float32 units a core, KiB of shared memory a core.
CARDS = [
    ("NVIDIA H100 80GB HBM3", "major: 9 feature_extension: ACCELERATED_FEATURES", 132, 128, 228),
    ("NVIDIA A100-SXM4-80GB", "major: 8", 108, 64, 164),
]


def mesh_for(name, capability, cores, units, shared):
    text = DESCRIPTION.format(
        name=name, capability=capability, cores=cores, units=units,
        shared=1024 * shared, shared_per_block=1024 * (shared - 1),
    )  # fmt: skip
    topology = topologies.get_topology_desc(name, "cuda", target_config=text, topology="1x1x1")
    return Mesh(np.array(topology.devices), ("device",))


def compile_for(mesh, function, dim, dtype, folder):
    """The executable. XLA and Mosaic leave the PTX of its kernels in the folder."""
    sharding = NamedSharding(mesh, PartitionSpec())
    shapes = (SIZE, dim), (SIZE, dim), (SIZE,)
    table = [jax.ShapeDtypeStruct(shape, dtype, sharding=sharding) for shape in shapes]
    options = {"xla_dump_to": str(folder)}
    if jax.__version_info__ > (0, 10, 2):
        options["xla_dump_emitter_re"] = "ptx"
    with (
        jax.enable_x64(dtype == "float64"),
        jax.sharding.use_abstract_mesh(mesh.abstract_mesh),
        mock.patch.object(jax, "default_backend", return_value="gpu"),
        mock.patch.object(gpu, "is_hopper", return_value="H100" in mesh.devices[0].device_kind),
        mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_TO=str(folder), MOSAIC_GPU_DUMP_PTX="1"),
    ):
        return jax.jit(function).lower(*table).compile(options)


def assemble(ptx):
    """The assembler's report of registers and spills."""
    target = re.search(r"\.target (\w+)", ptx.read_text())[1]
    command = [CUDA / "bin/ptxas", "-v", f"-arch={target}", ptx, "-o", ptx.with_suffix(".cubin")]
    return subprocess.run(command, capture_output=True, text=True, check=True).stderr


def passes(mesh, implementation, dim, dtype, function, on_tensor_cores):
    with tempfile.TemporaryDirectory() as folder:
        search = partial(function, implementation=implementation)
        executable = compile_for(mesh, search, dim, dtype, folder)
        # A module with no kernel leaves an empty file.
        files = [file for file in Path(folder).glob("*.ptx") if file.stat().st_size]
        usage = "".join(map(assemble, files))
        has_wgmma = any("wgmma.mma_async" in file.read_text() for file in files)
    spilled = sum(map(int, re.findall(r"(\d+) bytes spill", usage)))
    registers = max(map(int, re.findall(r"Used (\d+) registers", usage)))
    temporary = executable.memory_analysis().temp_size_in_bytes
    # A few copies of the operands: less than even one tile of scores in few dimensions.
    passed = spilled == 0 and temporary < SIZE * (512 + 16 * dim)
    if on_tensor_cores:
        passed &= has_wgmma and executable.as_text().count("reduce-precision(") >= 4
    measure.print_row(
        mesh.devices[0].device_kind, implementation, function.__name__, dim, dtype, registers,
        spilled, temporary // 2**20, "yes" if passed else "NO",
    )  # fmt: skip
    return passed


def main():
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    os.environ["XLA_FLAGS"] = f"--xla_gpu_cuda_data_dir={CUDA}"
    jax.config.update("jax_platforms", "cpu")
    measure.print_machine()  # which also registers the CUDA plug-in
    measure.print_header(
        "card", "implementation", "function", "d", "type", "registers", "bytes spilled",
        "temporary MiB", "passed",
    )  # fmt: skip
    h100, a100 = (mesh_for(*card) for card in CARDS)
    passed = []
    for function in (max_affine, argmax_affine):
        for dim in (2, 4, 8, 16, 32, 64, 100, 128):
            passed.append(passes(h100, "gpu", dim, "float32", function, True))
        for dim in (2, 4, 8, fused.MAX_DIM):
            for dtype in ("float32", "float64"):
                passed.append(passes(h100, "dense", dim, dtype, function, False))
                passed.append(passes(a100, "gpu", dim, dtype, function, False))
    if not all(passed):
        raise SystemExit(f"{passed.count(False)} of {len(passed)} kernels failed a check.")


if __name__ == "__main__":
    main()
