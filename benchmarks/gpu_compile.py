"""Compile the fused kernel for an H100 and an A100 without either: `make gpu-compile`.

It fails if a table is held, registers spill, tensor cores go unused or the split is optimised away.
"""

import os
import re
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks import measure
from cnfjax.kernel import fused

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


def inspect(mesh, dim, locate, folder):
    shapes = (SIZE, dim), (SIZE, dim), (SIZE,)
    sharding = NamedSharding(mesh, PartitionSpec())
    table = [jax.ShapeDtypeStruct(shape, np.float32, sharding=sharding) for shape in shapes]
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        lowered = jax.jit(partial(fused.search, locate=locate)).lower(*table)
        options = {"xla_dump_to": str(folder)}
        if jax.__version_info__ > (0, 10, 2):
            options["xla_dump_emitter_re"] = "ptx"
        executable = lowered.compile(options)
    (ptx,) = (file for file in folder.glob("*.ptx") if "mma" in file.read_text())
    target = re.search(r"\.target (\w+)", ptx.read_text())[1]
    command = [CUDA / "bin/ptxas", "-v", f"-arch={target}", ptx, "-o", folder / "kernel.cubin"]
    usage = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    temporary = executable.memory_analysis().temp_size_in_bytes
    spilled = sum(map(int, re.findall(r"(\d+) bytes spill", usage)))
    registers = max(map(int, re.findall(r"Used (\d+) registers", usage)))
    measure.print_row(target, dim, locate, registers, spilled, temporary // 2**20)
    return (
        spilled == 0
        and temporary < SIZE * (1024 + 32 * dim)
        and executable.as_text().count("reduce-precision(") >= 4
    )


def main():
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    os.environ["XLA_FLAGS"] = f"--xla_gpu_cuda_data_dir={CUDA}"
    jax.config.update("jax_platforms", "cpu")
    jax.devices()  # registers the CUDA plug-in
    measure.print_header(
        "target", "d", "with the winner", "registers", "bytes spilled", "temporary MiB"
    )
    passed = []
    for card in CARDS:
        mesh = mesh_for(*card)
        for dim in (2, 8, 32, 128, 512):
            for locate in (False, True):
                with tempfile.TemporaryDirectory() as folder:
                    passed.append(inspect(mesh, dim, locate, Path(folder)))
    if not all(passed):
        raise SystemExit(f"{passed.count(False)} of {len(passed)} kernels failed a check.")


if __name__ == "__main__":
    main()
