"""Cheap compilation for the tests, most of whose time would otherwise go to XLA.

The settings are also in the environment, so that the processes that a test starts take them.
"""

import contextlib
import os

import jax
import jaxlib
import pytest

# XLA aborts on a flag that it does not know, so these are for one version. Its older code generator
# compiles twice as fast, but fails on 4-bit integers. Later versions have dropped it.
_HAS_OLD_GENERATOR = jaxlib.__version__.startswith("0.10.")
_FLAGS = " --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
_SWITCH = "jax_disable_most_optimizations"


def _own_flags():
    return os.environ.get("XLA_FLAGS", "").replace(_FLAGS, "")


def _configure(name, value):
    jax.config.update(name, value)
    os.environ[name.upper()] = str(value)


def economize():
    """From now on, programs compile with few optimizations. No backend may have started."""
    _configure(_SWITCH, True)
    _configure("jax_traceback_in_locations_limit", 0)
    if _HAS_OLD_GENERATOR:
        os.environ["XLA_FLAGS"] = _own_flags() + _FLAGS


@contextlib.contextmanager
def optimized():
    """Meanwhile, new programs compile as a user's do."""
    before = jax.config.read(_SWITCH)
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv(_SWITCH.upper(), raising=False)
        if _FLAGS in os.environ.get("XLA_FLAGS", ""):
            patch.setenv("XLA_FLAGS", _own_flags())
            _use_new_generator(patch)
        jax.config.update(_SWITCH, False)
        try:
            yield
        finally:
            jax.config.update(_SWITCH, before)


def temporary_bytes(lowered):
    """The temporary memory of a program that is never run.

    On the CPU, XLA has placed every array before LLVM starts, so LLVM need not optimize.
    """
    cheap = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
    options = cheap if jax.default_backend() == "cpu" else None
    return lowered.compile(options).memory_analysis().temp_size_in_bytes


def _use_new_generator(patch):
    """XLA reads its flags only once, so this overrides the flag in each program's options."""
    from jax._src import compiler

    original = compiler.get_compile_options

    def options(*arguments, env_options_overrides=None, **more):
        overrides = {"xla_cpu_use_fusion_emitters": True} | (env_options_overrides or {})
        return original(*arguments, env_options_overrides=overrides, **more)

    patch.setattr(compiler, "get_compile_options", options)
