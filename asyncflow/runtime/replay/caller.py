"""What makes durable calls, as those calls see it: an attempt, or the source of a fork."""

import asyncio
from typing import Protocol

from asyncflow.core.state import Node
from asyncflow.runtime.run.run import OwnedRun


class Seat(Protocol):
    """What a caller holds in order to execute, and gives up while it awaits durable calls."""

    def pause(self, lend: bool) -> None:
        """One of its tasks begins to await a call. With `lend`, that call executes code here."""

    def resume(self, may_wait: bool) -> bool:
        """That await is over. False if `take_slots` must be awaited before going on."""

    async def take_slots(self) -> None: ...

    @property
    def lacks_slots(self) -> bool:
        """It awaits no call, and yet holds none."""


class Caller(Protocol):
    run: OwnedRun
    node: Node
    depth: int
    task: asyncio.Task[None] | None
    """The one asyncio task that may make calls without keys."""
    is_shelved: bool
    ambient: BaseException | None
    """What was being handled when its code began, as happens where the whole loop runs in an `except` block."""

    @property
    def seat(self) -> Seat: ...

    @property
    def state(self) -> str:
        """Its name, for messages."""

    @property
    def cancel_delivered(self) -> bool: ...

    def is_corrected(self) -> bool:
        """Whether a retry has given it, or one of its callers, other arguments."""

    def checks_calls(self) -> bool:
        """Whether a rerun must make the recorded calls before any new one."""

    def on_cancel(self, refused: bool = False) -> None:
        """Its node is cancelled, and something has changed. `refused`: a call is held back for the cancel to land."""

    def on_lull(self, is_on: bool) -> None:
        """It has come to do nothing but wait, or has stopped."""

    def revive(self, call: Node) -> None:
        """Start a cancelled call of its that is not executing, so that it can clean up."""
