"""Code that opens and closes a SQLite store's files, which drops SQLite's own locks, costs the store nothing."""

import asyncio
import contextlib
import os
import sqlite3
import subprocess
import sys

import pytest

from asyncflow.errors import StoreError
from asyncflow.stores.sqlite import locks
from tests.stores.operations import claim, commit, create, land, own, row

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's locks on open files"),
    pytest.mark.asyncio(loop_factories=["asyncio"]),
]

OUTSIDER = """
import sqlite3, sys
db = sqlite3.connect(sys.argv[1], timeout=0, isolation_level=None)
try:
    for statement in sys.argv[2:]:
        rows = db.execute(statement).fetchall()
    print(rows)
except sqlite3.Error as error:
    print(error)
db.close()
"""

FORKS_IN_A_COMMIT = """
import asyncio, multiprocessing, sys, threading
from asyncflow.stores import from_url
from tests.stores.operations import own

async def main():
    store, began = from_url(sys.argv[1]), threading.Event()
    await store.open(600.0, lambda: None)
    await own(store, "a")
    store._writer.run(lambda db: (db.execute("begin immediate"), began.set(), threading.Event().wait()))
    began.wait()
    multiprocessing.get_context("fork").Process(target=live_on).start()
    await asyncio.Event().wait()

def live_on():
    print("forked", flush=True)
    print(open(0).readline(), end="", flush=True)

asyncio.run(main())
"""

PLAIN = """
import asyncio, sys
from asyncflow.stores import from_url
from asyncflow.stores.sqlite import locks
from tests.stores.operations import claim, own

async def main():
    locks.available = lambda: False
    store = from_url(sys.argv[1])
    await store.open(600.0, lambda: None)
    await own(store, "theirs")
    while True:
        print(await claim(store), flush=True)
        input()

asyncio.run(main())
"""


@pytest.fixture
def backend():
    return "sqlite"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store.db"


def read_files(path):
    for file in path.parent.iterdir():
        file.read_bytes()


def elsewhere(path, *statements):
    """What plain SQLite answers in another process."""
    command = [sys.executable, "-S", "-c", OUTSIDER, path, *statements]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


@contextlib.contextmanager
def worker(program, path, config):
    command = [sys.executable, "-W", "ignore", "-c", program, f"sqlite:///{path}"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=config.rootpath, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


async def test_the_log_and_the_presence_outlast_a_visitor(store, path):
    await own(store, "a")
    read_files(path)
    [presence] = path.parent.glob("*-worker-*")
    assert elsewhere(presence, "begin exclusive") == "database is locked"
    with open(f"{path}-shm", "ab") as index:
        index.truncate(1 << 16)  # a visitor that took itself for the first would cut it back
    assert elsewhere(path, "select id from runs") == "[('a',)]"
    assert os.path.getsize(f"{path}-shm") == 1 << 16
    await land(store, create("b"))
    assert elsewhere(path, "select id from runs order by id") == "[('a',), ('b',)]"


async def test_nobody_writes_or_resets_the_log_in_the_middle_of_a_commit(store, path):
    def job(db):
        db.execute("begin immediate")
        db.execute("create table ours(n)")
        read_files(path)
        answers = elsewhere(path, "create table theirs(n)"), elsewhere(path, "pragma wal_checkpoint(truncate)")[:4]
        db.execute("commit")
        return answers

    assert await store._writer.run(job) == ("database is locked", "[(1,")


async def test_a_write_that_slips_in_as_a_commit_begins_is_kept(store, path, monkeypatch):
    await own(store, "a")
    hand_over, intruders = locks.LockFile.lock_as_process, ["update all_runs set machine = 'theirs'"]

    def slowly(*args):
        hand_over(*args)
        if intruders:
            assert elsewhere(path, intruders.pop()) == "[]"

    monkeypatch.setattr(locks.LockFile, "lock_as_process", slowly)
    await land(store, create("b"))
    assert [each.machine for each in await store.get(["a", "b"])] == ["theirs", "m"]
    assert elsewhere(path, "pragma integrity_check") == "[('ok',)]"


async def test_a_read_sees_one_moment_whatever_is_written_meanwhile(store, path):
    await land(store, *(create(f"r{n}", body=b"old" * 1000) for n in range(50)))
    rewrite = "update history set body = zeroblob(3000)"

    def job(db):
        cursor = db.execute("select body from history")
        read_files(path)
        elsewhere(path, rewrite, "pragma wal_checkpoint(truncate)", rewrite.replace("3000", "2000"))
        return cursor.fetchall()

    assert await store._reader.run(job) == [(b"old" * 1000,)] * 50
    assert elsewhere(path, "pragma wal_checkpoint(truncate)") == "[(0, 0, 0)]"


async def test_the_log_is_still_reused_and_a_closed_store_is_one_file(join, path):
    descriptors = len(os.listdir("/proc/self/fd"))
    stores = [await join(), await join(None)]
    for n in range(100):
        await land(stores[n % 2], create(f"r{n}", body=bytes(200_000)))
        await asyncio.gather(row(stores[0], "r0"), claim(stores[0]))
    read_files(path)
    assert os.path.getsize(f"{path}-wal") < 6_000_000
    await asyncio.gather(*(store.close() for store in stores))
    assert os.listdir(path.parent) == ["store.db"]
    assert len(os.listdir("/proc/self/fd")) <= descriptors


async def test_closing_leaves_the_applications_own_connection_its_locks(join, path):
    store = await join()
    with contextlib.closing(sqlite3.connect(path)) as ours:
        assert ours.execute("select id from runs").fetchall() == []
        await store.close()
        elsewhere(path, "select id from runs")
        await own(await join(), "a")
        assert ours.execute("select id from runs").fetchall() == [("a",)]
        assert elsewhere(path, "select id from runs") == "[('a',)]"


async def test_a_killed_workers_forked_child_holds_nothing_up(join, path, pytestconfig):
    with worker(FORKS_IN_A_COMMIT, path, pytestconfig) as parent:
        assert parent.stdout.readline() == "forked\n"
        store = await join()
        assert (await claim(store), elsewhere(path, "begin immediate")) == ([], "database is locked")
        parent.kill()
        parent.wait()
        assert await asyncio.wait_for(claim(store), 10) == ["a"]
        print("still here", file=parent.stdin, flush=True)
        assert parent.stdout.readline() == "still here\n"


@pytest.mark.parametrize("during", [False, True], ids=["before a commit", "during one"])
async def test_nothing_is_acknowledged_once_the_log_is_deleted(store, path, during):
    await own(store, "a")

    def delete(statement="commit"):
        if statement == "commit":
            os.unlink(f"{path}-wal")

    await store._writer.run(lambda db: db.set_trace_callback(delete) if during else delete())
    for id in "bc":
        with pytest.raises(StoreError, match=r"store\.db-wal was deleted"):
            await commit(store, create(id))
    assert elsewhere(path, "select id from runs where id != 'b'") == "[('a',)]"


async def test_a_worker_with_only_sqlites_own_locks_shares_the_store(join, path, pytestconfig):
    """As on other systems, and in earlier releases."""
    store = await join()
    await own(store, "ours")
    with worker(PLAIN, path, pytestconfig) as plain:
        assert (plain.stdout.readline(), await claim(store)) == ("[]\n", [])
        await store.close()
        print(file=plain.stdin, flush=True)
        assert plain.stdout.readline() == "['ours']\n"
        store = await join()
        assert await claim(store) == []
        plain.kill()
        plain.wait()
        assert sorted(await claim(store)) == ["ours", "theirs"]
