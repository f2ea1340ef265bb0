"""The example with goals and action chunks."""

import runpy

import pytest

import jaxbuf
from tests.support import ROOT

pytest.importorskip("optax")
pytest.importorskip("matplotlib")


@pytest.mark.full  # CI runs the same agent in its notebook.
@pytest.mark.optimized
def test_the_agent_learns_from_files_that_are_then_removed(lenient, tmp_path, monkeypatch):
    close, sizes = jaxbuf.Buffer.close, []

    def measure_and_close(buffer, state):
        sizes.extend(file.stat().st_size for file in (tmp_path / "replay").rglob("*.npy"))
        close(buffer, state)

    monkeypatch.setattr(jaxbuf.Buffer, "close", measure_and_close)
    example = runpy.run_path(str(ROOT / "examples/goal_chunks.py"))
    rates = example["main"](tmp_path, rounds=3)

    assert rates[0] < 0.15
    assert rates[-1] > 0.6  # Heading straight for the goal solves about one task in five.
    assert (tmp_path / "success.png").read_bytes().startswith(b"\x89PNG")
    dataset_bytes = example["EPISODES"] * example["EPISODE_STEPS"] * 16
    assert sum(sizes) > dataset_bytes / 2
    assert not list((tmp_path / "replay").iterdir())
