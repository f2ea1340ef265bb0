"""A store that is driven through the host functions alone, with no compiled program."""

import numpy as np

from jaxbuf._offload import handles
from jaxbuf._offload.host import calls, registry
from jaxbuf._offload.plan import ChunkPlan
from jaxbuf._offload.requests import HostCall, LeafRead, WantedRows
from jaxbuf._step.row_format import RowFormat
from jaxbuf._step.spec import Spec

FRESH = 8
"""The rows of each stream that count as being on the device."""


class BareStore:
    """Has been handed `[streams, rows, bytes]` arrays of uint8, each as a group of its own."""

    def __init__(self, leaves, kind, directory=None, chunk_blocks=None):
        self.streams, self.rows, _ = next(iter(leaves.values())).shape
        self.widths = [x.shape[2] for x in leaves.values()]
        self.handed = self.rows // 2
        spec = Spec.of({name: x[0, 0] for name, x in leaves.items()})
        plan = ChunkPlan(
            self.streams,
            rows=2 * self.rows,
            records=tuple(RowFormat(spec, (i,)) for i in range(len(leaves))),
            kinds=(kind,) * len(leaves),
            block_rows=2,
            device_rows=FRESH,
            grace_blocks=4,
            chunk_blocks=chunk_blocks or self.streams * self.handed,
        )
        self.handle = registry.blank(registry.Recipe(plan, directory, 1), registry.new_family())
        counts = np.outer([self.handed, self.rows, 0], np.ones(self.streams)).astype(np.int32)
        places = tuple(LeafRead(i, 0, 0, 0, width, i) for i, width in enumerate(self.widths))
        columns = [x.reshape(-1, x.shape[2]) for x in leaves.values()]
        calls.receive(places, True, HostCall([self.handle, counts, *columns], [self.handle]))
        self.store = registry.find(self.handle).store
        self.store.drain()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        registry.close([handles.name(self.handle)])

    def wanted(self, stream, age, head=0, fresh=FRESH, handed=None):
        counters = (head, fresh, self.handed if handed is None else handed)
        rows = np.array(np.broadcast_arrays(stream, age), np.int32)
        return WantedRows(rows, *(np.full(self.streams, x, np.int32) for x in counters))

    def wanted_rows(self, rows):
        """Names rows of stream 0 by their number."""
        return self.wanted(0, self.rows + FRESH - np.asarray(rows))

    def _reads_and_outs(self, wanted):
        count = wanted.rows.shape[1]
        reads = [LeafRead(i, 0, count, 0, width) for i, width in enumerate(self.widths)]
        return reads, [np.empty((count, width), np.uint8) for width in self.widths]

    def gather(self, wanted):
        """Each leaf's rows, as a program would get them."""
        reads, outs = self._reads_and_outs(wanted)
        calls.gather(reads, HostCall([self.handle, *wanted], outs))
        return outs

    def gather_in_c(self, wanted):
        """Each leaf's rows, or None if the C library leaves them to Python."""
        reads, outs = self._reads_and_outs(wanted)
        with self.store.lock:
            self.store.map_all()
            version = handles.number(self.handle)
            return outs if self.store.native.gather(version, reads, wanted, (), outs) else None
