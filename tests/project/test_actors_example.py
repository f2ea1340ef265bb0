"""`examples/actors.py`, with real processes."""

import concurrent.futures
import importlib
import multiprocessing
import time

import pytest

from tests.support import ROOT


@pytest.fixture
def example(monkeypatch, lenient):
    pytest.importorskip("gymnasium")
    pytest.importorskip("optax")
    monkeypatch.syspath_prepend(ROOT / "examples")
    yield importlib.import_module("actors")
    assert not multiprocessing.active_children()


def test_the_actors_add_what_the_ratio_asks_for(example):
    returns, added = example.train(200, min_items=100)
    assert (
        abs(added - 100 - 200 * example.BATCH / example.SAMPLES_PER_INSERT) <= 2 * example.ROLLOUT
    )
    assert 0 < sum(returns) <= added  # CartPole pays 1 for each step.


def test_a_killed_actor_ends_the_run(example):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        run = pool.submit(example.train, 10**6, actors=1)
        while not (run.done() or (children := multiprocessing.active_children())):
            time.sleep(0.01)
        children[0].kill()
        assert "closed" in str(run.exception(120))


@pytest.mark.full
@pytest.mark.optimized
def test_learns(example):
    assert sum(example.train(10_000)[0][-10:]) / 10 > 100  # Random actions get about 22.
