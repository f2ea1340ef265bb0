"""What passes between a writer, the mailbox and the hub."""

import enum
from typing import Any, NamedTuple

import numpy as np


class Describe(NamedTuple):
    """Asks for the buffer's pickled `Spec`. A buffer that has none takes the pickled `example`.

    Both are bytes, so that the mailbox never has to import the classes that a step is made of.
    """

    example: bytes


class Truncate(NamedTuple):
    mask: np.ndarray


class Control(enum.Enum):
    FLUSH = enum.auto()
    CLOSE = enum.auto()


class Request(NamedTuple):
    """One thing that a writer asks of the hub. A writer has at most one that is unanswered."""

    writer: str
    number: int
    """It counts the writer's requests from 1. A request that is sent again keeps its number."""
    streams: range
    body: Any
    """A `Describe`, a `StepBatch`, a `Truncate` or a `Control`."""


class Reply(NamedTuple):
    """The hub's answer. With an `error`, the request has had no effect."""

    error: Exception | None = None
    spec: bytes = b""


class Waiting(NamedTuple):
    """The mailbox's answer while the hub has not replied."""

    silence: float
    """The seconds since the mailbox last heard from the hub."""
