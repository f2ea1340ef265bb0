"""After every test, checks that no store, run folder, descriptor or thread is left."""

import contextlib
import gc
import os
import pathlib
import shutil
import threading

import jax
import pytest

from jaxbuf._offload.host import registry
from tests.support import disk_rig

_RUN_FOLDER = "jaxbuf-" + "[0-9a-f]" * 16


def _descriptors(roots):
    """The files in `roots` that this process has open. Only Linux lists them."""
    found = set()
    prefixes = tuple(map(os.path.realpath, roots))
    for link in pathlib.Path("/proc/self/fd").glob("*"):
        with contextlib.suppress(OSError):
            if (target := os.readlink(link)).startswith(prefixes):
                found.add(f"descriptor {link.name} of {target}")
    return found


def _threads():
    ours = ("jaxbuf", "ThreadPoolExecutor")
    return {thread for thread in threading.enumerate() if thread.name.startswith(ours)}


class Resources:
    """What the process holds now, to compare with later. It looks for files in `roots`."""

    def __init__(self, *roots):
        self._roots = roots
        self._before = self._held()

    def _held(self):
        folders = {path for root in self._roots for path in root.rglob(_RUN_FOLDER)}
        return registry.names() | folders | _descriptors(self._roots) | _threads()

    def left(self):
        """The stores' names, the folders, the descriptors and the threads that are new."""
        return self._held() - self._before


@pytest.fixture(autouse=True)
def nothing_is_left(request):
    """A test closes what it makes. Only its `Run`s are closed for it."""
    roots = [disk_rig.SCRATCH]
    if "tmp_path" in request.fixturenames:
        roots.append(request.getfixturevalue("tmp_path"))
    resources = Resources(*roots)
    yield
    disk_rig.close_runs()
    if resources.left():
        jax.effects_barrier()  # A `close` inside a program may still be on its way.
        gc.collect()  # A traceback in a cycle may keep one of the test's own maps.
    left = resources.left()
    registry.close([x for x in left if isinstance(x, int)])  # So that later tests start clean.
    for folder in (x for x in left if isinstance(x, pathlib.Path)):
        shutil.rmtree(folder, ignore_errors=True)
    assert not left, f"The test has left these behind (a number is a store): {left}"
