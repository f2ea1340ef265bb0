"""Applies each operation to a buffer and to the model, and compares all that can be seen."""

import dataclasses
import itertools
import math
import tempfile

import jax
import numpy as np

import jaxbuf
from tests.support.model import FLAGS, Model

EXAMPLE = {
    "number": np.int32(0),  # From 1 in each stream; a closing row holds its step's, negated.
    "stream": np.uint8(0),
    "obs": np.zeros(2, np.int16),
    "reward": np.float32(0),
    "note": np.int32(0),  # What `update` writes.
}
BATCH = 6
PRIORITIES = np.float32([0, 0.25, 0.5, -1.5, 3, -7, 20, np.nan, np.inf])


@dataclasses.dataclass(frozen=True)
class Calls:
    """The forms of call that a run makes. Each form is a program to compile."""

    final: tuple = (True,)
    mask: tuple = (True,)
    lengths: tuple = (None, 5, 31)  # None is `add`.
    shapes: tuple = ((BATCH,), (3, 2))
    gammas: tuple = (None,)
    ns: tuple = (None,)
    online: tuple = (True,)
    halves: bool = False  # Whether each sample is also made by draw and read.
    priority: tuple = (None,)  # What comes with a write: None, "each" or "one".
    leaves: tuple = (None,)  # What `leaves=` is, where a call has it.
    views: tuple = ()  # Other views to read and update in, each with its `stack`.


class Lockstep:
    def __init__(self, buffer, stack, calls, folder, seed):
        self.buffer, self.calls, self.folder = buffer, calls, folder
        self.state, self.model = buffer.init(EXAMPLE), Model(buffer, EXAMPLE, stack)
        self.rng = np.random.default_rng(seed)
        self.end_rate = self.pick((0.03, 0.15, 0.3, 0.7))
        self.speeds = self.rng.choice((0.15, 0.7, 1.0), self.model.streams)
        self.numbers = np.zeros(self.model.streams, np.int32)
        self.sampled, self.goals, self.named = [], [], []  # Pairs of an index and its rows.
        self.supplied = 0

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def key(self):
        return self.rng.integers(2**32, size=2, dtype=np.uint32)

    def run(self, operations):
        for name in operations:
            getattr(self, name)()
            stats, expected = jax.device_get(self.buffer.stats(self.state)), self.model.stats()
            assert {name: stats[name] for name in expected} == expected
            assert stats["device_rows"] + stats["host_rows"] + stats["disk_rows"] == stats["size"]
        self.buffer.close(self.state)

    def write(self):
        calls, rng = self.calls, self.rng
        length = self.pick(calls.lengths[:-1] * 3 + calls.lengths[-1:])
        shape = (length or 1, self.model.streams)
        masked = self.pick(calls.mask)
        mask = rng.random(shape) < (self.speeds if masked else 1)
        if masked and len(calls.lengths) == 1:  # Short writes too, from the one program.
            mask[self.pick((1, 1, 2, 5, length)) :] = False
        terminated, truncated = rng.random((2, *shape)) < self.end_rate / 2
        number = self.numbers + np.cumsum(mask, 0, dtype=np.int32)
        self.numbers = number[-1]
        steps = {
            "number": np.where(mask, number, np.int32(999_999)),
            "stream": np.broadcast_to(np.arange(shape[1], dtype=np.uint8), shape),
            "obs": rng.integers(1, 30_000, (*shape, 2), np.int16),
            "reward": rng.integers(1, 9, shape).astype(np.float32),
            "note": rng.integers(1, 99, shape, np.int32),
        }
        final = None
        if self.pick(calls.final) and not isinstance(self.buffer.view, jaxbuf.Steps):
            final = {"number": -number, "stream": steps["stream"], "obs": -steps["obs"]}
        priority = np.full(shape, np.nan, np.float32)
        if form := self.pick(calls.priority):
            # They grow, so that the highest so far changes in the middle of a write.
            priority = rng.choice(PRIORITIES, shape) * (number + 1).astype(np.float32)
            priority = priority if form == "each" else np.full(shape, priority[0, 0])
        for time, live in enumerate(mask):
            self.model.note_priorities(priority[time, live] if form else [])
            for stream in np.flatnonzero(live).tolist():
                at = (time, stream)
                step, last = (x and {k: v[at] for k, v in x.items()} for x in (steps, final))
                ends = bool(terminated[at]), bool(truncated[at])
                self.model.add(stream, step, *ends, last, priority[at])

        flags = {"terminated": terminated, "truncated": truncated, "final": final}
        flags["mask"] = mask if masked else None
        axes = (slice(None) if length else 0, slice(None) if self.buffer.streams else 0)
        steps, flags = jax.tree.map(lambda x: x[axes], (steps, flags))
        method = self.buffer.extend if length else self.buffer.add
        priority = {None: None, "each": priority[axes], "one": float(priority[0, 0])}[form]
        self.state = method(self.state, steps, **flags, priority=priority)

    def truncate(self):
        mask = self.rng.random(self.model.streams) < 0.7
        self.state = self.buffer.truncate(self.state, mask if self.buffer.streams else mask[0])
        for stream in np.flatnonzero(mask):
            self.model.truncate(stream)

    def clear(self):
        self.state = self.buffer.clear(self.state)
        self.model.clear()

    def checkpoint(self):
        with tempfile.TemporaryDirectory(dir=self.folder) as folder:
            jaxbuf.save(f"{folder}/saved", self.buffer, self.state)
            self.buffer.close(self.state)
            self.state = jaxbuf.restore(f"{folder}/saved", self.buffer, EXAMPLE)

    def reopen(self):
        path = f"{tempfile.mkdtemp(dir=self.folder)}/saved"
        jaxbuf.save(path, self.buffer, self.state)
        self.buffer.close(self.state)
        self.buffer, self.state = jaxbuf.open(path)

    def sample(self):
        shape, online = self.pick(self.calls.shapes), self.pick(self.calls.online)
        transitions = isinstance(self.buffer.view, jaxbuf.Transitions)
        gamma = self.pick(self.calls.gammas) if transitions else None
        options = {"gamma": gamma, "n": self.pick(self.calls.ns) if transitions else None}
        before, key, leaves = self.state, self.key(), self.pick(self.calls.leaves)
        self.state, batch = self.buffer.sample(
            before, key, shape, **options, online=online, leaves=leaves
        )
        if self.calls.halves:
            state, drawn = self.buffer.draw(before, key, shape, online=online, leaves=leaves)
            halves = self.buffer.read(state, drawn, **options, leaves=leaves)
            jax.tree.map(np.testing.assert_array_equal, halves, (self.state, batch))
        batch = jax.tree.map(lambda x: np.asarray(x).reshape(-1, *x.shape[len(shape) :]), batch)
        assert len(batch.mask) == math.prod(shape)
        rows = self.identify(batch.data.first if transitions else batch.data, batch.mask)
        for begin in range(0, len(rows), shape[-1]):
            part = slice(begin, begin + shape[-1])
            probability, epoch_end = self.model.accept(rows[part], online)
            np.testing.assert_allclose(batch.probability[part], probability, rtol=1e-4)
            assert batch.epoch_end[part].tolist() == epoch_end
        compare(batch, [self.model.item(row, **options) for row in rows], leaves)
        self.sampled.append((batch.index, rows))
        self.supplied += sum(row is not None for row in rows)

    def identify(self, data, mask):
        """The model's first row of each item."""
        known = {(x.stream, x.data["number"]): x for rows in self.model.history for x in rows}
        firsts = (x.reshape(len(x), -1)[:, 0] for x in (data["stream"], data["number"], mask))
        return [known[s, n] if supplied else None for s, n, supplied in zip(*firsts, strict=True)]

    def earlier(self, *others):
        """An index, mostly the newest, and its rows."""
        if not self.sampled:
            self.sample()
        return self.pick([self.sampled[-1], self.sampled[-1], self.pick(self.sampled), *others])

    def read(self):
        index, rows = self.earlier(*self.goals[-1:] * 2)  # A goal's row need not start an item.
        self.read_in(index, rows, None, self.model)

    def read_in(self, index, rows, view, model):
        leaves = self.pick(self.calls.leaves)
        self.state, batch = self.buffer.read(self.state, index, view=view, leaves=leaves)
        rows = [row if model.readable(row) else None for row in rows]
        compare(jax.device_get(batch), [model.item(row) for row in rows], leaves)
        chance = 1 / max(self.model.stats()["num_items"], 1)
        np.testing.assert_allclose(batch.probability, [chance * bool(x) for x in rows], rtol=1e-6)

    def update_priorities(self):
        index, rows = self.earlier(*self.goals[-1:], *self.named[-1:])  # Some start no item.
        given = priorities = self.rng.choice(PRIORITIES, len(rows))
        if self.pick(self.calls.priority) == "one":
            given, priorities = float(priorities[0]), [priorities[0]] * len(rows)
        self.state = self.buffer.update_priorities(self.state, index, given)
        self.model.update_priorities(rows, priorities)

    def update(self):
        self.update_in(*self.earlier(), None, self.model)

    def update_in(self, index, rows, view, model):
        item = model.item(None)
        shape = (len(rows), len(item)) if isinstance(item, list) else (len(rows),)
        notes, mask = self.rng.integers(100, 10**6, shape, np.int32), self.rng.random(shape) < 0.8
        self.state = self.buffer.update(self.state, index, {"note": notes}, mask=mask, view=view)
        rows = [row if view is None or model.readable(row) else None for row in rows]
        model.update(rows, "note", notes.reshape(len(rows), -1), mask.reshape(len(rows), -1))

    def name(self):
        """Checks the counts, and names rows by positions in, at the ends of and beyond them."""
        counts = (x(self.state, per_stream=True) for x in (self.buffer.size, self.buffer.num_items))
        assert [x.tolist() for x in counts] == self.model.counts()
        rows, streams = self.pick((False, True)), range(self.model.streams)
        stream = self.rng.choice([*streams] * 8 + [-1, len(streams)], BATCH)
        listed = self.model.rows_of if rows else self.model.items_of
        count = np.array([len(listed(s % len(streams))) for s in stream])
        position = self.rng.integers(-count - 1, count + 1)
        position[:2] = self.pick((0, 1, -count[0])), self.pick((-1, -2, -3, count[1] - 1))
        index = self.buffer.index(self.state, stream, position, rows=rows)
        named = [self.model.at(s, p, rows) for s, p in zip(stream, position, strict=True)]
        self.named.append((index, named))

    def in_some_view(self):
        """An index that `name` has made, mostly just now, its rows, a view and its model."""
        self.name()
        index, rows = self.pick([self.named[-1], self.named[-1], self.pick(self.named)])
        view, stack = self.pick([(None, None), *self.calls.views])
        return index, rows, view, self.model.through(view, stack) if view else self.model

    def read_named(self):
        self.read_in(*self.in_some_view())

    def update_named(self):
        self.update_in(*self.in_some_view())

    def relabel(self):
        def function(steps):
            return {"note": steps["note"] % 1000 * 3 + steps["number"]}

        self.state = self.buffer.relabel(self.state, function)
        self.model.relabel(function)

    def go_through(self):
        model = self.model.through(jaxbuf.Steps(), {})
        only = self.pick((None, int(self.rng.integers(model.streams))))
        streams = [model.rows_of(s) for s in range(model.streams) if only in (None, s)]
        pieces = [rows[i : i + 7] for rows in streams for i in range(0, len(rows), 7)]
        grouped = itertools.groupby(itertools.chain(*streams), lambda row: row.episode[0])
        leaves = self.pick(self.calls.leaves)
        options = {"stream": only, "leaves": leaves}
        for batches, expected in (
            (self.buffer.iter_rows(self.state, **options, max_rows=7), pieces),
            (self.buffer.iter_episodes(self.state, **options), [[*x] for _, x in grouped]),
        ):
            for batch, rows in zip(batches, expected, strict=True):
                assert all(type(x) is np.ndarray for x in jax.tree.leaves(batch))
                compare(batch, [model.step(row) for row in rows], leaves)

    def sample_future(self):
        (index, rows), gamma = self.earlier(), self.pick(self.calls.gammas)
        options = {"gamma": gamma, "leaves": self.pick(self.calls.leaves)}
        self.state, batch = self.buffer.sample_future(self.state, self.key(), index, **options)
        batch = jax.device_get(batch)
        goals = self.identify(batch.data, batch.mask)
        for row, goal, probability in zip(rows, goals, batch.probability, strict=True):
            chances = self.model.futures(row, gamma)
            whole = {x: p for x, p in chances.items() if self.model.frames_stored(x)}
            if not chances or whole != chances:  # A goal that has lost frames is masked.
                whole[None] = 0.0
            assert goal in whole
            np.testing.assert_allclose(probability, whole[goal], rtol=1e-4, atol=1e-30)
        compare(batch, [self.model.step(goal) for goal in goals], options["leaves"])
        self.goals.append((batch.index, goals))

    def shift(self):
        index, rows = self.earlier(*self.goals[-1:])
        remaining = self.buffer.remaining(self.state, index)
        assert remaining.tolist() == [self.model.remaining(row) for row in rows]
        offsets = self.rng.choice([*range(-6, 7), 40, -40, 2**40, -(2**40)], (2, len(rows)))
        moved = self.buffer.shift(self.state, index, offsets)
        expected = [self.model.shifted(*x) for own in offsets for x in zip(rows, own, strict=True)]
        flat = jax.tree.map(lambda x: np.asarray(x).reshape(-1), moved)
        steps = jaxbuf.Steps()
        self.read_in(flat, expected, steps, self.model.through(steps, {}))


def compare(batch, items, leaves=None):
    """Asserts that a flat batch holds the model's items, and only these `leaves` of them."""

    def is_step(node):
        return isinstance(node, dict) and node.keys() == EXAMPLE.keys()

    def chosen(node):
        return {k: x if k in leaves else None for k, x in node.items()} if is_step(node) else node

    def stack(trees):
        return jax.tree.map(lambda *x: np.array(x), *trees)

    expected = stack([stack(item) if isinstance(item, list) else item for item in items])
    actual = {name: getattr(batch, name) for name in ("data", "mask", "inside", *FLAGS)}
    expected.setdefault("inside", None)
    if leaves is not None:
        expected = jax.tree.map(chosen, expected, is_leaf=is_step)
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    pairs = zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True)
    for (path, got), wanted in pairs:
        close = np.allclose if got.dtype.kind == "f" else np.array_equal
        assert got.shape == wanted.shape and close(got, wanted), (path, got, wanted)
