"""A slow, obvious model of what a buffer promises. It shares no code with jaxbuf.

It never forgets a row: each stream is a list of episodes, and "stored" means among the newest
`rows`. It reads only the public arguments of a `Buffer`. A step is a flat dict of NumPy values.
"""

import collections
import copy
import dataclasses
import math

import numpy as np

import jaxbuf

FLAGS = ("terminated", "truncated", "first", "final")


@dataclasses.dataclass(eq=False)
class Row:
    data: dict
    stream: int
    position: int
    episode: list = dataclasses.field(repr=False)
    offset: int  # In its episode.
    terminated: bool = False
    truncated: bool = False
    final: bool = False
    priority: float | None = None  # The one that came with its step.

    @property
    def first(self):
        return self.offset == 0


def ended(episode):
    return episode[-1].terminated or episode[-1].truncated or episode[-1].final


class Model:
    """An item is named by its first `Row`. `stack` maps leaves to `jaxbuf.Stack`s."""

    def __init__(self, buffer, example, stack):
        self.view, self.sampler, self.stack = buffer.view, buffer.sampler, stack
        self.streams = buffer.streams or 1
        self.rows = buffer.capacity // self.streams
        self.zeros = {name: np.zeros_like(value) for name, value in example.items()}
        self.online = isinstance(self.sampler, jaxbuf.Online)
        self.chance = self.sampler.fallback if self.online else self.sampler
        self.clear()

    def through(self, view, stack):
        """The same rows in another view, to read or to update."""
        other = copy.copy(self)
        other.view, other.stack = view, stack
        return other

    # Writing

    def clear(self):
        self.history = [[] for _ in range(self.streams)]
        self.starts = [[] for _ in range(self.streams)]  # Every one so far, overwritten or not.
        self.priority, self.max_priority, self.ignored = {}, 1.0, 0
        self.served, self.turn = set(), 0
        self.epoch_left, self.epoch_unseen = 0, set()

    def note_priorities(self, priorities):
        """Takes the priorities of one step of all streams, before any of those is added."""
        if isinstance(self.chance, jaxbuf.Prioritized):
            usable = [abs(float(x)) for x in priorities if math.isfinite(x)]
            self.max_priority = max([self.max_priority, *usable])
            self.ignored += len(priorities) - len(usable)

    def add(self, stream, step, terminated, truncated, final=None, priority=math.nan):
        history = self.history[stream]
        episode = history[-1].episode if history and not ended(history[-1].episode) else []

        def append(data, **flags):
            episode.append(Row(data, stream, len(history), episode, len(episode), **flags))
            history.append(episode[-1])

        append(dict(step), terminated=terminated, truncated=truncated and not terminated)
        history[-1].priority = abs(float(priority)) if math.isfinite(priority) else None
        if final is not None and (terminated or truncated):
            append(self.zeros | final, final=True)
        self._admit(stream)

    def truncate(self, stream):
        history = self.history[stream]
        if history and not ended(history[-1].episode):
            history[-1].truncated = True
            self._admit(stream)

    def _admit(self, stream):
        starts = self.starts[stream]
        for row in self.history[stream][starts[-1].position + 1 if starts else 0 :]:
            if self.covered(row):
                starts.append(row)
                self.priority[row] = self.max_priority if row.priority is None else row.priority

    def update_priorities(self, rows, priorities):
        if not isinstance(self.chance, jaxbuf.Prioritized):
            return
        items, given = set(self.items()), collections.defaultdict(list)
        for row, priority in zip(rows, priorities, strict=True):
            if self.stored(row) and not math.isfinite(priority):
                self.ignored += 1
            elif row in items:
                given[row].append(abs(float(priority)))
        for row, values in given.items():
            self.priority[row] = max(values)
            self.max_priority = max(self.max_priority, *values)

    def update(self, starts, name, values, mask):
        """`values` and `mask` are `[items, rows of an item]`."""
        timed = isinstance(self.view, jaxbuf.Slices | jaxbuf.Episodes)
        for start, new, wanted in zip(starts, values, mask, strict=True):
            if self.stored(start):
                rows = self.covered(start, strides=False) if timed else [start]
                for row, value, write in zip(rows, new, wanted, strict=False):
                    if write:
                        row.data[name] = value

    def relabel(self, function):
        for stream in range(self.streams):
            for row in self.rows_of(stream):
                if not row.final:
                    row.data |= function(row.data)

    # Positions

    def rows_of(self, stream):
        return self.history[stream][-self.rows :]

    def items_of(self, stream):
        return [row for row in self.starts[stream] if self.past_stored(row)]

    def at(self, stream, position, rows):
        """The row that a position names, or None."""
        if not 0 <= stream < self.streams:
            return None
        found = self.rows_of(stream) if rows else self.items_of(stream)
        return found[position] if -len(found) <= position < len(found) else None

    def counts(self):
        """Each stream's `size` and `num_items`."""
        items = self.queue if self.online and self.chance is None else self.items_of
        return [[len(x(s)) for s in range(self.streams)] for x in (self.rows_of, items)]

    # Views

    def stored(self, row):
        return row is not None and row in self.history[row.stream][-self.rows :]

    def frames_stored(self, row):
        most = max((stack.frames for stack in self.stack.values()), default=1)
        return self.stored(row.episode[max(0, row.offset - most + 1)])

    def past_stored(self, row):
        """Whether no earlier row that the item needs has been overwritten."""
        earliest = row.episode[max(0, row.offset + min(self._offsets()))]
        return self.frames_stored(row) and self.stored(earliest)

    def _offsets(self):
        named = self.view.offsets if isinstance(self.view, jaxbuf.Windows) else ()
        return [0, *(x for _, offsets in named for x in offsets)]

    def readable(self, row):
        return self.stored(row) and self.past_stored(row) and self.covered(row, strides=False)

    def covered(self, row, strides=True):
        """The rows of the item that starts at `row`: none if it is no start."""
        view, rest = self.view, row.episode[row.offset :]
        if isinstance(view, jaxbuf.Steps):
            return [row]
        if isinstance(view, jaxbuf.Episodes):
            return rest[: view.max_length] if row.first and ended(rest) else []
        if isinstance(view, jaxbuf.Transitions):
            known = len(rest) > view.n or ended(rest)
            return self._transition_steps(row) if known else []
        if isinstance(view, jaxbuf.Windows):
            known = len(rest) > max(self._offsets()) or ended(rest)
            return [row] if known and not row.final else []
        stride = view.stride if strides else 1
        if view.cross_episodes:
            rows = self.history[row.stream][row.position : row.position + view.length]
            return rows if len(rows) == view.length and row.position % stride == 0 else []
        if row.final or row.offset % stride:
            return []
        return rest[: view.length] if len(rest) >= view.length or (view.pad and ended(rest)) else []

    def _transition_steps(self, row):
        """A step counts if it terminated, or if its successor is known."""
        rest = row.episode[row.offset :]
        return [x for x in rest[: self.view.n] if x.terminated or x is not rest[-1]]

    def items(self):
        return [row for stream in range(self.streams) for row in self.items_of(stream)]

    def step(self, row):
        """What a batch holds for one row, or for None."""
        data = dict(self.zeros if row is None else row.data)
        for name, stack in self.stack.items():
            frames = []
            for back in reversed(range(stack.frames)):
                if row is None or (back > row.offset and stack.fill == "zeros"):
                    frames.append(self.zeros[name])
                else:
                    frames.append(row.episode[max(0, row.offset - back)].data[name])
            data[name] = np.stack(frames, stack.axis)
        flags = {name: row is not None and getattr(row, name) for name in FLAGS}
        return {"data": data, "mask": row is not None, **flags}

    def item(self, start, gamma=None, n=None):
        """What a batch holds for one item, or for None. For slices, a list over time."""
        view, rows = self.view, self.covered(start, strides=False) if start else []
        if isinstance(view, jaxbuf.Steps):
            return self.step(start)
        if isinstance(view, jaxbuf.Windows):
            return self._windows(start)
        if not isinstance(view, jaxbuf.Transitions):
            length = view.length if isinstance(view, jaxbuf.Slices) else view.max_length
            return [self.step(row) for row in rows + [None] * (length - len(rows))]
        gamma, item = view.gamma if gamma is None else gamma, self.step(start)
        rows, following, discount = rows[:n], None, 0.0
        factors = [gamma * float(view.discount(x.data) if view.discount else 1) for x in rows]
        if start:
            following = start.episode[min(start.offset + len(rows), len(start.episode) - 1)]
            discount = 0.0 if rows[-1].terminated else math.prod(factors)
            item |= {"terminated": rows[-1].terminated, "truncated": rows[-1].truncated}
        reward = sum(math.prod(factors[:k]) * float(x.data["reward"]) for k, x in enumerate(rows))
        reward = None if view.reward is None else reward
        data = jaxbuf.Transition(
            item["data"], self.step(following)["data"], reward, discount, len(rows)
        )
        return item | {"data": data}

    def _windows(self, start):
        view, item = self.view, self.step(start)
        item["inside"] = dict.fromkeys(self.zeros)
        episode = start.episode if start else []
        steps = [row for row in episode if not row.final]
        for (name,), offsets in view.offsets:
            rows = episode if (name,) in view.final else steps
            places = [start.offset + x if start else -1 for x in offsets]
            inside = [0 <= place < len(rows) for place in places]
            values = [
                rows[np.clip(place, 0, len(rows) - 1)].data[name]
                if within or (start and view.fill == "edge")
                else self.zeros[name]
                for place, within in zip(places, inside, strict=True)
            ]
            item["data"][name], item["inside"][name] = np.stack(values), np.array(inside)
        if start and steps[-1].offset - start.offset <= max(self._offsets()):
            item |= {"terminated": steps[-1].terminated, "truncated": steps[-1].truncated}
        return item

    def remaining(self, row):
        return len(row.episode) - 1 - row.offset if self.stored(row) else 0

    def shifted(self, row, offset):
        if not self.stored(row):
            return None
        rows = [x for x in row.episode if self.stored(x)]
        return rows[min(max(rows.index(row) + offset, 0), len(rows) - 1)]

    def futures(self, row, gamma):
        """The chance of each later row of the episode."""
        later = row.episode[row.offset + 1 :] if self.stored(row) else []
        return _normalized({x: (gamma or 1.0) ** (x.offset - row.offset) for x in later})

    # Samplers

    def probabilities(self):
        """The chance of each item in one draw from `Uniform` or `Prioritized`."""
        items, sampler = self.items(), self.chance
        if isinstance(sampler, jaxbuf.Prioritized):
            mass = {row: (self.priority[row] + sampler.eps) ** sampler.alpha for row in items}
        elif sampler.over == "episodes":
            siblings = collections.Counter(row.episode[0] for row in items)
            mass = {row: 1 / siblings[row.episode[0]] for row in items}
        else:
            mass = dict.fromkeys(items, 1.0)
        return _normalized(mass)

    def _unserved(self, stream):
        view = self.view
        every = math.ceil(view.length / view.stride) if isinstance(view, jaxbuf.Slices) else 1
        return [row for row in self.starts[stream][::every] if row not in self.served]

    def queue(self, stream):
        return [row for row in self._unserved(stream) if self.past_stored(row)]

    def dequeue(self):
        """The next fresh item, or None."""
        for stream in [*range(self.turn, self.streams), *range(self.turn)]:
            if waiting := self.queue(stream):
                self.served.add(waiting[0])
                self.turn = (stream + 1) % self.streams
                return waiting[0]
        return None

    def stats(self):
        size = sum(len(history[-self.rows :]) for history in self.history)
        stats = {"size": size, "num_items": len(self.items())}
        if isinstance(self.chance, jaxbuf.Prioritized):
            stats |= {"max_priority": self.max_priority, "ignored_priorities": self.ignored}
        if self.online:
            queued = sum(len(self.queue(stream)) for stream in range(self.streams))
            unserved = sum(len(self._unserved(stream)) for stream in range(self.streams))
            stats |= {"queued": queued, "dropped": unserved - queued}
            if self.chance is None:
                stats["num_items"] = queued
        return stats

    def accept(self, drawn, online=True):
        """Asserts that one batch may hold the items `drawn`, with None for a masked one.

        Returns the batch's `probability` and `epoch_end`, and moves the queue or the epoch on.
        """
        even = 1 / max(1, self.stats()["num_items"])
        if isinstance(self.sampler, jaxbuf.WithoutReplacement):
            return [even if row else 0.0 for row in drawn], self._accept_from_epoch(drawn)
        fresh = []
        while self.online and online and len(fresh) < len(drawn) and (row := self.dequeue()):
            fresh.append(row)
        assert drawn[: len(fresh)] == fresh, "not the queue's order"
        rest = drawn[len(fresh) :]
        chances = (self.chance and self.probabilities()) or {None: 0.0}
        assert set(rest) <= chances.keys(), "drew what is no item, or failed to draw"
        if isinstance(self.chance, jaxbuf.Prioritized) and None not in chances:
            for row, chance in chances.items():
                assert abs(rest.count(row) - chance * len(rest)) < 2.001, "not stratified"
        return [even] * len(fresh) + [chances[row] for row in rest], [False] * len(drawn)

    def _accept_from_epoch(self, drawn):
        items = set(self.items())
        if not self.epoch_left:
            self.epoch_left, self.epoch_unseen = len(items), set(items)
        left = self.epoch_left
        assert not any(drawn[left:]), "went on after the epoch's end"
        for row in filter(None, drawn):
            assert row in self.epoch_unseen & items, "came twice, came too early, or is no item"
            self.epoch_unseen.remove(row)
        self.epoch_left = max(0, left - len(drawn))
        assert len(self.epoch_unseen & items) <= self.epoch_left, "skipped an item"
        return [i == left - 1 for i in range(len(drawn))]


def _normalized(mass):
    total = sum(mass.values())
    return {row: value / total for row, value in mass.items()}
