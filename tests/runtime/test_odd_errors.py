"""Exception groups, stray cancels and exceptions that misbehave are failures like any other."""

import asyncio
import dataclasses

import pytest

from asyncflow import Machine, Retry, RunFailed, TaskFailed, UsageError, child, current, fork, sleep, wait
from tests.runtime.errands import in_memory

pytestmark = in_memory


class Declined(Exception): ...


class Falsy(Exception):
    def __bool__(self):
        return False


class Empty(Exception):
    def __len__(self):
        return 0


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError

    __repr__ = __str__


class Prying(Exception):
    def __getattr__(self, name):
        raise KeyError(name)


class Obliging(Exception):
    def __getattr__(self, name):
        return None


class Incomparable(Exception):
    __hash__ = None

    def __eq__(self, other):
        raise RuntimeError


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    code: int = 7


class Circular(Exception):
    def __init__(self):
        self.__cause__ = self.__context__ = self


class BadNotes(Exception):
    __notes__ = 7


class Surrogate(Exception):
    def __str__(self):
        return "\udc80\0"


class Beneath(BaseException): ...


ODD = [Falsy, Empty, Unprintable, Prying, Obliging, Incomparable, Frozen, Circular, BadNotes, Surrogate]


def failing(m, where, error, **options):
    """A task that raises what `error` makes, and the list of its attempts."""
    attempts = []

    def fail(_: int = 0) -> None:
        attempts.append(current().attempt)
        raise error()

    async def fail_on_the_loop(_: int = 0) -> None:
        fail()

    if where == "another list":
        options["task_list"] = "elsewhere"
    return m.task(fail if where == "a thread" else fail_on_the_loop, name="fail", **options), attempts


everywhere = pytest.mark.parametrize("where", ["the loop", "a thread", "another list"])


@everywhere
@pytest.mark.parametrize("odd", ODD)
async def test_an_odd_exception_is_retried_and_then_fails_its_run(start, m, odd, where):
    fail, attempts = failing(m, where, odd, retry=Retry(attempts=2, delay=0))

    @m.state
    async def main() -> None:
        await fork(fail, [0])

    with pytest.raises(RunFailed) as caught:
        await (await start(m)).run(m)
    assert (caught.value.failure.type, attempts) == (odd.__name__, [1, 2])


@everywhere
@pytest.mark.parametrize("odd", ODD)
async def test_an_odd_exception_that_is_listed_is_caught_as_itself_on_a_rerun_too(start, m, odd, where):
    fail, attempts = failing(m, where, odd, raises=odd)

    async def first_of_a_loop():
        async for _ in fork(fail, [0]):
            pass

    @m.state
    async def main() -> list[bool]:
        caught = []
        for call in fail, lambda: fork(fail, [0]), first_of_a_loop:
            try:
                await call()
            except odd:
                caught.append(True)
        caught += [isinstance(each, odd) for each in await fork(fail, [0], return_exceptions=True)]
        await sleep(0.001)
        return caught

    assert await (await start(m, park_after=0)).run(m) == [True] * 4
    assert len(attempts) == 4


@pytest.mark.parametrize("odd", ODD)
async def test_an_odd_exception_from_a_forks_source_fails_its_state(start, m, odd):
    @m.task
    async def echo(n: int) -> int:
        return n

    def source():
        yield 0
        raise odd

    @m.state
    async def main() -> list[int]:
        return await fork(echo, source())

    with pytest.raises(RunFailed) as caught:
        await (await start(m)).run(m)
    assert caught.value.failure.type == odd.__name__


@pytest.mark.parametrize("odd", ODD)
async def test_a_state_can_clean_up_after_an_odd_exception(start, m, odd):
    done = []

    @m.task
    async def do(what: str) -> None:
        done.append(what)

    @m.state(retry=Retry(delay=0))
    async def main() -> None:
        await do("charge")
        try:
            raise odd
        finally:
            await do("refund")

    with pytest.raises(RunFailed, match="not retried"):
        await (await start(m)).run(m)
    assert done == ["charge", "refund"]


@everywhere
@pytest.mark.parametrize("error", [Beneath, SystemExit, StopIteration, StopAsyncIteration, GeneratorExit])
async def test_an_exception_that_python_treats_specially_fails_only_its_task(start, m, error, where):
    fail, _ = failing(m, where, error)

    @m.state
    async def main() -> str:
        with pytest.raises(TaskFailed):
            await fail()
        return "went on"

    assert await (await start(m)).run(m) == "went on"


# Groups.


def group(*members):
    return BaseExceptionGroup("several", [each() if isinstance(each, type) else each for each in members])


@everywhere
@pytest.mark.parametrize(
    ("members", "tries"),
    [
        ([ConnectionResetError], 3),
        ([ConnectionError, group(TimeoutError, group(ConnectionError))], 3),
        ([ConnectionError, Declined], 1),
        ([group(Declined)], 1),
    ],
    ids=["one", "nested", "mixed", "none"],
)
async def test_a_retry_covers_a_group_if_it_covers_every_member(start, m, where, members, tries):
    retry = Retry(delay=0, on=(ConnectionError, TimeoutError))
    fail, attempts = failing(m, where, lambda: group(*members), retry=retry)

    @m.state
    async def main() -> None:
        await fail()

    with pytest.raises(RunFailed):
        await (await start(m)).run(m)
    assert len(attempts) == tries


@everywhere
async def test_a_group_of_listed_exceptions_is_not_retried_and_its_first_is_raised(start, m, where, park_after):
    fail, attempts = failing(
        m, where, lambda: group(group(Declined("first")), Declined("second")), raises=Declined, retry=Retry(delay=0)
    )

    @m.state
    async def main() -> str:
        with pytest.raises(Declined) as caught:
            await fail()
        await sleep(0.001)
        return str(caught.value)

    assert (await (await start(m, park_after=park_after)).run(m), attempts) == ("first", [1])


async def test_a_listed_exception_is_not_retried_for_having_come_with_another(start, m):
    fail, attempts = failing(
        m, "the loop", lambda: group(ConnectionError, Declined), raises=Declined, retry=Retry(delay=0)
    )

    @m.state
    async def main() -> None:
        await fail()

    with pytest.raises(RunFailed):
        await (await start(m)).run(m)
    assert attempts == [1]


async def test_a_listed_exception_passes_up_through_a_callers_task_group(start, m):
    fail, _ = failing(m, "the loop", lambda: Declined("no funds"), raises=Declined)

    @m.task(raises=Declined)
    async def pay() -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(fail())
            tasks.create_task(wait("never"))

    @m.state
    async def main() -> str:
        with pytest.raises(Declined) as caught:
            await pay()
        return str(caught.value)

    assert await (await start(m)).run(m) == "no funds"


async def test_a_run_that_fails_with_a_group_says_what_was_in_it(start, m):
    @m.state
    async def main() -> None:
        raise group(group(ConnectionError("reset by peer")))

    with pytest.raises(RunFailed, match="reset by peer"):
        await (await start(m)).run(m)


# A CancelledError that no cancel of the run has caused.


async def cancelled_future():
    reply = asyncio.get_running_loop().create_future()
    reply.get_loop().call_soon(reply.cancel)
    await reply


async def cancelled_helper():
    helper = asyncio.create_task(asyncio.Event().wait())
    helper.cancel()
    await helper


async def cancelled_self():
    asyncio.current_task().cancel()
    await asyncio.Event().wait()


async def cancelled_in_a_call():
    asyncio.get_running_loop().call_later(0.01, asyncio.current_task().cancel)
    await wait("never")


strays = pytest.mark.parametrize("stray", [cancelled_future, cancelled_helper, cancelled_self, cancelled_in_a_call])


@strays
async def test_a_stray_cancel_is_retried(start, m, stray, park_after):
    @m.task(retry=Retry(delay=0), timeout=60)
    async def fetch(_: int) -> int:
        if current().attempt == 1:
            await stray()
        return current().attempt

    @m.state
    async def main() -> list[int]:
        return [await fetch(0), *await fork(fetch, range(2))]

    assert await (await start(m, park_after=park_after)).run(m) == [2, 2, 2]


@strays
async def test_a_stray_cancel_reaches_callers_and_parents_as_a_failure(start, m, stray):
    kid = Machine("kid")

    @kid.task(retry=Retry(delay=0, on=ConnectionError))
    async def fetch() -> None:
        assert current().attempt == 1
        await stray()

    @kid.state
    async def work() -> None:
        await fetch()

    @m.state
    async def main() -> str:
        with pytest.raises(TaskFailed) as caught:
            await child(kid, id="kid")
        return caught.value.type

    runtime = await start(m, kid)
    assert await runtime.run(m) == "CancelledError"
    assert (await (await runtime.get("kid")).describe()).status == "failed"


async def test_a_stray_cancel_in_a_forks_source_fails_its_state(start, m):
    @m.task
    async def echo(n: int) -> int:
        return n

    async def source():
        yield 0
        await cancelled_future()

    @m.state
    async def main() -> list[int]:
        return await fork(echo, source())

    with pytest.raises(RunFailed, match="CancelledError"):
        await (await start(m)).run(m)


# Background tasks.


@pytest.mark.parametrize("since", ["its run goes on", "its run has ended", "its run has parked", "it failed"])
@pytest.mark.parametrize("does", ["call", "keyed call", "fork", "sleep", "wait", "child"])
async def test_a_background_task_that_outlives_its_state_is_told_so(start, m, does, since):
    go, background = asyncio.Event(), []

    @m.task
    async def write(n: int) -> None:
        raise AssertionError

    async def later():
        call = {
            "call": lambda: write(0),
            "keyed call": lambda: write.options(key="line")(0),
            "fork": lambda: fork(write, [0], key="lines"),
            "sleep": lambda: sleep(0, key="nap"),
            "wait": lambda: wait("never", key="never"),
            "child": lambda: child(m, key="kid"),
        }[does]
        await go.wait()
        await call()

    @m.state
    async def begin() -> None:
        background.append(asyncio.create_task(later()))
        assert since != "it failed"

    @m.state(needs=begin)
    async def rest(_: None) -> None:
        if since != "its run has ended":
            await wait("end")

    run = await (await start(m, park_after=0 if since == "its run has parked" else 30)).start(m)
    await run.until_waiting()
    go.set()
    await asyncio.wait(background)
    assert not background[0].cancelled()
    with pytest.raises(UsageError, match=r"state 'begin'.* had ended"):
        background[0].result()
