"""Tests that start Ray are marked `ray`, and run only where there is no network."""

import pytest

import jaxbuf
from tests.on_ray import cluster, rig


@pytest.fixture(autouse=True)
def no_network_if_marked(request):
    """It also covers a test that starts Ray in a process of its own."""
    if request.node.get_closest_marker("ray"):
        cluster.require_no_network()


@pytest.fixture(scope="session")
def ray():
    """The module `ray`, with one node running, which all tests share."""
    with cluster.one_node() as module:
        yield module


@pytest.fixture(scope="session")
def actors(ray):
    """Two actors that no test kills. Other jobs find them by name."""
    actor = ray.remote(num_cpus=0)(rig.Actor)
    return [actor.options(name=name, namespace="tests").remote() for name in ("left", "right")]


@pytest.fixture(scope="session")
def make_hub(ray):
    from jaxbuf.ray import Hub

    return Hub


@pytest.fixture(scope="session")
def _shared(make_hub):
    with jaxbuf.ReplayBuffer(rig.BUFFER, rig.EXAMPLE) as replay, make_hub(replay) as hub:
        yield replay, hub


@pytest.fixture
def replay(_shared):
    """The empty buffer behind `hub`."""
    _shared[0].writer(range(4)).close()  # It ends the writers of earlier tests.
    _shared[0].clear()
    return _shared[0]


@pytest.fixture
def hub(_shared, replay):
    """A hub that tests share, since each new one starts a process."""
    return _shared[1]


@pytest.fixture
def journals(tmp_path):
    """One for each of two actors."""
    both = [rig.Journal(tmp_path / name) for name in ("left", "right")]
    yield both
    for journal in both:
        journal.stop()
