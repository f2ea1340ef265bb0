"""Runs a command in a new network namespace that has only `lo`, and so no way out.

    python .ci/without_network.py COMMAND...

Ray looks for a public address and asks cloud metadata addresses when it starts, so whatever starts
Ray in this project runs this way. If no such namespace can be made, the command does not run, and
the exit status is 77.
"""

import os
import socket
import subprocess
import sys
from typing import NoReturn

NO_NAMESPACE = 77
INSIDE = "--inside"
RAY_SETTINGS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def refuse(reason: str) -> NoReturn:
    print(
        f"The command was not run, since it needs a network namespace with no way out: {reason}\n"
        "It takes Linux with `unshare`, and either root's rights or user namespaces.",
        file=sys.stderr,
    )
    sys.exit(NO_NAMESPACE)


def enter(command: list[str]) -> NoReturn:
    """Starts this script again, in a new namespace."""
    if sys.platform != "linux":
        refuse(f"this system is {sys.platform}.")
    unshare = ["unshare", "-n" if os.geteuid() == 0 else "-rn"]
    try:
        subprocess.run([*unshare, "true"], check=True, capture_output=True, text=True)
    except OSError as error:
        refuse(str(error))
    except subprocess.CalledProcessError as error:
        refuse(error.stderr.strip())
    os.execvp("unshare", [*unshare, sys.executable, __file__, INSIDE, *command])


def run_inside(command: list[str]) -> NoReturn:
    interfaces = [name for _, name in socket.if_nameindex()]
    if interfaces != ["lo"]:
        refuse(f"the namespace has the interfaces {', '.join(interfaces)}.")
    import pyroute2

    try:
        with pyroute2.IPRoute() as routes:
            routes.link("set", index=socket.if_nametoindex("lo"), state="up")
    except pyroute2.NetlinkError as error:
        refuse(f"`lo` could not be brought up: {error}")
    environment = os.environ | RAY_SETTINGS
    environment.pop("RAY_ADDRESS", None)
    os.execvpe(command[0], command, environment)


if __name__ == "__main__":
    arguments = sys.argv[1:]
    if arguments in ([], [INSIDE]):
        sys.exit(__doc__)
    if arguments[0] == INSIDE:
        run_inside(arguments[1:])
    enter(arguments)
