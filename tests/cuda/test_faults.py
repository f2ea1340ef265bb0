"""Each call of the driver fails in turn, and the stand-in notices a wait that is left out."""

import re

import jax
import numpy as np
import pytest

import jaxbuf
from tests.support import cuda
from tests.support.native import needs_library

pytestmark = needs_library
STORAGE = jaxbuf.Host(device_steps=8, writable="latent")
BUFFER = jaxbuf.Buffer(32, storage=STORAGE)
EXAMPLE = {"fixed": np.int32(0), "latent": np.int32(0)}
NUMBERS = np.arange(1, 13, dtype=np.int32)
OUT_OF_MEMORY = 2


def scenario():
    """Makes every kind of call, and returns whether the batches were right."""
    state = empty = BUFFER.init(EXAMPLE)
    try:
        for numbers in NUMBERS.reshape(2, -1):
            state = BUFFER.extend(state, {"fixed": numbers, "latent": numbers})
        state, drawn = jax.block_until_ready(BUFFER.draw(state, jax.random.key(0), 64))
        state, batch = jax.block_until_ready(BUFFER.read(state, drawn))
        state = BUFFER.update(state, batch.index, {"latent": -batch.data["latent"]})
        state, again = jax.block_until_ready(BUFFER.read(state, drawn))
        jax.block_until_ready(BUFFER.clear(state))
    finally:
        BUFFER.close(empty)
    expected = NUMBERS[np.asarray(drawn.index.slot)]
    found = [batch.data["fixed"], batch.data["latent"], again.data["fixed"], -again.data["latent"]]
    return all(np.array_equal(x, expected) for x in found)


def test_each_call_of_the_driver_fails_in_turn_and_the_error_names_it(card):
    assert scenario()
    failed = set()
    for number in range(card.calls):
        card.reset(new_cards=True).failing_call = number
        with pytest.raises(Exception, match="The CUDA driver's") as raised:
            scenario()
        function = card.failed.decode()
        assert f"{function} failed with CUDA_ERROR_UNKNOWN (999)" in str(raised.value)
        failed.add(function)
        card.reset()
        assert scenario(), f"after {function} had failed"
    declared = re.findall(r"X\((cu\w+),", (cuda.SOURCES / "driver.h").read_text())
    assert failed == set(declared) - {"cuGetErrorName"}


def test_a_draw_without_room_on_the_card_leaves_the_work_to_its_read(card):
    card.failing, card.error = b"cuMemAlloc", OUT_OF_MEMORY
    assert scenario()
    assert card.failed and not card.uploaded_ahead


def test_a_host_that_can_pin_no_memory_is_asked_once_and_gives_the_same_batches(card):
    card.failing, card.error = b"cuMemHostAlloc", OUT_OF_MEMORY
    assert scenario() and card.failed
    card.reset()
    assert scenario() and card.unpinned_copies and not card.pinned_bytes


def is_right():
    try:
        return scenario()
    except (RuntimeError, ValueError):
        return False


@pytest.mark.parametrize("wait", ["cuStreamSynchronize", "cuStreamWaitEvent"])
def test_a_missing_wait_is_caught(wait, card):
    assert is_right()
    card.reset(new_cards=True).skipped = wait.encode()
    assert not is_right()


def test_memory_that_is_reused_too_early_is_caught(card):
    # A rival takes the host's or the card's memory of a read whose copies are still queued. Which
    # of the two it gets changes from one run to the next.
    card.has_rival = True
    assert all(is_right() for _ in range(3))
    card.reset(new_cards=True).has_rival = True
    card.skipped = b"cuEventSynchronize"
    assert not is_right()


def test_a_closed_state_cannot_read_the_batch_that_it_drew(card):
    state = BUFFER.extend(BUFFER.init(EXAMPLE), dict.fromkeys(EXAMPLE, NUMBERS))
    state, drawn = jax.block_until_ready(BUFFER.draw(state, jax.random.key(0), 64))
    fixed = jax.jit(lambda state: BUFFER.read(state, drawn)[1].data["fixed"])
    BUFFER.close(state)
    with pytest.raises(Exception, match="it was closed"):
        jax.block_until_ready(fixed(state))


def test_the_hosts_own_errors_arrive(card):
    steps = dict.fromkeys(EXAMPLE, NUMBERS)
    state = BUFFER.extend(BUFFER.init(EXAMPLE), steps)
    old = jax.tree.map(lambda x: x.copy(), state)
    state = jax.block_until_ready(BUFFER.extend(state, steps))
    with pytest.raises(Exception, match="superseded"):
        jax.block_until_ready(BUFFER.extend(old, steps))
    BUFFER.close(state)
