"""Asking the store what is due: runs to claim, mail for those already here, and when to ask next.

Anything that may have made work due pokes the poller, and the host's tick does so regardless. A deadline
is acted on only after a poll, so that a signal stored before it is seen first.
"""

from __future__ import annotations

import asyncio
import functools
import itertools
from collections import Counter, deque
from operator import attrgetter
from typing import TYPE_CHECKING

from asyncflow.client.committer import back_off
from asyncflow.runtime.alarm import MovableAlarm
from asyncflow.stores.protocol import Poll, Work

if TYPE_CHECKING:
    from asyncflow.runtime.host import Host
    from asyncflow.runtime.resident import Resident

_CLAIM = 250
_FIRST_SHARE = 8
"""How many tasks of a list a worker takes before it has shown that it can keep up."""


class Poller:
    resync = False
    """The store may think that this worker owns runs which it does not hold."""
    backlog = False
    """There may be more to claim than there was room for."""
    _polling = _squeeze = False
    _seen_commits = -1

    def __init__(self, host: Host) -> None:
        self._host = host
        self._poked = asyncio.Event()
        self._poked.set()
        self._queues = deque(host.queues)
        self._shares = {name: _FIRST_SHARE for name, (plan, _) in host.queues.items() if name != plan.name}
        self._finished: dict[str, int] = {}
        self.alarm = MovableAlarm(host.clock, self.poke)
        self.ringing: dict[Resident, None] = {}

    def poke(self) -> None:
        self._poked.set()

    def tick(self) -> None:
        self._squeeze = self.backlog
        for queue, held in self._held().items():
            # Doubling what is claimed only once a tick leaves the other workers time to take their share.
            self._shares[queue] = max(_FIRST_SHARE, 2 * held) + self._finished.pop(queue, 0)
        self.poke()

    def _held(self) -> dict[str, int]:
        held = dict.fromkeys(self._shares, 0)
        if held:
            for run in self._host.runs.values():
                if run.queue in held and not run.idle:
                    held[run.queue] += 1
        return held

    def finished(self, queue: str) -> None:
        if queue in self._shares:
            self._finished[queue] = self._finished.get(queue, 0) + 1

    def is_current(self) -> bool:
        """Whether it has looked since the last commit. If not, it is asked to."""
        if self._seen_commits != self._host.committer.commits:
            self.poke()
        return not (self._polling or self._poked.is_set())

    def wake_at(self, due: float) -> None:
        if self.alarm.at is None or due < self.alarm.at:
            self.alarm.move(due)

    async def serve(self) -> None:
        failures = 0
        while True:
            await self._poked.wait()
            self._polling = True
            try:
                # No commit is in flight meanwhile, so the store and the host agree on what is owned.
                async with self._host.committer.lock:
                    self._poked.clear()
                    await self._poll()
                failures = 0
            except Exception as error:
                self.resync = True
                self.poke()
                await back_off(error, failures := failures + 1)
            self._polling = False
            await asyncio.sleep(0)

    async def _poll(self) -> None:
        host = self._host
        now, room = host.clock.time(), min(host.room(), _CLAIM)
        if room <= 0 and self._squeeze and host.may_squeeze_in():
            room = 1
        self._squeeze, held = False, self._held()
        self._queues.rotate()  # so that no machine's backlog starves another's
        most = {name: max(0, self._shares[name] - held[name]) if name in held else room for name in self._queues}
        holding, self.resync = set(host.runs) if self.resync else None, False
        work = await host.store.poll(Poll(most, now, max(room, 0), holding))
        self._seen_commits = host.committer.commits
        claimed = Counter(row.machine for row, _ in work.claimed)
        self.backlog = len(work.claimed) >= room or any(claimed[name] >= most[name] for name in held)
        if work.more_mail or (work.claimed and self.backlog):
            self.poke()
        self._hand_out(work, now)
        if work.next_due is None or work.next_due > now:
            self.alarm.move(work.next_due)

    def _hand_out(self, work: Work, now: float) -> None:
        host = self._host
        for row, batches in work.claimed:
            if host.quarantine.admits(run := host.take(row), row, work.mail):
                run.load(row, batches, None if work.more_mail else now)
        for id, mail in itertools.groupby(work.mail, attrgetter("run")):
            if addressee := host.runs.get(id):
                addressee.guard(functools.partial(addressee.receive, list(mail), now))
        if not work.more_mail:
            ringing, self.ringing = self.ringing, {}
            for run in ringing:
                run.guard(functools.partial(run.expire, now))
