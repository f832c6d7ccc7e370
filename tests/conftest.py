import jax
import pytest
from hypothesis import HealthCheck, settings

from cnfjax.kernel import fused

jax.config.update("jax_num_cpu_devices", 4)
fused.INTERPRET = jax.default_backend() != "gpu"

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


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(autouse=True)
def optimisation(request):
    """Compiling is most of the tests' time, and a third less without LLVM's optimisations."""
    quick = request.node.get_closest_marker("quick_compile")
    jax.config.update("jax_disable_most_optimizations", quick is not None)
