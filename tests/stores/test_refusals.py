"""The contract of every store: a run that one worker refuses goes to the others."""

import asyncio

import pytest

from tests.postgres.meters import hold_commits_back
from tests.stores.operations import NOW, append, claim, create, ids, land, own, poll, release, row, send
from tests.support import eventually

pytestmark = pytest.mark.asyncio(loop_factories=["asyncio"])


@pytest.fixture
def enrol(join):
    async def enrol(machines=("m",), leftovers=False, lease=60.0):
        worker = await join(lease)
        await worker.enrol(machines, leftovers)
        return worker

    return enrol


async def refuse(worker, id="a", reason="why"):
    if not await worker.get([id]):
        await own(worker, id)
    await release(worker, id, "blocked", reason=reason)


async def standing(store, id="a"):
    found = await row(store, id)
    assert id in ids(await store.scan(None, found.status, None, 100))
    return found.status, found.reason


async def test_a_run_is_blocked_only_once_every_worker_for_its_machine_has_refused_it(enrol):
    first, second, third, _ = await enrol(), await enrol(), await enrol(["x", "m"]), await enrol(["other"])
    await refuse(first)
    assert (await standing(first), await claim(first)) == (("running", None), [])
    [(claimed, batches)] = (await poll(second)).claimed
    assert (claimed, len(batches), await claim(third)) == (await row(first, "a"), 2, [])
    await refuse(second)
    assert [await claim(each) for each in (first, second, third)] == [[], [], ["a"]]
    await refuse(third, reason="the last word")
    await land(first, send("a"))
    assert await standing(first) == ("blocked", "the last word")
    for each in first, second, third:
        work = await poll(each)
        assert (work.claimed, work.mail, work.next_due) == ([], [], None)


async def test_a_blocked_run_is_offered_to_each_worker_that_opens(enrol):
    await refuse(first := await enrol())
    await enrol(["other"])
    assert await standing(first) == ("blocked", "why")
    await first.close()
    later = await enrol()
    assert (await standing(later), await claim(later)) == (("running", None), ["a"])


async def test_a_refusal_outlasts_another_workers_progress(enrol):
    first, second = await enrol(), await enrol()
    await refuse(first)
    await claim(second)
    await release(second, "a", "waiting", due=NOW + 5)
    assert (await claim(second), (await poll(second)).next_due) == ([], NOW + 5)
    work = await poll(first, now=NOW + 5)
    assert (work.claimed, work.next_due, await standing(first)) == ([], None, ("waiting", None))
    assert (await claim(second), await claim(second, now=NOW + 5)) == ([], ["a"])


async def test_a_run_on_offer_is_blocked_as_its_last_taker_closes(enrol):
    first, second, third = await enrol(), await enrol(), await enrol()
    await refuse(first)
    await second.close()
    assert await standing(first) == ("running", None)
    await third.close()
    assert await standing(first) == ("blocked", "why")


async def test_a_parked_run_whose_taker_has_closed_is_blocked_when_it_is_due(enrol):
    first, second = await enrol(), await enrol()
    await refuse(first)
    await claim(second)
    await release(second, "a", "waiting", due=NOW + 5)
    await second.close()
    assert ((await poll(first)).next_due, await standing(first)) == (NOW + 5, ("waiting", None))
    assert (await claim(first, now=NOW + 5), await standing(first)) == ([], ("blocked", "why"))


@pytest.mark.parametrize("holding", [False, True], ids=["offered", "held"])
async def test_a_run_is_blocked_when_its_taker_dies_and_offered_if_it_comes_back(enrol, holding):
    first, frozen = await enrol(), await enrol(lease=0.2)
    await refuse(first)
    assert not holding or await claim(frozen) == ["a"]

    async def blocked():
        assert await claim(first) == []
        return await standing(first) == ("blocked", "why")

    await eventually(blocked)
    await asyncio.to_thread(frozen.renew)
    assert await eventually(lambda: claim(frozen)) == ["a"]


async def test_offers_keep_to_the_room_and_to_each_machines_limit(enrol):
    first, second = await enrol(), await enrol()
    for id in "abc":
        await refuse(first, id)
    await land(first, create("d", due=0.0))
    assert [await claim(second, room=0), await claim(second, machines={"m": 1})] == [[], ["a"]]
    assert [sorted(await claim(second, room=2)), await claim(second)] == [["b", "c"], ["d"]]


async def test_forgiving_makes_a_run_ordinary_again(enrol):
    first, second, sweeper = await enrol(), await enrol(), await enrol(leftovers=True)
    await refuse(first)
    [(claimed, _)] = (await poll(second)).claimed
    await land(second, append(claimed, b"x", due=None))
    await land(second, append(await row(second, "a"), b"new round", forgive=True))
    await release(second, "a", "waiting", due=0.0)
    assert (await claim(sweeper), await claim(first)) == ([], ["a"])


async def test_seizing_forgives_and_frees_the_run_even_if_nothing_follows(enrol, join):
    await refuse(worker := await enrol())
    seized = await (await join(None)).seize("a", NOW + 10)
    assert (seized.status, seized.reason) == ("running", None)
    assert (await claim(worker), await claim(worker, now=NOW + 10)) == ([], ["a"])


async def test_mail_that_says_so_lets_those_that_refused_try_once_more(enrol):
    await refuse(worker := await enrol())
    await land(worker, send("a", key="cancel", unblock=True))
    assert (await standing(worker), await claim(worker)) == (("running", None), ["a"])
    await refuse(worker)
    await land(worker, send("a", key="cancel", unblock=True))
    assert (await claim(worker), await standing(worker)) == ([], ("blocked", "why"))


async def test_such_mail_is_not_stranded_by_a_taker_that_closes(enrol):
    first, second = await enrol(), await enrol()
    await refuse(first)
    await claim(second)
    await land(first, send("a", unblock=True))
    await second.close()
    assert await claim(first) == ["a"]


async def test_a_worker_for_leftovers_takes_refused_runs_each_time_and_no_others(enrol):
    await refuse(first := await enrol())
    await land(first, create("ordinary", due=0.0))
    await first.close()
    sweeper = await enrol(leftovers=True)
    for due in NOW + 1, NOW + 2:
        assert await claim(sweeper, now=due - 1) == ["a"]
        await release(sweeper, "a", "waiting", due=due)
        assert (await poll(sweeper)).next_due == due


async def test_other_takers_are_those_that_serve_the_machine_and_have_not_refused(enrol):
    first, _ = await enrol(), await enrol(["other"])
    await own(first, "a")
    assert not await first.has_other_taker("a")
    second = await enrol()
    assert await first.has_other_taker("a")
    await refuse(first)
    assert (await first.has_other_taker("a"), await second.has_other_taker("a")) == (True, False)
    assert not await first.has_other_taker("unknown")


async def test_a_worker_that_opens_as_another_refuses_is_offered_the_run(enrol, join):
    first = await enrol()
    for n in range(15):
        held, second = await own(first, f"r{n}"), await join()
        refusal = append(held, status="blocked", reason="why", release=True)
        await asyncio.gather(*[land(first, refusal), second.enrol(["m"], False)][:: n % 2 or -1])
        assert await claim(second) == [held.id]
        await release(second, held.id, "completed")
        await second.close()


async def cost_of_a_poll(store, backend, monkeypatch):
    """In SQLite's instructions, or in the rows and index entries that PostgreSQL reads."""
    counts = []
    if backend == "sqlite":
        await store._writer.run(lambda db: db.set_progress_handler(lambda: counts.append(1), 1))
    else:
        from asyncflow.stores.postgres.pool import Session

        async with store._writer.borrow() as session:
            await hold_commits_back(session.connection, store._address.schema)
        call = Session.call
        read = f"""select sum(pg_stat_get_xact_tuples_returned(oid))::integer from pg_class
            where relnamespace = '{store._address.schema}'::regnamespace"""

        async def counted(session, function, *args):
            if function != "exchange":
                return await call(session, function, *args)
            async with session.connection.transaction():
                before = await session.connection.fetchval(read)
                rows = await call(session, function, *args)
                counts.append(await session.connection.fetchval(read) - before)
            return rows

        monkeypatch.setattr(Session, "call", counted)
    for _ in range(2):  # the first passes the index entries of rows that have gone
        counts.clear()
        assert await claim(store) == []
    monkeypatch.undo()
    return sum(counts)


@pytest.mark.parametrize("backend", ["sqlite", "postgres"])
@pytest.mark.parametrize("taker", [False, True], ids=["blocked", "on offer to another"])
async def test_an_idle_poll_does_not_grow_with_the_runs_that_a_worker_has_refused(enrol, backend, taker, monkeypatch):
    store, costs = await enrol(), []
    if taker:
        await enrol()
    for names in ["first"], [f"r{n}" for n in range(500)]:
        await land(store, *(create(id, owned=True) for id in names))
        await land(store, *(append(each, status="blocked", release=True) for each in await store.get(names)))
        costs.append(await cost_of_a_poll(store, backend, monkeypatch))
    assert 0 < costs[1] < costs[0] + 100
