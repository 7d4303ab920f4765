import asyncio
import itertools
import math
from collections import Counter

import pytest

from asyncflow import DefinitionError, EncodingError, Machine, Retry, again, child, current, fork, sleep, wait
from asyncflow.testing import crash_test
from tests.support import forever

pytestmark = pytest.mark.usefixtures("no_leftovers")


def only(state, name="machine", **options):
    machine = Machine(name)
    machine.state(state, **options)
    return machine


async def test_each_step_is_lost_once_and_no_committed_step_runs_again():
    machine, executed, runs = Machine("steps"), [], []

    @machine.task
    async def step(number: int) -> int:
        executed.append(number)
        return number

    @machine.state
    async def steps() -> int:
        return await step(1) + await step(2) + await step(3)

    assert await crash_test(machine, reset=executed.clear, check=lambda: runs.append(tuple(executed))) == 6
    assert set(runs) == {(1, 2, 3), (1, 1, 2, 3), (1, 2, 2, 3), (1, 2, 3, 3)}


async def test_forks_threads_timers_and_retries_pass():
    machine = Machine("busy")

    @machine.task(retry=Retry(delay=3600))
    def square(number: int) -> int:
        if current().attempt == 1:
            raise OSError
        return number**2

    @machine.state
    async def squares(count: int) -> list[int]:
        await sleep(30 * 86400)
        return await fork(square, range(count), limit=2)

    assert await crash_test(machine, 3) == [0, 1, 4]


async def test_a_state_that_reruns_differently_is_caught():
    machine, numbers = Machine("fickle"), itertools.count()

    @machine.task
    async def use(number: int) -> None: ...

    @machine.state
    async def fickle() -> None:
        await use(next(numbers))

    with pytest.raises(AssertionError, match=r"after a crash at commit \d.*is blocked: ReplayMismatch at 'fickle/use"):
        await crash_test(machine)


async def test_a_result_that_differs_anyway_is_not_blamed_on_a_crash():
    numbers = itertools.count()

    async def draw() -> int:
        return next(numbers)

    with pytest.raises(AssertionError, match=r"with 0\n.*with no crash, completed with 1\n.*reset="):
        await crash_test(only(draw))


async def test_a_result_that_counts_its_effects_is_caught():
    charges = Counter()

    async def charge() -> int:
        charges[current().idempotency_key] += 1
        return charges[current().idempotency_key]

    with pytest.raises(AssertionError, match=r"records of 'charge'\), completed with 2\n.*idempotency_key"):
        await crash_test(only(charge))


async def test_check_sees_an_effect_that_the_result_hides():
    charges = []

    async def charge() -> None:
        charges.append(10)

    async def charged_once():
        assert charges == [10]

    with pytest.raises(AssertionError) as caught:
        await crash_test(only(charge), reset=charges.clear, check=charged_once)
    assert "after a crash at commit" in caught.value.__notes__[0]


async def approval() -> str:
    return await wait("answer")


async def test_a_run_that_waits_for_ever_is_reported():
    with pytest.raises(AssertionError, match=r"even with no crash.*waits for ever.*the event 'answer'"):
        await crash_test(only(approval))


async def test_a_run_that_waits_for_ever_only_after_a_crash_is_reported():
    seen = set()

    async def once() -> None:
        if (key := current().idempotency_key) in seen:
            await wait("never")
        seen.add(key)

    with pytest.raises(AssertionError, match=r"after a crash.*waits for ever.*'never'"):
        await crash_test(only(once))


async def hangs() -> None:
    await forever()


async def loops() -> None:
    return again(after=60)


@pytest.mark.parametrize(("state", "drive"), [(hangs, None), (loops, None), (approval, lambda run: run.result())])
async def test_a_run_that_never_ends_uses_up_its_patience(state, drive):
    with pytest.raises(AssertionError, match=r"patience of 0.1 real seconds"):
        await crash_test(only(state), drive=drive, patience=0.1)


@pytest.mark.parametrize("delay", [None, 86400])
async def test_drive_sends_signals(delay, park_after):
    async def drive(run):
        await run.until_waiting()
        await run.signal("answer", "yes", delay=delay)

    assert await crash_test(only(approval), drive=drive, park_after=park_after) == "yes"


async def test_drive_cancels():
    machine, undone = Machine("undoing"), set()

    @machine.task
    async def undo() -> None:
        undone.add(current().idempotency_key)

    @machine.state
    async def hold() -> None:
        try:
            await wait("never")
        except asyncio.CancelledError:
            await undo()
            raise

    async def drive(run):
        await run.until_waiting()
        await run.cancel()

    def undone_once():
        assert len(undone) == 1

    assert await crash_test(machine, drive=drive, reset=undone.clear, check=undone_once) is None


async def test_an_error_in_drive_is_raised_as_itself():
    async def drive(run):
        raise TimeoutError("mine")

    with pytest.raises(TimeoutError, match="mine"):
        await crash_test(only(approval), drive=drive)


async def test_overrides_apply_before_and_after_the_crash():
    machine = only(hangs)
    assert await crash_test(machine, overrides={machine.tasks["hangs"]: lambda: None}) is None


async def test_runs_that_fail_alike_pass():
    async def broken() -> int:
        await sleep(1)
        raise ValueError("no stock")

    assert await crash_test(only(broken)) is None


async def test_runs_that_fail_differently_are_caught():
    tries = Counter()

    async def broken() -> int:
        tries[current().idempotency_key] += 1
        raise ValueError(f"try {tries[current().idempotency_key]}")

    with pytest.raises(AssertionError, match=r"ValueError: try 1\n.*ValueError: try 2"):
        await crash_test(only(broken))


async def double(number: int) -> int:
    await sleep(3600)
    return 2 * math.isqrt(number) ** 2


async def parent(number: int) -> int:
    return await child("kid", await child("kid", number))


@pytest.mark.parametrize(("number", "result"), [(4, 8), (-1, None)], ids=["completing", "failing"])
async def test_child_runs_crash_too(number, result, park_after):
    assert await crash_test(only(parent), number, machines=[only(double, "kid")], park_after=park_after) == result


async def test_a_child_that_nothing_hosts_is_reported():
    with pytest.raises(AssertionError, match=r"(?s)waits for ever.*child run.*machines="):
        await crash_test(only(parent), 1)


async def test_a_result_may_hold_nan():
    async def measure() -> dict[str, list[float]]:
        return {"readings": [float("nan")]}

    assert math.isnan((await crash_test(only(measure)))["readings"][0])


async def test_the_order_of_a_dict_is_no_difference():
    orders = itertools.cycle(["ab", "ba"])

    async def letters() -> dict[str, int]:
        return dict.fromkeys(next(orders), 0)

    assert await crash_test(only(letters)) == {"a": 0, "b": 0}


async def test_bad_input_is_raised_as_itself():
    with pytest.raises(DefinitionError, match="no states"):
        await crash_test(Machine("empty"))
    with pytest.raises(EncodingError):
        await crash_test(only(double), "four")
    with pytest.raises(TypeError, match="takes no store="):
        await crash_test(only(double), 4, store="memory://")


async def test_cancelling_it_leaves_nothing_behind():
    entered = asyncio.Event()

    async def hold() -> None:
        entered.set()
        await forever()

    test = asyncio.create_task(crash_test(only(hold)))
    await entered.wait()
    test.cancel()
    with pytest.raises(asyncio.CancelledError):
        await test


async def test_a_result_that_parking_changes_is_caught():
    machine, begun = Machine("counting"), []

    @machine.state
    async def count() -> bool:
        begun.append(True)
        await sleep(3600)
        return len(begun) > 1

    with pytest.raises(AssertionError, match=r"the first, with no crash, .*False\n.*parked at every wait, .*True"):
        await crash_test(machine, reset=begun.clear, park_after=0)


async def test_an_effect_that_only_parking_repeats_is_caught():
    machine, sent = Machine("mailing"), []

    @machine.state
    async def mail() -> None:
        sent.append("letter")
        await sleep(1)

    def sent_once():
        assert sent == ["letter"]

    with pytest.raises(AssertionError) as raised:
        await crash_test(machine, reset=sent.clear, check=sent_once)
    assert "parked at every wait" in raised.value.__notes__[0]
