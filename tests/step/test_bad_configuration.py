"""A configuration that cannot work is refused as early as it can be known, with its cause."""

import numpy as np
import pytest

from jaxbuf import (
    Buffer,
    Disk,
    Episodes,
    Host,
    Online,
    Prioritized,
    Slices,
    Stack,
    Steps,
    Transitions,
    Uniform,
    WithoutReplacement,
)
from tests.support.numbered import key

STEP = {"obs": np.zeros(3), "reward": 0.0}


def add(buffer, **options):
    return buffer.add(buffer.init(STEP), STEP, **options)


def sample(buffer, **options):
    return buffer.sample(buffer.init(STEP), key(), 1, **options)


CASES = [
    (lambda: Buffer(0), "capacity"),
    (lambda: Buffer(1e6), r"capacity.*int\("),
    (lambda: Buffer(True), "capacity"),
    (lambda: Buffer(2**31), "capacity"),
    (lambda: Buffer(8, streams=0), "streams"),
    (lambda: Buffer(8, streams=9), "capacity to 9"),
    (lambda: Buffer(8, streams=2, view=Slices(5)), "capacity to 10"),
    (lambda: Buffer(3, view=Transitions(3, gamma=0.9)), "capacity to 4"),
    (lambda: Buffer(4, view=Slices(2, stack={"obs": 4})), "capacity to 5"),
    (lambda: Buffer(8, view=Steps), "view must be an instance"),
    (lambda: Buffer(8, sampler="uniform"), "sampler must be an instance"),
    (lambda: Buffer(8, storage="disk"), "storage must be an instance"),
    (lambda: Buffer(8, donate="no"), "donate"),
    (lambda: Buffer(8, donate=np.ones(2, bool)), "donate"),
    (lambda: Slices(0), "length"),
    (lambda: Slices(4, stride=0), "stride"),
    (lambda: Slices(4, stride=2), "pad=True.*pad=False"),
    (lambda: Slices(4, cross_episodes=True, pad=True), "nothing to pad"),
    (lambda: Episodes(-1), "max_length"),
    (lambda: Transitions(0, gamma=0.9), "Transitions' n"),
    (lambda: Transitions(gamma=1.5), "gamma"),
    (lambda: Transitions(gamma=float("nan")), "gamma"),
    (lambda: Transitions(gamma=0.9, reward=0.5), "reward"),
    (lambda: Steps(stack=4), "stack maps leaves"),
    (lambda: Steps(stack={"obs": 0}), "frames"),
    (lambda: Stack(4, fill="edge"), "'first', 'zeros'"),
    (lambda: Uniform(over="steps"), "'items', 'episodes'"),
    (lambda: Prioritized(-0.5), "alpha"),
    (lambda: Prioritized(eps=-1), "eps"),
    (lambda: Online(WithoutReplacement()), "fallback"),
    (lambda: Host(device_steps=-1), "device_steps"),
    (lambda: Disk(None, device_steps=8), "directory"),
    (lambda: Buffer(8).init({}), "no leaves"),
    (lambda: Buffer(8).init({"info": {"name": "x"}}), "'info/name' is str"),
    (lambda: Buffer(8).init({"info": np.array([None])}), "'info'.*object"),
    (lambda: Buffer(8).init({"took": np.timedelta64(1, "s")}), "'took'.*timedelta"),
    (lambda: Buffer(8).init({"x": np.float32}), "'x' is type"),
    (lambda: Buffer(8, view=Steps(stack={"image": 2})).init(STEP), "'image'.*obs, reward"),
    (lambda: Buffer(8, view=Steps(stack={"obs": Stack(2, axis=2)})).init(STEP), "axis 2.*'obs'"),
    (lambda: Buffer(8, view=Transitions(gamma=0.9, reward="r")).init(STEP), "'r'.*obs, reward"),
    (lambda: Buffer(99, storage=Host(device_steps=8, resident=["h"])).init(STEP), "resident.*'h'"),
    (lambda: add(Buffer(8), terminated=True, final=STEP), "no use for `final`"),
    (lambda: add(Buffer(8, view=Steps(stack={"obs": 2}))), "pass terminated="),
    (lambda: add(Buffer(8, sampler=Uniform(over="episodes"))), "pass terminated="),
    (lambda: sample(Buffer(8, sampler=Online(None)), online=False), "fallback"),
]


@pytest.mark.parametrize("build, message", CASES, ids=[message for _, message in CASES])
def test_it_is_refused(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


def test_equal_configurations_are_equal_and_hashable():
    one = Buffer(np.int64(8), view=Slices(2, stack={"a": 2, ("b",): Stack(3)}))
    other = Buffer(8, view=Slices(np.int32(2), stack={"b": 3, "a": Stack(2)}))
    assert len({one, other, Buffer(8)}) == 2
