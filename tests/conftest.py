"""Two CPU devices, strict JAX rules, seeded Hypothesis, and the `--full` option."""

import os

import jax
import pytest
from hypothesis import HealthCheck, settings

if "JAX_NUM_CPU_DEVICES" not in os.environ:
    jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the full grids")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[x for x in items if x.get_closest_marker("full")])
        items[:] = [x for x in items if not x.get_closest_marker("full")]


@pytest.fixture
def lenient():
    """JAX's default promotion rules, for other projects' code."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield
