"""Workers commit, and are killed, while their tasks read the store's files without a pause.

Run as a module, this is one such worker. ASYNCFLOW_PRYING_KILLS makes the test longer.
"""

import asyncio
import contextlib
import itertools
import multiprocessing
import os
import random
import sqlite3
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

from asyncflow import Client, Machine, Runtime, resource

prying = Machine[None, None]("prying")
echo = Machine[str, str]("echo")


def read_files(folder):
    for file in folder.iterdir():
        with contextlib.suppress(FileNotFoundError), file.open("rb") as opened:
            opened.read(4096)


def query(folder):
    with contextlib.closing(sqlite3.connect(folder / "store.db")) as db:
        db.execute("select count(*) from sqlite_master").fetchall()


@prying.state
def pry() -> None:
    folder = resource(Path)
    for n in itertools.count():
        read_files(folder)
        if n % 50 == 0:
            query(folder)
        if n % 500 == 0:
            child = multiprocessing.get_context("fork").Process(target=read_files, args=[folder])
            child.start()
            child.join()


@echo.state
async def repeat(text: str) -> str:
    return text


def text_of(id):
    return id * 2000  # enough to fill the log, so that it is often copied and begun again


async def work(folder, name):
    async def commit(lane):
        for n in itertools.count():
            id = f"{name}-{lane}-{n}"
            assert await runtime.run(echo, text_of(id), id=id) == text_of(id)
            os.write(1, f"{id}\n".encode())
            assert await (await runtime.get(id)).result() == text_of(id)

    # A machine of its own, so that each worker has one task that pries.
    prying.name = f"prying-{name}"
    async with Runtime(prying, echo, store=f"sqlite:///{folder}/store.db", resources={Path: folder}) as runtime:
        await runtime.start(prying)
        await asyncio.gather(*map(commit, range(3)))


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's locks on open files")
@pytest.mark.asyncio(loop_factories=["asyncio"])
async def test_tasks_that_read_the_stores_files_cost_no_commit(tmp_path, pytestconfig):
    acknowledged, complaints, chance = [], [], random.Random(0)
    lives = iter(range(int(os.environ.get("ASYNCFLOW_PRYING_KILLS", 6))))

    async def keep_one_going():
        for life in lives:
            command = [sys.executable, "-m", "tests.processes.test_prying", tmp_path, f"w{life}"]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
            worker = await asyncio.create_subprocess_exec(*command, cwd=pytestconfig.rootpath, **pipes)
            try:
                for _ in range(chance.randrange(50, 200)):
                    acknowledged.append((await worker.stdout.readline()).decode().strip())
                query(tmp_path)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    worker.kill()
                rest, errors = await worker.communicate()
            acknowledged.extend(rest.decode().split())
            complaints.extend(line for line in errors.decode().splitlines() if "blocked the event loop" not in line)

    async with asyncio.TaskGroup() as group:
        for _ in range(3):
            group.create_task(keep_one_going())
    assert complaints == []
    with contextlib.closing(sqlite3.connect(tmp_path / "store.db")) as db:
        assert db.execute("pragma integrity_check").fetchall() == [("ok",)]
    async with Client(f"sqlite:///{tmp_path}/store.db") as client:
        assert {info.id async for info in client.runs(status="completed")} >= set(acknowledged)
        for id in acknowledged:
            assert await (await client.get(id)).result() == text_of(id)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning)
    asyncio.run(work(Path(sys.argv[1]), sys.argv[2]))
