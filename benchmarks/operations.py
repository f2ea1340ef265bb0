"""Where a contender's time goes, by XLA operation."""

import collections
import pathlib
import tempfile
from collections.abc import Callable

import jax

# JAX 0.12 compiles a small CPU loop as one kernel, which a trace cannot see into.
XLA_FLAG = "--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=300000"
_SHOWN = 12
_BOOKKEEPING = ("end:", "Thread", "Thunk", "Pjit", "CommonPjRt")


def slowest(run: Callable[[], object]) -> list[str]:
    """The operations that take longest in one run. A loop or `cond` may include its contents."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as directory:
        with jax.profiler.trace(directory, profiler_options=options):
            run()
        (path,) = pathlib.Path(directory).rglob("*.xplane.pb")
        trace = jax.profiler.ProfileData.from_file(str(path))
    times, calls = collections.Counter(), collections.Counter()
    for event in (x for plane in trace.planes for line in plane.lines for x in line.events):
        if not event.name.startswith(_BOOKKEEPING):
            times[event.name] += event.duration_ns / 1e3
            calls[event.name] += 1
    return [
        f"{time / calls[name]:9.1f} us x {calls[name]:<6} {name}"
        for name, time in times.most_common(_SHOWN)
    ]
