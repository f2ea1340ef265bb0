"""The Ray actor through which writers reach the hub, since a Ray driver cannot be called."""

import asyncio
import collections
import contextlib
import dataclasses
import time

from jaxbuf.ray._messages import Reply, Request, Waiting

POLL_SECONDS = 0.5
"""No call waits longer than this, so that its caller can tell a slow peer from a lost one."""
MOST_ANSWERED = 1000
"""Beyond so many writers, the oldest replies are forgotten, as they would be by a restart."""


@dataclasses.dataclass
class _Slot:
    """A writer's newest request, by its number, and the reply to it."""

    number: int
    reply: Reply | None = None
    answered: asyncio.Event = dataclasses.field(default_factory=asyncio.Event)


class Mailbox:
    """Passes requests to the hub and replies back. It holds nothing that a restart may not lose.

    Ray repeats a call that a restart or the network has cut off, so every method may run twice.
    """

    def __init__(self) -> None:
        self._slots: collections.OrderedDict[str, _Slot] = collections.OrderedDict()
        self._new: list[Request] = []
        self._arrived = asyncio.Event()
        self._turn = -1
        self._handed: list[Request] = []
        self._heard = time.monotonic()

    async def put(self, request: Request) -> Reply | Waiting | None:
        """Queues a request for the hub, and then answers as `ask` does."""
        slot = self._slots.get(request.writer)
        is_new = slot is None or slot.number < request.number
        was_refused = slot and slot.number == request.number and slot.reply and slot.reply.error
        if is_new or was_refused:
            self._slots[request.writer] = _Slot(request.number)
            self._slots.move_to_end(request.writer)
            self._forget_old_replies()
            self._new.append(request)
            self._arrived.set()
        return await self.ask(request.writer, request.number)

    async def ask(self, writer: str, number: int) -> Reply | Waiting | None:
        """Returns the reply to a request, or `Waiting`. None means that it must be put again."""
        slot = self._slots.get(writer)
        if slot is None or slot.number != number:
            return None
        await _wait_briefly(slot.answered)
        return Waiting(time.monotonic() - self._heard) if slot.reply is None else slot.reply

    async def take(self, turn: int) -> list[Request]:
        """Returns the new requests to the hub. The same `turn` gives the same ones again."""
        self._heard = time.monotonic()
        if turn != self._turn:
            self._turn = turn
            self._handed = []
        if not self._handed:
            await _wait_briefly(self._arrived)
        if turn == self._turn:
            self._handed += self._new
            self._new = []
            self._arrived.clear()
        return self._handed

    async def reply(self, writer: str, number: int, reply: Reply) -> None:
        slot = self._slots.get(writer)
        if slot is not None and slot.number == number:
            slot.reply = reply
            slot.answered.set()

    def _forget_old_replies(self) -> None:
        """Each Ray task has a writer of its own, so a long run can have millions of them."""
        while len(self._slots) > MOST_ANSWERED:
            writer, oldest = next(iter(self._slots.items()))
            if oldest.reply is None:
                return
            del self._slots[writer]


async def _wait_briefly(event: asyncio.Event) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(POLL_SECONDS):
            await event.wait()
