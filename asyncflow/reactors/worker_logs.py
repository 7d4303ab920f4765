"""Logging in a worker process, which is the parent's to configure: its levels apply, and its handlers write."""

import contextlib
import logging
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from asyncflow.logs import LogContext

_PLAIN = (str, int, float, bool, type(None))


class Levels(NamedTuple):
    by_logger: dict[str, int]
    disabled_up_to: int


class Logged(NamedTuple):
    fields: dict[str, Any]
    """Those of a record, with the repr of any value that is not plain."""
    objects: bytes
    """Those other values, pickled if they can be."""


def _loggers() -> list[logging.Logger]:
    named = list(logging.root.manager.loggerDict.values())
    return [logging.root, *[each for each in named if isinstance(each, logging.Logger)]]


def levels() -> Levels:
    return Levels({each.name: each.level for each in _loggers() if each.level}, logging.root.manager.disable)


def deliver(logged: Logged) -> None:
    """Handle a worker's record in the parent, as if the current context had logged it."""
    record = logging.makeLogRecord(logged.fields)
    with contextlib.suppress(Exception):
        vars(record).update(pickle.loads(logged.objects))
    LogContext().filter(record)
    logger = logging.getLogger(record.name)
    if logger.isEnabledFor(record.levelno):
        logger.handle(record)


class Forwarder(logging.Handler):
    """The worker's handler. It sends the records that are logged during a call."""

    def __init__(self, send: Callable[[Logged], None]) -> None:
        super().__init__()
        self._send, self._pid = send, os.getpid()
        self._levels = Levels({}, logging.NOTSET)
        self._is_heard = False
        logging.root.addHandler(self)

    def adopt(self, levels: Levels) -> None:
        self._levels = levels
        for logger in [*_loggers(), *map(logging.getLogger, levels.by_logger)]:
            if logger.level != (level := levels.by_logger.get(logger.name, logging.NOTSET)):
                logger.setLevel(level)
        logging.disable(levels.disabled_up_to)

    @contextlib.contextmanager
    def importing(self) -> Iterator[None]:
        """Undo what imports do to logging. The parent has run them too, so their handlers would write twice."""
        modules, handlers = len(sys.modules), {each: each.handlers[:] for each in _loggers() if each.handlers}
        try:
            yield
        finally:
            if len(sys.modules) != modules:
                for logger in _loggers():
                    logger.handlers = handlers.get(logger, [])
                    logger.propagate = logger.propagate or not logger.handlers
                self.adopt(self._levels)

    def open(self) -> None:
        self._is_heard = True

    def shut(self) -> None:
        """Once this returns, no thread is sending."""
        self.acquire()
        self._is_heard = False
        self.release()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            # Nobody reads between calls, and a forked child's messages would be mixed up with the worker's.
            if self._is_heard and os.getpid() == self._pid:
                self._send(self._portable(record))
            elif logging.lastResort and record.levelno >= logging.lastResort.level:
                logging.lastResort.handle(record)
        except Exception:
            self.handleError(record)

    def _portable(self, record: logging.LogRecord) -> Logged:
        self.format(record)  # which sets `message` and `exc_text`
        fields = {**vars(record), "msg": record.message, "args": None, "exc_info": None}
        objects = {name: value for name, value in fields.items() if type(value) not in _PLAIN}
        fields.update({name: repr(value) for name, value in objects.items()})
        try:
            return Logged(fields, pickle.dumps(objects))
        except Exception:
            return Logged(fields, b"")
