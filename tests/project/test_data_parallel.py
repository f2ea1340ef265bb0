"""The data-parallel example."""

import runpy

import jax
import pytest

from tests.support import ROOT

pytest.importorskip("optax")


def test_the_agent_learns_on_all_devices(lenient, capsys):
    example = runpy.run_path(str(ROOT / "examples/data_parallel.py"))
    caught = example["main"]()
    assert f"on {jax.device_count()} x" in capsys.readouterr().out
    assert caught[-1] > 0.8  # Random play catches one ball in five.
