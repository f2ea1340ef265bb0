"""Tests that start Ray are marked `ray`, and run only where there is no network."""

import pytest

from tests.on_ray import cluster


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
