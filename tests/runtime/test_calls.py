"""Durable calls: keys, reruns, failures, retries and timeouts."""

import asyncio
import threading
import time
from dataclasses import dataclass, field

import pytest

from asyncflow import Machine, Retry, RunFailed, TaskFailed, current, fork, sleep
from tests.support import eventually, forever, reaches

AGAIN = Retry(attempts=3, delay=0)


class Declined(Exception):
    def __init__(self, code: int, *, reason: str) -> None:
        super().__init__(f"{code} {reason}")
        self.code, self.reason = code, reason


class Expired(Declined):
    pass


async def test_a_finished_call_never_runs_again_and_keeps_its_idempotency_key(start):
    m, log = Machine("m"), []

    @m.task
    async def step(n: int, *, by: int = 1) -> int:
        log.append((n, current().attempt, current().idempotency_key))
        if len(log) == 2:
            await forever()
        return n + by

    @m.state
    async def main() -> int:
        return await step(await step(0), by=10)

    first = await start(m)
    await first.start(m, id="x")
    await eventually(lambda: len(log) == 2)
    await first.aclose()
    assert await (await start(m)).run(m, id="x") == 11
    assert [entry[:2] for entry in log] == [(0, 1), (1, 1), (1, 1)]
    assert log[0][2] != log[1][2] == log[2][2]


async def test_gathered_results_reach_their_own_callers_when_delays_swap(start):
    m, delays, halfway = Machine("m"), {"a": 0.0, "b": 0.02}, []

    @m.task
    async def step(text: str) -> str:
        await asyncio.sleep(delays[text[0]])
        return text + "."

    @m.task
    async def two_steps(name: str) -> str:
        once = await step(name)
        halfway.append(name)
        if len(halfway) <= 2:
            await forever()
        return await step(once)

    @m.state
    async def main() -> list[str]:
        return await asyncio.gather(two_steps("a"), two_steps("b"))

    first = await start(m)
    await first.start(m, id="x")
    await eventually(lambda: len(halfway) == 2)
    await first.aclose()
    delays.update(a=0.02, b=0.0)
    assert await (await start(m)).run(m, id="x") == ["a..", "b.."]


@pytest.mark.parametrize("delays", [(0.05, 0), (0, 0), (0, 0.05)])
@pytest.mark.parametrize("late", [False, True], ids=["direct", "through a slow helper"])
async def test_a_race_keeps_its_winner_on_every_rerun(start, delays, late):
    m, winners, began = Machine("m"), [], []

    @m.task
    async def runner(name: str, delay: float) -> str:
        began.append(name)
        await asyncio.sleep(delay)
        return name

    async def helper(name, delay):
        await asyncio.sleep(0.02 if late and current().attempt > 1 and name == winners[0] else 0)
        return await runner.options(key=name)(name, delay)

    @m.state(retry=AGAIN)
    async def main() -> None:
        tasks = [asyncio.create_task(helper(*each)) for each in zip("ab", delays, strict=True)]
        [winner], _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        winners.append(winner.result())
        await asyncio.gather(*tasks) if late else [task.cancel() for task in tasks]
        if current().attempt < 3:
            raise ValueError

    await (await start(m)).run(m)
    assert winners == [winners[0]] * 3
    assert sorted(began) == ["a", "b"]


async def test_an_abandoned_call_is_cancelled_and_never_resolves(start):
    m, log = Machine("m"), []

    @m.task
    async def slow() -> str:
        log.append("slow")
        try:
            await forever()
        finally:
            log.append(f"cancelled={current().cancelled}")

    @m.task
    async def fallback() -> str:
        log.append("fallback")
        return "fallback"

    @m.state(retry=AGAIN)
    async def main() -> str:
        try:
            result = await asyncio.wait_for(slow(), 0.02)
        except TimeoutError:
            result = await fallback()
        if current().attempt == 1:
            raise ValueError
        return result

    assert await (await start(m)).run(m) == "fallback"
    assert log == ["slow", "cancelled=True", "fallback"]


async def test_a_wide_gather_gets_every_result(start):
    m = Machine("m")

    @m.task
    async def double(n: int) -> int:
        return 2 * n

    @m.state(retry=AGAIN)
    async def main() -> list[int]:
        results = await asyncio.gather(*map(double, range(1500)))
        assert current().attempt > 1
        return results

    assert await (await start(m)).run(m) == list(range(0, 3000, 2))


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("helper", "without a key"),
        ("twice", "key 'k' twice"),
        ("unawaited", "never awaited"),
        ("unawaited fork", "never awaited"),
        ("thread", "off the runtime's loop"),
        ("arity", "missing a required"),
    ],
)
async def test_guards(start, how, message):
    m = Machine("m")

    @m.task
    async def step(n: int) -> None: ...

    async def helper():
        await step(1)

    @m.state
    async def main() -> None:
        match how:
            case "helper":
                await asyncio.gather(helper())
            case "twice":
                await step.options(key="k")(1)
                await step.options(key="k")(1)
            case "unawaited":
                step(1)
            case "unawaited fork":
                fork(step, [1])
            case "thread":
                await asyncio.to_thread(step, 1)
            case "arity":
                await step()

    with pytest.raises(RunFailed, match=message):
        await (await start(m)).run(m)


async def test_other_arguments_block_the_run_unless_the_key_is_explicit(start):
    m, value, swallowed = Machine("m"), [1], []

    @m.task
    async def step(n: int) -> int:
        return n

    @m.state
    async def main(explicit: bool) -> int:
        try:
            got = await (step.options(key="k") if explicit else step)(value[0])
        except Exception:
            swallowed.append(True)
        value[0] = 2
        await sleep(0.01)
        return got

    runtime = await start(m, park_after=0)
    assert await runtime.run(m, True) == 1
    value[0] = 1
    blocked = await reaches(await runtime.start(m, False, id="x"), "blocked")
    assert "ReplayMismatch" in blocked.reason and "'n'" in blocked.reason
    assert not swallowed
    value[0] = 1
    assert await (await start(m)).run(m, False, id="x") == 1


async def test_mutation_never_leaks(start):
    m = Machine("m")

    @m.task(retry=AGAIN)
    async def grow(items: list[int]) -> list[int]:
        items.append(9)
        assert current().attempt > 1
        return items

    @m.state
    async def main() -> list[list[int]]:
        items = [1]
        call = grow(items)
        items.append(2)
        return [await call, items]

    assert await (await start(m)).run(m) == [[1, 9], [1, 2]]


def versioned(new):
    @dataclass
    class Old:
        id: int

    @dataclass
    class New:
        id: int
        tags: list[str] = field(default_factory=list)

    m, Order = Machine("m"), New if new else Old

    @m.task
    async def step(order: Order, rush: bool = False) -> int:
        assert not new
        return order.id

    @m.state
    async def main() -> int:
        id = await (step(order=Order(7), rush=False) if new else step(Order(7)))
        await sleep(0.05)
        return id

    return m


async def test_a_new_defaulted_field_or_parameter_is_no_mismatch(start):
    first = await start(old := versioned(False), grace=5)
    await first.start(old, id="x")
    await first.aclose()
    assert await (await (await start(versioned(True))).get("x")).result() == 7


async def test_failures_read_the_same_on_a_rerun_and_listed_types_come_back(start):
    m, seen, tries = Machine("m"), [], []

    @m.task(retry=AGAIN, raises=Declined)
    async def charge(listed: bool) -> None:
        tries.append(listed)
        raise Expired(402, reason="old") if listed else KeyError("card")

    @m.state(retry=AGAIN)
    async def main() -> None:
        with pytest.raises(Expired) as declined:
            await charge(True)
        with pytest.raises(TaskFailed) as failed:
            await charge(False)
        error, other = declined.value, failed.value
        seen.append((error.code, error.reason, str(error), other.type, other.message, other.state, other.traceback))
        assert current().attempt > 1

    await (await start(m)).run(m)
    assert seen[0] == seen[1]
    assert seen[0][:6] == (402, "old", "402 old", "KeyError", "'card'", "main/charge#1")
    assert "in charge" in seen[0][6]
    assert tries == [True, False, False, False]


async def test_retry_covers_own_errors_only(start):
    m, log = Machine("m"), []

    @m.task(retry=Retry(attempts=5, delay=0, on=OSError))
    async def inner() -> None:
        log.append("inner")
        raise OSError if current().attempt == 1 else ValueError("root cause")

    @m.state(retry=AGAIN)
    async def main() -> None:
        log.append("main")
        async with asyncio.TaskGroup() as group:
            group.create_task(inner())

    with pytest.raises(RunFailed) as failed:
        await (await start(m)).run(m)
    assert (failed.value.failure.type, failed.value.failure.message) == ("ValueError", "root cause")
    assert log == ["main", "inner", "inner"]


async def test_a_timeout_leaves_out_queueing_and_calls(start):
    m = Machine("m")

    @m.task
    async def slow() -> None:
        await asyncio.sleep(0.3)

    @m.task(timeout=0.2)
    async def quick() -> None: ...

    @m.task(timeout=0.02, retry=Retry(attempts=2, delay=0))
    async def stuck() -> None:
        await forever()

    @m.state(timeout=0.2)
    async def main() -> str:
        await asyncio.gather(slow(), quick())
        with pytest.raises(TaskFailed) as failed:
            await stuck()
        return failed.value.type

    assert await (await start(m, concurrency=1)).run(m) == "TimeoutError"


async def test_a_timed_out_thread_ends_before_the_next_attempt(start):
    m, log = Machine("m"), []

    @m.state(timeout=0.05, retry=AGAIN)
    def main() -> int:
        attempt = current().attempt
        log.append(f"began {attempt}")
        time.sleep(0.2 if attempt == 1 else 0)
        log.append(f"ended {attempt}")
        return attempt

    threads = threading.active_count()
    runtime = await start(m)
    assert await runtime.run(m) == 2
    assert log == ["began 1", "ended 1", "began 2", "ended 2"]
    await runtime.aclose()
    assert threading.active_count() == threads


async def test_leftovers_are_drained_before_the_state_settles(start):
    m, log, began = Machine("m"), [], asyncio.Event()

    @m.task
    async def tidy() -> None:
        log.append("tidied")

    @m.task
    async def background() -> None:
        try:
            began.set()
            await forever()
        finally:
            await tidy()

    @m.state
    async def main() -> None:
        log.append(asyncio.create_task(background()) and "spawned")
        await began.wait()

    @m.state(needs=(main,))
    async def after(_: None) -> None:
        log.append("after")

    await (await start(m)).run(m)
    assert log == ["spawned", "tidied", "after"]


@pytest.mark.parametrize("style", ["gather", "group", "finally"])
async def test_a_sibling_cancelled_by_a_failure_goes_on_at_the_retry(start, style):
    m, log, halfway = Machine("m"), [], asyncio.Event()

    @m.task
    async def step(n: int) -> int:
        log.append(n)
        if log == [1, 2]:
            halfway.set()
            await forever()
        return n

    @m.task
    async def steps() -> int:
        return await step(1) + await step(2)

    @m.task
    async def flaky() -> int:
        await halfway.wait()
        assert log != [1, 2] or log.append("failed")
        return 10

    @m.state
    async def main() -> int:
        if style == "group":
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(steps()), group.create_task(flaky())]
            return sum(task.result() for task in tasks)
        tasks = [asyncio.create_task(steps()), asyncio.create_task(flaky())]
        try:
            return sum(await asyncio.gather(*tasks))
        finally:
            if style == "finally":
                tasks[0].cancel()
                await asyncio.wait(tasks)

    run = await (await start(m)).start(m)
    with pytest.raises(RunFailed):
        await run.result()
    await run.retry()
    assert await run.result() == 13
    assert log == [1, 2, "failed", 2]


async def test_outside_a_run_a_task_just_runs():
    m = Machine("m")

    @m.task
    def double(n):
        return 2 * n

    @m.task
    async def quadruple(n):
        return await double(await double.options(key="k")(n))

    assert asyncio.iscoroutine(call := quadruple(1))
    assert (await call, double.fn(4)) == (4, 8)
