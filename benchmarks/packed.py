"""Compressed Atari frames, and latents that are written back off the device. Linux only."""

import dataclasses
import itertools
import os
import tempfile
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jaxbuf
from benchmarks import loops
from benchmarks.disk import BATCH, after, sampling
from benchmarks.harness import Row, Runner, best, case, race, repeated, scanned
from benchmarks.recording import FRAMES, GAMES, GAMMA, STREAMS, N, Recording, record
from benchmarks.workloads import ATARI, Workload
from jaxbuf._offload.host import registry

PIECE = 250
"""The rows of each stream in one `extend`."""
LEAST_RATIO = 63.6 / 1.25
"""Zstandard alone, as in format 2, compresses the four games 63.6 times. Deltas may cost 25%."""
SLICES, LENGTH = 16, 65
_LATENTS = (("deter", (8192,), "float32"), ("stoch", (32, 64), "float32"))
_SMALL = (("action", (), "int32"), ("reward", (), "float32"))
LATENT = Workload("latents", (*_LATENTS, *_SMALL), 25_600)
WRITTEN = [name for name, _, _ in _LATENTS]


def stacked(axis: int = 0) -> jaxbuf.Transitions:
    return jaxbuf.Transitions(N, gamma=GAMMA, stack={"obs": jaxbuf.Stack(FRAMES, axis=axis)})


def _atari(directory, compress: bool = True, share: int = ATARI.capacity // 20, **parts):
    storage = jaxbuf.Disk(directory, device_steps=share, compress=compress or ())
    return jaxbuf.Buffer(ATARI.capacity, streams=STREAMS, storage=storage, **parts)


def pieces(recording: Recording) -> list[Recording]:
    """The recording on the device, `PIECE` rows at a time."""
    return [
        jax.device_put(jax.tree.map(lambda x, i=i: x[i : i + PIECE], recording))
        for i in range(0, len(recording.ends), PIECE)
    ]


def _written(buffer: jaxbuf.Buffer, some: list[Recording], count: int):
    """A new state after `count` pieces, which repeat if they must. The writer has finished."""
    state = buffer.init(ATARI.example())
    for steps, ends in itertools.islice(itertools.cycle(some), count):
        state = buffer.extend(state, steps, terminated=ends)
    jax.block_until_ready(state)
    registry.drain()
    return state


def _stored(buffer: jaxbuf.Buffer, state) -> tuple[float, int]:
    """The bytes of the chunks, and how many rows have left the device."""
    stats = buffer.stats(state)
    return float(stats["stored_bytes"]), int(stats["host_rows"]) + int(stats["disk_rows"])


def size() -> list[Row]:
    rows, on_device = [], 8
    for game, title in GAMES.items():
        some = pieces(recording := record(game))
        # A piece is a chunk. Blank ones push exactly the recording off the device, and stay there.
        some += [jax.tree.map(jnp.zeros_like, some[0])] * on_device
        with tempfile.TemporaryDirectory() as name:
            buffer = _atari(name, share=on_device * PIECE * STREAMS)
            stored, count = _stored(buffer, state := _written(buffer, some, len(some)))
            buffer.close(state)
        assert count == recording.ends.size, count
        raw = count * ATARI.row_bytes
        rows.append(Row(f"{title}: stored size", stored / 1e6, "raw", raw / 1e6, 25, unit="MB"))
    ours, raw = sum(x.ours for x in rows), sum(x.theirs for x in rows)
    return [*rows, Row("Four games: stored size", ours, "raw", raw, LEAST_RATIO, unit="MB")]


def _torchrl(recording: Recording, whole: bool, zstd: bool) -> tuple[Callable, float]:
    """A function that samples stacked transitions, and the bytes stored for each step.

    It asks the storage itself, since a `ReplayBuffer` would count the whole list for each batch.
    Actions and n-step returns wait in plain tensors, and their room is not counted.
    """
    import torch
    import zstandard
    from torchrl.data import CompressedListStorage

    encoder, decoder = zstandard.ZstdCompressor(), zstandard.ZstdDecompressor()
    codec = {
        "compression_fn": lambda x: encoder.compress(x.numpy()),
        "decompression_fn": lambda x, _: np.frombuffer(decoder.decompress(x), np.uint8),
    }
    table, frames = recording.transitions(), recording.frames
    stacks, generator = table.pop("frames"), np.random.default_rng(0)
    storage = CompressedListStorage(len(frames), **(codec if zstd else {}))
    for i in range(len(frames)):
        storage.set(i, torch.from_numpy(frames[stacks[i]] if whole else frames[i]))
    out = np.empty((BATCH, *stacks.shape[1:], *frames.shape[1:]), np.uint8)
    places = out.reshape(BATCH if whole else BATCH * 2 * FRAMES, -1)

    def read(items: np.ndarray) -> dict:
        if whole:
            found = storage.get(items.tolist())
        else:  # Each frame is decoded once.
            wanted, which = np.unique(stacks[items].reshape(-1), return_inverse=True)
            found = storage.get(wanted.tolist())
            found = [found[i] for i in which.tolist()]
        if zstd:
            np.concatenate(found, out=places.reshape(-1))
        else:
            torch.stack(found, out=torch.from_numpy(places).view(len(found), *found[0].shape))
        batch = {"obs": out} | {name: x[items] for name, x in table.items()}
        return {name: torch.from_numpy(x) for name, x in batch.items()}

    def draw() -> np.ndarray:
        return generator.integers(len(frames), size=BATCH)

    assert np.array_equal(read(items := draw())["obs"], frames[stacks[items]])
    return lambda: read(draw()), storage.bytes() / len(frames)


def transitions() -> list[Row]:
    import torchrl  # noqa: F401

    recording, work, room = record(*GAMES), {}, {}
    for whole, zstd in itertools.product((False, True), repeat=2):
        name = f"TorchRL, {'transitions' if whole else 'frames'} in {'zstd' if zstd else 'zlib'}"
        work[name], room[name] = _torchrl(recording, whole, zstd)
    with tempfile.TemporaryDirectory() as name:
        some, opened = pieces(recording), []
        for label, axis in (("ours", 0), ("frames last", -1)):
            buffer = _atari(name, view=stacked(axis))
            opened.append((buffer, _written(buffer, some, ATARI.capacity // STREAMS // PIECE)))
            work[label] = sampling(*opened[-1])
            repeated(work[label], 100)()  # Until the pages are mapped.
        os.sync()
        times = race({label: repeated(draw, 8) for label, draw in work.items()})
        stored, count = _stored(*opened[0])
        for buffer, state in opened:
            buffer.close(state)
    (fastest, theirs), smallest = best(times, "TorchRL"), best(room, "TorchRL")[0]
    title, settings = "Four games: 256 stacked 3-step transitions", {x: times[x] for x in room}
    return [
        Row(f"{title}, warm", times["ours"], fastest, theirs, 2, settings=settings),
        Row(f"{title}, frames on the last axis", times["frames last"], fastest, theirs, 2),
        *(
            Row(f"Four games: a step, beside the {x}", stored / count, y, room[y], 1, unit="bytes")
            for x, y in (("fastest setting", fastest), ("smallest setting", smallest))
        ),
    ]


def fill_rate() -> list[Row]:
    some, opened = pieces(record(*GAMES)), []

    def reset() -> None:
        while opened:
            buffer, state = opened.pop()
            buffer.close(state)
        os.sync()

    def runner(buffer: jaxbuf.Buffer) -> Runner:
        def work() -> None:
            opened.append((buffer, _written(buffer, some, ATARI.capacity // STREAMS // PIECE)))
            os.sync()

        return after(reset, repeated(work, 1))

    with tempfile.TemporaryDirectory() as name:
        times = race({"ours": runner(_atari(name)), "raw": runner(_atari(name, False))}, 3)
        reset()
    ours, raw = times["ours"] / 1e3, times["raw"] / 1e3
    return [Row("Four games: fill and sync", ours, "`Disk`, uncompressed", raw, 1 / 2, unit="ms")]


def _writing_back(storage, count: int) -> Runner:
    view = jaxbuf.Slices(LENGTH, cross_episodes=True)
    buffer = jaxbuf.Buffer(LATENT.capacity, streams=STREAMS, view=view, storage=storage)

    def body(carry, key):
        state, batch = buffer.sample(carry[0], key, SLICES)
        changed = {name: batch.data[name] + 1 for name in WRITTEN}
        return buffer.update(state, batch.index, changed), batch.data

    state, batch = buffer.sample(loops.fill(buffer, LATENT), jax.random.key(0), SLICES)
    assert batch.mask.all()
    return scanned(body, (state, batch.data), count)


def _numpy_rings(count: int) -> dict[str, Runner]:
    """A slice is one run of memory that never wraps, and nothing is allocated on the clock."""
    rows, generator = LATENT.capacity // STREAMS, np.random.default_rng(0)
    ring, batch = (
        {name: np.ones((*leading, *shape), dtype) for name, shape, dtype in LATENT.leaves}
        for leading in ((STREAMS, rows), (SLICES, LENGTH))
    )
    changed = {name: batch[name].copy() for name in WRITTEN}

    def work(fused: bool) -> None:
        starts = generator.integers((STREAMS, rows - LENGTH + 1), size=(SLICES, 2)).tolist()
        places = [(stream, slice(row, row + LENGTH)) for stream, row in starts]
        for name, (i, place) in itertools.product(ring, enumerate(places)):
            batch[name][i] = ring[name][place]
        for name in WRITTEN:
            if not fused:
                np.add(batch[name], 1, out=changed[name])
            for i, place in enumerate(places):
                if fused:
                    np.add(batch[name][i], 1, out=ring[name][place])
                else:
                    ring[name][place] = changed[name][i]

    return {
        "NumPy, changed and then copied": repeated(lambda: work(False), count),
        "NumPy, changed into the ring": repeated(lambda: work(True), count),
    }


def write_back() -> list[Row]:
    host, count = jaxbuf.Host(device_steps=LATENT.capacity // 20, writable=WRITTEN), 8
    ours = {"host": _writing_back(host, count), "device": _writing_back(jaxbuf.Device(), count)}
    times = race(ours | (rings := _numpy_rings(count)))
    title = "16 slices of 65 with latents, written back, `Host`"
    return [
        Row(title, times["host"], "`Device`", times["device"], 1 / 2),
        *(Row(title, times["host"], x, times[x], 1 if "copied" in x else None) for x in rings),
    ]


def dreamer() -> list[Row]:
    flags = ((name, (), "bool") for name in ("is_first", "is_last", "is_terminal"))
    leaves = (*LATENT.leaves, ("image", (64, 64, 3), "uint8"), *flags)
    load = dataclasses.replace(LATENT, leaves=leaves, capacity=5_000_000)
    buffer = jaxbuf.Buffer(
        load.capacity,
        streams=STREAMS,
        view=jaxbuf.Slices(LENGTH, cross_episodes=True),
        sampler=jaxbuf.Online(),
        storage=jaxbuf.Host(device_steps=20_000, writable=WRITTEN),
    )
    device = buffer.memory(load.example()).device / 1e6
    return [Row("DreamerV3, five million steps: device", device, "the goal", 1500, 1, unit="MB")]


for _function in (size, transitions, fill_rate, write_back, dreamer):
    case(f"packed/{_function.__name__.replace('_', '-')}", _function)
