"""The data-parallel example."""

import pathlib
import runpy

import jax
import pytest

pytest.importorskip("optax")


def test_the_agent_learns_on_all_devices(lenient, capsys):
    example = runpy.run_path(str(pathlib.Path(__file__).parents[1] / "examples/data_parallel.py"))
    caught = example["main"]()
    assert f"on {jax.device_count()} x" in capsys.readouterr().out
    assert caught[-1] > 0.8  # Random play catches one ball in five.
