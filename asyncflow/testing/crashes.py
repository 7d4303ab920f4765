"""`crash_test`: a run must end the same way wherever its process dies."""

import asyncio
import inspect
import itertools
import math
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar, cast

from asyncflow.client.client import Client
from asyncflow.client.run import Run
from asyncflow.clock import Duration, seconds
from asyncflow.machine.machine import Machine
from asyncflow.runtime.runtime import Runtime
from asyncflow.stores.memory import Memory, MemoryStore
from asyncflow.testing.clock import VirtualClock
from asyncflow.testing.endings import Ending, ending_of
from asyncflow.testing.receipts import ReceiptedStore

In = TypeVar("In")
Out = TypeVar("Out")

Drive = Callable[[Run[Any]], Awaitable[object]]

_ID = "crash-test"
_MOST_NAMES = 5


class _Trial:
    """One run, on a store and a clock of its own, whose runtime dies after a number of commits and is replaced."""

    def __init__(
        self, machines: list[Machine[Any, Any]], options: dict[str, Any], clock: VirtualClock, commits: float
    ) -> None:
        memory, receipts = Memory(), dict[str, bytes]()
        self._machine, self._clock, self._commits = machines[0], clock, commits
        self._parks = options.get("park_after") == 0
        self._mortal, self._store = ReceiptedStore(memory, commits, receipts), MemoryStore(memory)
        self._client = Client(self._store, converter=options.get("converter"), clock=clock)
        self._first, self._second = (
            Runtime(*machines, **{**options, "grace": 0}, store=store, clock=clock)
            for store in (self._mortal, ReceiptedStore(memory, math.inf, receipts))
        )
        self._recovered = asyncio.Event()

    @property
    def crashed(self) -> bool:
        return self._mortal.died.is_set()

    @property
    def has_rerun(self) -> bool:
        return self.crashed or self._parks

    def __str__(self) -> str:
        if not self.crashed:
            return "with no crash, but parked at every wait" if self._parks else "with no crash"
        lost = self._mortal.lost
        names = ", ".join(map(repr, lost[:_MOST_NAMES])) + ", ..." * (len(lost) > _MOST_NAMES)
        return f"after a crash at commit {self._commits + 1}" + (f" (which held records of {names})" if lost else "")

    async def play(self, input: object, drive: Drive | None, patience: float) -> Ending:
        async with self._client:
            run = await self._client.start(self._machine, input, _ID)
            async with self._first:
                restart = asyncio.create_task(self._restart())
                try:
                    with self._clock.driving(self._between_lives):
                        return await self._watch(run, drive, patience)
                finally:
                    restart.cancel()
                    await asyncio.wait([restart])
                    if not restart.cancelled():
                        restart.result()

    async def _watch(self, run: Run[Any], drive: Drive | None, patience: float) -> Ending:
        try:
            async with asyncio.timeout(patience) as limit:
                if drive is not None:
                    await drive(run)
                return await ending_of(run, self._store, self._clock)
        except TimeoutError:
            if not limit.expired():
                raise
        now = await run.describe()
        return Ending(f"used up its patience of {patience:g} real seconds, and is {now.status}: {now.reason}", False)

    async def _restart(self) -> None:
        await self._mortal.died.wait()
        await self._first.aclose()
        async with self._second:
            await asyncio.sleep(0)  # a runtime takes hold of its clock a turn after it opens
            self._recovered.set()
            await self._second.serve()

    async def _between_lives(self) -> int:
        """Holds the clock while no runtime is there to do it."""
        if self.crashed:
            await self._recovered.wait()
        return 0  # it makes no commits of its own


async def _call(hook: Callable[[], object] | None) -> None:
    if hook is not None and inspect.isawaitable(result := hook()):
        await result


async def crash_test(
    machine: Machine[In, Out],
    input: In | None = None,
    *,
    machines: Iterable[Machine[Any, Any]] = (),
    drive: Callable[[Run[Out]], Awaitable[object]] | None = None,
    reset: Callable[[], object] | None = None,
    check: Callable[[], object] | None = None,
    patience: Duration = 10.0,
    **options: Any,
) -> Out | None:
    """Run the machine undisturbed, then parked at every wait, and then with a crash at each of its commits in turn.

    Raises `AssertionError` unless all end alike. Gives the result, or None if they all fail or are cancelled.
    `machines` are hosted too, for child runs. `drive(run)` plays the outside world, by sending signals for
    example, and is not disturbed by the crash. `reset()` is called before each run and `check()` after it, to
    clear and to assert on effects. Each run has `patience` real seconds. Other options go to `Runtime`.
    """
    if taken := options.keys() & {"store", "clock"}:
        raise TypeError(f"crash_test() takes no {min(taken)}=: each of its runs has a memory store and a virtual clock")
    hosted, start, limit = [machine, *machines], VirtualClock().now(), seconds(patience, "patience")

    async def play(commits: float, expected: Ending | None, **parking: float) -> tuple[Ending, bool]:
        trial = _Trial(hosted, options | parking, VirtualClock(start), commits)
        try:
            await _call(reset)
            ending = await trial.play(input, drive, limit)
            if alike := (ending.ended if expected is None else ending.is_like(expected)):
                await _call(check)
        except Exception as error:
            error.add_note(f"in crash_test's run of {machine.name!r} {trial}")
            raise
        if not alike:
            raise AssertionError(_complaint(machine.name, expected, ending, trial))
        return ending, trial.crashed

    expected, _ = await play(math.inf, None, park_after=math.inf)
    await play(math.inf, expected, park_after=math.inf)  # so that a rerun is not blamed for what differs anyway
    await play(math.inf, expected, park_after=0)
    for commits in itertools.count():
        _, crashed = await play(commits, expected)
        if not crashed:
            break
    return cast(Out | None, expected.result)


def _complaint(name: str, expected: Ending | None, ending: Ending, trial: _Trial) -> str:
    if expected is None:
        return (
            f"even with no crash, the run of {name!r} {ending.words}\n"
            "Send signals from drive=, host the machines of child runs with machines=, or allow more patience=."
        )
    advice = (
        "An unfinished state starts again from its first line. Move time, randomness and I/O into tasks, "
        "and make their effects idempotent with current().idempotency_key."
        if trial.has_rerun
        else "It depends on chance, or on what earlier runs left behind. Fix that with overrides= or reset=."
    )
    return (
        f"runs of {name!r} do not end alike\n"
        f"  the first, with no crash, {expected.words}\n"
        f"  another, {trial}, {ending.words}\n{advice}"
    )
