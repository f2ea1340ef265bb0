"""A call that reads and raises leaves a `ReplayBuffer` as it was: it goes on like its twin."""

import contextlib
import itertools

import jax
import numpy as np
import pytest

import jaxbuf
from jaxbuf._offload.host import registry
from tests.support.devices import assert_same

SAMPLERS = [jaxbuf.Uniform(), jaxbuf.WithoutReplacement(), jaxbuf.Online(None)]
STEPS = 240
STORAGES = {"traced": jaxbuf.Device(), "run": jaxbuf.Host(device_steps=8)}
"""By when the transform raises. `Device` does not wait for a program to see whether it fails."""


class Flaky:
    """A transform that raises while it is `broken`, either when it is traced or when it runs."""

    def __init__(self, when):
        self.when = when
        self.broken = False

    def __call__(self, data):
        if self.when == "traced":
            return self.check(data)
        return jax.pure_callback(self.check, jax.ShapeDtypeStruct(data.shape, data.dtype), data)

    def check(self, data):
        if self.broken:
            raise RuntimeError("The transform is broken.")
        return data

    @contextlib.contextmanager
    def failing(self):
        self.broken = True
        with pytest.raises(Exception, match="transform is broken"):
            yield
        self.broken = False


@pytest.fixture
def filled():
    """Makes buffers whose steps hold their own number, and closes them after the test."""
    with contextlib.ExitStack() as stack:

        def make(sampler, storage=None, **options):
            buffer = jaxbuf.Buffer(256, sampler=sampler, storage=storage or jaxbuf.Device())
            replay = stack.enter_context(jaxbuf.ReplayBuffer(buffer, batch_size=8, **options))
            replay.extend(np.arange(STEPS, dtype=np.int32))
            return replay

        yield make


def take(replay, count):
    return list(itertools.islice(replay, count))


def assert_goes_on_like(replay, twin):
    assert len(replay) == len(twin)
    assert_same(replay.sample(), twin.sample())
    assert_same(take(replay, 3), take(twin, 3))


@pytest.mark.parametrize("sampler", SAMPLERS, ids=repr)
@pytest.mark.parametrize(("when", "before"), [("traced", 0), ("run", 0), ("run", 2)])
@pytest.mark.quick_cases(
    "run-0-Online(fallback=None)", "run-2-Online(fallback=None)", "traced-0-WithoutReplacement()"
)
def test_a_loop_whose_transform_raises_loses_no_batch(when, before, sampler, filled):
    transform = Flaky(when)
    replay = filled(sampler, STORAGES[when], transform=transform, prefetch=True)
    twin = filled(sampler, prefetch=True)
    assert_same(take(replay, before), take(twin, before))
    for _ in range(2):
        with transform.failing():
            take(replay, 1)
    assert_goes_on_like(replay, twin)


@pytest.mark.parametrize("when", ["traced", "run"])
def test_a_sample_whose_transform_raises_takes_nothing_from_a_queue(when, filled):
    transform = Flaky(when)
    replay = filled(jaxbuf.Online(None), STORAGES[when], transform=transform)
    with transform.failing():
        replay.sample()
    assert_goes_on_like(replay, filled(jaxbuf.Online(None)))


def test_a_loop_that_raises_uses_none_of_the_samples_per_insert(filled):
    def batches_allowed(replay):
        for count in itertools.count():
            try:
                replay.draw(timeout=0)
            except TimeoutError:
                return count

    transform = Flaky("traced")
    options = {"prefetch": True, "samples_per_insert": 0.25}
    replay = filled(jaxbuf.Uniform(), transform=transform, **options)
    with transform.failing():
        take(replay, 1)
    assert batches_allowed(replay) == batches_allowed(filled(jaxbuf.Uniform(), **options)) == 8


def test_steps_that_were_staged_before_a_loop_that_raises_are_kept(filled):
    transform = Flaky("run")
    replay = filled(jaxbuf.Online(None), STORAGES["run"], transform=transform, prefetch=True)
    take(replay, 1)
    for step in range(STEPS, STEPS + 8):
        replay.add(np.int32(step))
    with transform.failing():
        take(replay, 1)
    found = np.concatenate([batch.data for batch in take(replay, STEPS // 8)])
    assert found.tolist() == list(range(8, STEPS + 8))


@contextlib.contextmanager
def chunks_damaged(directory, damage):
    """Damages every chunk file under `directory`, and mends them afterwards."""
    contents = {file: file.read_bytes() for file in directory.rglob("chunk-*")}
    assert contents
    for file in contents:
        if damage == "missing":
            file.unlink()
        else:
            file.write_bytes(contents[file][:-1])
    yield
    for file in contents:
        file.write_bytes(contents[file])


def oldest(replay):
    return replay.index(0, np.arange(8))


CALLS = {
    "sample": lambda replay: replay.sample(),
    "read": lambda replay: replay.read(oldest(replay)),
    "sample_future": lambda replay: replay.sample_future(oldest(replay)),
    "iterate": lambda replay: take(replay, 1),
}


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """One directory for all cases, so that they share their compiled programs."""
    return tmp_path_factory.mktemp("work")


@pytest.mark.parametrize("damage", ["missing", "cut short"])
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.quick_cases(
    "native-sample-missing", "native-read-missing", "native-sample_future-missing"
)
def test_a_damaged_chunk_fails_only_the_call_that_needs_it(call, damage, path, work, filled):
    replay = filled(jaxbuf.Online(None), jaxbuf.Disk(work, device_steps=8), prefetch=True)
    twin = filled(jaxbuf.Online(None), prefetch=True)
    jax.block_until_ready(replay.state)
    registry.drain()  # Until a chunk has been written, it is read from memory.
    with chunks_damaged(work, damage), pytest.raises(Exception, match=f"chunk.*{damage}"):
        CALLS[call](replay)
    assert_same(CALLS[call](replay), CALLS[call](twin))
    assert_goes_on_like(replay, twin)


def test_an_error_that_comes_after_the_program_has_started_is_raised_by_the_call(work, filled):
    @jax.jit
    def slowly(index):
        """Returns the index, but not at once, so that JAX can only queue a read of it."""
        square = jax.lax.fori_loop(
            0, 100, lambda _, x: jax.numpy.sin(x @ x), np.eye(256, dtype="f")
        )
        return jax.tree.map(lambda x: x + (square.max() > 2).astype(x.dtype), index)

    replay = filled(jaxbuf.Online(None), jaxbuf.Disk(work, device_steps=8))
    index = oldest(replay)
    jax.block_until_ready(slowly(index))
    registry.drain()
    with chunks_damaged(work, "missing"):
        for _ in range(2):  # The first read is slow to start, since it has to be compiled.
            with pytest.raises(Exception, match=r"chunk.*missing"):
                replay.read(slowly(index))
    assert replay.read(index).data.tolist() == list(range(8))
    assert_goes_on_like(replay, filled(jaxbuf.Online(None)))
