"""Steps that hold their own number, and a run that knows which of them its buffer must hold."""

import atexit
import contextlib
import copy
import os
import pathlib
import shutil
import subprocess
import sys
import tempfile

import jax
import jax.numpy as jnp
import numpy as np

import jaxbuf
from jaxbuf._offload.host import registry
from tests.support import ROOT

STREAMS, ROWS, STRIDE = 4, 128, 4
CAPACITY, SHARE = STREAMS * ROWS, 128

# The directory is part of a buffer, so tests that share one share their compiled programs.
SCRATCH = pathlib.Path(tempfile.mkdtemp(prefix="jaxbuf-tests-"))
atexit.register(shutil.rmtree, SCRATCH, ignore_errors=True)
WORK = SCRATCH / "work"


def make(storage, **changes):
    return jaxbuf.Buffer(**{"capacity": CAPACITY, "streams": STREAMS, "storage": storage} | changes)


DEVICE = make(jaxbuf.Device())
HOST = make(jaxbuf.Host(device_steps=SHARE))
DISK = make(jaxbuf.Disk(WORK, device_steps=SHARE))


def steps_named(name):
    """The steps with these int32 names. Every leaf depends on the name."""
    obs = name[..., None] * 7 + np.arange(300, dtype=np.int32) + name[..., None] // 256
    return {"name": name, "obs": obs.astype(np.uint8), "half": (name % 199).astype(jnp.bfloat16)}


EXAMPLE = jax.tree.map(lambda x: x[0], steps_named(np.zeros(1, np.int32)))
ROW_BYTES = sum(x.nbytes for x in EXAMPLE.values())


def assert_same(ours, theirs):
    """Equal structure, dtypes and bits."""

    def same(x, y):
        assert (x.dtype, x.shape) == (y.dtype, y.shape)
        assert np.asarray(x).tobytes() == np.asarray(y).tobytes(), (x, y)

    jax.tree.map(same, ours, theirs)


_RUNS = []


def close_runs():
    """Closes the runs of the test that has just ended, as far as their states can be read."""
    while _RUNS:
        run = _RUNS.pop()
        for state in (run.state, run.first_state):
            with contextlib.suppress(RuntimeError, ValueError, TypeError):
                run.buffer.close(state)


class Run:
    """A state, and how many steps each stream has taken. Runs with other `tag`s share no step."""

    def __init__(self, buffer=DISK, tag=0):
        self.buffer, self.tag, self.state = buffer, tag, buffer.init(EXAMPLE)
        self.taken = np.zeros(buffer.streams, np.int32)
        self.first_state = self.state
        _RUNS.append(self)

    def with_store(self):
        """Makes its store now, and not when the first block leaves the device."""
        storage = self.state._contents.storage
        storage["handle"] = jnp.asarray(registry.branch(np.asarray(storage["handle"]), lanes=1))
        return self

    def names(self, stream, number):
        return np.asarray((self.tag << 27) + 1 + number * len(self.taken) + stream, np.int32)

    def advance(self, count, stride=STRIDE):
        """Adds `count` steps to each stream, or `count[s]` to stream s, in extends of `stride`."""
        goal, stream = self.taken + np.asarray(count, np.int32), np.arange(len(self.taken))
        while (self.taken < goal).any():
            number = self.taken + np.arange(stride)[:, None]
            steps = steps_named(self.names(stream, number))
            state = self.buffer.extend(self.state, steps, mask=number < goal)
            self.state = jax.block_until_ready(state)
            self.taken = np.minimum(self.taken + stride, goal)
        return self

    def expected(self):
        rows = self.buffer.capacity // len(self.taken)
        spans = (np.arange(max(0, n - rows), n) for n in self.taken)
        return np.sort(np.concatenate([self.names(s, x) for s, x in enumerate(spans)]))

    def draw(self, seed=0):
        """A batch's data, whose rows must be whole and among the expected ones."""
        self.state, batch = self.buffer.sample(self.state, np.array([0, seed], np.uint32), 2048)
        data = jax.device_get(batch.data)
        assert np.asarray(batch.mask).all()
        assert_same(data, steps_named(data["name"]))
        assert np.isin(data["name"], self.expected()).all()
        return data

    def check(self):
        """The buffer yields every step that it must hold, and no other."""
        missing = self.expected()
        for seed in range(20):
            if not len(missing := np.setdiff1d(missing, self.draw(seed)["name"])):
                return self
        raise AssertionError(f"Never drawn: {missing}")

    def copy(self, **changes):
        other = copy.copy(self)
        vars(other).update(changes, first_state=None)
        _RUNS.append(other)
        return other

    def save(self, path):
        """Saves, and returns a record of this moment to `restore` from."""
        jaxbuf.save(path, self.buffer, self.state)
        return self.copy(state=None, path=path)

    def restore(self, buffer=None, path=None):
        buffer = buffer or self.buffer
        return self.copy(buffer=buffer, state=jaxbuf.restore(path or self.path, buffer, EXAMPLE))

    def close(self):
        self.buffer.close(self.state)

    @property
    def store(self):
        return store_of(self.state)

    @property
    def folder(self):
        return self.store.folder.path

    def chunks(self):
        """Its chunk files, once nothing is being written."""
        self.store.drain()
        return sorted(self.folder.glob("chunk-*"))


def assert_equal_to_the_device_at_every_chunk_edge(buffer):
    ours, theirs = Run(buffer), Run(DEVICE)
    for seed, count in enumerate([[1, 1, 1, 1]] * 50 + [[13, 5, 1, 0]] * 15):
        assert_same(ours.advance(count).draw(seed), theirs.advance(count).draw(seed))
    ours.close()


def store_of(state):
    return registry.find(np.asarray(state._contents.storage["handle"])).store


def files_in(folder):
    return sorted(x for x in pathlib.Path(folder).rglob("*") if x.is_file())


def flip(path, at=-1):
    """Changes one bit of a file, and not of the other links to it."""
    contents = bytearray(path.read_bytes())
    contents[at] ^= 1
    path.unlink()
    path.write_bytes(contents)


def start(*arguments, devices=1, **options):
    """A Python process that finds jaxbuf and these helpers."""
    paths = [pathlib.Path(jaxbuf.__file__).parents[1], ROOT, os.environ.get("PYTHONPATH")]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(str(x) for x in paths if x),
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": str(devices),
    }
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, env=environment, text=True, stdout=subprocess.PIPE, **options)


def output_of(*arguments, devices=1):
    """What a Python process prints. It must succeed."""
    with start(*arguments, devices=devices, stderr=subprocess.STDOUT) as process:
        try:
            output, _ = process.communicate(timeout=900)
        finally:
            process.kill()
    assert process.returncode == 0, output
    return output
