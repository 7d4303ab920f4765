"""What the page's buttons do. Each either takes effect, raises, or gives a notice that says what is still to come."""

import asyncio
import time
from typing import Any

import msgspec

from asyncflow.client.client import Client
from asyncflow.client.run import Run
from asyncflow.core import records as r
from asyncflow.errors import EncodingError, RunFinished, UsageError
from asyncflow.inspection.inspector import Inspector
from asyncflow.inspection.text import parse_json
from asyncflow.stores.protocol import FINAL

_VERDICT_SECONDS = 2.0
"""How long a worker is given to take or reject a signal, before the page is told that it is only stored."""


class NotAwaited(UsageError):
    """A signal is probably mistyped, as nothing waits for it."""


class _Action(msgspec.Struct, tag=str.lower, tag_field="action"):
    id: str


class Signal(_Action):
    event: str
    value: str = ""
    """JSON as it was typed, since a browser would round large numbers."""
    early: bool = False
    """Send it even if nothing waits for it yet."""


class Cancel(_Action):
    force: bool = False


class Retry(_Action):
    force: bool = False
    rematch: bool = False


class Rewind(_Action):
    state: str


class Delete(_Action):
    pass


class _OfSchedule(msgspec.Struct, tag=str.lower, tag_field="action"):
    name: str


class Pause(_OfSchedule):
    pass


class Resume(_OfSchedule):
    pass


class Trigger(_OfSchedule):
    pass


Action = Signal | Cancel | Retry | Rewind | Delete | Pause | Resume | Trigger


async def perform(client: Client, inspector: Inspector, action: Action) -> str | None:
    match action:
        case Pause():
            await client.schedule(action.name).pause()
        case Resume():
            await client.schedule(action.name).resume()
        case Trigger():
            await client.schedule(action.name).trigger()
        case _:
            return await _steer(await client.get(action.id), inspector, action)
    return None


async def _steer(run: Run[Any], inspector: Inspector, action: _Action) -> str | None:
    match action:
        case Signal():
            return await _signal(run, inspector, action)
        case Cancel():
            await run.cancel(force=action.force)
            if (await inspector.row(action.id)).status == "completed":
                raise RunFinished(f"run {action.id!r} cannot be cancelled: it has completed")
        case Retry():
            await run.retry(force=action.force, rematch=action.rematch)
        case Rewind():
            await run.rewind(action.state)
        case Delete():
            await run.delete()
    return None


async def _signal(run: Run[Any], inspector: Inspector, signal: Signal) -> str | None:
    value, row = parse_json(signal.value.strip() or "null", "the value"), await inspector.row(signal.id)
    if not (signal.early or row.status in FINAL or await inspector.awaits(signal.id, signal.event)):
        raise NotAwaited(f"nothing in run {signal.id!r} waits for the event {signal.event!r} now")
    await run.signal(signal.event, value)
    seq, is_read, deadline = row.seq, False, time.monotonic() + _VERDICT_SECONDS
    while time.monotonic() < deadline:
        # A wait judges a value only once its state has been rerun, so the verdict is in when the run rests again.
        is_at_rest = (row := await inspector.row(signal.id)).status != "running"
        async for event in run.history(after=seq):
            seq, record = event.seq, event.record
            if isinstance(record, r.Rejected) and record.event == signal.event:
                raise EncodingError(f"the run rejected the signal: {record.reason}")
            is_read |= isinstance(record, r.Signalled) and record.event == signal.event
        if is_read and is_at_rest and row.seq == seq:
            return None
        await asyncio.sleep(0.02)
    return (
        None if is_read else "The signal is stored, but no worker has read it yet, so its value may still be rejected."
    )
