"""The sizes of blocks and chunks.

A *block* is a run of rows of one stream: what the device hands over. A *chunk* is a fixed number
of blocks, of any streams: what the host allocates, writes and deletes.
"""

import dataclasses
import functools

from jaxbuf import _records
from jaxbuf._records import Record

MAX_CHUNKS = 4096
"""For a buffer whose streams advance together. It bounds the files and the memory maps."""
IN_FLIGHT = 2
"""The chunks that may wait for a healthy disk before the program has to wait too."""
BACKLOG = 8
"""The chunks that may wait for a failing disk before the program gets an error."""


@dataclasses.dataclass(frozen=True)
class Plan:
    """For `streams` rings of `rows` records."""

    streams: int
    rows: int
    record: Record
    block_rows: int
    device_rows: int
    chunk_blocks: int

    @classmethod
    def of(cls, streams: int, rows: int, share: int, record: Record) -> "Plan":
        """With about `share` rows of each stream on the device."""
        across = streams * record.nbytes
        # A hand-over is an eighth of the device share at most, which bounds temporary memory, and
        # a sixteenth of the capacity, which bounds dead rows on disk. But a step and its closing
        # row need two rows, and the host's index needs a limit.
        block = min(share // 8, rows // 16, _records.FILE_BYTES // across)
        block = max(block, 2, -(-rows // 2**16))
        # Small hand-overs share a chunk: of 1 MiB if the capacity allows.
        handovers = min(2**20 // (across * block), rows // (16 * block))
        handovers = max(handovers, 1, -(-rows // (block * MAX_CHUNKS)))
        return cls(
            streams, rows, record, block, max(share // block, 4) * block, handovers * streams
        )

    @property
    def write_rows(self) -> int:
        """The most rows per stream in one write: a block, or as many small ones as make 4 MiB.

        The device's ring keeps one block for the rows that do not fill one yet.
        """
        blocks = max(2**22 // (self.streams * self.block_bytes), 1)
        return min(blocks * self.block_rows, self.device_rows - self.block_rows)

    @functools.cached_property
    def cells(self) -> int:
        """Index entries per stream: a power of two, so that block numbers may wrap."""
        return 1 << (-(-self.rows // self.block_rows)).bit_length()

    @functools.cached_property
    def block_bytes(self) -> int:
        return self.block_rows * self.record.nbytes

    @property
    def chunk_bytes(self) -> int:
        return self.chunk_blocks * self.block_bytes

    @property
    def stored_bytes(self) -> int:
        """All chunks of a full buffer whose streams advance together."""
        blocks = self.streams * (-(-(self.rows - self.device_rows) // self.block_rows) + 1)
        return -(-blocks // self.chunk_blocks) * self.chunk_bytes

    @property
    def index_bytes(self) -> int:
        return self.streams * self.cells * 28

    @property
    def pending_bytes(self) -> int:
        """The chunks on their way to a healthy disk."""
        more = self.streams * (self.write_rows - self.block_rows) * self.record.nbytes
        return (IN_FLIGHT + 2) * self.chunk_bytes + more
