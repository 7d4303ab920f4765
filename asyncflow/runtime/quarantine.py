"""Runs that were executing each time a worker died, and made no progress in between.

One of them may be what kills it. They are tried one at a time, with the others left in the store,
so that only the guilty one goes on collecting crashes. That one is then blocked.
"""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from asyncflow.runtime.mailbox import cancels
from asyncflow.stores.protocol import Mail, Row

if TYPE_CHECKING:
    from asyncflow.runtime.resident import Resident

SUSPECT = 3
GUILTY = 5
_ALONE_SECONDS = 5.0
"""How long a trial keeps this worker from claiming anything else."""
_PUT_OFF_SECONDS = 30.0


class Quarantine:
    _on_trial: Resident | None = None
    _since = 0.0
    _seq = 0

    def _is_in_session(self) -> bool:
        run = self._on_trial
        if run is not None and (run.fenced or run.idle or run.stored > self._seq):
            self._on_trial = None
        return self._on_trial is not None

    def bars_claims(self) -> bool:
        return self._is_in_session() and time.monotonic() - self._since < _ALONE_SECONDS

    def admits(self, run: Resident, row: Row, mail: list[Mail]) -> bool:
        """Whether a run that has just been claimed may execute. If not, it has been sent back."""
        if row.crashes >= GUILTY:
            if any(cancel.force for cancel in cancels(each for each in mail if each.run == run.id)):
                return True  # that ends it without running any of its code
            run.block(
                f"its worker died {row.crashes} times in a row while executing it, so it may be what kills the "
                f"process; mend the cause, and then call retry(), or end it with cancel(force=True)"
            )
        elif row.crashes >= SUSPECT and self._is_in_session():
            run.leave("running", due=0.0 if self.bars_claims() else run.host.clock.time() + _PUT_OFF_SECONDS)
        elif row.crashes >= SUSPECT:
            self._on_trial, self._since, self._seq = run, time.monotonic(), row.seq
        return not run.fenced
