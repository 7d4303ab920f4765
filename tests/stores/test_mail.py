"""The contract of every store: mail and watchers."""

import asyncio

import pytest

from asyncflow.stores.protocol import MAIL_BYTES, MAIL_LIMIT, Mail
from tests.stores.operations import NOW, append, bodies, claim, commit, create, ids, land, own, poll, release, row, send

pytestmark = pytest.mark.asyncio(loop_factories=["asyncio"])


async def test_mail_goes_to_the_owner_in_order_until_it_is_read(store, join):
    a, other = await own(store, "a"), await join()
    await own(store, "b")
    await land(other, send("a", b"1\x00", at=NOW - 1), send("a", b"2"), send("b"), send("a", b"3"))
    assert (await poll(other)).mail == []
    work = await poll(store, now=1.0)
    assert [each.run for each in work.mail] in (list("aaab"), list("baaa"))
    mail = [each for each in work.mail if each.run == "a"]
    assert (bodies(mail), work.more_mail) == ([b"1\x00", b"2", b"3"], False)
    assert mail[0] == Mail(mail[0].id, "a", NOW - 1, b"1\x00", None)
    assert await store.inbox("a", 2) == mail[:2]
    await land(store, append(a, b"x", read=[mail[0].id, mail[2].id]))
    assert [each for each in (await poll(store)).mail if each.run == "a"] == [mail[1]]


@pytest.mark.parametrize("together", [True, False], ids=["in one commit", "one by one"])
async def test_mail_keeps_its_order_whatever_its_times_and_is_never_made_later(store, together):
    await own(store, "a")
    sends = [send("a", b"%d" % n, at=NOW + skew) for n, skew in enumerate([-9, 3600, 0, 50, -5, 7])]
    sends.insert(2, send("a", b"delayed", at=NOW + 1, delayed=True))
    for operations in [sends] if together else [[each] for each in sends]:
        await land(store, *operations)
    mail = (await poll(store, now=NOW + 1)).mail
    assert bodies(mail) == [b"0", b"1", b"2", b"3", b"4", b"delayed", b"5"]
    assert [each.at - NOW for each in mail] == [-9, -5, -5, -5, -5, 1, 7]
    assert (await store.inbox("a", 10), await store.inbox("a", 2)) == (mail, mail[:2])


async def test_a_freed_key_is_delivered_again(store):
    a, _, long = await own(store, "a"), await own(store, "b"), "k" * 5000
    await land(store, *(send(id, key=key) for id in "ab" for key in ("freed", long, "kept")))
    read = [each.id for each in await store.inbox("a", 10)]
    await land(store, append(a, b"x", read=read))
    assert await commit(store, append(a, b"stale", freed=["kept"])) == [False]
    await land(store, append(await row(store, "a"), b"y", freed=["freed", long, "unknown"]))
    await land(store, *(send(id, key[:5].encode(), key) for id in "ab" for key in ("freed", long, "kept", "freed")))
    assert (bodies(await store.inbox("a", 10)), len(await store.inbox("b", 10))) == ([b"freed", b"kkkkk"], 3)


async def test_reading_the_last_mail_clears_due_and_its_id_is_not_reused(store):
    a = await own(store, "a")
    await land(store, send("a"))
    [first] = await store.inbox("a", 10)
    await land(store, append(a, read=[first.id]))
    assert (await row(store, "a")).due is (await poll(store)).next_due is None
    await land(store, send("a"))
    assert (await store.inbox("a", 10))[0].id != first.id


async def test_delayed_mail_waits_for_its_time(store):
    a = await own(store, "a")
    await land(store, send("a", b"late", at=NOW + 5, delayed=True), send("a", b"now"))
    [now] = (await poll(store)).mail
    await land(store, append(a, b"x", read=[now.id], due=NOW + 9))
    work = await poll(store)
    assert (work.mail, work.next_due, bodies(await store.inbox("a", 10))) == ([], NOW + 5, [b"late"])
    assert bodies((await poll(store, now=NOW + 5)).mail) == [b"late"]


async def test_a_key_is_delivered_once_for_each_run(store):
    a, _ = await own(store, "a"), await own(store, "b")
    await land(store, send("a", b"1", "k"), send("a", b"2", "k"), send("b", b"3", "k"))
    [mail] = await store.inbox("a", 10)
    assert (mail.body, bodies(await store.inbox("b", 10))) == (b"1", [b"3"])
    await land(store, append(a, b"x", read=[mail.id]))
    await land(store, send("a", b"4", "k"))
    assert (await store.inbox("a", 10), (await row(store, "a")).due) == ([], None)


@pytest.mark.parametrize("status, takes", [("completed", False), ("cancelled", False), ("failed", True)])
async def test_a_final_run_takes_only_the_keys_that_it_has_had(store, status, takes):
    await land(store, create("a"), send("a", key="old"))
    await release(store, "a", status)
    assert await commit(store, send("a"), send("a", key="old"), send("unknown")) == [takes, True, False]
    assert await claim(store) == ["a"] * takes
    assert await store.inbox("unknown", 10) == []


async def test_a_run_released_with_unread_mail_stays_claimable(store):
    a = await own(store, "a")
    await land(store, send("a"))
    await land(store, append(a, status="waiting", release=True, due=NOW + 100))
    work = await poll(store)
    assert ([each.id for each, _ in work.claimed], bodies(work.mail)) == (["a"], [b"mail"])


async def test_mail_that_races_a_release_is_never_stranded(store, join):
    client = await join(None)
    for n in range(40):
        names = [f"{n}.{k}" for k in range(1 + n % 8)]
        await land(store, *(create(id, owned=True) for id in names))
        releases = [append(each, status="waiting", release=True) for each in await store.get(names)]
        await asyncio.gather(*[land(store, *releases), land(client, *map(send, names[::-1]))][:: n % 2 or -1])
        assert sorted(await claim(store)) == names


async def test_a_poll_brings_a_bounded_amount_of_mail(store):
    a = await own(store, "a")
    await land(store, *(send("a", b"%d" % n) for n in range(MAIL_LIMIT + 1)))
    work = await poll(store)
    assert (bodies(work.mail), work.more_mail) == ([b"%d" % n for n in range(MAIL_LIMIT)], True)
    await land(store, append(a, read=[work.mail[0].id]))
    work = await poll(store)
    assert (len(work.mail), work.more_mail) == (MAIL_LIMIT, False)


async def test_large_mail_all_comes_in_the_end(store):
    a, got, more = await own(store, "a"), [], True
    await land(store, *(send("a", bytes([n]) * (1 << 20)) for n in range(12)))
    while more:
        work = await poll(store)
        assert sum(len(each.body) for each in work.mail[:-1]) <= MAIL_BYTES
        got, more = got + [each.body[0] for each in work.mail], work.more_mail
        await land(store, append(a, read=[each.id for each in work.mail]))
    assert got == list(range(12))


@pytest.mark.parametrize("status", ["completed", "cancelled", "failed"])
async def test_watchers_are_mailed_when_a_run_ends(store, status):
    await land(store, *(create(id, status="waiting") for id in ("p", "q", "over")))
    ops = [create("c", watcher=watcher) for watcher in ("p", "p", "q", "over", "unknown")]
    assert await commit(store, *ops[:2]) + await commit(store, *ops[2:]) == [True] + [False] * 4
    await release(store, "over", "completed")
    await release(store, "c", "blocked")
    assert (ids(await store.watched_by("p")), await claim(store)) == (["c"], [])
    await release(store, "c", status)
    work = await poll(store)
    assert sorted((m.run, m.body, m.sender) for m in work.mail) == [("p", b"", "c"), ("q", b"", "c")]
    assert await store.watched_by("p") == await store.watched_by("unknown") == await store.inbox("over", 10) == []


async def test_a_watcher_is_mailed_each_time(store):
    await land(store, create("p"), create("c", watcher="p"))
    for status in "failed", "running", "completed":
        await release(store, "c", status)
    assert [each.sender for each in await store.inbox("p", 10)] == ["c", "c"]


async def test_a_watcher_registered_in_the_commit_that_ends_the_run_is_mailed(store):
    _, c = await own(store, "p"), await own(store, "c")
    assert await commit(store, create("c", watcher="p"), append(c, b"x", status="completed")) == [False, True]
    assert len(await store.inbox("p", 10)) == 1


async def test_an_end_that_races_its_watchers_release_wakes_it(store, join):
    other = await join()
    for n in range(40):
        p, c = await own(store, f"p{n}"), await own(other, f"c{n}", watcher=f"p{n}")
        parks, ends = append(p, status="waiting", release=True), append(c, b"x", status="completed", release=True)
        await asyncio.gather(*[land(store, parks), land(other, ends)][:: n % 2 or -1])
        assert await claim(store) == [p.id]


async def test_a_watcher_that_races_the_end_sees_it_or_is_mailed(store, join):
    other = await join()

    async def sees_the_end(p, c):
        await commit(store, create(c.id, watcher=p.id))
        return (await row(store, c.id)).status == "completed"

    for n in range(40):
        p, c = await own(store, f"p{n}"), await own(other, f"c{n}")
        _, seen = await asyncio.gather(land(other, append(c, b"x", status="completed")), sees_the_end(p, c))
        assert seen or await store.inbox(p.id, 1)
