import contextlib
import functools
from unittest.mock import AsyncMock, MagicMock, Mock, create_autospec

import pytest

from asyncflow import Machine, Retry, RunFailed, current, fork, sleep
from tests.support import forever

pytestmark = pytest.mark.usefixtures("no_leftovers")

shop = Machine("shop")


@shop.task(retry=Retry(attempts=2, delay=3600), raises=LookupError, pool="remote")
async def price(item: str) -> int:
    raise AssertionError("the real task ran")


@shop.state
async def quote(item: str) -> int:
    try:
        cents = await price(item)
    except LookupError:
        return 0
    await sleep(86400)  # the run parks here, so the state is rerun
    return cents


def asynchronous(fn):
    async def override(item):
        return fn(item)

    return override


def plain(fn):
    def override(item):
        return fn(item)

    return override


@pytest.fixture(
    params=[
        pytest.param(asynchronous, id="async"),
        pytest.param(plain, id="plain"),
        pytest.param(lambda fn: lambda item: fn(item), id="lambda"),
        pytest.param(lambda fn: lambda item: asynchronous(fn)(item), id="lambda giving a coroutine"),
        pytest.param(lambda fn: functools.partial(asynchronous(fn)), id="partial"),
        pytest.param(lambda fn: Mock(side_effect=fn), id="Mock"),
        pytest.param(lambda fn: MagicMock(side_effect=fn), id="MagicMock"),
        pytest.param(lambda fn: AsyncMock(side_effect=fn), id="AsyncMock"),
        pytest.param(lambda fn: create_autospec(price.fn, side_effect=fn), id="autospec"),
    ]
)
def quoted(request, asyncflow_runtime):
    async def quoted(fn):
        async with contextlib.aclosing(await asyncflow_runtime(shop, overrides={price: request.param(fn)})) as runtime:
            return await runtime.run(shop, "tea")

    return quoted


async def test_an_override_is_retried_and_its_outcome_recorded(quoted):
    attempts = []

    def flaky(item):
        attempts.append(current().attempt)
        if len(attempts) == 1:
            raise OSError
        return len(item)

    assert await quoted(flaky) == 3
    assert attempts == [1, 2]


async def test_an_override_keeps_raises(quoted):
    assert await quoted({}.__getitem__) == 0


async def test_an_override_keeps_the_result_type(quoted):
    with pytest.raises(RunFailed, match="EncodingError"):
        await quoted(str.upper)


async def test_an_override_keeps_the_timeout_and_reaches_branches(start):
    machine = Machine("slow")

    @machine.task(timeout=0.01)
    def blocking(number: int) -> None: ...

    @machine.state
    async def all_of_them() -> None:
        await fork(blocking, [1])

    runtime = await start(machine, overrides={blocking: lambda number: forever()})
    with pytest.raises(RunFailed, match="TimeoutError"):
        await runtime.run(machine)
