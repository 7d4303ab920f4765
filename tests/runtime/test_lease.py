"""A worker that has not renewed its lease in time begins nothing until it knows that the run is still its own."""

import asyncio
import contextlib
import os
import signal
import sqlite3

import pytest

from asyncflow import Client
from tests.cli.terminal import Terminal
from tests.postgres.test_outages import Relay
from tests.runtime.leased import LEASE, WORK, hosting, noted
from tests.support import eventually
from tests.support.postgres import tuned

pytestmark = pytest.mark.asyncio(loop_factories=["asyncio"])
rivalry = pytest.mark.parametrize("is_taken", [False, True], ids=["kept", "taken"])


def count(folder, what):
    return sum(each == what for _, each in noted(folder, "lapsed"))


def work_of(folder, worker):
    return [(run, what) for run, what in noted(folder, worker) if "gate" not in what]


async def bring_to_the_gates(client, folder):
    runs = [await client.start(name, id=name) for name in ("branches", "steps")]
    runs.append(await client.start("states", True, "first"))
    await eventually(lambda: count(folder, "at the gate") == 3)
    runs.append(await client.start("states", False, "second"))
    await runs[-1].until_waiting()
    return runs


def freeze(worker, url):
    """Not while it holds SQLite's one write lock, which would stop everyone."""
    with contextlib.ExitStack() as stack:
        if url.startswith("sqlite"):
            db = stack.enter_context(contextlib.closing(sqlite3.connect(url.removeprefix("sqlite:///"))))
            db.execute("begin immediate")
        worker.send_signal(signal.SIGSTOP)
        os.waitpid(worker.pid, os.WUNTRACED)


async def finish(runs):
    await asyncio.gather(*(run.result() for run in runs))


async def finish_elsewhere(runs, folder, url):
    async with hosting("rival", folder, store=url):
        await finish(runs)


async def judge(client, runs, folder, is_taken):
    """A new run shows that the worker is back, and has had its chance to go on with the others."""
    await finish([*runs, await client.start("states", False, "later")])
    assert work_of(folder, "lapsed") == sorted([("later", "state"), *([] if is_taken else WORK)])
    assert work_of(folder, "rival") == (WORK if is_taken else [])


@rivalry
async def test_a_worker_that_is_cut_off_begins_no_branch_step_or_state(postgres, tmp_path, is_taken):
    relay, url = Relay(postgres.port), postgres.url()
    async with (
        relay.serving(url) as relayed,
        hosting("lapsed", tmp_path, store=tuned(f"{relayed}&connect_timeout=1", answer_seconds=1.0)),
        Client(url) as client,
    ):
        runs = await bring_to_the_gates(client, tmp_path)
        relay.deaf = True
        await asyncio.sleep(1.1 * LEASE)
        (tmp_path / "open").touch()
        await eventually(lambda: count(tmp_path, "through the gate") == 3)
        await (finish_elsewhere(runs, tmp_path, url) if is_taken else asyncio.sleep(0.3))
        assert work_of(tmp_path, "lapsed") == []
        relay.silence()
        relay.deaf = False
        await judge(client, runs, tmp_path, is_taken)
    assert is_taken or count(tmp_path, "at the gate") == 3  # it went on from where it was


@rivalry
@pytest.mark.parametrize("store", ["sqlite", "postgres"], indirect=True)
async def test_a_worker_that_was_frozen_begins_no_branch_step_or_state(store, tmp_path, pytestconfig, is_taken):
    with Terminal(tmp_path) as terminal:
        terminal.options["env"]["PYTHONPATH"] = str(pytestconfig.rootpath)
        worker = terminal.spawn("worker", "tests.runtime.leased:worker", "--store", store())
        await asyncio.to_thread(worker.says, "serving")
        async with Client(store()) as client:
            runs = await bring_to_the_gates(client, tmp_path)
            freeze(worker, store())
            await asyncio.sleep(1.1 * LEASE)
            (tmp_path / "open").touch()
            if is_taken:
                await finish_elsewhere(runs, tmp_path, store())
            worker.send_signal(signal.SIGCONT)
            await judge(client, runs, tmp_path, is_taken)
        assert await asyncio.to_thread(worker.stop) == 0
    assert is_taken or count(tmp_path, "at the gate") == 3
