"""The contract of every store: reading, listing and purging."""

import pytest

from asyncflow.stores.protocol import READ_BYTES, UNLISTED, Checkpoint
from tests.stores.operations import NOW, append, bodies, create, history, ids, land, own, release, row, send

pytestmark = pytest.mark.asyncio(loop_factories=["asyncio"])


async def starts(store, *args):
    return [batch.seq for batch in await store.read(*args)]


async def purge(store, before=NOW, limit=100):
    rounds = 0
    while await store.purge(before, limit):
        rounds += 1
        assert rounds < 100


async def test_a_read_begins_at_the_batch_that_holds_the_record(store):
    await land(store, append(await own(store, "a"), b"2", b"5", b"8", count=3))
    assert await starts(store, "a", 6, 100, False) == [5, 8]
    assert await starts(store, "a", 6, 100, True) == [5, 2, 1]
    assert await starts(store, "a", 1, 4, False) == [1, 2]
    assert await starts(store, "a", 1, 5, False) == [1, 2, 5]
    assert await starts(store, "a", 10, 1, True) == [8]
    assert await starts(store, "a", 0, 9, True) == await starts(store, "unknown", 1, 9, False) == []


async def test_a_read_is_bounded_in_bytes(store):
    await land(store, append(await own(store, "a"), *[bytes(READ_BYTES // 2)] * 4, bytes(2 * READ_BYTES)))
    assert await starts(store, "a", 2, 100, False) == [2, 3]
    assert await starts(store, "a", 6, 100, True) == [6]


async def test_get_leaves_out_unknown_ids_and_gives_copies(store):
    await land(store, create("a"), create("b"))
    assert sorted(ids(await store.get({"b", "unknown", "a"}))) == ["a", "b"]
    assert await store.get([]) == []
    (await row(store, "a")).seq = 99
    assert (await row(store, "a")).seq == 1


async def test_a_scan_filters_and_pages_newest_first(store):
    hidden = f"m{UNLISTED}task"
    await land(store, create("z"), create("y", "other"), create("own", hidden), create("x", status="waiting"))
    page = await store.scan(None, None, None, 2)
    assert ids(page) == ["x", "y"]
    assert ids(await store.scan(None, None, page[-1].number, 2)) == ["z"]
    assert ids(await store.scan("m", None, None, 9)) == ["x", "z"]
    assert ids(await store.scan(None, "running", None, 9)) == ["y", "z"]
    assert ids(await store.scan("m", "waiting", None, 9)) == ["x"]
    assert ids(await store.scan(hidden, None, None, 9)) == ["own"]


async def test_a_purge_takes_only_old_final_runs(store):
    assert await store.purge(NOW, 10) is False
    for status in "completed", "cancelled", "failed", "blocked", "waiting":
        await own(store, status)
        await release(store, status, status)
    for id in "recent", "rewound":
        await own(store, id)
        await release(store, id, "completed", now=NOW + (id == "recent"))
    await release(store, "rewound", "running")
    await purge(store)
    assert ids(await store.scan(None, None, None, 9)) == ["rewound", "recent", "waiting", "blocked", "failed"]


async def test_a_run_is_kept_while_an_unfinished_one_watches_it(store):
    await land(store, create("p"), create("c", watcher="p"))
    await release(store, "c", "completed")
    await release(store, "p", "failed")
    await purge(store)
    assert await history(store, "c") == [b"first", b"last"]
    await release(store, "p", "cancelled")
    await purge(store)
    assert await store.get(["p", "c"]) == []


async def test_a_purge_is_bounded_and_never_shows_half_a_history(store):
    names = [f"r{n}" for n in range(7)]
    for id in names:
        await land(store, append(await own(store, id), b"x", b"y", status="completed", release=True))
    assert await store.purge(NOW, 2) is True
    assert len(await store.get(names)) >= 5
    while await store.purge(NOW, 2):
        assert {len(await history(store, id)) for id in names} <= {0, 3}
    assert await store.scan(None, None, None, 9) == []


async def test_an_id_used_again_inherits_nothing(store):
    await land(store, create("p"), create("a", watcher="p"), create("c", watcher="a"), send("a", b"old", "k"))
    old = await row(store, "c")
    await release(store, "a", "completed", checkpoint=Checkpoint(2, [b"old"]))
    await release(store, "p", "completed", now=NOW + 1)
    await land(store, create("newest", status="completed"))
    newest = await row(store, "newest")
    await purge(store)
    await land(store, create("a", body=b"new"), send("a", b"new", "k"))
    assert await store.watched_by("a") == await store.watched_by("p") == []
    await release(store, "c", "completed")
    assert (await history(store, "a"), bodies(await store.inbox("a", 9))) == ([b"new"], [b"new"])
    assert await store.checkpoint("a") is None
    assert (await row(store, "a")).number > newest.number > old.number
