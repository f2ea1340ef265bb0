"""A writer on another node, whose link is cut and restored. `two_nodes.py` has the checks."""

import os
import subprocess
import sys
import tempfile

import pytest

from tests.support import ROOT


@pytest.mark.ray
@pytest.mark.full
def test_a_link_that_is_cut_and_restored():
    namespaces = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder:
        command = [*namespaces, sys.executable, "-m", "tests.on_ray.two_nodes", "head", folder]
        output = subprocess.check_output(command, env=environment, text=True, timeout=400)
    print(output)
    assert "cut and restored" in output and "successor took over" in output
