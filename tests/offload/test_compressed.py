"""`compress=` changes the room that steps take, and nothing else."""

import json
import os
import re
import threading
import zlib

import jax
import numpy as np
import pytest
import xxhash
from jax.sharding import Mesh, NamedSharding

import jaxbuf
from jaxbuf.__main__ import main
from jaxbuf._files.bundles import Bundles
from jaxbuf._files.compressing import Compressor
from jaxbuf._offload.host import calls, registry
from jaxbuf._offload.host.compressed import CompressedGroup
from jaxbuf._offload.plan import COMPRESSED, ChunkPlan
from jaxbuf._offload.requests import HostCall
from tests.support.disk_rig import (
    CAPACITY,
    DEVICE,
    DISK,
    EXAMPLE,
    HOST,
    ROW_BYTES,
    ROWS,
    SHARE,
    WORK,
    Run,
    assert_equal_to_the_device_at_every_chunk_edge,
    assert_same,
    files_in,
    flip,
    make,
    store_of,
)
from tests.support.frames import game

PACKED_HOST = make(jaxbuf.Host(device_steps=SHARE, compress=True))
PACKED_DISK = make(jaxbuf.Disk(WORK, device_steps=SHARE, compress="obs"))
BUFFERS = {
    "device": DEVICE,
    "host": HOST,
    "disk": DISK,
    "packed_host": PACKED_HOST,
    "packed_disk": PACKED_DISK,
}
both = pytest.mark.parametrize("buffer", [PACKED_HOST, PACKED_DISK], ids=["host", "disk"])
KEY = jax.random.key(0)


def rot(path, at):
    """Changes one bit as a failing disk would: the file keeps its inode and its time."""
    before, contents = path.stat(), bytearray(path.read_bytes())
    contents[at] ^= 1
    path.write_bytes(contents)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def packed_files(path):
    index = json.loads((path / "shard-00000/index.json").read_text())
    return [path / "shard-00000" / x["file"] for x in index["steps"] if "bundle_rows" in x]


@both
@pytest.mark.quick_cases("native-disk", "portable-host")
def test_batches_equal_the_devices_at_every_chunk_edge(buffer, path):
    assert_equal_to_the_device_at_every_chunk_edge(buffer)


@both
def test_the_writers_thread_encodes_and_waiting_chunks_can_be_sampled(buffer, monkeypatch):
    threads, go, encode = set(), threading.Event(), Compressor.compress

    def slowly(*arguments):
        threads.add(threading.current_thread().name)
        go.wait(60)
        return encode(*arguments)

    monkeypatch.setattr(Compressor, "compress", slowly)
    try:
        run = Run(buffer).advance(44).check()
        assert run.store.writer.waiting
    finally:
        go.set()
    run.advance(ROWS).check().close()
    assert threads == {"jaxbuf-writer"}


def test_numpy_decodes_only_the_needed_bundles_and_each_once(portable, monkeypatch):
    buffer = jaxbuf.Buffer(1024, storage=jaxbuf.Host(device_steps=128, compress="frame"))
    name = np.arange(1024, dtype=np.int32)
    steps = {"name": name, "frame": game(1024, 2048)}
    state = buffer.extend(buffer.init(jax.tree.map(lambda x: x[0], steps)), steps)
    store_of(state).drain()
    decoded, decode = [], Bundles._decode
    monkeypatch.setattr(Bundles, "_decode", lambda *x: decoded.append(x[:2]) or decode(*x))
    state, batch = buffer.sample(state, KEY, 64)
    found = np.asarray(batch.data["name"])
    np.testing.assert_array_equal(batch.data["frame"], steps["frame"][found])
    assert len(decoded) == len(set(decoded)) == len(set(found[found < 1024 - 128] // 8)) > 32
    buffer.close(state)


def test_a_damaged_chunk_of_deltas_is_named_and_the_others_can_be_read(path):
    buffer = jaxbuf.Buffer(1024, storage=jaxbuf.Disk(WORK, device_steps=128, compress=True))
    frames = game(1024, 2048)
    state = buffer.extend(buffer.init(frames[0]), frames)
    store = store_of(state)
    store.drain()
    file = next(iter(store.chunks.values())).bodies[0].file
    assert file.sealed.encoding.has_deltas
    rot(file.path, -9)
    _, batch = buffer.read(state, buffer.index(state, 0, np.arange(512, 1024)))
    np.testing.assert_array_equal(batch.data, frames[512:])
    with pytest.raises(Exception, match=f"{re.escape(str(file.path))}: it is damaged"):
        jax.block_until_ready(buffer.read(state, buffer.index(state, 0, np.arange(512))))
    buffer.close(state)


@pytest.mark.parametrize("at", [-9, 129, 150], ids=["bundle", "offsets", "dictionary"])
def test_a_damaged_chunk_is_named_by_sample_restore_and_verify(at, path, tmp_path, capsys):
    run = Run(PACKED_DISK).advance(ROWS)
    rot(chunk := [x for x in run.chunks() if x.stem.endswith("-1")][3], at)
    saved = run.save(tmp_path / "saved") if at == -9 else None
    with pytest.raises(Exception, match=f"{re.escape(str(chunk))}: it is damaged"):
        run.copy(state=jax.tree.map(lambda x: x.copy(), run.state)).draw()
    if saved is None:
        with pytest.raises(OSError, match=re.escape(str(chunk))):
            run.save(tmp_path / "saved")
    else:
        (link,) = (x for x in files_in(saved.path) if x.samefile(chunk))
        for buffer in (PACKED_DISK, PACKED_HOST, DEVICE):
            with pytest.raises(ValueError, match=f"{link} is damaged"):
                saved.restore(buffer)
        assert main(["verify", str(saved.path)]) == 1
        assert str(link) in capsys.readouterr().err
    run.close()


def test_a_bad_bundle_under_a_right_checksum_is_found(tmp_path, capsys):
    run = Run(PACKED_DISK).advance(ROWS)
    saved, name = run.save(tmp_path / "saved"), tmp_path / "saved/shard-00000/index.json"
    run.close()
    flip(file := packed_files(saved.path)[2], -9)
    index = json.loads(name.read_text())
    (entry,) = (x for x in index["steps"] if x["file"] == file.name)
    entry["checksum"] = xxhash.xxh3_64_intdigest(file.read_bytes())
    del index["checksum"]
    checksum = zlib.crc32(json.dumps(index, sort_keys=True).encode())
    name.write_text(json.dumps(index | {"checksum": checksum}))

    assert main(["verify", str(saved.path)]) == 1
    assert str(file) in capsys.readouterr().err
    with pytest.raises(ValueError, match=f"{file} is damaged"):
        saved.restore(DEVICE)
    linked = saved.restore()
    with pytest.raises(Exception, match=r"chunk-\d+-1\.npy: it is damaged"):
        linked.copy(state=jax.tree.map(lambda x: x.copy(), linked.state)).draw()
    linked.close()


@pytest.mark.filterwarnings("ignore:Cannot write the chunk")
def test_chunks_wait_out_a_full_disk(monkeypatch, tmp_path):
    run = Run(PACKED_DISK).advance(ROWS)
    run.chunks()
    with monkeypatch.context() as patch:
        patch.setattr(CompressedGroup, "seal", lambda *_: open(WORK / "no/room", "wb"))  # noqa: SIM115
        run.advance(32).check().save(tmp_path / "saved").restore(DEVICE).check()
    run.advance(ROWS).check().close()


def test_checkpoints_link_the_chunks_and_inspect_shows_the_ratio(tmp_path, capsys):
    run = Run(PACKED_DISK).advance(ROWS)
    chunks = {x.stat().st_ino for x in run.chunks()}
    first = run.save(tmp_path / "first")
    run.close()
    second = first.restore()
    second.save(tmp_path / "second")
    second.close()
    for path in (first.path, tmp_path / "second"):
        assert chunks <= {x.stat().st_ino for x in files_in(path)}
    assert main(["inspect", str(first.path)]) == 0
    output = capsys.readouterr().out
    stored = sum(x.stat().st_size for x in packed_files(first.path))
    ratio = float(re.search(r"compressed: .* to .*, ([\d.]+)x", output)[1])
    assert ratio == pytest.approx(CAPACITY * 300 / stored, abs=0.06) and ratio > 2
    assert "compress=['obs']" in output


@pytest.mark.parametrize("source", BUFFERS)
def test_every_storage_restores_into_every_other(source, tmp_path):
    run, reference = (Run(x).advance([ROWS + 43, ROWS, 50, 0]) for x in (BUFFERS[source], DEVICE))
    saved = run.save(tmp_path / "saved")
    run.close()
    assert main(["verify", str(saved.path)]) == 0
    expected = reference.draw(), reference.advance(70).draw()
    for name, buffer in BUFFERS.items():
        if "packed" in source + name:
            restored = saved.restore(buffer)
            assert_same((restored.draw(), restored.advance(70).draw()), expected)
            restored.close()


@both
def test_stored_bytes_are_what_the_chunks_take(buffer, path):
    run = Run(buffer)
    assert buffer.stats(run.state)["stored_bytes"] == 0
    run.advance(2 * ROWS).store.drain()
    stored = buffer.stats(run.state)["stored_bytes"]
    assert stored.dtype == np.float32 and 0 < stored < CAPACITY * ROW_BYTES / 2
    if buffer is PACKED_DISK:
        assert stored == sum(x.stat().st_size for x in run.chunks())
    assert "stored_bytes" not in DEVICE.stats(DEVICE.init(EXAMPLE))
    run.close()


def test_stored_bytes_can_be_a_closing_programs_last_metric():
    @jax.jit
    def last_metric(state):
        stored = PACKED_HOST.stats(state)["stored_bytes"]
        PACKED_HOST.close(state)
        return stored

    run = Run(PACKED_HOST).advance(ROWS)
    run.store.drain()
    handle, expected = np.asarray(run.state._contents.storage["handle"]), run.store.stored_bytes()
    assert last_metric(run.state) == expected
    jax.effects_barrier()
    late = np.zeros((), np.float32)
    calls.stored_bytes(HostCall([handle], [late]))  # XLA may choose this order.
    assert late == expected


def test_a_buffer_that_fits_on_the_device_stores_nothing():
    buffer = jaxbuf.Buffer(16, storage=jaxbuf.Host(device_steps=16, compress=True))
    assert buffer.stats(buffer.add(buffer.init(0), 1))["stored_bytes"] == 0


@both
@pytest.mark.parametrize("rates", [[32, 1, 1, 2], [32, 32, 1, 0]], ids=["lagging", "stopped"])
@pytest.mark.quick_cases("lagging-disk")
def test_lagging_streams_are_compacted(buffer, rates, monkeypatch):
    moved, blocks = [], CompressedGroup.copy_blocks
    monkeypatch.setattr(CompressedGroup, "copy_blocks", lambda *x: moved.append(1) or blocks(*x))
    run = Run(buffer).advance(ROWS)
    for seed in range(30):
        run.advance(rates).draw(seed)
        assert len(run.store.chunks) * run.store.plan.chunk_bytes <= 1.5 * CAPACITY * ROW_BYTES
    assert moved
    run.check().close()


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
def test_a_sharded_buffer(tmp_path):
    sharding = NamedSharding(Mesh(jax.devices()[:2], "x"), jax.P("x"))
    run = Run(make(PACKED_DISK.storage, sharding=sharding)).advance(ROWS + 40).check()
    registry.drain()
    named = np.asarray(run.state._contents.storage["handle"]).reshape(2, 1, 3)
    stored = sum(registry.find(x).store.stored_bytes() for x in named)
    assert run.buffer.stats(run.state)["stored_bytes"] == stored
    saved = run.save(tmp_path / "saved")
    run.close()
    for buffer in (run.buffer, PACKED_HOST):
        saved.restore(buffer).check().close()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"compress": "obs", "resident": "obs"}, ValueError, "'obs'.*resident and compress"),
        ({"compress": "obs", "writable": ["obs"]}, ValueError, "'obs'.*compress and writable"),
        ({"writable": "obs", "resident": "obs"}, ValueError, "'obs'.*resident and writable"),
        ({"compress": "absent"}, ValueError, "compress.*absent"),
        ({"writable": "absent"}, ValueError, "writable.*absent"),
        ({"compress": 3}, TypeError, "compress lists leaves"),
        ({"compress": None}, TypeError, "compress lists leaves"),
        ({"compress": [1.5]}, TypeError, "compress"),
        ({"writable": True}, TypeError, "writable lists leaves"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        make(jaxbuf.Host(device_steps=SHARE, **options)).init(EXAMPLE)


def test_false_is_the_default():
    assert jaxbuf.Host(device_steps=8, compress=False) == jaxbuf.Host(device_steps=8)


def test_chunks_too_large_for_a_checkpoint_are_refused():
    frame = jax.ShapeDtypeStruct((2**20,), np.uint8)
    storage = jaxbuf.Host(device_steps=1, compress=True)
    with pytest.raises(ValueError, match="2 GiB"):
        jaxbuf.Buffer(2**20, streams=1024, storage=storage).memory(frame)
    # Chunks also grow when the stores of many devices share a process.
    run = Run(PACKED_HOST)
    widest = max(run.store.plan.records, key=lambda x: x.nbytes)
    run.close()
    with pytest.raises(ValueError, match="2 GiB"):
        ChunkPlan.of(1, 2**30, 1024, {widest: COMPRESSED}).among(256)
