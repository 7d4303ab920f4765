"""Polling, responding, failing and shutting down, against moto behind the proxy."""

import asyncio
import logging
import subprocess
import sys
from pathlib import Path

import pytest
from aiobotocore.config import AioConfig

from asyncflow import ReadAllEvents, StoreError, TaskList, UsageError
from asyncflow.swf import SwfHost, decision
from tests.support import eventually, forever
from tests.swf.proxy import NEXT_PAGE, POLL, RESPOND, Fault

one_loop = pytest.mark.asyncio(loop_factories=["asyncio"])

DONE = [decision("CompleteWorkflowExecution", result="done")]


async def finish(task):
    return DONE


async def test_the_poll_names_the_list_and_the_decider_gets_the_workflow(swf):
    tasks = []

    async def decider(task):
        tasks.append(task)
        return DONE

    execution = await swf.start("order-7")
    async with swf.host(decider, task_list=TaskList(identity="decider-1")):
        assert await swf.result(execution) == "done"
    [task] = tasks
    assert (task.workflow_id, task.run_id) == ("order-7", execution["runId"])
    assert (task.workflow_name, task.workflow_version) == ("order", "1")
    assert (await swf.events(execution))[2]["decisionTaskStartedEventAttributes"]["identity"] == "decider-1"


@one_loop
async def test_the_manuals_decider_retries_and_completes(swf):
    manual = (Path(__file__).parents[2] / "docs/swf.md").read_text()
    exec(manual.partition("```py\n")[2].partition("asyncio.run(")[0], names := {})
    execution = await swf.start(input="tea")
    async with swf.host(names["decide"]):
        await swf.work(fail=True)
        await swf.work()
        assert await swf.result(execution) == "packed"


async def raises(task):
    raise RuntimeError("no luck")


async def forgets_to_return(task):
    pass


async def returns_one_decision(task):
    return DONE[0]


async def misspells(task):
    return [decision("CompleteWorkflowExecution", resalt="done")]


async def awaits_something_cancelled(task):
    raise asyncio.CancelledError


async def ignores_a_failed_page(task):
    with pytest.raises(StoreError):
        await task.history.all_events()
    return []


@one_loop
@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (raises, "no luck"),
        (forgets_to_return, "must return a list of decisions"),
        (returns_one_decision, "must return a list of decisions"),
        (misspells, "resalt"),
        (awaits_something_cancelled, "CancelledError"),
        (ignores_a_failed_page, "cannot read the history of workflow 'bad'"),
    ],
)
async def test_a_failed_decision_sends_nothing_and_other_workflows_go_on(swf, caplog, bad, reason):
    swf.proxy.faults[NEXT_PAGE].append(Fault("ValidationException"))  # as for an expired token
    await swf.start("bad")
    good = await swf.start("good")
    task_list = TaskList(read_strategy=ReadAllEvents(2))
    async with swf.host(lambda task: (bad if task.workflow_id == "bad" else finish)(task), task_list=task_list):
        assert await swf.result(good) == "done"
    assert len(swf.proxy.calls[RESPOND]) == 1
    assert reason in caplog.text


@one_loop
async def test_an_unanswered_task_comes_back(swf):
    seen = []

    async def decider(task):
        seen.append([event.kind for event in await task.history.all_events()])
        return await (raises if len(seen) == 1 else finish)(task)

    execution = await swf.start(seconds=1)
    async with swf.host(decider):
        await eventually(lambda: seen)
        await swf.signal("w", "nudge")  # moto, unlike SWF, schedules no task after a time-out
        assert await swf.result(execution) == "done"
    assert "DecisionTaskTimedOut" in seen[1]
    assert "DecisionTaskCompleted" not in seen[1]


@one_loop
async def test_a_stale_task_is_dropped_without_an_error(swf, caplog):
    swf.proxy.faults[RESPOND].append(Fault("UnknownResourceFault"))
    await swf.start("stale")
    good = await swf.start("good")
    async with swf.host(finish):
        assert await swf.result(good) == "done"
    [record] = [record for record in caplog.records if record.name == "asyncflow.swf"]
    assert record.levelno == logging.WARNING
    assert "'stale' are dropped" in record.getMessage()


@one_loop
async def test_failing_polls_back_off_and_recover(swf, caplog):
    def pauses():
        return [record.args[-1] for record in caplog.records if record.name == "asyncflow.swf"]

    faults = swf.proxy.faults[POLL]
    faults += Fault("ThrottlingException"), Fault("InternalFailure", 500), Fault("LimitExceededFault")
    swf.proxy.holds_polls = False
    execution = await swf.start()
    async with swf.host(finish):
        assert await swf.result(execution) == "done"
        faults.append(Fault("AccessDeniedException"))
        await eventually(lambda: len(pauses()) == 4)
        assert await swf.result(await swf.start("later")) == "done"
    first, second, third, after_recovery = pauses()
    assert 0 < first <= second <= third
    assert after_recovery < third


@one_loop
async def test_an_unknown_domain_is_raised(swf):
    with pytest.raises(StoreError, match=r"domain 'nowhere'.*UnknownResourceFault"):
        await swf.host(finish, domain="nowhere", pollers=3).serve()
    with pytest.raises(StoreError, match="nowhere"):
        async with swf.host(finish, domain="nowhere"):
            await eventually(lambda: not any(task.get_name() == "asyncflow.swf" for task in asyncio.all_tasks()))


@one_loop
@pytest.mark.parametrize("fault", [("ExpiredTokenException", 400), ("InvalidClientTokenId", 403)])
async def test_credentials_that_the_first_poll_finds_refused_are_raised(swf, fault):
    swf.proxy.faults[POLL].append(Fault(*fault))
    with pytest.raises(StoreError, match=fault[0]):
        await swf.host(finish, pollers=1).serve()


@one_loop
async def test_credentials_that_are_known_to_have_expired_are_raised(swf, monkeypatch):
    monkeypatch.setenv("AWS_CREDENTIAL_EXPIRATION", "2020-01-01T00:00:00Z")
    with pytest.raises(StoreError, match="expired"):
        await swf.host(finish, pollers=1).serve()


@one_loop
async def test_a_first_poll_that_is_throttled_or_fails_is_repeated(swf):
    swf.proxy.faults[POLL] += [Fault("ThrottlingException"), Fault("LimitExceededFault"), Fault("InternalFailure", 500)]
    async with swf.host(finish, pollers=1, config=AioConfig(retries={"total_max_attempts": 1})):
        assert await swf.result(await swf.start()) == "done"


@one_loop
async def test_every_poller_has_a_connection_and_outlasts_a_long_poll(swf):
    config = AioConfig({"keepalive_timeout": 7}, read_timeout=0.001, max_pool_connections=1, user_agent_extra="mine")
    async with swf.host(finish, pollers=12, config=config) as host:
        await eventually(lambda: swf.proxy.open_polls == 12)
        used = host._client.meta.config
        assert (used.read_timeout, used.user_agent_extra) == (70, "mine")
        assert used.connector_args["keepalive_timeout"] == 7
        with pytest.raises(UsageError, match="already open"):
            await host.__aenter__()
    await eventually(lambda: not swf.proxy.open_polls)


async def test_shutting_down_drops_polls_and_sends_the_decision_in_progress(swf):
    began, may_end = asyncio.Event(), asyncio.Event()

    async def decider(task):
        began.set()
        await may_end.wait()
        return DONE

    execution = await swf.start()
    serving = asyncio.create_task(swf.host(decider, pollers=2, grace=60).serve())
    await began.wait()
    await eventually(lambda: swf.proxy.open_polls == 1)
    serving.cancel()
    await eventually(lambda: not swf.proxy.open_polls)
    may_end.set()
    with pytest.raises(asyncio.CancelledError):
        await serving
    assert await swf.result(execution) == "done"
    assert len(swf.proxy.calls[POLL]) == 2


async def test_a_decider_that_outlasts_the_grace_is_cancelled(swf):
    deciding = []

    async def decider(task):
        deciding.append(asyncio.current_task())
        await forever()

    await swf.start()
    async with swf.host(decider, grace=0):
        await eventually(lambda: deciding)
    assert deciding[0].cancelled()
    assert not swf.proxy.calls[RESPOND]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"domain": ""}, "domain must be"),
        ({"task_list": "a:b"}, "cannot be named 'a:b'"),
        ({"task_list": "arn"}, "cannot be named 'arn'"),
        ({"task_list": TaskList(identity="x" * 257)}, "identity must be"),
        ({"pollers": 0}, "pollers must be"),
        ({"grace": -1}, "grace must not be negative"),
    ],
)
def test_bad_options_are_refused_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        SwfHost(finish, **{"domain": "shop", "endpoint_url": "http://127.0.0.1:9"} | options)


@one_loop
async def test_a_missing_region_is_named():
    with pytest.raises(StoreError, match="region"):
        await SwfHost(finish, domain="shop", endpoint_url="http://127.0.0.1:9").serve()


def test_a_missing_extra_says_how_to_install_it():
    code = "import sys; sys.modules['aiobotocore'] = None; import asyncflow; print('fine'); import asyncflow.swf"
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert ended.stdout == "fine\n"
    assert "pip install '/path/to/asyncflow[swf]'" in ended.stderr
