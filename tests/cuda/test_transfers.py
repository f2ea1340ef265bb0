"""Only the bytes that are due cross the stand-in's bus, and a draw moves them ahead of its read."""

import dataclasses
import time

import jax
import numpy as np
import pytest

import jaxbuf
from tests.support import cuda
from tests.support.disk_rig import assert_same
from tests.support.native import needs_library

pytestmark = needs_library
STREAMS, ROWS, SHARE, WIDTH, ITEMS = 2, 256, 64, 40_000, 32
BLOCK = SHARE // 8
SMALL = 1000
"""A bound on a call's handle, counters and names of rows."""
FIXED, WRITABLE = (
    jaxbuf.Buffer(
        STREAMS * ROWS, streams=STREAMS, storage=jaxbuf.Host(device_steps=STREAMS * SHARE, **x)
    )
    for x in ({}, {"writable": "wide"})
)


def steps(numbers):
    return {"wide": np.asarray(numbers, np.int32)[..., None] + np.zeros(WIDTH // 4, np.int32)}


def add(buffer, state, time, **flags):
    return jax.block_until_ready(buffer.add(state, steps([time, time + 1000]), **flags))


@pytest.fixture
def filled(card):
    """Makes states with so many steps in each stream, and closes them."""
    made = []

    def fill(buffer, count):
        made.append((buffer, state := buffer.init(steps(0))))
        for time_step in range(count):
            state = add(buffer, state, time_step)
        card.reset()
        return state

    yield fill
    for buffer, state in made:
        buffer.close(state)


def far_items(index, count):
    return int((np.asarray(index.slot) < count - SHARE).sum())


def about(found, due):
    return due <= found <= due + SMALL


def test_an_add_moves_no_row_until_a_block_is_due_and_then_only_that(filled, card):
    state = filled(FIXED, SHARE - 1)
    state = add(FIXED, state, 0, mask=np.array([True, False]))
    assert about(card.downloaded, 0) and card.waits == 1
    card.reset()
    add(FIXED, state, 0, mask=np.array([True, False]))
    assert about(card.downloaded, STREAMS * BLOCK * WIDTH) and about(card.uploaded, 0)


def test_a_stream_without_a_whole_block_sends_nothing(filled, card):
    state = filled(FIXED, 0)
    for time_step in range(SHARE + 1):
        card.reset()
        state = add(FIXED, state, time_step, mask=np.array([False, True]))
    assert about(card.downloaded, BLOCK * WIDTH)


@pytest.mark.parametrize("count", [SHARE, SHARE + 20, ROWS])
def test_a_sample_uploads_only_its_far_rows(count, filled, card):
    state, _ = jax.block_until_ready(FIXED.sample(filled(FIXED, count), jax.random.key(1), ITEMS))
    card.reset()
    _, batch = jax.block_until_ready(FIXED.sample(state, jax.random.key(0), ITEMS))
    assert_same(batch.data, steps(batch.index.slot + 1000 * batch.index.stream))
    assert about(card.uploaded, far_items(batch.index, count) * WIDTH)
    assert about(card.downloaded, 0) and card.waits == 1


def test_a_sample_uploads_no_leaf_that_it_does_not_ask_for(filled, card):
    state = filled(FIXED, ROWS)
    state, drawn = FIXED.draw(state, jax.random.key(0), ITEMS, leaves=[])
    _, batch = jax.block_until_ready(FIXED.read(state, drawn, leaves=[]))
    assert far_items(batch.index, ROWS) and not card.uploaded


def test_an_update_downloads_only_the_rows_that_were_handed_over(filled, card):
    state = filled(WRITABLE, SHARE + BLOCK)
    slots = np.array([0, 3, BLOCK, BLOCK - 1, SHARE, SHARE + 1])
    index = WRITABLE.index(state, 1, slots)
    state = jax.block_until_ready(WRITABLE.update(state, index, steps(-slots)))
    assert about(card.downloaded, 3 * WIDTH)
    assert_same(WRITABLE.read(state, index)[1].data, steps(-slots))


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


@pytest.mark.parametrize("adds", [0, 30])
def test_a_draw_uploads_its_batch_and_the_read_only_what_has_left_since(adds, filled, card):
    count = SHARE + 50
    state, drawn = FIXED.draw(filled(FIXED, count), jax.random.key(0), ITEMS)
    ahead = far_items(drawn.index, count) * WIDTH
    wait_until(lambda: card.uploaded_ahead == ahead)
    for time_step in range(count, count + adds):
        state = add(FIXED, state, time_step)
    card.reset()
    _, batch = jax.block_until_ready(FIXED.read(state, drawn))
    assert_same(batch.data, steps(drawn.index.slot + 1000 * drawn.index.stream))
    since = far_items(drawn.index, count + adds) * WIDTH - ahead
    assert card.copied_on_card == ahead > 0 and about(card.uploaded, since)
    assert (since > 0) == (adds > 0)


def test_draws_may_be_read_in_any_order_twice_or_never_in_bounded_memory(filled, card):
    state, draws = filled(FIXED, ROWS), []
    for seed in range(40):
        state, drawn = FIXED.draw(state, jax.random.key(seed), ITEMS)
        draws.append(drawn)
    jax.block_until_ready(state)
    assert card.pinned_bytes <= 5 * 2 * ITEMS * WIDTH
    for number, was_kept in ((38, True), (36, True), (38, False), (35, False), (39, True)):
        before = card.copied_on_card
        _, batch = FIXED.read(state, drawn := draws[number])
        assert_same(batch.data, steps(drawn.index.slot + 1000 * drawn.index.stream))
        assert (card.copied_on_card > before) == was_kept


def test_each_of_many_buffers_keeps_its_own_draws(filled, card):
    states = [filled(FIXED, 2 * SHARE) for _ in range(5)]
    draws = [[FIXED.draw(x, jax.random.key(i), ITEMS)[1] for x in states] for i in range(2)]
    for state, drawn in zip(2 * states, jax.block_until_ready(draws[0] + draws[1]), strict=True):
        card.reset()
        jax.block_until_ready(FIXED.read(state, drawn))
        assert card.copied_on_card and about(card.uploaded, 0)


@pytest.mark.parametrize("count", [SHARE, ROWS], ids=["all_near", "too_large"])
def test_a_draw_with_nothing_to_fetch_or_too_much_keeps_no_memory(count, filled, card):
    state = filled(FIXED, count)
    if count == ROWS:
        cuda.limit_pinned_memory(7 * ITEMS * WIDTH)
    for seed in range(6):
        state, _ = jax.block_until_ready(FIXED.draw(state, jax.random.key(seed), ITEMS))
    assert card.pinned_bytes <= (2 * ITEMS * WIDTH if count == SHARE else 0)
    assert not card.uploaded_ahead


def test_a_draw_of_another_state_or_before_an_update_is_never_taken(filled, card):
    first, second = filled(FIXED, ROWS), filled(FIXED, 0)
    for time_step in range(ROWS):
        second = add(FIXED, second, time_step + 5000)
    _, drawn = jax.block_until_ready(FIXED.draw(first, jax.random.key(0), ITEMS))
    names = drawn.index.slot + 1000 * drawn.index.stream
    assert_same(FIXED.read(second, drawn)[1].data, steps(names + 5000))

    state, drawn = WRITABLE.draw(filled(WRITABLE, ROWS), jax.random.key(0), ITEMS)
    state = WRITABLE.update(state, drawn.index, steps(-names))
    assert_same(WRITABLE.read(state, drawn)[1].data, steps(-names))


def test_a_read_with_another_n_fetches_only_the_rows_that_differ(card):
    view = jaxbuf.Transitions(3, gamma=0.5)
    buffer = dataclasses.replace(FIXED, view=view)
    numbers = np.arange(ROWS)[:, None] + [0, 1000]
    data = steps(numbers) | {"reward": np.ones((ROWS, STREAMS), np.float32)}
    state = buffer.init(jax.tree.map(lambda x: x[0, 0], data))
    state = buffer.extend(state, data, terminated=False)
    state, drawn = buffer.draw(state, jax.random.key(0), ITEMS)
    jax.block_until_ready(state)
    card.reset()
    state, batch = jax.block_until_ready(buffer.read(state, drawn, n=2))
    names = drawn.index.slot + 1000 * drawn.index.stream
    assert_same(batch.data.first["wide"], steps(names)["wide"])
    assert_same(batch.data.next["wide"], steps(names + 2)["wide"])
    assert card.uploaded // WIDTH == far_items(drawn.index, ROWS - 2) > 0
    buffer.close(state)


def test_a_warm_loop_pins_no_more_memory(filled, card):
    state, drawn = FIXED.draw(filled(FIXED, ROWS), jax.random.key(0), ITEMS)
    for turn in range(60):
        if turn == 20:
            card.reset()
        state, following = FIXED.draw(add(FIXED, state, turn), jax.random.key(turn), ITEMS)
        state, _ = jax.block_until_ready(FIXED.read(state, drawn))
        drawn = following
    assert card.copied_on_card and not card.pinned_bytes and not card.unpinned_copies
