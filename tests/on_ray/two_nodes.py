"""Two Ray nodes, each in a new network namespace, with one link between them and no other route.

The head starts the second node. It must run in a new PID namespace too, so that all of Ray's
processes end with it.
"""

import os
import pathlib
import socket
import subprocess
import sys
import time

import pyroute2
import pytest
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import jaxbuf
from jaxbuf.ray import Hub
from tests.on_ray import cluster, rig

ADDRESSES = {"head": "192.0.2.1", "second": "192.0.2.2"}  # They are reserved for examples.
HEALTH_CHECKS = {"health_check_failure_threshold": 100}
"""Ray must not give the second node up while the link is cut."""


def set_link(name, state):
    with pyroute2.IPRoute() as routes:
        routes.link("set", index=socket.if_nametoindex(name), state=state)


def configure(name):
    """Brings up this namespace's end of the link, which is named after the node."""
    assert sorted(x for _, x in socket.if_nameindex()) == sorted(["lo", name])
    with pyroute2.IPRoute() as routes:
        routes.addr("add", index=socket.if_nametoindex(name), address=ADDRESSES[name], prefixlen=30)
    set_link("lo", "up")
    set_link(name, "up")
    with pyroute2.IPRoute() as routes:
        assert not list(routes.get_default_routes(family=socket.AF_INET))


def run_second(folder):
    cluster.require_no_network()
    print("in its namespace", flush=True)
    address = sys.stdin.readline().strip()
    configure("second")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    options = [
        f"--address={address}",
        f"--node-ip-address={ADDRESSES['second']}",
        f"--object-store-memory={cluster.OBJECT_STORE_BYTES}",
        f"--temp-dir={folder}",
        "--num-cpus=1",
        "--num-gpus=0",
    ]
    subprocess.run([sys.executable, "-m", "ray.scripts.scripts", "start", "--block", *options])


def start_nodes(folder):
    """Returns the id of the second node."""
    cluster.require_no_network()
    command = ["unshare", "-n", sys.executable, "-m", __spec__.name, "second", folder]
    second = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    assert second.stdout.readline() == "in its namespace\n"
    with pyroute2.IPRoute() as routes:
        peer = {"ifname": "second", "net_ns_pid": second.pid}
        routes.link("add", ifname="head", kind="veth", peer=peer)
    configure("head")
    ray.init(
        address="local",
        num_cpus=1,
        num_gpus=0,
        include_dashboard=False,
        object_store_memory=cluster.OBJECT_STORE_BYTES,
        _node_ip_address=ADDRESSES["head"],
        _temp_dir=folder,
        _system_config=HEALTH_CHECKS,
    )
    print(ray.get_runtime_context().gcs_address, file=second.stdin, flush=True)
    (node,) = rig.until(
        lambda: [x for x in ray.nodes() if x["NodeManagerAddress"] == ADDRESSES["second"]]
    )
    return node["NodeID"]


def node_of(actor):
    call = actor.__ray_call__.remote(lambda _: ray.get_runtime_context().get_node_id())
    return ray.get(call, timeout=rig.LONG)


def produce_on(node, writer, journal):
    """Returns a new actor on a node, and its call of `produce`."""
    place = NodeAffinitySchedulingStrategy(node, soft=False)
    actor = ray.remote(num_cpus=0, scheduling_strategy=place)(rig.Actor).remote(writer)
    assert node_of(actor) == node
    return actor, actor.call.remote(rig.produce, journal, 0, [ConnectionError])


def run_head(folder):
    second = start_nodes(folder)
    head = ray.get_runtime_context().get_node_id()
    far, near, heir = (rig.Journal(pathlib.Path(folder, x)) for x in ("far", "near", "heir"))
    replay = jaxbuf.ReplayBuffer(rig.BUFFER, rig.EXAMPLE)
    for _ in range(5):  # Left to itself, Ray would choose either node.
        with Hub(replay) as hub:
            assert node_of(hub._mailbox) == head
    with replay, Hub(replay, timeout=rig.TIMEOUT) as hub:
        _far_actor, far_run = produce_on(second, hub.writer(rig.LEFT), far)
        _near_actor, near_run = produce_on(head, hub.writer(rig.RIGHT), near)
        far.wait_for_more()
        for seconds in (0.1, 0.3, 1, 2 * rig.TIMEOUT):
            set_link("head", "down")
            time.sleep(seconds)
            near.wait_for_more()
            set_link("head", "up")
            far.wait_for_more()
        waits = [seconds for _, seconds in far.entries("raised")]
        assert waits and max(waits) < rig.TIMEOUT + 2, waits
        near.stop()
        count = ray.get(near_run, timeout=rig.LONG)
        assert list(rig.held_by(replay, rig.RIGHT).values()) == [count]
        assert not near.entries("raised")
        print(f"The link was cut and restored, and {len(waits)} calls raised and were repeated.")

        set_link("head", "down")
        _heir_actor, heir_run = produce_on(head, hub.writer(rig.LEFT), heir)
        heir.wait_for_more()
        set_link("head", "up")
        with pytest.raises(RuntimeError, match="taken over"):
            ray.get(far_run, timeout=rig.LONG)
        heir.wait_for_more()
        heir.stop()
        count = ray.get(heir_run, timeout=rig.LONG)
        found, flushed = rig.held_by(replay, rig.LEFT), far.flushed() | heir.flushed()
        assert list(found) == list(flushed) and list(found.values())[-1] == count
        assert all(found[pid] >= least for pid, least in flushed.items())
        print("A successor took over while the link was cut, and the old writer added no more.")


if __name__ == "__main__":
    {"head": run_head, "second": run_second}[sys.argv[1]](sys.argv[2])
