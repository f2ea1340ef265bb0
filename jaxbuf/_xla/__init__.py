"""Array primitives that work around the XLA compiler. Each says why it is needed."""
# ruff: noqa: F401

from jaxbuf._xla.arithmetic import (
    iota,
    quotient,
    reduce_together,
    running_total,
    sum_before,
    total,
    where_rows,
)
from jaxbuf._xla.platforms import choose, scan, tiled, together
from jaxbuf._xla.rows import prefetch, put, take, take_few, take_runs, take_transposed
from jaxbuf._xla.transfers import explicit_transfers, jit, part
from jaxbuf._xla.transforms import everywhere, manual_axes, switch, tracing, vary
