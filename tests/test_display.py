"""What a user sees of a state, a batch and a `ReplayBuffer`, and what importing costs."""

import os
import pathlib
import subprocess
import sys
from xml.etree import ElementTree

import jax
import numpy as np
import pytest

import jaxbuf

NAME = "<script>&"
EXAMPLE = {"obs": {"pixels": np.zeros((8, 8), np.uint8)}, NAME: 0.0}
BUFFER = jaxbuf.Buffer(2000, streams=2, view=jaxbuf.Slices(3))


@pytest.fixture(scope="module")
def shown():
    state = BUFFER.init(EXAMPLE)
    _, batch = jax.eval_shape(lambda state: BUFFER.sample(state, jax.random.key(0), 5), state)
    replay = jaxbuf.ReplayBuffer(BUFFER, EXAMPLE)
    return {"state": state, "batch": batch, "replay": replay}


def table(value):
    return [line.split() for line in repr(value).splitlines()[1:]]


def test_a_state_shows_its_configuration_and_one_step(shown):
    for name, title in (("state", "State"), ("replay", "ReplayBuffer")):
        assert repr(shown[name]).splitlines() == [
            f"{title}: 2,000 rows, streams=2, Slices, Uniform, Device",
            "  leaf        shape   dtype",
            "  <script>&   []      float32",
            "  obs/pixels  [8, 8]  uint8",
        ]
    assert "no steps yet" in repr(jaxbuf.ReplayBuffer(BUFFER))


def test_a_batch_shows_every_field_and_no_numbers(shown):
    batch = jax.tree.map(lambda x: np.full(x.shape, 77, x.dtype), shown["batch"])
    rows = {row[0]: " ".join(row[1:]) for row in table(batch)}
    assert rows["data/obs/pixels"] == "[5, 3, 8, 8] uint8" and rows["mask"] == "[5, 3] bool"
    assert {"index", "probability", "terminated", "final"} < rows.keys()
    assert str(batch) == repr(batch) and "77" not in repr(batch)


@pytest.mark.parametrize("name", ["state", "batch", "replay"])
def test_html_is_the_same_table_with_names_escaped(shown, name):
    rows = ElementTree.fromstring(shown[name]._repr_html_()).iter("tr")
    assert [" ".join(cell.text for cell in row).split() for row in rows] == table(shown[name])
    assert NAME in repr(shown[name]) and NAME not in shown[name]._repr_html_()


def test_many_leaves_stay_short():
    state = jax.eval_shape(lambda: jaxbuf.Buffer(4).init([0.0] * 100))
    assert len(table(state)) == 42 and repr(state).endswith("... and 60 more")


def test_showing_needs_no_arrays(shown):
    seen, state = [], BUFFER.init(EXAMPLE)
    jax.eval_shape(lambda *values: seen.extend(map(repr, values)), state, shown["batch"])
    assert seen == [repr(state), repr(shown["batch"])]
    assert "data/obs/pixels" in repr(jax.tree.map(lambda x: x.size, shown["batch"]))
    jax.tree.map(lambda x: x.delete(), state)
    assert repr(state) == seen[0]


def test_importing_starts_no_backend_and_imports_no_extra():
    program = """
import sys, jaxbuf
buffer = jaxbuf.Buffer(100, sampler=jaxbuf.Prioritized(), storage=jaxbuf.Host(device_steps=10))
repr(jaxbuf.ReplayBuffer(buffer)), jaxbuf.datasets.load_vault, dir(jaxbuf)
from jax._src import xla_bridge
print(xla_bridge.backends_are_initialized(), *{name.split(".")[0] for name in sys.modules})
"""
    environment = os.environ | {"PYTHONPATH": str(pathlib.Path(jaxbuf.__file__).parents[1])}
    command = [sys.executable, "-c", program]
    started, *modules = subprocess.check_output(
        command, env=environment, text=True, timeout=600
    ).split()
    heavy = {"orbax", "tensorstore", "minari", "h5py", "flashbax", "gymnasium", "gymnax", "optax"}
    heavy |= {"matplotlib", "torch", "ray"}
    assert started == "False" and "jaxbuf" in modules and not heavy & set(modules)
