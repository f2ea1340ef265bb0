"""Marks for the tests that need the native library."""

import os
import shutil

import jax
import pytest

needs_library = pytest.mark.skipif(
    os.environ.get("JAXBUF_NATIVE") == "0"
    or ("JAXBUF_NATIVE" not in os.environ and not shutil.which("cc")),
    reason="the native library is turned off, or there is no compiler",
)
on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="tests the CPU's handler")
