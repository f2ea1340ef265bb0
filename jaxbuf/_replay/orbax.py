"""Commits a `ReplayBuffer`'s files atomically, through Orbax."""

import dataclasses
import os
from collections.abc import Callable

import orbax.checkpoint as ocp
from etils import epath

from jaxbuf._checkpoint.folder import Directory
from jaxbuf._checkpoint.orbax import commit
from jaxbuf._replay.saved import Saved


class _Handler(ocp.CheckpointHandler):
    @classmethod
    def typestr(cls) -> str:
        return "jaxbuf.ReplayBufferHandler"

    def save(self, directory: epath.Path, args: "_Args") -> None:
        args.take().write(Directory(directory))

    def restore(self, directory: epath.Path, args: object = None) -> None:
        raise ValueError("Restore this checkpoint with ReplayBuffer.restore or jaxbuf.restore.")


@ocp.args.register_with_handler(_Handler, for_save=True, for_restore=True)
@dataclasses.dataclass
class _Args(ocp.args.CheckpointArgs):
    take: Callable[[], Saved]


def save(path: str | os.PathLike[str], take: Callable[[], Saved]) -> None:
    """Calls `take` only once the folder exists, since what it returns pins chunks until written."""
    commit(path, _Handler(), _Args(take))
