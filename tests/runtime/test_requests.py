"""Published values, and requests with their replies."""

import asyncio

import attrs
import pytest

from asyncflow import (
    Asked,
    Client,
    EncodingError,
    Event,
    Machine,
    Request,
    RunFailed,
    RunFinished,
    Runtime,
    again,
    child,
    publish,
    sleep,
    wait,
    wait_any,
)
from asyncflow.testing import VirtualClock, crash_test
from tests.support import kinds


@attrs.frozen
class Order:
    item: str
    count: int = 1


@attrs.frozen
class Quote:
    cents: int


price, last = Request("price", Order, Quote), Event("last", Order)


@pytest.fixture
def handled(m):
    """Makes `m` quote until it is sent "stop" or "fail"."""
    handled = []

    @m.task
    async def quote(asked: Asked[Order, Quote]) -> None:
        handled.append(asked.value)
        await asked.reply(Quote(asked.value.count * 100))
        await asked.reply(Quote(0))

    @m.state
    async def serve() -> None:
        event, asked = await wait_any(price, "stop", "fail")
        if event == "fail":
            raise ValueError("told to")
        if event is price:
            publish(last, asked.value)
            await quote(asked)
            await asked.reply(Quote(-1))
            return again()

    return handled


async def test_a_request_gets_its_first_reply_and_a_repeated_key_the_same(start, store, m, handled, park_after):
    run = await (await start(m, park_after=park_after)).start(m)
    assert await run.ask(price, Order("a", 2), key="k") == Quote(200)
    async with Client(store()) as client:
        far = await client.get(run.id)
        assert await asyncio.gather(*[far.ask(price, Order("b", n)) for n in (3, 4)]) == [Quote(300), Quote(400)]
        assert await far.ask("price", {"item": "c"}) == {"cents": 100}
        await far.signal("stop")
        await far.result()
        assert await far.ask(price, Order("z"), key="k") == Quote(200)
        assert (await far.read(last), await far.read("last")) == (Order("c"), {"item": "c", "count": 1})
        with pytest.raises(RunFinished, match="completed"):
            await far.ask(price, Order("late"))
    assert len(handled) == 4


@pytest.mark.parametrize(("ending", "error"), [("stop", RunFinished), ("fail", RunFailed), (None, RunFinished)])
async def test_an_asker_hears_of_a_run_that_ends_first(start, m, handled, ending, error):
    run = await (await start(m)).start(m)
    asking = asyncio.ensure_future(run.ask(Request("unheard"), 1))
    while not (await run.describe()).signals:
        await asyncio.sleep(0)
    await (run.signal(ending) if ending else run.cancel())
    with pytest.raises(error):
        await asking


async def test_a_request_outlasts_its_timeout_and_reading_can_wait(start, store, m, handled):
    async with Client(store()) as client:
        run = await client.start(m)
        with pytest.raises(TimeoutError, match="the request stands"):
            await run.ask(price, Order("a"), key="k", timeout=0.01)
        for patience in (None, 0.01):
            with pytest.raises(LookupError, match="has published no 'last'"):
                await run.read(last, wait=patience)
        reading = asyncio.ensure_future(run.read(last, wait=60))
        await start(m)
        assert (await reading, await run.ask(price, Order("a"), key="k")) == (Order("a"), Quote(100))
    assert handled == [Order("a")]


async def test_a_value_of_the_wrong_type_changes_nothing_and_leaves_its_key_free(start, m, handled):
    run = await (await start(m)).start(m)
    await run.until_waiting()
    before = await kinds(run)
    with pytest.raises(EncodingError, match=r"request 'price'.*expected Order, got int"):
        await run.ask(price, 3)
    with pytest.raises(TypeError, match="sent with ask"):
        await run.signal(price, Order("a"))
    with pytest.raises(TypeError, match="takes a Request"):
        await run.ask(last, Order("a"))
    assert await kinds(run) == before
    for field in ("count", "item"):
        with pytest.raises(EncodingError, match=f"was rejected.*{field}"):
            await run.ask("price", {"item": "a", field: []}, key="k")
    assert await run.ask("price", {"item": "a"}, key="k") == {"cents": 100}


async def test_a_reply_or_a_published_value_of_the_wrong_type_is_the_states_error(m):
    @m.state
    async def serve() -> None:
        asked = await wait(price)
        with pytest.raises(EncodingError, match=r"published as 'last'.*expected Order"):
            publish(last, "a")
        with pytest.raises(EncodingError, match=r"the reply in state 'serve'.*expected Quote"):
            await asked.reply(5)
        await asked.reply(Quote(5))

    async with Runtime(m, store="memory://") as runtime:
        assert await (await runtime.start(m)).ask(price, Order("a")) == Quote(5)


async def test_a_rerun_does_not_publish_again_what_preceded_its_last_call(start, m):
    @m.state
    async def count() -> None:
        for number in range(3):
            publish("number", number)
            await wait("next")

    run = await (await start(m, park_after=0)).start(m)
    for number in range(3):
        await run.until_waiting()
        assert await run.read("number") == number
        await run.signal("next")
    await run.result()
    assert [event.value["value"] async for event in run.history() if event.kind == "published"] == [0, 1, 2]


async def test_a_task_on_another_list_publishes_and_replies_for_its_run(start, m):
    @m.task(task_list="far")
    async def quote(asked: Asked[Order, Quote]) -> None:
        publish(last, asked.value)
        await asked.reply(Quote(7))

    @m.state(needs=price)
    async def serve(asked: Asked[Order, Quote]) -> None:
        await quote(asked)

    run = await (await start(m)).start(m)
    assert await run.ask(price, Order("a")) == Quote(7)
    await run.result()
    assert await run.read(last) == Order("a")


async def test_what_was_asked_can_be_passed_to_a_child_and_to_the_next_round(m):
    kid = Machine("kid")

    @kid.state
    async def answer(asked: Asked[Order, Quote]) -> None:
        await asked.reply(Quote(asked.value.count))

    @m.state
    async def serve(asked: Asked[Order, Quote] | None = None) -> None:
        return await child(kid, asked) if asked else again(await wait(price))

    async with Runtime(m, kid, store="memory://") as runtime:
        assert await (await runtime.start(m)).ask(price, Order("a", 4)) == Quote(4)


async def test_a_virtual_clock_skips_as_far_as_the_reply_and_no_further(start, store, m):
    @m.state
    async def serve() -> None:
        asked = await wait(price)
        await sleep(60)
        await asked.reply(Quote(1))
        await sleep(3600)

    clock = VirtualClock()
    await start(m, clock=clock)
    async with Client(store(), clock=clock) as client:
        began, run = clock.time(), await client.start(m)
        with pytest.raises(TimeoutError):
            await run.ask(price, Order("a"), key="k", timeout=20)
        assert clock.time() - began == 20
        assert (await run.ask(price, Order("a"), key="k"), clock.time() - began) == (Quote(1), 60)


async def test_replies_survive_a_crash_at_every_commit(m, handled):
    async def drive(run):
        for count in (1, 2):
            assert await run.ask(price, Order("a", count)) == Quote(count * 100)
            assert await run.read(last) == Order("a", count)
        await run.signal("stop")

    await crash_test(m, drive=drive)
