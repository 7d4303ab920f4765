"""Neither a `Retry` nor `run.retry()` replays work that a failure's handler may have undone."""

import asyncio
import contextlib

import anyio
import pytest

from asyncflow import (
    Machine,
    Retry,
    TaskFailed,
    UsageError,
    WaitTimeout,
    child,
    current,
    fork,
    keyed,
    sleep,
    timeout,
    wait,
)
from tests.runtime.errands import Errands, failure, in_memory, stopped
from tests.support import forever

AT_ONCE = Retry(delay=0)


async def hangs_once():
    if current().attempt == 1:
        await forever()


async def in_except(e, undo=lambda e: e.do("refund")):
    try:
        e.trip()
    except ConnectionError:
        await undo(e)
        raise


async def in_finally(e):
    try:
        e.trip()
    finally:
        await e.do("refund")


async def in_an_exit_stack(e):
    async with contextlib.AsyncExitStack() as undo:
        undo.push_async_callback(e.do, "refund")
        e.trip()
        undo.pop_all()


async def then_another_error(e):
    try:
        e.trip()
    except ConnectionError:
        await e.do("refund")
        raise ValueError("refunded") from None


async def made_beforehand(e):
    refund = e.do("refund")
    try:
        e.trip()
    except ConnectionError:
        await refund
        raise
    refund.close()


async def undoes_when_cancelled(e):
    try:
        await hangs_once()
    except asyncio.CancelledError:
        with anyio.CancelScope(shield=True):
            await e.do.options(key="refund")("refund")
        raise


async def under_a_timeout(e):
    async with timeout(0.01):
        await undoes_when_cancelled(e)


async def under_asyncios_timeout(e):
    async with asyncio.timeout(0.01):
        await undoes_when_cancelled(e)


async def under_anyios_timeout(e):
    with anyio.fail_after(0.01):
        await undoes_when_cancelled(e)


async def in_a_cancelled_sibling(e):
    async with asyncio.TaskGroup() as group:
        group.create_task(undoes_when_cancelled(e))
        await asyncio.sleep(0)
        e.trip()


async def in_a_sibling_that_the_state_cancels(e):
    helper = asyncio.create_task(undoes_when_cancelled(e))
    await asyncio.sleep(0)
    try:
        e.trip()
    finally:
        helper.cancel()
        await asyncio.wait([helper])


async def by_a_helper(e):
    async def helper():
        with keyed("undo"):
            await e.do("refund")

    await in_except(e, lambda e: asyncio.create_task(helper()))


HANDLERS = {
    "except": in_except,
    "finally": in_finally,
    "exit stack": in_an_exit_stack,
    "another error": then_another_error,
    "made beforehand": made_beforehand,
    "a fork": lambda e: in_except(e, lambda e: fork(e.do, ["refund"])),
    "a task list": lambda e: in_except(e, lambda e: e.afar("refund")),
    "a thread": lambda e: in_except(e, lambda e: e.in_thread("refund")),
    "shielded": lambda e: in_except(e, lambda e: asyncio.shield(e.do("refund"))),
    "a helper": by_a_helper,
    "timeout": under_a_timeout,
    "asyncio.timeout": under_asyncios_timeout,
    "anyio.fail_after": under_anyios_timeout,
    "wait_for": lambda e: asyncio.wait_for(undoes_when_cancelled(e), 0.01),
    "task group": in_a_cancelled_sibling,
    "cancelled helper": in_a_sibling_that_the_state_cancels,
}


def order(handler, **options):
    """The shipment has an explicit key, so nothing but the refusal stands in its way."""

    async def body(e):
        await e.do("charge")
        await handler(e)
        return await e.do.options(key="ship")("ship")

    return Errands(body, **options)


@pytest.mark.parametrize("how", HANDLERS)
@in_memory
async def test_a_retry_policy_never_ships_a_refunded_order(start, how):
    e = order(HANDLERS[how], retry=AT_ONCE)
    run = await (await start(e.machine)).start(e.machine)
    await stopped(run)
    assert e.done == ["charge", "refund"]
    message = (await failure(run)).message
    assert "not retried" in message
    assert "harmless=True" in message
    with pytest.raises(UsageError, match="rewind"):
        await run.retry()


@in_memory
async def test_clean_up_after_a_tasks_own_timeout_counts(start):
    e = order(undoes_when_cancelled, retry=AT_ONCE, timeout=0.05)
    run = await (await start(e.machine)).start(e.machine)
    assert ((await failure(run)).type, e.done) == ("TimeoutError", ["charge", "refund"])


@pytest.mark.parametrize("where", ["call", "branch", "branch taken as a result", "task list", "child"])
async def test_retry_sees_clean_up_at_any_depth(start, where):
    async def raising(forked):
        if isinstance(result := (await forked)[0], Exception):
            raise result

    e, kid = Errands(lambda e: ways[where]()), Machine("kid")

    async def place(_: int = 0) -> None:
        await e.do("charge")
        await in_except(e)
        await e.do("ship")

    local, afar = e.machine.task(place), e.machine.task(name="far", task_list="far")(place)
    kid.state(place)
    ways = {
        "call": local,
        "branch": lambda: fork(local, [1]),
        "branch taken as a result": lambda: raising(fork(local, [1], return_exceptions=True)),
        "task list": afar,
        "child": lambda: child(kid),
    }
    run = await (await start(e.machine, kid)).start(e.machine)
    await failure(run)
    try:
        await run.retry()
        refusal = (await failure(run)).message  # another run's history is read by the worker
    except UsageError as error:
        refusal = str(error)
    assert "force=True" in refusal
    assert e.done == ["charge", "refund"]
    await run.retry(force=True)
    await run.result()
    assert e.done == ["charge", "refund", "ship"]


@in_memory
async def test_a_call_that_undoes_its_callers_work_is_not_retried(start):
    e = order(lambda e: check_stock())

    @e.machine.task
    async def check_stock() -> None:
        await in_except(e)

    run = await (await start(e.machine)).start(e.machine)
    await failure(run)
    with pytest.raises(UsageError, match="rewind"):
        await run.retry()


async def test_harmless_calls_in_a_handler_are_made_anew_for_each_failure():
    async def body(e):
        await e.do("charge")
        try:
            if current().attempt < 3:
                raise ConnectionError
        except ConnectionError:
            await e.alert("down")
            await sleep(60)
            raise
        await sleep(60)
        return await e.do("ship")

    assert await Errands(body, retry=AT_ONCE).survives(["charge", "down", "down", "ship"]) == "SHIP"


async def test_a_handlers_call_with_nothing_before_it_to_undo_is_retried_and_not_repeated():
    async def body(e):
        await e.alert("begun")
        try:
            if current().attempt < 3:
                raise ConnectionError
        except ConnectionError:
            await e.do("ticket")
            raise
        shipped = await e.do("ship")
        await sleep(60)
        return shipped

    assert await Errands(body, retry=AT_ONCE).survives(["begun", "ticket", "ship"]) == "SHIP"


async def test_a_failure_that_was_handled_to_the_end_stops_no_retry():
    async def body(e):
        try:
            await e.do("card")
        except TaskFailed:
            await e.do("invoice")
        if current().attempt == 1:
            raise ConnectionError
        return await e.do("ship")

    e = Errands(body, retry=AT_ONCE)
    e.broken.add("card")
    assert await e.survives(["invoice", "ship"]) == "SHIP"


async def test_an_error_within_a_fallback_is_retried():
    async def body(e):
        try:
            return await e.do("card")
        except TaskFailed:
            await e.do("invoice")
            if current().attempt == 1:
                raise ConnectionError from None
            return await e.do("post")

    e = Errands(body, retry=AT_ONCE)
    e.broken.add("card")
    assert await e.survives(["invoice", "post"]) == "POST"


async def test_retry_goes_on_after_a_handler_that_only_alerted_and_waited():
    async def body(e):
        await e.do("charge")
        try:
            return await e.do("ship")
        except TaskFailed:
            await e.alert("down")
            with contextlib.suppress(WaitTimeout):
                await wait("seen", timeout=60)
            raise

    async def drive(run):
        for mended in (False, True):
            await failure(run)
            if mended:
                e.broken.clear()
            await run.retry()

    e = Errands(body)
    e.broken.add("ship")
    assert await e.survives(["charge", "down", "down", "ship"], drive=drive) == "SHIP"


async def test_clean_up_on_the_way_to_success_stops_no_retry():
    async def body(e):
        await e.do("lock")
        try:
            await e.do("work")
        finally:
            await e.do("unlock")
        if current().attempt == 1:
            raise ConnectionError
        return await e.do("report")

    assert await Errands(body, retry=AT_ONCE).survives(["lock", "work", "unlock", "report"]) == "REPORT"
