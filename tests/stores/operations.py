"""Short ways to say things to a store."""

import itertools

from asyncflow.stores.protocol import Append, Batch, Create, Poll, Send

NOW = 1000.0
EPOCH = 1_700_000_000_000_000
_keys = itertools.count()


def create(id, machine="m", status="running", body=b"first", **fields):
    return Create(id, machine, EPOCH, Batch(1, 1, NOW, body), status, **fields)


def append(row, *bodies, status="running", count=1, **fields):
    batches = [Batch(row.seq + 1 + n * count, count, NOW, body) for n, body in enumerate(bodies)]
    return Append(row.id, row.epoch, row.seq, batches, status, **fields)


def send(id, body=b"mail", key=None, at=NOW, **fields):
    return Send(id, key or f"key {next(_keys)}", body, at, **fields)


async def commit(store, *operations, now=NOW):
    return await store.commit(operations, now)


async def land(store, *operations, now=NOW):
    assert await store.commit(operations, now) == [True] * len(operations)


async def row(store, id):
    [found] = await store.get([id])
    return found


async def own(store, id, **fields):
    await land(store, create(id, owned=True, **fields))
    return await row(store, id)


async def release(store, id, status, now=NOW, **fields):
    await land(store, append(await row(store, id), b"last", status=status, release=True, **fields), now=now)


async def poll(store, now=NOW, room=100, machines=None, **fields):
    return await store.poll(Poll(machines or {"m": room}, now, room, **fields))


async def claim(store, **options):
    return [claimed.id for claimed, _ in (await poll(store, **options)).claimed]


async def history(store, id):
    return [batch.body for batch in await store.read(id, 1, 10_000, False)]


def ids(rows):
    return [each.id for each in rows]


def bodies(mail):
    return [each.body for each in mail]
