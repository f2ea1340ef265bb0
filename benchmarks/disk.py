"""The disk tier and checkpoints at size. The files go where `TMPDIR` says. Linux only."""

import dataclasses
import functools
import itertools
import mmap
import os
import pathlib
import shutil
import tempfile
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jaxbuf
from benchmarks import loops
from benchmarks.harness import Row, Runner, case, race, repeated
from benchmarks.workloads import ATARI, Workload
from jaxbuf._files import mapping
from jaxbuf._offload.host import registry

STREAMS, BATCH, PIECE = 16, 256, 4000


def disk_buffer(load: Workload, directory, share: int) -> jaxbuf.Buffer:
    return jaxbuf.Buffer(
        load.capacity, streams=STREAMS, storage=jaxbuf.Disk(directory, device_steps=share)
    )


def filled(buffer: jaxbuf.Buffer, load: Workload):
    state = jax.block_until_ready(loops.fill(buffer, load))
    registry.drain()
    return state


def sampling(buffer: jaxbuf.Buffer, state):
    """A function that samples from Python, and waits for the batch."""
    keys = itertools.cycle(list(jax.random.split(jax.random.key(0), 1000)))
    return lambda: buffer.sample(state, next(keys), BATCH)[1].mask.block_until_ready()


def evict(directory) -> None:
    """Drops the files under `directory` from this process's maps and from the page cache."""
    for line in pathlib.Path("/proc/self/maps").read_text().splitlines():
        if str(directory) in line:
            begin, end = (int(x, 16) for x in line.split()[0].split("-"))
            mapping._libc().madvise(begin, end - begin, mmap.MADV_DONTNEED)
    for path in pathlib.Path(directory).rglob("*.npy"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def after(prepare, runner: Runner) -> Runner:
    def run() -> float:
        prepare()
        return runner()

    return run


def _write_plain(path: pathlib.Path, rows: int) -> None:
    piece = ATARI.random(PIECE)["obs"]
    with path.open("wb") as file:
        for _ in range(rows // PIECE):
            file.write(piece.data)
        os.fsync(file.fileno())


def fill_rate() -> list[Row]:
    with tempfile.TemporaryDirectory() as name:
        root, share = pathlib.Path(name), ATARI.capacity // 20
        buffer, states = disk_buffer(ATARI, root, share), []
        steps = jax.device_put(ATARI.random(PIECE // STREAMS, STREAMS))

        def reset() -> None:
            while states:
                buffer.close(states.pop())
            (root / "plain").unlink(missing_ok=True)
            os.sync()

        def ours() -> None:
            state = buffer.init(ATARI.example())
            for _ in range(ATARI.capacity // PIECE):
                state = buffer.extend(state, steps)
            states.append(jax.block_until_ready(state))
            registry.drain()
            os.sync()

        def plain() -> None:
            _write_plain(root / "plain", ATARI.capacity - share)

        times = race({x.__name__: after(reset, repeated(x, 1)) for x in (ours, plain)}, 3)
        reset()
    return [
        Row(
            "Atari: fill and sync",
            times["ours"] / 1e3,
            "plain writes",
            times["plain"] / 1e3,
            0.7,
            unit="ms",
        )
    ]


def cold_reads() -> list[Row]:
    with tempfile.TemporaryDirectory() as name:
        root, generator = pathlib.Path(name), np.random.default_rng(0)
        buffer = disk_buffer(ATARI, root / "ours", ATARI.capacity // 20)
        state = filled(buffer, ATARI)
        _write_plain(root / "plain.npy", ATARI.capacity)
        plain = np.memmap(root / "plain.npy", np.uint8, "r", shape=(ATARI.capacity, 84 * 84))
        work = {
            "ours": sampling(buffer, state),
            "plain": lambda: plain[generator.integers(len(plain), size=BATCH)],
        }
        times = race({name: after(lambda: evict(root), repeated(x, 1)) for name, x in work.items()})
        buffer.close(state)
    return [Row("Atari: 256 rows, cold", times["ours"], "`numpy.memmap`", times["plain"], 10)]


def cold_ahead(cores: str, layer: Callable) -> list[Row]:
    """A compiled loop that reads a cold batch, and then repeats `layer` for as long again."""
    iterations, weights = 20, jnp.full((64, 64), 1 / 64)

    def update(x, rounds):
        return jax.lax.fori_loop(0, rounds, lambda _, x: layer(x), x)

    with tempfile.TemporaryDirectory() as name:
        buffer = disk_buffer(ATARI, name, ATARI.capacity // 20)
        state, seeds = filled(buffer, ATARI), itertools.count()

        @functools.partial(jax.jit, static_argnums=0)
        def loop(mode, state, key, rounds):
            def body(carry, key):
                state, drawn, x = carry
                if mode == "ahead":
                    state, following = buffer.draw(state, key, BATCH)
                    (state, batch), drawn = buffer.read(state, drawn), following
                elif mode == "sample":
                    state, batch = buffer.sample(state, key, BATCH)
                if mode != "update":
                    x += batch.data["obs"][:64, 0, :64] / 255
                return (state, drawn, update(x, rounds)), None

            keys = jax.random.split(key, iterations + 1)
            state, drawn = buffer.draw(state, keys[0], BATCH)
            return jax.lax.scan(body, (state, drawn, weights), keys[1:])[0][2]

        def runner(mode: str, rounds: int) -> Runner:
            def work() -> None:
                loop(mode, state, jax.random.key(next(seeds)), rounds).block_until_ready()

            return after(lambda: evict(name), lambda: repeated(work, 1)() / iterations)

        first = race({"read": runner("sample", 0), "update": runner("update", 200)}, 5)
        rounds = round(200 * first["read"] / first["update"])
        modes = {x: runner(x, rounds) for x in ("ahead", "sample", "update")}
        times = race(modes | {"read": runner("sample", 0)})
        buffer.close(state)
    longer, title = max(times["read"], times["update"]), f"Atari, cold: an update on {cores}"
    return [
        Row(f"{title}, drawn ahead", times["ahead"], "the longer of the two", longer, 1 / 1.25),
        Row(f"{title}, with `sample`", times["sample"], "the longer of the two", longer),
    ]


def warm_reads() -> list[Row]:
    import torch
    from tensordict import TensorDict
    from torchrl import data as rl

    with tempfile.TemporaryDirectory() as name:
        buffer = disk_buffer(ATARI, f"{name}/ours", ATARI.capacity // 20)
        state = filled(buffer, ATARI)
        storage = rl.LazyMemmapStorage(ATARI.capacity, scratch_dir=f"{name}/torchrl")
        peer = rl.TensorDictReplayBuffer(storage=storage, batch_size=BATCH)
        steps = TensorDict(jax.tree.map(torch.from_numpy, ATARI.random(PIECE)), [PIECE])
        for _ in range(ATARI.capacity // PIECE):
            peer.extend(steps)
        os.sync()
        work = {"ours": sampling(buffer, state), "peer": peer.sample}
        for draw in work.values():  # Until the pages are cached and mapped, for both.
            repeated(draw, 4000)()
        times = race({name: repeated(draw, 200) for name, draw in work.items()})
        buffer.close(state)
    return [Row("Atari: 256 rows, warm", times["ours"], "TorchRL, memmap", times["peer"], 1)]


def anonymous_megabytes() -> float:
    """This process's memory, without the page cache that its maps show."""
    lines = pathlib.Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("RssAnon")) * 1024 / 1e6


def ten_times() -> list[Row]:
    with tempfile.TemporaryDirectory() as name:
        runners, used, opened = {}, {}, []
        # The first buffer also pays for what JAX allocates once.
        for label, capacity in (("first", 60_000), ("small", 60_000), ("large", 600_000)):
            load, before = dataclasses.replace(ATARI, capacity=capacity), anonymous_megabytes()
            buffer = disk_buffer(load, name, 30_000)
            opened.append((buffer, filled(buffer, load)))
            runners[label] = repeated(sampling(*opened[-1]), 200)
            runners[label]()
            used[label] = anonymous_megabytes() - before
        os.sync()
        times = race(runners)
        for buffer, state in opened:
            buffer.close(state)
    return [
        Row(
            "Atari: 256 rows, warm",
            times["large"],
            "a tenth of the capacity",
            times["small"],
            1 / 2,
        ),
        Row(
            "Atari: process memory",
            used["large"],
            "a tenth of the capacity",
            used["small"],
            unit="MB",
        ),
    ]


def incremental() -> list[Row]:
    def files(folder: pathlib.Path) -> dict[int, int]:
        return {x.stat().st_ino: x.stat().st_size for x in folder.rglob("*") if x.is_file()}

    with tempfile.TemporaryDirectory() as name:
        root = pathlib.Path(name)
        buffer = disk_buffer(ATARI, root / "work", ATARI.capacity * 3 // 100)
        state = filled(buffer, ATARI)
        jaxbuf.save(root / "1", buffer, state)
        state = buffer.extend(state, ATARI.random(ATARI.capacity // 100 // STREAMS, STREAMS))
        jaxbuf.save(root / "2", buffer, state)
        earlier = files(root / "1")
        new = sum(size for inode, size in files(root / "2").items() if inode not in earlier)
        buffer.close(state)
    whole = ATARI.capacity * ATARI.row_bytes
    return [
        Row(
            "Atari: checkpoint after 1% new steps",
            new / 1e6,
            "the whole buffer",
            whole / 1e6,
            10,
            unit="MB",
        )
    ]


def checkpoints() -> list[Row]:
    import orbax.checkpoint as ocp

    load = dataclasses.replace(ATARI, capacity=10**9 // ATARI.row_bytes)
    buffer = jaxbuf.Buffer(load.capacity, streams=STREAMS)
    state = filled(buffer, load)
    with tempfile.TemporaryDirectory() as name, ocp.StandardCheckpointer() as orbax:
        ours, theirs = pathlib.Path(name, "ours"), pathlib.Path(name, "orbax")

        def saving(path: pathlib.Path, save) -> Runner:
            return after(
                lambda: (shutil.rmtree(path, ignore_errors=True), os.sync()), repeated(save, 1)
            )

        runners = {
            "save": saving(ours, lambda: jaxbuf.save(ours, buffer, state)),
            "their save": saving(
                theirs, lambda: (orbax.save(theirs, state), orbax.wait_until_finished())
            ),
            "restore": repeated(
                lambda: jax.block_until_ready(jaxbuf.restore(ours, buffer, load.example())), 1
            ),
            "their restore": repeated(
                lambda: jax.block_until_ready(orbax.restore(theirs, state)), 1
            ),
        }
        times = {name: x / 1e3 for name, x in race(runners, 3).items()}
    return [
        Row(
            f"1 GB on the device: {x}",
            times[x],
            "Orbax's defaults",
            times[f"their {x}"],
            2,
            unit="ms",
        )
        for x in ("save", "restore")
    ]


_CASES = (fill_rate, cold_reads, warm_reads, ten_times, incremental, checkpoints)
for _function in _CASES:
    case(f"disk/{_function.__name__.replace('_', '-')}", _function)
# XLA spreads a matrix product over all cores. A small sine leaves one free, as a GPU would.
case("disk/cold-ahead-one", cold_ahead, "one core", jnp.sin)
case("disk/cold-ahead-all", cold_ahead, "all cores", lambda x: jnp.tanh(x @ x / 64))
