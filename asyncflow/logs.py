"""The `asyncflow` logger, and a filter that gives any log record the run and state that it came from."""

import logging
from contextvars import ContextVar
from typing import Any

RUNNING: ContextVar[Any] = ContextVar("asyncflow", default=None)
"""The state whose code is executing, if any."""


class LogContext(logging.Filter):
    """Sets `run_id` and `state` on each record, to None outside a run. Add it to a handler."""

    def filter(self, record: logging.LogRecord) -> bool:
        if not hasattr(record, "run_id"):
            running = RUNNING.get()
            record.run_id, record.state = (running.run_id, running.state) if running else (None, None)
        return True


def about(run_id: str, state: str | None = None) -> dict[str, str | None]:
    """The `extra` of a record that is logged from outside the state that it concerns."""
    return {"run_id": run_id, "state": state}


log = logging.getLogger("asyncflow")
log.addFilter(LogContext())
