"""What needs a process of its own: `python -m tests.support.disk_scenarios NAME [ARGUMENT]`."""

import contextlib
import functools
import os
import resource
import sys
import warnings

if sys.argv[1:2] == ["one_core"] and hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # Before JAX sizes its thread pools.

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxbuf
from tests.support.disk_rig import ROWS, SCRATCH, SHARE, WORK, Run, assert_same, make

LAP_ROWS = 16
NOBODY = 65534


@functools.cache
def laps(storage, count):
    """All batches of one program that makes a buffer and laps its fastest stream `count` times."""
    rates = np.array([1.0, 0.9, 0.4, 0.02], np.float32)
    buffer = make(storage, capacity=4 * LAP_ROWS, view=jaxbuf.Slices(3, cross_episodes=True))

    def add(carry):
        state, time, stop = carry
        name = time * 4 + jnp.arange(4, dtype=np.int32)
        step = {"name": name, "bytes": jnp.stack([name, name >> 8], 1).astype(np.uint8)}
        mask = jax.random.uniform(jax.random.key(time), (4,)) < rates
        return buffer.add(state, step, mask=mask), time + 1, stop

    def iteration(carry, number):
        state, time = carry
        stop = time + 1 + number % 31
        state, time, _ = lax.while_loop(lambda x: x[1] < x[2], add, (state, time, stop))

        def sample(state):
            return buffer.sample(state, jax.random.key(number), 16)

        nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(sample, state)[1])
        state, batch = lax.cond(number % 5 != 0, sample, lambda x: (x, nothing), state)
        return (state, time), batch

    @jax.jit
    def train():
        state = buffer.init({"name": np.int32(0), "bytes": np.zeros(2, np.uint8)})
        return lax.scan(iteration, (state, np.int32(0)), jnp.arange(count + 31, dtype=np.int32))

    (state, time), batches = train()
    assert time >= count * LAP_ROWS
    buffer.close(state)
    return jax.device_get(batches)


def large_operands(storage):
    """Batches from a loop whose hand-overs and reads each pass more than 100 KiB to the host."""
    buffer = make(storage, capacity=256)

    def iteration(state, time):
        name = time * 4 + jnp.arange(4, dtype=np.int32)
        state = buffer.add(state, {"wide": name[:, None] + jnp.arange(8192)[None], "name": name})
        return buffer.sample(state, jax.random.key(time), 8)[0], None

    def train(state):
        state, _ = lax.scan(iteration, state, jnp.arange(150, dtype=np.int32))
        return buffer.sample(state, jax.random.key(0), 64)[1]

    state = buffer.init({"wide": np.zeros(8192, np.int32), "name": np.int32(0)})
    return jax.device_get(jax.jit(train, donate_argnums=0)(state))


def one_core(count):
    disk = jaxbuf.Disk(WORK, device_steps=32)
    assert_same(large_operands(disk), large_operands(jaxbuf.Device()))
    if count := int(count):
        assert_same(laps(disk, count), laps(jaxbuf.Device(), count))


@contextlib.contextmanager
def full_disk(run):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (16, before[1]))
    try:
        yield "File too large"
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextlib.contextmanager
def read_only(run):
    """Root ignores permissions, so it becomes another user meanwhile."""
    folders, root = (run.folder, WORK, SCRATCH), os.geteuid() == 0
    for folder in folders:
        folder.chmod(0o555)
    if root:
        os.setreuid(0, NOBODY)
    try:
        yield "Permission denied"
    finally:
        if root:
            os.setreuid(0, 0)
        for folder in folders:
            folder.chmod(0o755)


def failing_disk():
    for fault in (full_disk, read_only):
        run, path = Run().advance(2 * ROWS).check(), SCRATCH / fault.__name__
        saved = run.save(path)

        # Room comes back in time: nothing is lost, and there is one warning.
        with warnings.catch_warnings(record=True) as caught, fault(run) as cause:
            warnings.simplefilter("always")
            run.advance(32).check()
            run.store.drain()
        (warning,) = (str(x.message) for x in caught if "chunk" in str(x.message))
        assert cause in warning and str(run.folder) in warning
        run.advance(8).save(path.with_suffix(".later")).restore().check().close()
        run.check().advance(ROWS).check()
        assert {x.suffix for x in run.chunks()} == {".npy"}

        with warnings.catch_warnings(), fault(run) as cause:
            warnings.simplefilter("ignore")
            for attempt in (Run, saved.restore):
                with pytest.raises(Exception, match=f"(?i)cannot write to {WORK}: {cause}"):
                    jax.block_until_ready(attempt().state)
            with pytest.raises(OSError, match=cause) as refusal:
                run.save(path.with_suffix(".refused"))
            assert str(path) in str(refusal.value)
            run.check()
            folder = run.folder
            with pytest.raises(Exception, match=f"{folder}/chunk-.*{cause}.*backlog"):
                run.advance(ROWS)

        assert not path.with_suffix(".refused").exists()
        assert not list(SCRATCH.glob(f"{path.name}.refused*/**/*.npy"))
        saved.restore().check().advance(ROWS).check().save(path.with_suffix(".refused"))


def neighbour(directory):
    """Fills a buffer, and then trains and checks again for each line of input."""
    run = Run(make(jaxbuf.Disk(directory, device_steps=SHARE)), tag=1)
    while True:
        run.advance(ROWS + 8).check().chunks()
        print(run.folder, flush=True)
        if not sys.stdin.readline():
            return


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
