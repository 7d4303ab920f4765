"""Tasks that run in reactor pools."""

import asyncio
import functools
import importlib
import logging
import multiprocessing
import os
import sys
import threading
import time
from concurrent.futures import CancelledError, ProcessPoolExecutor, ThreadPoolExecutor

import psutil
import pytest

from asyncflow import (
    DefinitionError,
    EagerReactor,
    LazyReactor,
    Machine,
    PoolError,
    ReactorPool,
    Retry,
    RunFailed,
    Runtime,
    SimpleReactor,
    current,
    fork,
)

far = Machine("far")


@far.task(pool="pool")
def plain(n: int, *, by: int = 1) -> tuple[int, int, str]:
    return n * by, os.getpid(), current().state


@far.task(pool="pool")
async def awaited(n: int) -> tuple[int, int, str]:
    await asyncio.sleep(0)
    return n, os.getpid(), threading.current_thread().name


@far.task(pool="pool", retry=Retry(attempts=3, delay=0), timeout=3)
def troubled(folder: str) -> int:
    attempt = current().attempt
    with open(f"{folder}/{attempt}", "w") as file:
        file.write(str(os.getpid()))
    if attempt == 1:
        os._exit(1)
    time.sleep(60 if attempt == 2 else 0)
    return attempt


@far.task(pool="pool")
async def calling() -> None:
    await awaited(1)


@far.state
async def main(what: str) -> list[tuple[int, int, str]] | int | None:
    if what == "calling":
        return await calling()
    if what.startswith("/"):
        return await troubled(what)
    return [*await fork(awaited, range(3)), await plain(3, by=1)]


@pytest.fixture
def store():
    return lambda: "memory://"


@pytest.mark.parametrize("kind", [SimpleReactor, EagerReactor, LazyReactor])
@pytest.mark.parametrize("on", ["loop", "thread", "process", "executor"])
async def test_tasks_run_on_every_kind_of_reactor(start, kind, on):
    with ThreadPoolExecutor(2) as executor:
        async with ReactorPool.bounded([kind(1, executor if on == "executor" else on)]) as pool:
            results = await (await start(far, pools={"pool": pool})).run(far, "")
    assert [n for n, _, _ in results] == [0, 1, 2, 3]
    assert {pid == os.getpid() for _, pid, _ in results} == {on != "process"}
    assert results[3][2] == "main/plain#0"
    assert on == "process" or (results[0][2] == "MainThread") == (on == "loop")


@pytest.mark.asyncio(loop_factories=["asyncio"])
async def test_a_dead_worker_fails_one_attempt_and_a_timeout_kills_the_work(start, tmp_path):
    async with ReactorPool.bounded([SimpleReactor(1, "process")]) as pool:
        assert await (await start(far, pools={"pool": pool})).run(far, str(tmp_path)) == 3
        assert not psutil.pid_exists(int((tmp_path / "2").read_text()))


@pytest.mark.parametrize("on", ["thread", "process"])
async def test_a_task_off_the_loop_makes_no_durable_calls(start, on):
    async with ReactorPool.bounded([SimpleReactor(1, on)]) as pool:
        with pytest.raises(RunFailed, match="UsageError"):
            await (await start(far, pools={"pool": pool})).run(far, "calling")


async def test_nested_forks_finish_on_a_pool_of_one(start):
    m, active = Machine("m"), []

    @m.task(pool="one")
    async def tree(depth: int) -> int:
        active.append(depth)
        await asyncio.sleep(0.001)
        assert active.pop() == depth and not active
        return sum(await fork(tree, [depth - 1] * 3)) if depth else 1

    @m.state
    async def root() -> int:
        return await tree(3)

    async with ReactorPool.synchronous(SimpleReactor(1)) as pool:
        assert await (await start(m, pools={"one": pool})).run(m) == 27


async def test_what_cannot_work_is_refused_at_once(start):
    m = Machine("m")

    @m.state(pool="cpu")
    def local() -> None: ...

    async with ReactorPool.bounded([SimpleReactor(1, "process")]) as pool:
        with pytest.raises(DefinitionError, match=r"'local'.*'cpu'"):
            Runtime(m, store="memory://", pools={"gpu": pool})
        with pytest.raises(RunFailed, match="top level of a module"):
            await (await start(m, pools={"cpu": pool})).run(m)
    with pytest.raises(PoolError, match="closed"):
        Runtime(m, store="memory://", pools={"cpu": pool})


queued = Machine("queued")


@queued.task(pool="pool", timeout=0.6)
def doze(seconds: float) -> float:
    time.sleep(seconds)
    return seconds


@queued.state
async def doze_each(naps: list[float]) -> list[float | str]:
    return [getattr(each, "type", each) for each in await fork(doze, naps, return_exceptions=True)]


@pytest.mark.asyncio(loop_factories=["asyncio"])
@pytest.mark.parametrize(
    "kind",
    [ThreadPoolExecutor, functools.partial(ProcessPoolExecutor, mp_context=multiprocessing.get_context("spawn"))],
    ids=["threads", "processes"],
)
async def test_a_timeout_counts_the_work_and_not_an_executors_queue(start, kind):
    with kind(1) as executor:
        async with ReactorPool.bounded([SimpleReactor(on=executor)]) as pool:
            results = await (await start(queued, pools={"pool": pool})).run(queued, [0.2, 1.0, 0.2, 0.2])
    assert results == [0.2, "TimeoutError", 0.2, 0.2]


HEAVY = """
import functools, logging, os, time
from asyncflow import Machine

if os.getpid() != {parent}:
    time.sleep({import_seconds})
machine, log = Machine("heavy"), logging.getLogger("heavy")
log.addHandler(logging.FileHandler(__file__ + ".log"))

def unchanged(task):
    return functools.wraps(task)(lambda: task())

@unchanged
@machine.task(pool="pool", timeout=1)
def work() -> int:
    log.debug("too fine")
    log.info("weighed %d kg", 7, extra=dict(scales=("a", 2)))
    try:
        raise KeyError("lid")
    except KeyError:
        log.exception("dropped")
    return {answer}

@machine.state
async def begin() -> int:
    return await work()
"""


@pytest.fixture
def heavy(tmp_path, monkeypatch):
    """Writes and imports a module, or reloads it."""
    monkeypatch.syspath_prepend(tmp_path)
    log = logging.getLogger("heavy")

    def load(answer=1, import_seconds=0):
        text = HEAVY.format(parent=os.getpid(), answer=answer, import_seconds=import_seconds)
        (tmp_path / "heavy.py").write_text(text)
        module = sys.modules.get("heavy")
        return (importlib.reload(module) if module else importlib.import_module("heavy")).machine

    yield load
    del sys.modules["heavy"]
    while log.handlers:
        log.handlers.pop().close()


@pytest.mark.asyncio(loop_factories=["asyncio"])
async def test_a_timeout_leaves_out_a_workers_imports(heavy):
    machine = heavy(import_seconds=1.2)
    async with (
        ReactorPool.bounded([SimpleReactor(1, "process")]) as pool,
        Runtime(machine, store="memory://", pools={"pool": pool}) as runtime,
    ):
        assert await runtime.run(machine) == 1


@pytest.mark.asyncio(loop_factories=["asyncio"])
async def test_a_workers_records_reach_the_parents_handlers_once_at_its_levels(heavy, caplog, tmp_path):
    machine = heavy()
    async with (
        ReactorPool.bounded([SimpleReactor(1, "process")]) as pool,
        Runtime(machine, store="memory://", pools={"pool": pool}) as runtime,
    ):
        await runtime.run(machine, id="quiet")
        caplog.set_level(logging.INFO, "heavy")
        await runtime.run(machine, id="loud")
    records = [record for record in caplog.records if record.name == "heavy"]
    assert [(record.run_id, record.state, record.getMessage()) for record in records] == [
        ("quiet", "begin/work#0", "dropped"),
        ("loud", "begin/work#0", "weighed 7 kg"),
        ("loud", "begin/work#0", "dropped"),
    ]
    assert records[1].scales == ("a", 2) and records[1].process != os.getpid()
    written = (tmp_path / "heavy.py.log").read_text()
    assert (written.count("weighed"), written.count("KeyError: 'lid'")) == (1, 2)


@pytest.mark.asyncio(loop_factories=["asyncio"])
async def test_a_worker_never_runs_a_module_as_it_was_before_a_reload(heavy):
    async with ReactorPool.bounded([SimpleReactor(1, "process")]) as pool:
        for answer in (1, 1000):
            async with Runtime(machine := heavy(answer), store="memory://", pools={"pool": pool}) as runtime:
                assert await runtime.run(machine) == answer


async def test_a_stream_in_a_state_can_call_tasks_under_keys_and_is_told_so(start):
    m = Machine("m")

    @m.task
    async def double(n: int) -> int:
        return 2 * n

    @m.state
    async def stream(on: str) -> list[int]:
        async with LazyReactor(2, on.removesuffix(" with keys")) as reactor:
            if on.endswith("with keys"):
                return await reactor.of([1, 2]).then(lambda n: double.options(key=str(n))(n), inline=True)
            return await reactor.of([1, 2]).then(double)

    runtime = await start(m)
    assert await runtime.run(m, "loop with keys") == [2, 4]
    for on, reason in (("loop", "key"), ("thread", "off the runtime's loop")):
        with pytest.raises(RunFailed) as caught:
            await runtime.run(m, on)
        assert caught.value.failure.type == "UsageError" and reason in caught.value.failure.message


async def test_outside_a_run_a_task_is_a_function_that_any_reactor_runs():
    for on in ("loop", "thread", "process"):
        async with LazyReactor(1, on) as reactor:
            assert await reactor.of([0.0]).then(doze) == [0.0]


class NoProblems(Exception):
    def __bool__(self):
        return False


@pytest.mark.parametrize(
    ("kind", "inside", "outside"),
    [
        (NoProblems, "NoProblems", NoProblems),
        (StopIteration, "RuntimeError", RuntimeError),
        (CancelledError, "CancelledError", CancelledError),
        (KeyboardInterrupt, "PoolError", KeyboardInterrupt),
        (SystemExit, "PoolError", SystemExit),
    ],
)
async def test_whatever_a_plain_task_raises_fails_it(start, kind, inside, outside):
    m = Machine("m")

    @m.state
    def throw() -> None:
        raise kind

    with pytest.raises(RunFailed) as caught:
        await (await start(m)).run(m)
    assert caught.value.failure.type == inside
    with pytest.raises(outside):
        await throw()


async def test_a_task_is_retried_for_the_members_of_a_group(start):
    m = Machine("m")

    @m.state(retry=Retry(attempts=5, delay=0, on=OSError))
    async def fetch() -> None:
        others = [KeyError()] if current().attempt == 3 else []
        raise ExceptionGroup(f"attempt {current().attempt}", [ExceptionGroup("inner", [OSError()]), *others])

    with pytest.raises(RunFailed, match="attempt 3"):
        await (await start(m)).run(m)
