"""Appending a retry or a rewind to a run from outside it."""

from asyncflow.client.connection import Connection
from asyncflow.core import records as r
from asyncflow.core.repair import refusal
from asyncflow.errors import EncodingError, RunFinished, RunNotFound, UsageError
from asyncflow.history.restore import catch_up
from asyncflow.machine.plan import Plan
from asyncflow.stores.protocol import FINAL, Append, Batch

_HOLD_SECONDS = 10.0
"""If this process dies after seizing a run, workers may claim it again after this long."""


async def mend(connection: Connection, id: str, record: r.Retried | r.Rewound, plan: Plan | None) -> None:
    """A request that is refused leaves the run as it was."""
    verb = "retried" if isinstance(record, r.Retried) else "rewound"
    await connection.flush(id)
    row = await connection.row(id)
    if row.status == "cancelled" or (row.status in FINAL and isinstance(record, r.Retried)):
        raise RunFinished(f"run {id!r} cannot be {verb}: it is {row.status}")
    state = await connection.state(row)
    why = refusal(state, record)
    # A blocked run with nothing that may be reopened is just given to the workers again.
    unblock = row.status == "blocked" and record == r.Retried()
    if why and not unblock:
        raise UsageError(f"run {id!r} cannot be {verb}: {why}")
    for name, value in record.events.items() if isinstance(record, r.Retried) else ():
        if plan and (objection := plan.objection(name, value, state)):
            raise EncodingError(f"event {name!r} of run {id!r}: {objection}")
    while True:
        now = connection.clock.time()
        seized = await connection.store.seize(id, now + _HOLD_SECONDS)
        if seized is None:
            raise RunNotFound(f"the store has no run {id!r}")
        connection.seized(id)
        why = refusal(await catch_up(state, connection.reader(id), seized.seq), record)
        batches = [] if why else [Batch(seized.seq + 1, 1, now, r.pack([r.encode(record)]))]
        status = seized.status if why and not unblock else "running"
        append = Append(
            id,
            seized.epoch,
            seized.seq,
            batches,
            status,
            seized.reason if status == "blocked" else None,
            True,
            0.0,
        )
        if await connection.committer.submit(append, 0, connection.stirred):
            break
        # The refusal may be of a second try at a commit whose first try landed.
        landed = (await connection.row(id)).seq > seized.seq and await connection.reader(id).get(seized.seq + 1, 1)
        if landed == record:
            break
    if why and not unblock:
        raise UsageError(f"run {id!r} cannot be {verb}: {why}")
