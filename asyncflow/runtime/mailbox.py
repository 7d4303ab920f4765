"""Folding a run's mail into it: signals, cancels, progress from other workers, and nudges from children."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

from asyncflow.core import records as r
from asyncflow.core.names import storable
from asyncflow.stores.protocol import Mail

if TYPE_CHECKING:
    from asyncflow.runtime.resident import Resident


class Mailbox:
    """Mail stays in the store until the commit that folds it, so a poll may bring the same again."""

    def __init__(self) -> None:
        self.unread: list[Mail] = []

    def add(self, mail: list[Mail], folded: set[int]) -> None:
        seen = folded.union([each.id for each in self.unread])
        self.unread += [each for each in mail if each.id not in seen]

    def fold_into(self, run: Resident, now: float) -> None:
        unread, self.unread = self.unread, []
        for mail in unread:
            # However late both are folded, a deadline and a signal take effect in the order of their times.
            run.expire(min(math.nextafter(mail.at, 0), now))
            if run.fenced:
                return
            record = r.decode(mail.body) if mail.body else None
            if record is None:
                for child in run.children.get(mail.sender or "", ()):
                    child.nudge()
            elif isinstance(record, r.Signalled):
                _fold_signal(run, record)
            else:
                run.write(record)
            run.mark_read(mail.id)
            run.flush()
            if isinstance(record, r.Cancelled) and record.force:
                run.leave("running", due=0.0)  # its code is stopped, and the next owner closes it
            run.wake_waiters()


def cancels(mail: Iterable[Mail]) -> list[r.Cancelled]:
    records = (r.decode(each.body) for each in mail if each.body)
    return [record for record in records if isinstance(record, r.Cancelled)]


def _fold_signal(run: Resident, signal: r.Signalled) -> None:
    """One that fitted its type at the sender is taken as it is. If it cannot be read here, the run blocks then."""
    signal.typed = bool(signal.typed)
    if not signal.typed and (objection := run.plan.objection(signal.event, signal.value, run.state)):
        run.reject(r.Rejected(signal.event, storable(objection)), signal)
    else:
        run.write(signal)
