"""Kills a saving run at random moments, and checks what it restores each time.

    python benchmarks/kill.py 200

Each life is a forked process. It restores the newest checkpoint, compares every row with what it
must hold, and then trains and saves asynchronously until it gets SIGKILL. The parent
imports JAX but never starts it, so a life pays for one compilation and no import. One leaf is
stored as it is, one is compressed, and one is writable: sampling a row stamps it with the tick.
"""

import argparse
import collections
import contextlib
import io
import itertools
import logging
import multiprocessing
import pathlib
import random
import tempfile
import time
import warnings

import jax
import numpy as np
import orbax.checkpoint as ocp

import jaxbuf
from jaxbuf.__main__ import main as command

PERIODS = np.array([1, 1, 2, 7], np.int32)  # A stream takes a step at every n-th tick.
STREAMS, ROWS, DRAWS = len(PERIODS), 128, 512
PATIENCE = 600


def step(stream, number, tick):
    """Steps that hold their own stream and number in every word, and were written at `tick`."""
    name = (number * STREAMS + stream).astype(np.int32)
    obs = name[..., None] * 31 + np.arange(512, dtype=np.int32)
    return {"name": name, "obs": obs, "frame": obs // 8, "stamp": stamp(name, tick)}


def stamp(name, tick):
    return (name + tick)[..., None] + np.arange(64, dtype=np.int32)


def taken(tick):
    """The steps that each stream has taken before `tick`."""
    return -(-tick // PERIODS)


def check(data, tick):
    """The names of some sampled rows, which must be whole and among those stored at `tick`."""
    number, stream = np.divmod(np.asarray(data["name"]), STREAMS)
    stamped = np.asarray(data["stamp"])[:, 0] - np.asarray(data["name"])
    jax.tree.map(np.testing.assert_array_equal, data, step(stream, number, stamped))
    # A tick stamps a row with a chance of 63% or more, so an old stamp is an update that was lost.
    if not ((stamped <= tick) & (stamped > tick - 32)).all():
        raise AssertionError(f"A row's stamp is not the one that it had at tick {tick}.")
    age = taken(tick)[stream] - number
    if not ((age >= 1) & (age <= ROWS)).all():
        raise AssertionError(f"A row is not among those stored at tick {tick}.")
    return set(np.asarray(data["name"]).tolist())


def live(root, parent):
    """Restores and checks, and then trains and saves for ever. Reports ticks to the parent."""
    jax.config.update("jax_disable_most_optimizations", True)
    warnings.filterwarnings("ignore", ".*leftover chunks")
    logging.disable(logging.WARNING)
    capacity = STREAMS * ROWS
    storage = jaxbuf.Disk(
        root / "work", device_steps=capacity // 4, compress="frame", writable="stamp"
    )
    buffer = jaxbuf.Buffer(capacity, streams=STREAMS, storage=storage)
    example = step(np.int32(0), np.int32(0), 0)
    options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
    manager = ocp.CheckpointManager(root / "saved", options=options)

    @jax.jit
    def train(state, steps, mask, key, now):
        state, batch = buffer.sample(buffer.add(state, steps, mask=mask), key, DRAWS)
        return buffer.update(state, batch.index, {"stamp": stamp(batch.data["name"], now)}), batch

    def advance(state, tick, mask, seed):
        now = tick + int(mask.any())
        steps = step(np.arange(STREAMS), taken(tick), now)
        return train(state, steps, mask, np.array([0, seed], np.uint32), now)

    if start := manager.latest_step() or 0:
        state = manager.restore(start, args=jaxbuf.RestoreArgs(buffer, example))
    else:
        state = buffer.init(example)
    seen, idle = set(), np.zeros(STREAMS, bool)
    for seed in range(100):
        state, batch = advance(state, start, idle, seed)
        if len(seen) == np.minimum(taken(start), ROWS).sum():
            break
        seen |= check(batch.data, start)
    else:
        raise AssertionError(f"Rows are missing from the checkpoint of tick {start}.")
    parent.send(start)

    saving = start
    for tick in itertools.count(start):
        state, batch = advance(state, tick, tick % PERIODS == 0, tick)
        check(batch.data, tick + 1)
        if tick - saving >= ROWS // 3 and not manager.is_saving_in_progress():
            manager.wait_until_finished()
            parent.send(saving)
            saving = tick + 1
            manager.save(saving, args=jaxbuf.SaveArgs(buffer, state))


def one_life(root, promised, rng):
    """Checks a restore and kills the run. Returns the last tick that it reported as saved."""
    context = multiprocessing.get_context("fork")
    reports, sender = context.Pipe(duplex=False)
    child = context.Process(target=live, args=(root, sender))
    child.start()
    sender.close()

    def report():
        if not reports.poll(PATIENCE):
            raise SystemExit("The run hangs.")
        return reports.recv()

    try:
        if (restored := report()) < promised:
            raise SystemExit(f"Tick {promised} was saved, but tick {restored} was restored.")
        # The kill falls anywhere between the starts of two saves, however slow the machine is.
        report()
        began = time.monotonic()
        saved = report()
        time.sleep(rng.uniform(0, time.monotonic() - began))
        if not child.is_alive():
            raise EOFError
    except EOFError:
        raise SystemExit("The run failed.") from None
    finally:
        child.kill()
        child.join()
    with contextlib.suppress(EOFError):
        while True:
            saved = reports.recv()
    return saved


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kills", type=int, nargs="?", default=200)
    parser.add_argument("--directory", help="where to work; by default a temporary folder")
    arguments = parser.parse_args()
    rng, hits = random.Random(), collections.Counter()
    with tempfile.TemporaryDirectory(dir=arguments.directory) as folder:
        root = pathlib.Path(folder)
        saved = one_life(root, 0, rng)
        for kills in range(1, arguments.kills + 1):
            hits["save"] += any(root.glob("saved/*tmp*"))
            hits["chunk"] += any(root.glob("work/*/chunk-*.partial"))
            with contextlib.redirect_stdout(io.StringIO()):
                command(["clean", str(root / "work")])
            if any(root.glob("work/*/chunk-*")):
                raise SystemExit("clean left a dead run's chunks.")
            saved = one_life(root, saved, rng)
            print(
                f"{kills} of {arguments.kills} kills restored whole; {hits['save']} left half a "
                f"checkpoint, {hits['chunk']} half a chunk; at tick {saved}",
                flush=True,
            )


if __name__ == "__main__":
    main()
