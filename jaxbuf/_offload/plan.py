"""The sizes of blocks and chunks."""

import dataclasses
import functools

from jaxbuf._files import npy
from jaxbuf._files.bundles import MOST_BYTES
from jaxbuf._step.row_format import RowFormat

RAW = "raw"
COMPRESSED = "compress"
WRITABLE = "writable"
MAX_CHUNKS = 4096
"""The limit per store if streams advance together. It bounds the files and the memory maps."""
MAX_MAPS = 32_768
"""The limit for all stores of a process together. Linux allows it 65,530 maps of any kind."""
IN_FLIGHT = 2
"""The chunks that may wait for a healthy disk before the program has to wait too."""
BACKLOG = 8
"""The chunks that may wait for a failing disk before the program gets an error."""
_TABLE_BYTES_PER_BLOCK = 24


@dataclasses.dataclass(frozen=True)
class ChunkPlan:
    """The sizes for `streams` rings of `rows` rows, with a `RowFormat` for each group of leaves."""

    streams: int
    rows: int
    records: tuple[RowFormat, ...]
    kinds: tuple[str, ...]
    """How each group is stored: `RAW`, `COMPRESSED` or `WRITABLE`."""
    block_rows: int
    device_rows: int
    grace_blocks: int
    """How many overwritten blocks of each stream stay readable.

    If a program drops the state that `sample` returns, nothing orders the next write after the
    read. The read still finds its rows, as long as that write fits the device share.
    """
    chunk_blocks: int
    in_place: bool = False
    """Whether a restore maps the checkpoint's chunks, instead of copying them into memory."""

    def __post_init__(self) -> None:
        rows = self.chunk_blocks * self.block_rows
        groups = zip(self.records, self.kinds, strict=True)
        if any(kind == COMPRESSED and rows * x.nbytes >= MOST_BYTES for x, kind in groups):
            raise ValueError(
                f"compress needs less than 2 GiB of a leaf in each chunk, but this buffer's chunks "
                f"have {rows} rows. Use fewer streams on each device, or a smaller capacity."
            )

    @classmethod
    def of(
        cls, streams: int, rows: int, share: int, groups: dict[RowFormat, str], block_rows: int = 0
    ) -> "ChunkPlan":
        """Chooses the sizes so that about `share` rows of each stream stay on the device."""
        across = streams * sum(record.nbytes for record in groups)
        # A hand-over is an eighth of the device share at most, which bounds temporary memory, and
        # a sixteenth of the capacity, which bounds dead rows on disk. But a step and its closing
        # row need two rows, and the host's block table needs a limit.
        block = min(share // 8, rows // 16, npy.FILE_BYTES // across)
        block = block_rows or max(block, 2, -(-rows // 2**16))
        # Small hand-overs share a chunk: of 4 MiB if the capacity allows.
        handovers = min(2**22 // (across * block), rows // (16 * block))
        handovers = max(handovers, 1, -(-rows // (block * MAX_CHUNKS)))
        return cls(
            streams,
            rows,
            records=tuple(groups),
            kinds=tuple(groups.values()),
            block_rows=block,
            device_rows=max(share // block, 4) * block,
            grace_blocks=max(-(-share // block), 4),
            chunk_blocks=handovers * streams,
        )

    def among(self, stores: int) -> "ChunkPlan":
        """Returns the plan with chunks large enough that `stores` stores stay within `MAX_MAPS`."""
        chunks = max(MAX_MAPS // (stores * len(self.records)), 1)
        blocks = -(-self.rows // (self.block_rows * chunks)) * self.streams
        return dataclasses.replace(self, chunk_blocks=max(self.chunk_blocks, blocks))

    @functools.cached_property
    def row_bytes(self) -> int:
        return sum(record.nbytes for record in self.records)

    @functools.cached_property
    def write_rows(self) -> int:
        """The most rows per stream in one write: a block, or as many small ones as make 4 MiB."""
        # The device's ring keeps one block for the rows that do not fill one yet.
        blocks = max(2**22 // (self.streams * self.block_rows * self.row_bytes), 1)
        return min(blocks * self.block_rows, self.device_rows - self.block_rows)

    @functools.cached_property
    def cells(self) -> int:
        """The cells per stream in the block table: a power of two, so block numbers may wrap."""
        return 1 << (-(-self.rows // self.block_rows) + self.grace_blocks).bit_length()

    @property
    def chunk_bytes(self) -> int:
        return self.chunk_blocks * self.block_rows * self.row_bytes

    @property
    def write_chunks(self) -> int:
        """The most chunks that one write fills."""
        return -(-self.streams * self.write_rows // (self.chunk_blocks * self.block_rows))

    @property
    def stored_bytes(self) -> int:
        """The bytes in all chunks of a full buffer whose streams advance together."""
        blocks = -(-(self.rows - self.device_rows) // self.block_rows) + self.grace_blocks + 1
        return -(-self.streams * blocks // self.chunk_blocks) * self.chunk_bytes

    def memory(self, files: bool) -> tuple[int, int]:
        """Returns the bytes that a full store takes in memory and, if it has `files`, on disk."""
        table = self.streams * self.cells * _TABLE_BYTES_PER_BLOCK
        filling = self.write_chunks * self.chunk_bytes
        waiting = (IN_FLIGHT + 1) * self.chunk_bytes * (files or COMPRESSED in self.kinds)
        if not files:
            return table + filling + waiting + self.stored_bytes, 0
        return table + filling + waiting, self.stored_bytes
