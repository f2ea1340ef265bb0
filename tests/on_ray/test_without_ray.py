"""What can be tested without starting Ray, and so is part of `make test`."""

import asyncio
import concurrent.futures
import importlib.util
import os
import socket
import subprocess
import sys
import threading

import numpy as np
import pytest

import jaxbuf
from tests.on_ray import cluster
from tests.on_ray.rig import LEFT, LONG, steps_of, write
from tests.stateful.test_actors import paced
from tests.support import ROOT

needs_ray = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs Ray")


def test_the_tests_refuse_to_start_ray_beside_a_network(monkeypatch):
    monkeypatch.setattr(socket, "if_nameindex", lambda: [(1, "lo"), (2, "eth0")])
    with pytest.raises(pytest.fail.Exception, match=r"eth0.*make test-ray"):
        cluster.require_no_network()


@pytest.mark.parametrize("unshare", [None, "echo not permitted >&2; exit 1"])
def test_the_launcher_runs_nothing_without_a_namespace(unshare, tmp_path):
    if unshare:
        (tmp_path / "unshare").write_text(f"#!/bin/sh\n{unshare}\n")
        (tmp_path / "unshare").chmod(0o755)
    command = [sys.executable, ROOT / ".ci/without_network.py", sys.executable, "-c", "print(1)"]
    environment = os.environ | {"PATH": str(tmp_path)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=LONG)
    assert (result.returncode, result.stdout) == (77, "") and "was not run" in result.stderr


def test_without_ray_the_import_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.delitem(sys.modules, "jaxbuf.ray", raising=False)
    with pytest.raises(ModuleNotFoundError, match=r"jaxbuf\[ray\]"):
        importlib.import_module("jaxbuf.ray")


@pytest.fixture
def stopped(monkeypatch):
    """Ray is not running, and the test fails if anything tries to start it."""
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    monkeypatch.setattr("ray.init", lambda *_, **__: pytest.fail("Ray was started."))


@needs_ray
def test_neither_a_hub_nor_a_writer_starts_ray(stopped):
    from jaxbuf._step.spec import Spec
    from jaxbuf.ray import Hub, RemoteWriter

    replay = jaxbuf.ReplayBuffer(jaxbuf.Buffer(8, streams=2))
    with pytest.raises(RuntimeError, match=r"Call ray\.init"):
        Hub(replay)
    writer = RemoteWriter(None, LEFT, replay._rules, Spec.of(steps_of(0, 0, 0)), timeout=LONG)
    with pytest.raises(ConnectionError, match="Ray is not running"), writer:
        write(writer, 1, 0)


@pytest.fixture
def mailbox(monkeypatch):
    from jaxbuf.ray import _mailbox

    monkeypatch.setattr(_mailbox, "POLL_SECONDS", 0.001)
    monkeypatch.setattr(_mailbox, "MOST_ANSWERED", 3)
    return _mailbox.Mailbox()


@needs_ray
def test_each_call_to_the_mailbox_may_run_twice(mailbox):
    from jaxbuf.ray._messages import Control, Reply, Request, Waiting

    first, second = (Request("a", number, LEFT, Control.FLUSH) for number in (1, 2))

    async def calls():
        assert await mailbox.ask("a", 1) is None
        assert all([isinstance(await mailbox.put(first), Waiting) for _ in range(2)])
        assert [await mailbox.take(turn) for turn in (0, 0, 1)] == [[first], [first], []]
        await mailbox.reply("a", 1, refusal := Reply(OSError()))
        assert await mailbox.ask("a", 1) == refusal
        await mailbox.put(first)
        assert await mailbox.take(2) == [first]
        await mailbox.reply("a", 1, Reply())
        assert await mailbox.put(first) == Reply()
        await mailbox.put(second)
        await mailbox.put(first)
        await mailbox.reply("a", 1, Reply())
        assert isinstance(await mailbox.ask("a", 2), Waiting) and await mailbox.take(3) == [second]

    asyncio.run(calls())


@needs_ray
def test_the_mailbox_forgets_only_old_writers_that_were_answered(mailbox):
    from jaxbuf.ray._messages import Control, Reply, Request

    async def known_after(names, answered):
        for name in names:
            await mailbox.put(Request(name, 1, LEFT, Control.FLUSH))
            if answered:
                await mailbox.reply(name, 1, Reply())
        return "".join([x for x in "abcdefghij" if await mailbox.ask(x, 1) is not None])

    async def calls():
        assert await known_after("abcde", answered=True) == "cde"
        assert await known_after("fghij", answered=False) == "fghij"

    asyncio.run(calls())


@needs_ray
@pytest.mark.parametrize(
    ("width", "length", "padded"), [(1, 3, 256), (10_000, 3, 4), (1, 300, 300)]
)
def test_batches_of_small_steps_are_padded_to_one_length(width, length, padded):
    from jaxbuf._runtime.adding import NewSteps
    from jaxbuf.ray._batching import StepBatch

    values, ends = np.ones((length, 2, width), np.int32), np.ones((length, 2), bool)
    batch = StepBatch.of(NewSteps([values], ends, None, None, {0: values}, None)).padded()
    assert batch.leaves[0].shape == (padded, 2, width) and len(batch.final[0]) == 2 * length
    assert batch.mask.all(1).tolist() == [True] * length + [False] * (padded - length)


@needs_ray
def test_a_hub_that_has_had_no_steps_yet_counts_as_an_actor():
    from jaxbuf.ray._desk import Desk

    with paced(min_items=100) as replay:
        warm_up = threading.Thread(target=replay.add, args=(np.int32(1),))
        warm_up.start()
        warm_up.join()
        assert replay._pace._deserted("add")
        with concurrent.futures.ThreadPoolExecutor(1) as hub:
            hub.submit(Desk(replay, lambda: False).announce).result()
            assert not replay._pace._deserted("add")
