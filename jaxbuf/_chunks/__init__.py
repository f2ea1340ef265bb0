"""The chunk store: the host's side of `Host` and `Disk`. It takes blocks and gathers rows.

This file is its whole interface, and nothing outside it knows an address or a chunk's file. Its
functions run inside callbacks, where calling JAX can deadlock, so they use NumPy alone.

A *block* is a run of rows of one stream: what the device hands over. A *chunk* is a fixed number of
blocks, of any streams: what the host allocates, writes and deletes. A step's leaves are split into
*groups*, each stored in its own way, and a chunk has one *part* for each group.
"""
# ruff: noqa: F401

from jaxbuf._chunks import native
from jaxbuf._chunks.calls import (
    export,
    gather,
    gather_packed,
    load,
    prefetch,
    receive,
    stored_bytes,
    update,
)
from jaxbuf._chunks.handles import HANDLE_SHAPE, branch, check, close, create, drain
from jaxbuf._chunks.plan import COMPRESSED, RAW, WRITABLE, ChunkPlan
from jaxbuf._chunks.reading import LeafRead, WantedRows
from jaxbuf._chunks.run_folder import leftovers, prepare, remove
