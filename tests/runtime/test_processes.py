"""Meshes that need processes of their own: two hosts on loopback, and four devices."""

import socket

import jax
import pytest

import jaxbuf
from jaxbuf.__main__ import main
from tests.support import mesh_worker
from tests.support.devices import EXAMPLE, HOST, make, run_processes
from tests.support.mesh_worker import STEPS


def test_two_processes_feed_offload_and_save_their_own_streams(tmp_path):
    buffer = make("steps", "prioritized", HOST)
    state = mesh_worker.fill(buffer, buffer.init(EXAMPLE), range(STEPS))
    jaxbuf.save(tmp_path / "from-one", buffer, state)
    buffer.close(state)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    commands = [("one_of_two_processes", tmp_path, port, rank) for rank in range(2)]
    run_processes(mesh_worker.__name__, *commands, devices=2)

    for path in "from-two", "manager/1/replay":
        state = jaxbuf.restore(tmp_path / path, buffer, EXAMPLE)
        mesh_worker.check_holds(buffer, state, STEPS)
        odd = mesh_worker.draw(buffer, state)["id"] % 2
        assert abs(odd.mean() - 2 / 3) < 0.03  # The processes gave odd steps twice the priority.
        buffer.close(state)

    own = jaxbuf.Buffer(32)
    with pytest.raises(ValueError, match=r"process 0 of 1.*one-path/process-00000"):
        jaxbuf.restore(tmp_path / "one-path", own)
    for path in "path-1", "each/1/replay/process-00001":
        batch = own.sample(jaxbuf.restore(tmp_path / path, own), jax.random.key(0), 8)[1]
        assert batch.data.min() >= 100
    assert main(["verify", str(tmp_path / "each")]) == 0


@pytest.mark.full
def test_a_mesh_with_a_second_axis_for_the_model(tmp_path):
    run_processes(mesh_worker.__name__, ("two_axes", tmp_path), devices=4)
