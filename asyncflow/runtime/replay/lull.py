"""Whether a caller only waits: in `sleep`, `wait` or `child`, itself or in the calls and forks beneath it.

A fork does not count such a branch towards its window. One that does other work beside its wait is not in a lull.
"""

from collections.abc import Callable, Sized

from asyncflow.core.state import WAIT, Node
from asyncflow.runtime.replay.caller import Caller
from asyncflow.runtime.replay.order import Order

_TURNS = 16
_LOOK_SECONDS = 0.1


class Lull:
    __slots__ = ("_caller", "_calls", "_is_blocked", "_is_on", "_order", "_running", "_waits", "in_doubt")

    def __init__(self, caller: Caller, order: Order, running: Sized, is_blocked: Callable[[], bool]) -> None:
        """`running` are the caller's unfinished calls, and `is_blocked` says whether its code awaits nothing else."""
        self._caller, self._order, self._running, self._is_blocked = caller, order, running, is_blocked
        self._waits = 0
        self._calls: dict[str, None] = {}
        """Those of its calls that only wait."""
        self._is_on = False
        self.in_doubt = False
        """Its calls only wait, and it has yet to be seen that its own code does."""

    def note(self, call: Node, waits: bool) -> None:
        if call.kind == WAIT:
            self._waits += 1 if waits else -1
        elif waits:
            self._calls[call.path] = None
        else:
            self._calls.pop(call.path, None)
        if not waits:
            self._turn(False)
        self.review()

    def _only_waits(self) -> bool:
        waits = bool(self._waits or self._calls) and len(self._running) <= len(self._calls)
        return waits and not self._caller.run.has_left

    def review(self) -> None:
        """Its calls have changed."""
        waiting = self._order.waiting
        if not self._only_waits():
            self._turn(False)
        elif len(waiting) == 1 and next(iter(waiting.values())).task is self._caller.task:
            self._turn(True)
        elif not (self._is_on or self.in_doubt):
            self.in_doubt = True
            self._caller.run.services.loop_view.when_still(self._caller, self._look, _TURNS)

    def _look(self) -> None:
        run = self._caller.run
        if self._only_waits() and not self._is_blocked():
            run.services.loop.call_later(_LOOK_SECONDS, self._look, context=run.services.loop_view.neutral)
            return
        self.in_doubt = False
        self._turn(self._only_waits())
        run.check_rest()

    def end(self) -> None:
        self._waits = 0
        self._calls.clear()
        self._turn(False)

    def _turn(self, is_on: bool) -> None:
        if is_on != self._is_on:
            self._is_on = is_on
            self._caller.on_lull(is_on)
