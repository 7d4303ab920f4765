"""What only the SQLite store has to get right."""

import asyncio
import contextlib
import re
import sqlite3
import subprocess
import sys
import threading

import pytest

from asyncflow.errors import StoreError
from asyncflow.stores import from_url
from asyncflow.stores.protocol import Checkpoint
from asyncflow.stores.sqlite import schema
from tests.stores.operations import NOW, append, claim, commit, create, land, own, poll, release, row, send

WORKER = """
import asyncio, sys
from asyncflow.stores import from_url
from tests.stores.operations import own

async def main(url, id):
    store = from_url(url)
    print(flush=True)
    input()
    await store.open(600.0, lambda: None)
    await own(store, id)
    print(flush=True)
    input()
    await store.close()

asyncio.run(main(*sys.argv[1:]))
"""


@pytest.fixture
def backend():
    return "sqlite"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store.db"


def outsider(path):
    return contextlib.closing(sqlite3.connect(path, isolation_level=None))


@contextlib.contextmanager
def workers(path, count, root):
    """Processes that open the file at the same moment, and each own a run."""
    with contextlib.ExitStack() as stack:
        processes, pipes = [], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        for n in range(count):
            command = [sys.executable, "-c", WORKER, f"sqlite:///{path}", f"r{n}"]
            processes.append(stack.enter_context(subprocess.Popen(command, cwd=root, **pipes)))
            stack.callback(processes[-1].kill)
        assert all([process.stdout.readline() for process in processes])
        for process in processes:
            process.stdin.write(b"\n")
        assert all([process.stdout.readline() for process in processes])
        yield processes


async def test_commits_go_through_a_log_that_is_synced(store):
    def settings(db):
        return [db.execute(f"pragma {name}").fetchone()[0] for name in ("journal_mode", "synchronous")]

    assert await store._writer.run(settings) == ["wal", 2]


@pytest.mark.asyncio(loop_factories=["asyncio"])
async def test_processes_share_a_new_file_and_a_killed_one_is_replaced_at_once(path, join, pytestconfig):
    with workers(path, 6, pytestconfig.rootpath) as processes:
        store = await join()
        assert (len(await store.scan(None, None, None, 9)), await claim(store)) == (6, [])
        processes[2].kill()
        processes[2].wait()
        [(claimed, _)] = (await poll(store)).claimed
        assert (claimed.id, claimed.crashes) == ("r2", 1)


async def ours(path):
    store = from_url(f"sqlite:///{path}")
    await store.open(None, lambda: None)
    await land(store, *(create(f"r{n}", body=bytes(1000)) for n in range(100)))
    await store.close()


async def text(path):
    path.write_text("Dear diary,\n" * 100)


async def one_byte(path):
    path.write_text("\n")


async def foreign(path):
    with outsider(path) as db:
        db.execute("create table runs(distance)")


async def newer(path):
    await ours(path)
    with outsider(path) as db:
        db.execute(f"pragma user_version = {schema.FORMAT + 1}")


async def truncated(path):
    await ours(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


async def folder(path):
    path.mkdir()


@pytest.mark.parametrize(
    "spoil, why",
    [
        (text, "not a database"),
        (one_byte, "not an asyncflow database"),
        (foreign, "not asyncflow's"),
        (newer, "upgrade asyncflow"),
        (truncated, "malformed"),
        (folder, "is a folder"),
    ],
)
async def test_what_is_not_ours_is_refused_and_left_untouched(path, join, spoil, why):
    def contents():
        return {each: each.is_file() and each.read_bytes() for each in path.parent.rglob("*")}

    await spoil(path)
    before, threads = contents(), threading.enumerate()
    with pytest.raises(StoreError, match=why) as refusal:
        await join()
    assert str(path) in str(refusal.value)
    assert (contents(), threading.enumerate()) == (before, threads)


async def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(StoreError, match="there is no folder"):
        await from_url(f"sqlite:///{tmp_path}/missing/store.db").open(None, lambda: None)


async def test_without_create_nothing_is_created(path):
    store = from_url(f"sqlite:///{path}", create=False)
    with pytest.raises(StoreError, match="there is no"):
        await store.open(None, lambda: None)
    await store.close()
    assert list(path.parent.iterdir()) == []
    with outsider(path) as db:
        db.execute("vacuum")
    before = path.read_bytes()
    with pytest.raises(StoreError, match="there is no"):
        await store.open(None, lambda: None)
    assert path.read_bytes() == before
    await ours(path)
    await store.open(None, lambda: None)
    await store.close()


@pytest.mark.parametrize(
    "url",
    [
        *("", "store.db", "memory://x", "sqlite://", "sqlite:///", "sqlite://store.db", "sqlite:///:memory:"),
        *("sqlite:///a\x00b", "sqlite:///a?mode=ro", "sqlite:///~nobody-of-that-name/a", "sqlite://u:hunter2@h/d"),
        *("sqlite+pysqlcipher:///a", "sqlite:///a?timeout=1&mode=ro"),
        *("mysql://u:hunter2@h/d", "host=h password=hunter2", "u:hunter2@h/d", "u:hunter2@h/?next=x://y"),
    ],
)
def test_a_bad_url_is_refused_without_showing_a_password(url):
    with pytest.raises(StoreError, match="sqlite:///relative/path") as refusal:
        from_url(url)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    "url", ["sqlite+aiosqlite:///{}", "sqlite+pysqlite:///{}", "sqlite:///{}?check_same_thread=False&timeout=2.5"]
)
async def test_a_url_may_be_written_as_for_sqlalchemy(store, path, url):
    await own(store, "a")
    other = from_url(url.format(path), create=False)
    await other.open(None, lambda: None)
    try:
        assert (await row(other, "a")).id == "a"
    finally:
        await other.close()


async def test_an_old_sqlite_is_refused_before_a_file_is_made(join, path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    with pytest.raises(StoreError, match=r"needs SQLite 3\.35 or later"):
        await join()
    assert not path.exists()


async def test_an_outsiders_write_lock_is_waited_out_while_reads_go_on(store, path):
    await own(store, "a")
    with outsider(path) as db:
        db.execute("begin immediate")
        assert await claim(store) == []
        waiting = asyncio.create_task(land(store, create("b")))
        assert not (await asyncio.wait([waiting], timeout=4 * schema.BUSY_SECONDS))[0]
        assert (await row(store, "a")).seq == 1
    await waiting


async def test_closing_does_not_wait_for_an_outsiders_lock(store, path):
    with outsider(path) as db:
        db.execute("begin immediate")
        waiting = asyncio.create_task(commit(store, create("a")))
        await asyncio.sleep(0)
        await store.close()
        with pytest.raises(StoreError):
            await waiting
    with pytest.raises(StoreError, match="closed"):
        await store.get(["a"])
    assert not list(path.parent.glob("*worker*"))


async def test_a_full_disk_voids_the_whole_commit(store):
    a = await own(store, "a")
    await store._writer.run(lambda db: db.execute("pragma max_page_count = 50").fetchall())
    with pytest.raises(StoreError, match="full"):
        await commit(store, create("b"), create("a"), append(a, bytes(1 << 20)))
    assert await store.get(["a", "b"]) == [a]
    await land(store, create("b"))


async def test_no_statement_reads_a_whole_table(store, join, path):
    statements, gone = set(), await join()
    for thread in store._writer, store._reader:
        await thread.run(lambda db: db.set_trace_callback(statements.add))
    await own(gone, "orphan")
    await gone.close()
    await land(store, create("p", due=0.0), create("c", watcher="p"), create("b", owned=True))
    await release(store, "b", "blocked")
    await store.enrol(["m"], False)
    await land(store, send("p"), send("b", unblock=True))
    work = await poll(store, holding=set())
    await land(
        store,
        append(await row(store, "p"), b"x", read=[each.id for each in work.mail], checkpoint=Checkpoint(2, [b"x"])),
    )
    await land(store, append(await row(store, "p"), b"x"))
    await asyncio.gather(store.watched_by("p"), store.inbox("p", 1), store.checkpoint("p"), store.seize("p", NOW))
    await asyncio.gather(store.read("p", 1, 1, False), store.read("p", 1, 1, True), store.scan("m", None, None, 1))
    for id in "cp":
        await release(store, id, "completed")
    assert await store.purge(NOW, 100)
    whole = re.compile(
        r"SCAN (all_runs|run|parent|child|watchers?|history|inbox|checkpoints|mail_keys|offers)\b|AUTOMATIC"
    )
    with outsider(path) as db:
        plans = {sql: [step[3] for step in db.execute(f"explain query plan {sql}")] for sql in statements}
    assert {sql: plan for sql, plan in plans.items() if any(map(whole.search, plan))} == {}
    for index in "runs_owned", "runs_claimable", "runs_refused", "runs_final", "inbox_order", "watchers_reverse":
        assert index in str(list(plans.values()))
