"""Durable orchestration for asyncio."""

from asyncflow.client.client import Client
from asyncflow.client.current import current
from asyncflow.client.description import Description, RunInfo, StateInfo
from asyncflow.client.fleet import MachineStats, WorkerInfo
from asyncflow.client.run import Run
from asyncflow.client.schedules import ScheduleHandle, ScheduleInfo
from asyncflow.errors import (
    AsyncflowError,
    DefinitionError,
    EncodingError,
    IncompleteHistory,
    PoolError,
    ReplayMismatch,
    RunCancelled,
    RunConflict,
    RunFailed,
    RunFinished,
    RunNotFound,
    ScheduleNotFound,
    Skip,
    StoreError,
    StrategyError,
    TaskFailed,
    UsageError,
    WaitTimeout,
)
from asyncflow.history.events import HistoryEvent
from asyncflow.history.pages import HistoryPage, HistorySource
from asyncflow.history.strategies import ReadAllEvents, ReadFirstPage, TaskList
from asyncflow.logs import LogContext
from asyncflow.machine.event import Event
from asyncflow.machine.fork import Fork, fork
from asyncflow.machine.functions import (
    add_branch,
    add_state,
    again,
    child,
    emit,
    keyed,
    now,
    patched,
    progress,
    publish,
    resource,
    sleep,
    timeout,
    wait,
    wait_any,
)
from asyncflow.machine.limit import Limit
from asyncflow.machine.machine import Machine
from asyncflow.machine.request import Asked, Request
from asyncflow.machine.task import Task
from asyncflow.reactors import (
    EagerReactor,
    LazyReactor,
    Reactor,
    ReactorPool,
    SimpleReactor,
    SimpleStream,
    Stream,
)
from asyncflow.retry import Retry, RetryAfter
from asyncflow.runtime.runtime import Runtime
from asyncflow.runtime.schedules import Schedule

__all__ = [
    "Asked",
    "AsyncflowError",
    "Client",
    "DefinitionError",
    "Description",
    "EagerReactor",
    "EncodingError",
    "Event",
    "Fork",
    "HistoryEvent",
    "HistoryPage",
    "HistorySource",
    "IncompleteHistory",
    "LazyReactor",
    "Limit",
    "LogContext",
    "Machine",
    "MachineStats",
    "PoolError",
    "Reactor",
    "ReactorPool",
    "ReadAllEvents",
    "ReadFirstPage",
    "ReplayMismatch",
    "Request",
    "Retry",
    "RetryAfter",
    "Run",
    "RunCancelled",
    "RunConflict",
    "RunFailed",
    "RunFinished",
    "RunInfo",
    "RunNotFound",
    "Runtime",
    "Schedule",
    "ScheduleHandle",
    "ScheduleInfo",
    "ScheduleNotFound",
    "SimpleReactor",
    "SimpleStream",
    "Skip",
    "StateInfo",
    "StoreError",
    "StrategyError",
    "Stream",
    "Task",
    "TaskFailed",
    "TaskList",
    "UsageError",
    "WaitTimeout",
    "WorkerInfo",
    "add_branch",
    "add_state",
    "again",
    "child",
    "current",
    "emit",
    "fork",
    "keyed",
    "now",
    "patched",
    "progress",
    "publish",
    "resource",
    "sleep",
    "timeout",
    "wait",
    "wait_any",
]
