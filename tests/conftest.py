import gc
import itertools
import os

import jax
import numpy as np
import pytest
from cvxpy.atoms.affine.sum import Sum
from hypothesis import HealthCheck, settings
from threadpoolctl import threadpool_limits

# Each core has a worker of its own, so more threads would only wait for each other.
threadpool_limits(1)
# XLA's older code generator compiles in half the time. A flag that it no longer knows is fatal.
if jax.__version_info__ < (0, 11):
    os.environ.setdefault(
        "XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    )
jax.config.update("jax_num_cpu_devices", 4)

# The library must work for users who forbid implicit promotion.
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=30,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

# The oldest CVXPY finds this shape by adding up uninitialised memory, which warns at random.
Sum.shape_from_args = np.errstate(all="ignore")(Sum.shape_from_args)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(autouse=True)
def optimisation(request):
    """Compiling is most of the tests' time, and a third less without LLVM's optimisations."""
    quick = request.node.get_closest_marker("quick_compile")
    jax.config.update("jax_disable_most_optimizations", quick is not None)


_SLOW_TESTS = itertools.count(1)


@pytest.fixture(autouse=True)
def _free_compiled_code(request):
    """Each compiled kernel maps memory, and XLA crashes when a process has no mappings left."""
    if request.node.get_closest_marker("slow") and next(_SLOW_TESTS) % 40 == 0:
        jax.clear_caches()
        gc.collect()
