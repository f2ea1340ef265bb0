"""The buffer of docs/how-to/from-dreamerv3.md: its memory at full size, and a small run of it."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxbuf
from tests.project.test_docs import blocks
from tests.support import ROOT

PAGE = ROOT / "docs" / "how-to" / "from-dreamerv3.md"


@pytest.fixture(scope="module")
def recipe():
    (block,) = (x for x in blocks(PAGE) if "def dreamer_replay" in x)
    exec(block, names := {})
    return names


def test_the_table_of_memory_is_true(recipe, tmp_path):
    buffer, latents = recipe["dreamer_replay"](), list(recipe["LATENTS"])
    assert buffer.memory(recipe["STEP"]).device < 1.5e9
    for storage in (
        buffer.storage,
        jaxbuf.Disk(tmp_path, device_steps=20_000, writable=latents),
        jaxbuf.Host(device_steps=20_000, resident=latents),
    ):
        memory = dataclasses.replace(buffer, storage=storage).memory(recipe["STEP"])
        cells = [f" {x / 1e9:.{2 if x < 1e10 else 0}f} GB " if x else " " for x in memory]
        assert f"|{'|'.join(cells)}|\n" in PAGE.read_text()


def test_latents_are_written_back_off_the_device(recipe):
    rows, envs, latents = 200, 2, recipe["LATENTS"]
    buffer = recipe["dreamer_replay"](size=256 * envs, envs=envs, device_steps=32)
    steps = jax.tree.map(
        lambda x: np.zeros((rows, envs, *np.shape(x)), np.asarray(x).dtype), recipe["STEP"]
    )
    steps["action"] = np.arange(rows * envs).reshape(rows, envs)  # Names the step.
    state = buffer.extend(buffer.init(recipe["STEP"]), steps)
    assert buffer.stats(state)["host_rows"] >= rows * envs - 32

    @jax.jit(donate_argnums=0)
    def count_visits(state, key):
        seen = {}

        def train(data):
            seen.update(data)
            return {name: data[name] + 1 for name in latents}

        return recipe["train_step"](buffer, state, key, train), seen

    visits = np.zeros(rows * envs)
    for i in range(4):
        state, data = count_visits(state, jax.random.key(i))
        names = np.asarray(data["action"])
        for name in latents:
            assert (np.asarray(data[name]).reshape(16, 65, -1) == visits[names][..., None]).all()
        visits[np.unique(names[:, 1:])] += 1  # A slice's first row is only its context.
    assert visits[: rows * envs // 2].max() == 4
    buffer.close(state)
