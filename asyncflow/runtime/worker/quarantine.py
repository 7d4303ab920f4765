"""Runs that were executing each time a worker died, and made no progress in between.

One of them may be what kills it. They are tried one at a time, with the others left in the store,
so that only the guilty one goes on collecting crashes. That one is then blocked.
"""

import time

from asyncflow.runtime.worker.inbox import cancels
from asyncflow.runtime.worker.resident import Resident
from asyncflow.stores.protocol import Batch, Mail, Row

SUSPECT = 3
GUILTY = 5
_ALONE_SECONDS = 5.0
"""How long a trial keeps this worker from claiming anything else."""
_PUT_OFF_SECONDS = 30.0


def reason(row: Row) -> str:
    return (
        f"its worker died {row.crashes} times in a row while executing it, so it may be what kills the "
        f"process; mend the cause, and then call retry(), or end it with cancel(force=True)"
    )


class Quarantine:
    on_trial: Resident | None = None
    _since = 0.0
    _seq = 0

    def _is_in_session(self) -> bool:
        run = self.on_trial
        return run is not None and run.journal.stored <= self._seq

    def bars_claims(self) -> bool:
        return self.on_trial is not None and self._is_in_session() and time.monotonic() - self._since < _ALONE_SECONDS

    def acquit(self, run: object) -> None:
        """The run has come to rest or has left."""
        if run is self.on_trial:
            self.on_trial = None

    def admit(self, run: Resident, row: Row, batches: list[Batch], mail: list[Mail], now: float | None) -> None:
        """Load a run that has just been claimed, or send it back."""
        # A forced cancel ends it without running any of its code.
        if row.crashes >= GUILTY and not any(each.force for each in cancels(m for m in mail if m.run == run.id)):
            run.block(reason(row))
        elif GUILTY > row.crashes >= SUSPECT and self._is_in_session():
            run.hand_back(0.0 if self.bars_claims() else run.services.clock.time() + _PUT_OFF_SECONDS)
        else:
            if GUILTY > row.crashes >= SUSPECT:
                self.on_trial, self._since, self._seq = run, time.monotonic(), row.seq
            run.load(row, batches, now, alone=row.crashes >= SUSPECT)
