"""A server that crashes, drops connections or falls silent."""

import asyncio
import contextlib
import threading
import time

import pytest

from asyncflow import Client, Machine, Runtime, StoreError
from tests.postgres.machines import echo, number
from tests.stores.operations import claim, create, land, own, row
from tests.support import eventually, reaches
from tests.support.postgres import Postgres, tuned

one_loop = pytest.mark.asyncio(loop_factories=["asyncio"])


@pytest.fixture(scope="module")
def fragile(postgres):
    """A server of this module's own, which by default keeps a commit in memory for ten seconds."""
    with Postgres(fsync=False, synchronous_commit="off", wal_writer_delay="10s") as server:
        yield server


@pytest.fixture
def url(fragile):
    fragile.start()
    return fragile.url()


class Relay:
    """Passes TCP to the server. Once silenced, the connections that it has stay open and carry nothing."""

    def __init__(self, port):
        self._port, self._tasks, self._silenced = port, set(), set()
        self.deaf = False

    def silence(self):
        self._silenced |= self._tasks

    async def _pump(self, link, reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(1 << 16):
                if link not in self._silenced and not self.deaf:
                    writer.write(data)

    async def _link(self, reader, writer):
        self._tasks.add(link := asyncio.current_task())
        back, forth = await asyncio.open_connection("127.0.0.1", self._port)
        await asyncio.gather(self._pump(link, reader, forth), self._pump(link, back, writer))

    @contextlib.asynccontextmanager
    async def serving(self, url):
        async with await asyncio.start_server(self._link, "127.0.0.1", 0) as server:
            yield url.replace(f":{self._port}/", f":{server.sockets[0].getsockname()[1]}/")
            await asyncio.wait_for(asyncio.gather(*self._tasks), 20)


@one_loop
async def test_commits_survive_a_crash_though_the_server_does_not_wait_for_its_log(fragile, join, connect):
    store = await join()
    db = await connect(fragile.dsn)

    async def by_application():
        async with db.transaction():
            await land(store.within(db), create("b"))

    for write in by_application, lambda: land(store, create("a", due=0.0)), lambda: claim(store):
        await write()
        before = await store.get(["a", "b"])
        fragile.crash()
        with pytest.raises(StoreError, match="cannot use PostgreSQL"):
            await store.get(["a"])
        await asyncio.to_thread(fragile.start)
        assert await store.get(["a", "b"]) == before
    assert [each.owner is None for each in before] == [False, True]


@one_loop
async def test_a_restart_during_the_recovery_of_250_runs_loses_none(fragile, start):
    m, entered, gate = Machine("m"), [], asyncio.Event()

    @m.task
    async def step(n: int) -> int:
        entered.append(n)
        await gate.wait()
        return n + 1

    @m.state
    async def main(n: int) -> int:
        return await step(await step(n))

    first = await start(m)
    await asyncio.gather(*(first.start(m, n, id=str(n)) for n in range(250)))
    await eventually(lambda: len(entered) == 250)
    await first.aclose()
    second = await start(m, concurrency=50)
    await eventually(lambda: len(entered) > 250)
    fragile.crash()
    gate.set()
    await asyncio.to_thread(fragile.start)
    assert [await (await second.get(str(n))).result() for n in range(250)] == list(range(2, 252))


@one_loop
async def test_an_outage_longer_than_the_lease_takes_no_run_from_a_live_worker(fragile, join):
    lease = 1.0
    holder, rival = await join(lease), await join(lease)
    before = await own(holder, "a")
    fragile.crash()
    await asyncio.sleep(lease * 1.2)
    await asyncio.to_thread(fragile.start)
    newcomer, back = await join(lease), time.monotonic()
    while time.monotonic() < back + 0.7 * lease:
        assert await claim(rival) == await claim(newcomer) == []
    await asyncio.to_thread(holder.renew)
    assert await row(rival, "a") == before
    assert await eventually(lambda: claim(rival)) == ["a"]


@one_loop
async def test_a_worker_that_was_cut_off_gives_the_others_a_lease_to_come_back(fragile, url, join):
    relay, lease = Relay(fragile.port), 1.0
    async with relay.serving(url) as relayed:
        rival = await join(url=relayed, answer_seconds=1.0)
        await own(await join(lease), "a")
        relay.silence()
        cut = time.monotonic()
        with pytest.raises(StoreError, match="did not answer"):
            await claim(rival)
        assert await eventually(lambda: claim(rival)) == ["a"]
        assert time.monotonic() - cut > 1.0 + lease
        await rival.close()


async def test_signals_and_then_hints_arrive_after_the_listener_is_dropped(fragile, url, start, join, connect):
    db, hints = await connect(fragile.dsn), []
    run = await (await start(echo)).start(echo, 1)
    await join(None, lambda: hints.append(1))
    await reaches(run, "waiting")
    drop = "select count(pg_terminate_backend(pid)) from pg_stat_activity where query like $1"
    assert await db.fetchval(drop, f'%{url.rpartition("=")[2]}".announce(%') == 2
    async with Client(url) as client:
        await (await client.get(run.id, echo)).signal(number, 2)
        assert await run.result() == 3
        hints.clear()

        async def hinted():
            await client.start("unhosted")
            return hints

        await eventually(hinted)


async def test_a_runtime_carries_on_when_its_connections_fall_silent(fragile, url, no_faults):
    relay = Relay(fragile.port)
    async with (
        relay.serving(url) as relayed,
        Runtime(echo, store=tuned(relayed, answer_seconds=0.5), grace=0) as runtime,
    ):
        run = await runtime.start(echo, 1)
        relay.silence()
        await run.signal(number, 2)
        assert await run.result() == 3


@one_loop
async def test_opening_gives_up_on_a_server_that_never_answers(fragile, url, join):
    relay = Relay(fragile.port)
    relay.deaf = True
    async with relay.serving(url) as relayed:
        with pytest.raises(StoreError, match="did not answer"):
            await join(url=f"{relayed}&connect_timeout=1")


@pytest.mark.parametrize("trouble", ["down", "silent"])
@one_loop
async def test_leaving_a_runtime_does_not_wait_for_the_server(fragile, url, trouble, no_faults):
    relay, threads = Relay(fragile.port), set(threading.enumerate())
    async with relay.serving(url) as relayed:
        store = tuned(f"{relayed if trouble == 'silent' else url}&connect_timeout=600", answer_seconds=600)
        async with asyncio.timeout(30), Runtime(echo, store=store, grace=0.1, lease=1) as runtime:
            await runtime.start(echo, 1)
            relay.deaf = True
            if trouble == "down":
                fragile.crash()
            unconfirmed = asyncio.create_task(runtime.start(echo, 2))
            await asyncio.sleep(0)
        with pytest.raises(StoreError):
            await unconfirmed
    await eventually(lambda: set(threading.enumerate()) <= threads)
    assert asyncio.all_tasks() == {asyncio.current_task()}


@one_loop
async def test_a_lease_that_another_server_granted_begins_again(url, join, connect, fragile):
    """As after a promotion, where the server has been up for long, and the lease has run out meanwhile."""
    lease, db = 0.6, await connect(fragile.dsn)
    await own(await join(lease), "a")
    await asyncio.sleep(lease)
    await db.execute(f"update {url.rpartition('=')[2]}.workers set server = server - interval '1h'")
    promoted, newcomer = time.monotonic(), await join()
    assert await eventually(lambda: claim(newcomer)) == ["a"]
    assert time.monotonic() - promoted > lease
