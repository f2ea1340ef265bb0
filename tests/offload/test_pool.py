"""The native library's threads: they last, fit the CPUs that the process may use, and fork."""

import os
import sys

import pytest

from tests.support.disk_rig import output_of
from tests.support.native import needs_library

pytestmark = [needs_library, pytest.mark.skipif(sys.platform != "linux", reason="looks into /proc")]
PRELUDE = """
import os, warnings
import numpy as np
from jaxbuf._offload import cpus
from jaxbuf._offload.plan import RAW
from tests.support.bare_store import BareStore
from tests.support.frames import noise

ROWS = noise(1024, 8192)

def threads():
    return set(os.listdir("/proc/self/task"))

def gathers():
    with BareStore({"rows": ROWS[None]}, RAW) as bare:
        for seed in range(5):
            order = np.random.default_rng(seed).permutation(len(ROWS))
            assert (bare.gather_in_c(bare.wanted_rows(order))[0] == ROWS[order]).all()

def report():
    before = threads()
    gathers()
    after = threads()
    gathers()
    print(len(after - before), threads() == after, flush=True)
"""


def reports(program):
    return output_of("-c", PRELUDE + program).splitlines()


def test_the_threads_last_and_a_forked_child_starts_its_own():
    program = """
cpus.usable = lambda: 5
report()
warnings.simplefilter("ignore")
if not (child := os.fork()):
    report()
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
report()
"""
    assert reports(program)[-3:] == ["4 True", "4 True", "0 True"]


@pytest.mark.parametrize("allowed", [1, 2])
@pytest.mark.full
def test_the_pool_fits_the_cpus_that_the_process_may_use(allowed):
    some = sorted(os.sched_getaffinity(0))[:allowed]
    assert reports(f"os.sched_setaffinity(0, {some}); report()")[-1] == f"{len(some) - 1} True"
