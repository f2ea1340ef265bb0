"""Array primitives, and the workarounds for the compiler that they hold, each with its reason."""

from jaxbuf._xla.arithmetic import iota, quotient, reduce_together, sum_before, total, where_rows
from jaxbuf._xla.order import everywhere, fence, manual_axes, tracing, vary
from jaxbuf._xla.rows import prefetch, put, take, take_runs, take_transposed

__all__ = [
    "everywhere",
    "fence",
    "iota",
    "manual_axes",
    "prefetch",
    "put",
    "quotient",
    "reduce_together",
    "sum_before",
    "take",
    "take_runs",
    "take_transposed",
    "total",
    "tracing",
    "vary",
    "where_rows",
]
