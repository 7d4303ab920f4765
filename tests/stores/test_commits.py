"""The contract of every store: creating, appending and fences."""

import asyncio
import os

import msgspec
import pytest

from asyncflow.errors import UsageError
from asyncflow.stores.protocol import Append, Batch, Checkpoint, Create, Row
from tests.stores.operations import (
    EPOCH,
    NOW,
    append,
    bodies,
    claim,
    commit,
    create,
    history,
    land,
    own,
    poll,
    row,
    send,
)
from tests.support import eventually

pytestmark = pytest.mark.asyncio(loop_factories=["asyncio"])


async def test_a_created_run_reads_back_exactly_from_another_connection(store, join):
    first = Batch(1, 2, 1798861766.1234567, bytes(range(256)))
    op = create("a", status="waiting", due=0.1 + 0.2)
    op.batch = first
    await land(store, op, now=first.time)
    client = await join(None)
    found = await row(client, "a")
    assert found == Row(found.number, "a", "m", "waiting", None, None, EPOCH, 2, 0, op.due, first.time, first.time)
    assert await client.read("a", 1, 10, False) == [first]
    assert await commit(store) == []


async def test_a_taken_id_is_refused_alone(store):
    await land(store, create("a"))
    twice = create("c")
    ops = create("b"), create("a", "other", body=b"no"), create("b", body=b"no"), twice, twice
    assert await commit(store, *ops) == [True, False, False, True, False]
    assert [await history(store, id) for id in "abc"] == [[b"first"]] * 3
    assert (await row(store, "a")).machine == "m"


async def test_of_simultaneous_creates_one_wins(join):
    stores, names = [await join(None) for _ in range(3)], [f"r{n}" for n in range(100)]
    orders = names, names[::-1], names[50:] + names[:50]
    verdicts = await asyncio.gather(*(commit(s, *map(create, order)) for s, order in zip(stores, orders, strict=True)))
    won = [id for order, each in zip(orders, verdicts, strict=True) for id, ok in zip(order, each, strict=True) if ok]
    assert len(won) == len(set(won))
    assert sorted(won) == sorted(found.id for found in await stores[0].get(names))
    assert won


async def test_an_append_moves_the_run_on(store):
    before = await own(store, "a")
    await land(store, append(before, b"x", b"", count=3, status="waiting", reason="why", due=5.0), now=NOW + 1)
    after = await row(store, "a")
    assert (after.seq, after.status, after.reason, after.due) == (7, "waiting", "why", 5.0)
    assert (after.owner, after.epoch, after.created, after.updated) == (before.owner, EPOCH, NOW, NOW + 1)
    await land(store, append(after, b"y"))
    after = await row(store, "a")
    assert (after.seq, after.status, after.reason, after.due) == (8, "running", None, None)
    assert await history(store, "a") == [b"first", b"x", b"", b"y"]


@pytest.mark.parametrize("field, wrong", [("epoch", EPOCH - 1), ("epoch", EPOCH + 1), ("seq", 0), ("id", "unknown")])
async def test_a_stale_append_is_refused_alone_and_leaves_no_trace(store, field, wrong):
    a, b, _ = [await own(store, id) for id in "abp"]
    await commit(store, create("a", watcher="p"), send("a"))
    a, [mail] = await row(store, "a"), await store.inbox("a", 10)
    stale = append(a, b"no", status="completed", release=True, read=[mail.id], checkpoint=Checkpoint(2, [b"no"]))
    setattr(stale, field, wrong)
    assert await commit(store, create("c"), stale, append(b, b"yes"), send("b")) == [True, False, True, True]
    assert await row(store, "a") == a
    assert (await history(store, "a"), await history(store, "b")) == ([b"first"], [b"first", b"yes"])
    assert (await store.inbox("a", 10), await store.inbox("p", 10), await store.checkpoint("a")) == ([mail], [], None)


async def test_a_commit_repeated_after_a_lost_reply_changes_nothing(store):
    ops = create("b"), append(await own(store, "a"), b"once"), send("a")
    await land(store, *ops)
    assert await commit(store, *ops) == [False, False, True]
    assert (await history(store, "a"), len(await store.inbox("a", 10))) == ([b"first", b"once"], 1)


async def test_appends_to_one_run_in_one_commit_are_fenced_in_order(store):
    a = await own(store, "a")
    won, lost = append(a, b"won"), append(a, b"lost")
    a.seq += 1
    assert await commit(store, won, lost, append(a, b"next"), won) == [True, False, True, False]
    assert await history(store, "a") == [b"first", b"won", b"next"]


async def test_of_simultaneous_appends_one_wins(store, join):
    other, names = await join(), [f"r{n}" for n in range(200)]
    await land(store, *map(create, names))
    rows = await store.get(names)
    ours, theirs = await asyncio.gather(
        commit(store, *(append(each, b"ours") for each in rows)),
        commit(other, *(append(each, b"theirs") for each in reversed(rows))),
    )
    assert ours == [not landed for landed in reversed(theirs)]


async def test_a_release_raises_the_epoch(store):
    a = await own(store, "a")
    assert a.owner is not None
    await land(store, append(a, status="waiting", release=True))
    after = await row(store, "a")
    assert (after.owner, after.epoch, after.seq) == (None, EPOCH + 1, 1)
    assert await commit(store, append(a, b"late")) == [False]


async def test_a_run_is_stored_alike_whether_its_commits_are_shared_or_not(store):
    async def stored(id, company):
        await land(store, create(id, owned=True), *company(1))
        await land(store, append(await row(store, id), b"step", count=2), *company(2), now=NOW + 1)
        going = await row(store, id)
        await land(store, append(going, b"end", status="completed", release=True), *company(3), now=NOW + 2)
        rows = [msgspec.structs.replace(each, number=0, id="") for each in (going, await row(store, id))]
        return rows, await store.read(id, 1, 10, False)

    assert await stored("alone", lambda n: []) == await stored("shared", lambda n: [create(f"other {n}")])
    while await store.purge(NOW + 2, 10):
        pass
    assert await store.get(["alone", "shared"]) == []


async def test_a_checkpoint_replaces_the_last_one(store):
    await own(store, "a")
    assert await store.checkpoint("a") is await store.checkpoint("unknown") is None
    for checkpoint in Checkpoint(2, [b"%d\x00" % n for n in range(12)]), Checkpoint(3, [os.urandom(1 << 20)]):
        await land(store, append(await row(store, "a"), b"x", checkpoint=checkpoint))
        assert await store.checkpoint("a") == checkpoint
    await land(store, append(await row(store, "a"), b"x"))
    assert ((await row(store, "a")).checkpoint, await store.checkpoint("a")) == (3, checkpoint)


async def test_a_full_commit_lands_whole(store):
    names = [f"r{n}" for n in range(2048)]
    await land(store, *(create(id, body=id.encode()) for id in names))
    await land(store, *(append(each, each.id.encode() * 400) for each in await store.get(names)))
    assert {each.seq for each in await store.get(names)} == {2}
    assert await history(store, "r2047") == [b"r2047", b"r2047" * 400]


async def test_names_may_be_long_or_awkward(store):
    long = "".join(chr(0x10000 + n * 7919 % 60_000) for n in range(2047))
    for name in long + "a", long + "b", "\\" * 300, "'\"\\x00 %s $1 {,} é\n\x1f", "NULL", "123":
        await land(store, create(name, name, due=0.0), send(name, key=name), send(name, key=name + "2"))
        assert await claim(store, machines={name: 1}) == [name]
        assert bodies(await store.inbox(name, 10)) == [b"mail"] * 2
        await poll(store, machines={name: 1}, holding={name})
        assert (await row(store, name)).owner is not None


async def test_the_version_changes_when_another_connection_commits(store, join):
    other, before = await join(None), await store.version()
    await land(other, create("a"))
    assert await store.version() != before


async def test_a_hint_comes_on_the_loop(join, backend):
    if backend in ("sqlite", "pgbouncer"):
        pytest.skip("it relies on polling")
    loops = []
    await join(hint=lambda: loops.append(asyncio.get_running_loop()))
    client = await join(None)
    await land(client, create("a", due=0.0))
    await client.close()
    assert (await eventually(lambda: loops))[0] is asyncio.get_running_loop()


async def test_what_is_not_a_connection_is_refused(store):
    with pytest.raises(UsageError, match="connection="):
        store.within(object())


async def test_no_field_is_lost_to_a_short_cut():
    step = Append("a", 1, 1, [Batch(2, 1, NOW, b"x")], "running")
    for plain, is_short in (step, Append.is_step), (create("a", owned=True), Create.is_plain_start):
        optional = [field.name for field in msgspec.structs.fields(plain) if not field.required]
        short = [name for name in optional if is_short(msgspec.structs.replace(plain, **{name: object()}))]
        assert (is_short(plain), set(short) - {"local"}) == (True, set())
