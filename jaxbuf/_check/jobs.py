"""The children's tasks, and the environment that selects each one's device and host path."""

import os
from typing import NamedTuple

from jaxbuf._files import system

CPU_HANDLER = "the CPU handler"
CUDA_HANDLER = "the CUDA handler"
CALLBACKS = "Python callbacks"


class CheckJob(NamedTuple):
    """The task of one child."""

    name: str
    settings: dict[str, str]
    """The environment variables that it sets."""
    route: str | None = None
    """How `Host` and `Disk` should reach the host. A job without a route runs `Device`."""

    def environment(self) -> dict[str, str]:
        """Returns this process's environment, with the job's choices in place of the user's."""
        chosen_here = ("JAXBUF_CUDA", "JAXBUF_NATIVE", "JAX_DEFAULT_DEVICE", "JAX_PLATFORM_NAME")
        dropped = chosen_here if "JAX_PLATFORMS" in self.settings else chosen_here[:2]
        environment = {name: x for name, x in os.environ.items() if name not in dropped}
        # The check needs little memory, and another process may hold most of the card's.
        environment.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        platforms = environment.get("JAX_PLATFORMS")
        if platforms and "cpu" not in platforms.split(","):
            environment["JAX_PLATFORMS"] = f"{platforms},cpu"  # Host callbacks need that backend.
        return environment | self.settings


ON_DEVICE = CheckJob("device", {})
_NATIVE = CheckJob("native", {}, CPU_HANDLER)
_CUDA = CheckJob("cuda", {"JAXBUF_CUDA": "1"}, CUDA_HANDLER)
_PORTABLE = CheckJob("portable", {"JAXBUF_CUDA": "0"}, CALLBACKS)
WITHOUT_LIBRARY = CheckJob("numpy", {"JAXBUF_NATIVE": "0"}, CALLBACKS)


def reference(devices: int) -> CheckJob:
    """Returns the job whose results are taken to be right: `Device` on as many CPU devices."""
    return CheckJob("reference", {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)})


def host_paths(platform: str) -> list[CheckJob]:
    """Returns a job for each host path that a platform has."""
    if not system.IS_POSIX:
        return [WITHOUT_LIBRARY]
    faster = {"cpu": [_NATIVE], "cuda": [_CUDA, _PORTABLE]}.get(platform, [_PORTABLE])
    return [*faster, WITHOUT_LIBRARY]


def route_in(program: str) -> str:
    """Returns how a program with `Host` or `Disk` reaches the host, given its lowered text."""
    if "@jaxbuf_cuda" in program:
        return CUDA_HANDLER
    return CPU_HANDLER if "@jaxbuf_reader" in program else CALLBACKS
