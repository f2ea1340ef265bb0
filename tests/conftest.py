"""Two CPU devices, strict JAX rules, seeded Hypothesis, `--full` and `--optimized`."""

import contextlib
import functools
import gc
import itertools
import os
import pathlib
import signal

import jax
import pytest
from hypothesis import HealthCheck, settings

import jaxbuf
from jaxbuf._offload.host import registry
from jaxbuf._offload.native import library
from jaxbuf._runtime import core
from jaxbuf._stateful import drawing
from tests.support import compiler
from tests.support.leaks import nothing_is_left  # noqa: F401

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
_TESTS = itertools.count()


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the full grids")
    parser.addoption("--optimized", action="store_true", help="compile with all optimizations")


def pytest_configure(config):
    # Tracing makes millions of objects that live on, and by default Python searches them again
    # and again for garbage.
    gc.set_threshold(50_000, 10, 10)
    # A shell's background job ignores Ctrl-C, which several tests send.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if not config.getoption("--optimized"):
        compiler.economize()


def pytest_collection_finish():
    """Later collections of garbage skip what the imports have made."""
    gc.freeze()


def pytest_collection_modifyitems(config, items):
    for item in items:
        if "ray" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.ray)
        marker = item.get_closest_marker("quick_cases")
        if marker and item.callspec.id not in marker.args:
            item.add_marker(pytest.mark.full)
    asked = {
        "full": config.getoption("--full"),
        "gpu_compiler": "gpu_compiler" in config.getoption("-m"),
        "ray": "ray" in config.getoption("-m"),
    }
    for marker in (name for name, wanted in asked.items() if not wanted):
        config.hook.pytest_deselected(items=[x for x in items if x.get_closest_marker(marker)])
        items[:] = [x for x in items if not x.get_closest_marker(marker)]


@pytest.fixture(autouse=True)
def optimized_if_marked(request):
    marker = request.node.get_closest_marker("optimized")
    in_quick_run = marker and marker.kwargs.get("quick", True)
    wanted = marker and (in_quick_run or request.config.getoption("--full"))
    with compiler.optimized() if wanted else contextlib.nullcontext():
        yield


@pytest.fixture(autouse=True)
def few_maps():
    """Every compiled kernel keeps memory maps, and XLA crashes at Linux's limit of 65,530."""
    yield
    maps = pathlib.Path("/proc/self/maps")
    if next(_TESTS) % 4 == 0 and maps.exists() and maps.read_bytes().count(b"\n") > 40_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def effort(request):
    """Picks a count or a size for this run: `effort(quick=20, full=60)`."""
    return lambda quick, full: full if request.config.getoption("--full") else quick


@pytest.fixture
def lenient():
    """JAX's default promotion rules, for other projects' code."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def _apart_if_offloaded(cached, configuration):
    """A second cache for programs with host calls. Those of `Device` are the same on both paths."""
    own = functools.cache(cached.__wrapped__)

    def lookup(first, *others):
        on_device = isinstance(configuration(first).storage, jaxbuf.Device)
        return (cached if on_device else own)(first, *others)

    lookup.__wrapped__ = cached.__wrapped__
    return lookup


_PORTABLE = {
    (core, "_programs"): _apart_if_offloaded(core._programs, lambda x: x.config),
    (drawing, "_shared"): _apart_if_offloaded(drawing._shared, lambda x: x),
}


@pytest.fixture
def portable(monkeypatch):
    """Runs a test as if there were no native library."""
    monkeypatch.setattr(library, "get", lambda: None)
    monkeypatch.setattr(registry, "_blank_names", {})
    for (module, name), programs in _PORTABLE.items():
        monkeypatch.setattr(module, name, programs)


@pytest.fixture(params=["native", "portable"])
def path(request):
    """Runs a test as the process would, and as if there were no native library."""
    if request.param == "portable":
        request.getfixturevalue("portable")
    return request.param
