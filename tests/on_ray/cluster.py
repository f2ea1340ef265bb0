"""Starts Ray for the tests, and refuses to if the process could reach any network."""

import contextlib
import os
import pathlib
import socket
import tempfile

import pytest

ROOT = pathlib.Path(__file__).parents[2]
OBJECT_STORE_BYTES = 200 << 20


def require_no_network():
    interfaces = [name for _, name in socket.if_nameindex()]
    if interfaces != ["lo"]:
        pytest.fail(
            f"Ray is not started, since this process has the interfaces {', '.join(interfaces)}. "
            "Use `make test-ray`, or put `python .ci/without_network.py` before the command.",
            pytrace=False,
        )


@contextlib.contextmanager
def one_node():
    require_no_network()
    with (
        pytest.MonkeyPatch.context() as patch,
        # The paths of Ray's sockets must be short, so this is not one of pytest's folders.
        tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder,
    ):
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        import ray

        ray.init(
            address="local",
            num_cpus=1,  # Ray starts an idle process for each. The actors take none.
            num_gpus=0,
            include_dashboard=False,
            object_store_memory=OBJECT_STORE_BYTES,
            _temp_dir=folder,
        )
        try:
            yield ray
        finally:
            ray.shutdown()
