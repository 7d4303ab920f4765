"""Starting runs on a cron schedule.

Each tick is a small delayed run of its own, whose id is the schedule's and the tick's time. It starts
the scheduled run and the next tick. Any number of workers therefore make each tick once, and a
tick that falls due while none is running waits in the store.
"""

import hashlib
import itertools
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any, Literal
from zoneinfo import ZoneInfo

import attrs

from asyncflow.client.client import Client
from asyncflow.clock import Clock
from asyncflow.codec import Codec
from asyncflow.errors import DefinitionError, RunConflict, RunNotFound, StoreError
from asyncflow.logs import log
from asyncflow.machine.machine import Machine
from asyncflow.retry import Retry
from asyncflow.stores.protocol import ENDED, UNLISTED, Row

_ON_TIME = 60.0
"""Seconds after which a tick counts as missed."""


@attrs.frozen
class Schedule:
    """Start `machine` with `input` at each tick of a five-field cron line, read in the zone `tz`.

    `catch_up` says what becomes of ticks that no worker was there for: run the "latest", "all" or "none".
    `overlap` says what a tick does while the last one's run is unfinished: "skip" it, or "allow" both.
    """

    machine: Machine[Any, Any]
    cron: str
    input: Any = None
    tz: str | ZoneInfo = "UTC"
    catch_up: Literal["latest", "all", "none"] = "latest"
    overlap: Literal["skip", "allow"] = "skip"

    def __attrs_post_init__(self) -> None:
        from cronsim import CronSimError

        if not isinstance(self.machine, Machine):
            raise DefinitionError(f"a schedule starts a Machine, not {self.machine!r}")
        where = f"the schedule of machine {self.machine.name!r}"
        for name, choices in ("catch_up", ("latest", "all", "none")), ("overlap", ("skip", "allow")):
            if getattr(self, name) not in choices:
                raise DefinitionError(f"{where}: {name} must be one of {choices}, not {getattr(self, name)!r}")
        try:
            ZoneInfo(str(self.tz))
        except (KeyError, ValueError, OSError):
            raise DefinitionError(f"{where}: there is no time zone {self.tz!r}") from None
        try:
            next(self.ticks(datetime.now(UTC)))
        except (CronSimError, StopIteration) as error:
            raise DefinitionError(f"{where}: bad cron line {self.cron!r}: {str(error) or 'it never fires'}") from None

    def ticks(self, after: datetime) -> Iterator[datetime]:
        from cronsim import CronSim

        ticks = (tick.astimezone(UTC) for tick in CronSim(str(self.cron), after.astimezone(ZoneInfo(str(self.tz)))))
        # In the hour that a clock change repeats, the first tick may be one that has passed.
        return (tick for tick in ticks if tick > after)


class Ticker:
    """The unlisted machine that keeps one schedule."""

    def __init__(self, schedule: Schedule, client: Client, clock: Clock, codec: Codec) -> None:
        self.schedule, self._client, self._clock = schedule, client, clock
        what = codec.loose([schedule.cron.split(), str(schedule.tz), schedule.input])
        self._name = f"{schedule.machine.name}-{hashlib.blake2b(what, digest_size=4).hexdigest()}"
        self.machine: Machine[Any, Any] = Machine("schedule", task_list=schedule.machine.task_list)
        self.machine.name = f"{self._name}{UNLISTED}"
        self.machine.state(self._tick, name="tick", retry=Retry(attempts=10**9, on=StoreError))

    async def begin(self, newest: list[Row]) -> None:
        """Plan the next tick, unless the newest run of this machine is one that has yet to come."""
        if not newest or newest[0].status in ENDED:
            await self._plan(self._clock.now(), None)

    async def _plan(self, after: datetime, previous: str | None) -> None:
        for tick in itertools.islice(self.schedule.ticks(after), 1):
            try:
                await self._client.start(self.machine, (tick, previous), f"tick:{self._id(tick)}", tick)
            except RunConflict:
                return  # another worker began the chain at the same tick

    def _id(self, tick: datetime) -> str:
        return f"{self._name}@{tick:%Y-%m-%dT%H:%M:%SZ}"

    async def _tick(self, planned: tuple[datetime, str | None]) -> None:
        schedule, now = self.schedule, self._clock.now()
        tick, previous = planned
        if schedule.catch_up != "all":
            for missed in itertools.takewhile(lambda each: each <= now, schedule.ticks(tick)):
                tick = missed
        late = (now - tick).total_seconds() > _ON_TIME
        if late and schedule.catch_up == "none":
            log.warning("the tick %s was missed, and is skipped", self._id(tick))
        elif (
            schedule.overlap == "skip" and not (late and schedule.catch_up == "all") and await self._is_going(previous)
        ):
            log.warning("the tick %s is skipped, as run %r has not ended", self._id(tick), previous)
        else:
            previous = (await self._client.start(schedule.machine, schedule.input, self._id(tick))).id
        await self._plan(tick, previous)

    async def _is_going(self, id: str | None) -> bool:
        try:
            return id is not None and (await (await self._client.get(id)).describe()).status not in ENDED
        except RunNotFound:
            return False
