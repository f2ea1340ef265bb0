"""A leaf or a row that a call does not ask for is neither read from the disk nor decoded."""

import jax
import numpy as np
import pytest

import jaxbuf
from jaxbuf._offload.host import reading, registry

ROWS, WIDTH, ITEMS = 256, 8192, 4
VIEW = jaxbuf.Windows({"image": [-1, 0], "action": range(50)})
KEY = np.uint32([0, 1])


def filled(storage):
    buffer = jaxbuf.Buffer(ROWS, view=VIEW, storage=storage)
    number = np.arange(ROWS, dtype=np.int32)
    steps = {"action": number, "image": number.astype(np.uint8)[:, None].repeat(WIDTH, 1)}
    state = buffer.init(jax.tree.map(lambda x: x[0], steps))
    state = jax.block_until_ready(buffer.extend(state, steps, terminated=number == ROWS - 1))
    registry.drain()
    return buffer, state


def test_only_the_wanted_rows_reach_the_host(portable, monkeypatch, tmp_path):
    buffer, state = filled(jaxbuf.Disk(tmp_path, device_steps=0))
    asked = []

    def note_reads(name, place):
        original = getattr(reading.StoreReader, name)

        def noted(self, *arguments):
            asked.append({read.width: read.rows for read in arguments[place]})
            original(self, *arguments)

        monkeypatch.setattr(reading.StoreReader, name, noted)

    note_reads("gather", 1)
    note_reads("prefetch", 0)
    for leaves, expected in (
        (None, {4: 50 * ITEMS, WIDTH: 2 * ITEMS}),
        (["action"], {4: 50 * ITEMS}),
        (["image"], {WIDTH: 2 * ITEMS}),
    ):
        asked.clear()
        state, drawn = jax.block_until_ready(buffer.draw(state, KEY, ITEMS, leaves=leaves))
        state, _ = jax.block_until_ready(buffer.read(state, drawn, leaves=leaves))
        assert asked == [expected, expected]
    buffer.close(state)


def test_an_unwanted_leaf_is_not_decoded(path, tmp_path):
    buffer, state = filled(jaxbuf.Disk(tmp_path, device_steps=0, compress=["image"]))
    compressed = [x for x in tmp_path.rglob("*.npy") if np.load(x).dtype.names is None]
    assert compressed
    for file in compressed:
        with file.open("r+b") as stream:
            stream.seek(-12, 2)
            stream.write(b"\xff" * 12)
    rows = next(buffer.iter_rows(state, leaves=["action"]))
    assert rows.data["action"].tolist() == list(range(ROWS))
    assert buffer.sample(state, KEY, ROWS, leaves=["action"])[1].mask.all()
    with pytest.raises(Exception, match=r"\.npy"):
        list(buffer.iter_rows(state))
    buffer.close(state)


def test_no_steps_on_the_device_means_as_few_as_can_be():
    example = {"image": np.zeros(WIDTH, np.uint8)}
    sizes = [
        jaxbuf.Buffer(ROWS, storage=jaxbuf.Host(device_steps=x)).memory(example).device
        for x in (0, 1, 64)
    ]
    assert sizes[0] == sizes[1] < 10 * WIDTH < sizes[2]
    with pytest.raises(ValueError, match="device_steps must be between 0"):
        jaxbuf.Host(device_steps=-1)
