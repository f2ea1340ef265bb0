"""Looks after a state during a call that creates one or writes to one many times.

Restoring, loading a dataset and relabelling are such calls. If one fails halfway, no chunks may
leak, and the caller must be told whether its state is still usable.
"""

from collections.abc import Callable
from types import TracebackType
from typing import Self

import jax

from jaxbuf import _interrupts
from jaxbuf._files import system
from jaxbuf._runtime.core import Core
from jaxbuf._state import State
from jaxbuf._step.spec import Spec
from jaxbuf._storage.door import Claim, NoClaim

AS_IT_WAS = "The state that was passed in is usable, and is unchanged."
_DONATED = "The state that was passed in was out of date and has been donated. Use the newest one."
_LOST = "The state that was passed in is lost, and its chunks were freed. Restore a checkpoint."

Salvage = Callable[[State], tuple[State, str]]
"""Turns a failed call's newest state into one for the caller, with a note on what that holds."""


class Custody:
    """Within `with Custody(...)`, a call keeps its newest state in `state`, and Ctrl-C waits.

    If the call fails, the caller has only the state that it passed in, which is `given`. If that
    state is untouched, all chunks that the call made are freed. If it was donated or superseded, it
    is refilled with the arrays that `salvage` makes of the newest state. Either way, a note on the
    error says what the caller has.
    """

    def __init__(
        self, core: Core, given: State | None = None, salvage: Salvage | None = None
    ) -> None:
        self.state = given
        self._core = core
        self._given = given
        self._salvage = salvage
        self._first = given
        self._claim: Claim = NoClaim()
        self._given_was_current = True
        """False if a later state had superseded `given` before the call, and so owns its chunks."""
        self._deferred = _interrupts.Deferred()

    @property
    def has_written(self) -> bool:
        """Whether `state` has been replaced since the call began with it."""
        return self.state is not self._first

    def newest(self) -> State:
        """Returns `state`, which must have been set by now."""
        assert self.state is not None
        return self.state

    def take(self, state: State) -> None:
        """Begins the call with this state, and claims the chunks of all that descends from it."""
        self.state, self._claim = self._core.adopt(state)
        self._first = self.state

    def new_claim(self, spec: Spec) -> Claim:
        """Returns the claim under which a restore is to make its chunks."""
        offload = self._core.programs(spec).offload
        self._claim = offload.new_claim() if offload else NoClaim()
        return self._claim

    def hand_out(self, state: State) -> State:
        """Returns a state that this call has made, and lets it be closed after a donation."""
        self._core.remember_claim(state, self._claim)
        return state

    def given_is_untouched(self) -> bool:
        """Returns whether the state that was passed in could still be handed back as it was."""
        if self._given is None:
            return True
        self._newest_is_usable()  # It waits for the writes that are under way.
        superseded_here = self._given_was_current and not self._claim.is_current()
        return not self._core.was_donated(self._given) and not superseded_here

    def __enter__(self) -> Self:
        if self._given is not None:
            self.take(self._given)
            self._given_was_current = self._claim.is_current()
        self._deferred.__enter__()
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            if error is None:
                self._let_interrupt_through()
            else:
                system.add_advice(error)
                self._settle(error)
        finally:
            self._deferred.__exit__()

    def _let_interrupt_through(self) -> None:
        """Raises a Ctrl-C that has waited, and cleans up, since the caller gets no result."""
        try:
            _interrupts.check()
        except BaseException as error:
            self._settle(error)
            raise

    def _settle(self, error: BaseException) -> None:
        """Cleans up after a failure, and notes on the error what became of the given state."""
        given = self._given
        if given is None:
            self._claim.close()
            return
        if self.given_is_untouched():
            self._claim.close_made()
            if self.has_written:
                error.add_note(AS_IT_WAS)
        elif not self._given_was_current:
            self._claim.close_made()
            error.add_note(_DONATED)
        elif self._newest_is_usable():
            assert self._salvage is not None
            state, note = self._salvage(self.newest())
            self._core.refill(given, state)
            error.add_note(note)
        else:
            self._claim.close()
            self._core.remember_claim(given, NoClaim())
            error.add_note(_LOST)

    def _newest_is_usable(self) -> bool:
        """Waits for the newest state, and returns whether its arrays and chunks are intact."""
        try:
            return self._core.claim(jax.block_until_ready(self.newest())).is_current()
        except (RuntimeError, ValueError):  # It was donated, or the program that makes it failed.
            return False
