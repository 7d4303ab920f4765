"""The contract of every store: who owns a run, and when that changes."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from asyncflow.stores.protocol import CLAIM_BYTES, Poll
from tests.stores.operations import EPOCH, NOW, append, claim, commit, create, land, own, poll, row, send
from tests.support import eventually

pytestmark = pytest.mark.asyncio(loop_factories=["asyncio"])

SHORT = 0.2


async def test_what_is_due_is_claimed_longest_due_first(store):
    dues = {"c": NOW, "never": None, "a": 1.0, "later": NOW + 1, "b": 2.0}
    await land(store, *(create(id, due=due) for id, due in dues.items()), create("foreign", "other", due=0.0))
    assert await claim(store, room=0) == []
    assert [await claim(store, room=1) for _ in range(4)] == [["a"], ["b"], ["c"], []]
    assert await claim(store, now=NOW + 1) == ["later"]


async def test_a_claim_keeps_to_each_machines_limit_and_to_the_room(store):
    await land(store, *(create(f"{machine}{n}", machine, due=n + 1.0) for machine in "wxyz" for n in range(3)))
    claimed = await claim(store, machines={"z": 2, "w": 0, "x": 9, "y": 9}, room=4)
    assert sorted(claimed) == ["x0", "x1", "z0", "z1"]


async def test_a_claim_takes_the_run_and_fences_whoever_had_it(store, join):
    await land(store, create("a", due=0.1 + 0.2), now=1798861766.1234567)
    before = await row(store, "a")
    [(claimed, _)] = (await poll(store)).claimed
    assert claimed == await row(store, "a")
    assert (claimed.owner is not None, claimed.epoch) == (True, EPOCH + 1)
    assert await claim(store) == await claim(await join()) == []
    assert await commit(store, append(before, b"x"), append(claimed, b"x")) == [False, True]


async def test_a_claim_brings_a_whole_history_if_it_is_short(store):
    for id, more in {"short": [b"x"], "long": [b"x"] * 100, "large": [b"x" * 100_000, b"y"]}.items():
        await land(store, append(await own(store, id), *more, release=True, due=0.0))
    claimed = (await poll(store)).claimed
    assert len(claimed) == 3
    for each, batches in claimed:
        assert batches == (await store.read(each.id, 1, 1000, False) if each.id != "long" else [])


async def test_a_claim_brings_batches_only_until_it_has_brought_enough(store):
    large = bytes(CLAIM_BYTES * 2 // 5)
    for n, (id, more) in enumerate({"a": [large], "b": [large, large, b"x"], "c": []}.items()):
        await land(store, append(await own(store, id), *more, release=True, due=n + 1.0))
    brought = {each.id: [batch.seq for batch in batches] for each, batches in (await poll(store)).claimed}
    assert brought == {"a": [1, 2], "b": [1, 2], "c": []}


async def test_an_exchange_polls_after_its_commit(store):
    a, b = await own(store, "a"), await own(store, "b")
    await land(store, append(b, b"x"))
    operations = [append(a, b"x", release=True, due=0.0), append(b, b"stale"), send("b", b"hello")]
    accepted, work = await store.exchange(operations, Poll({"m": 9}, NOW, 9))
    [(claimed, batches)] = work.claimed
    assert (accepted, claimed.id, claimed.epoch) == ([True, False, True], "a", a.epoch + 2)
    assert [each.body for each in [*batches, *work.mail]] == [b"first", b"x", b"hello"]


async def test_an_ending_comes_with_its_last_batch_unless_that_is_large(store):
    ends = {"going": "running", "done": "completed", "failed": "failed", "large": "completed"}
    for id, status in ends.items():
        last = bytes(100_000) if id == "large" else id.encode()
        await land(store, append(await own(store, id), b"x", last, status=status, release=True))
    found = await store.endings([*ends, "unknown"])
    assert [each for each, _ in found] == await store.get(list(ends))
    assert [[(each.seq, each.body) for each in last] for _, last in found] == [[], [(3, b"done")], [(3, b"failed")], []]


async def test_workers_never_claim_the_same_run(join):
    workers, names = [await join() for _ in range(3)], [f"r{n}" for n in range(300)]
    await land(workers[0], *(create(id, due=0.0) for id in names))

    async def drain(worker):
        mine = []
        while more := await claim(worker, room=7):
            mine += more
        return mine

    assert sorted(id for mine in await asyncio.gather(*map(drain, workers)) for id in mine) == sorted(names)


async def test_next_due_covers_what_a_worker_holds_or_could_claim(store, join):
    other = await join()
    await land(other, create("theirs", owned=True, due=NOW + 1), create("foreign", "other", due=NOW + 1))
    await land(other, create("blocked", status="blocked", due=0.0), create("done", status="completed", due=0.0))
    assert (await poll(store)).next_due is None
    await land(store, create("free", due=NOW + 3))
    assert (await poll(store)).next_due == NOW + 3
    await own(store, "mine", due=NOW + 2)
    assert (await poll(store)).next_due == NOW + 2


async def test_runs_that_a_worker_does_not_hold_are_released(store, join):
    held, stray, theirs = await own(store, "held"), await own(store, "stray"), await own(await join(), "theirs")
    [(claimed, _)] = (await poll(store, holding={"held"})).claimed
    assert (claimed.id, claimed.crashes, claimed.epoch > stray.epoch) == ("stray", 0, True)
    assert await store.get(["held", "theirs"]) == [held, theirs]
    assert sorted(await claim(store, holding=set())) == ["held", "stray"]


async def test_a_seized_run_is_fenced_and_kept_until_its_time(store, join):
    a, client = await own(store, "a"), await join(None)
    seized = await client.seize("a", NOW + 10)
    assert seized == await row(store, "a")
    assert (seized.owner, seized.epoch) == (None, EPOCH + 1)
    assert await commit(store, append(a, b"x")) == [False]
    await land(client, append(seized, due=NOW + 10))
    assert (await claim(store), await claim(store, now=NOW + 10)) == ([], ["a"])
    assert await client.seize("unknown", NOW) is None


async def test_closing_hands_runs_over_at_once(store, join):
    other = await join()
    await own(store, "a", status="waiting")
    await store.close()
    assert await claim(other) == ["a"]


async def test_a_store_opened_again_is_a_new_worker(store):
    await own(store, "a")
    await store.close()
    await store.open(60.0, lambda: None)
    assert await claim(store) == ["a"]


async def test_a_frozen_worker_loses_its_runs_after_its_lease_and_can_work_again(store, join):
    began, frozen = time.monotonic(), await join(SHORT)
    a = await own(frozen, "a")
    assert await eventually(lambda: claim(store)) == ["a"]
    assert time.monotonic() - began >= SHORT
    assert await commit(frozen, append(a, b"late")) == [False]
    await asyncio.to_thread(frozen.renew)
    await land(store, create("b", due=0.0))
    assert await claim(frozen) == ["b"]
    assert await eventually(lambda: claim(store)) == ["b"]


async def test_a_worker_that_wakes_and_freezes_again_before_renewing_strands_nothing(store, join):
    frozen = await join(SHORT)
    for id in "ab":
        await own(frozen, id)
        assert await eventually(lambda: claim(store)) == [id]


async def test_renewing_keeps_a_lease_while_the_loop_is_blocked(store, join):
    worker = await join(0.8)
    await own(worker, "a")
    await poll(store)

    def keep():
        for _ in range(20):
            time.sleep(0.05)
            worker.renew()

    with ThreadPoolExecutor(1) as keeper:
        keeper.submit(keep).result()
        kept = asyncio.wrap_future(keeper.submit(lambda: [time.sleep(0.45), worker.renew()]))
        while not kept.done():
            assert await claim(store) == []
            await asyncio.sleep(0.01)


async def test_crashes_count_owners_that_died_in_a_row_while_it_ran(store, join):
    await land(store, create("a", due=0.0), create("b", due=0.0), create("resting", status="waiting", due=0.0))
    for _ in range(2):
        doomed = await join(SHORT)
        await eventually(lambda doomed=doomed: renew_and_claim(doomed))

    async def taken():
        return (await poll(store)).claimed

    assert {each.id: each.crashes for each, _ in await eventually(taken)} == {"a": 2, "b": 2, "resting": 0}
    await land(store, append(await row(store, "a")))
    assert (await row(store, "a")).crashes == 2
    await land(store, append(await row(store, "a"), b"progress"))
    assert (await row(store, "a")).crashes == (await store.seize("b", NOW)).crashes == 0


async def renew_and_claim(worker):
    await asyncio.to_thread(worker.renew)
    return await claim(worker)
