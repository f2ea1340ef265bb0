"""A learner that joins the tests' Ray instance as a driver, and takes orders on its input."""

import faulthandler
import sys
import time

import pytest
import ray

import jaxbuf
from jaxbuf.ray import Hub
from tests.on_ray import cluster, rig


def main(address):
    cluster.require_no_network()
    faulthandler.dump_traceback_later(rig.LONG, exit=True)
    answers = sys.stdout
    sys.stdout = sys.stderr  # Ray prints there too.
    ray.init(address=address, namespace="tests", log_to_driver=False)
    replay = jaxbuf.ReplayBuffer(rig.BUFFER, rig.EXAMPLE)
    hub = Hub(replay, timeout=rig.TIMEOUT)
    ray.get(ray.get_actor("left").hold.remote(hub.writer(rig.LEFT)))
    print("ready", file=answers, flush=True)
    while (order := sys.stdin.readline().strip()) == "count":
        print(rig.held_by(replay, rig.LEFT, ended=False), file=answers, flush=True)
    if order == "shutdown":
        own = hub.writer(rig.RIGHT)
        ray.shutdown()
        with pytest.raises(ConnectionError, match="Ray is not running"):
            rig.write(own, 1, 0)
            own.flush()
        time.sleep(1.5)  # Most of Ray's functions would start it again, even on the hub's threads.
        hub.close()
        print(
            "Ray runs again" if ray.is_initialized() else "Ray stays down", file=answers, flush=True
        )


if __name__ == "__main__":
    main(sys.argv[1])
