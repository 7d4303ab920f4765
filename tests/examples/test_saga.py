from dataclasses import replace
from datetime import timedelta
from decimal import Decimal
from unittest.mock import AsyncMock

import pytest

from asyncflow import RunCancelled
from examples.saga import APPROVAL, Order, charge, payments, refund, release, saga, ship

ORDER = Order("order-1", "desk", Decimal(450))


@pytest.fixture(autouse=True)
def empty_books():
    payments.clear()


@pytest.fixture
def fakes():
    fakes = {task: AsyncMock(return_value=None) for task in (refund, release, ship)}
    return {**fakes, charge: AsyncMock(return_value="payment-1")}


@pytest.fixture(params=[30, 0], ids=["resident", "parked"])
async def run(request, asyncflow_runtime, fakes):
    """An order that has been paid for and waits for approval."""
    runtime = await asyncflow_runtime(saga, overrides=fakes, park_after=request.param)
    run = await runtime.start(saga, ORDER)
    await run.until_waiting()
    return run


def assert_undone(fakes):
    fakes[refund].assert_awaited_once_with("payment-1")
    fakes[release].assert_awaited_once_with(ORDER)


async def test_an_order_approved_at_the_last_minute_ships(run, fakes, asyncflow_clock):
    await asyncflow_clock.advance(timedelta(days=3, minutes=-1))
    await run.signal(APPROVAL, True)
    assert await run.result() == "shipped"
    fakes[charge].assert_awaited_once_with(ORDER)
    fakes[ship].assert_awaited_once_with(ORDER)
    fakes[refund].assert_not_awaited()


async def test_a_rejected_order_is_undone(run, fakes):
    await run.signal(APPROVAL, False)
    assert await run.result() == "rejected"
    assert_undone(fakes)


async def test_an_order_expires_after_three_days(run, fakes, asyncflow_clock):
    await asyncflow_clock.advance(timedelta(days=3))
    assert_undone(fakes)
    assert await run.result() == "expired"


async def test_a_cancelled_order_is_undone(run, fakes):
    await run.cancel()
    with pytest.raises(RunCancelled):
        await run.result()
    assert_undone(fakes)


async def test_shipping_is_tried_five_times_and_then_the_order_is_undone(run, fakes):
    fakes[ship].side_effect = ConnectionError
    await run.signal(APPROVAL, True)
    assert await run.result() == "undeliverable"
    assert fakes[ship].await_count == 5
    assert_undone(fakes)


async def test_a_declined_card_only_releases_the_stock(asyncflow_runtime, fakes):
    del fakes[charge]
    runtime = await asyncflow_runtime(saga, overrides=fakes)
    assert await runtime.run(saga, replace(ORDER, price=Decimal(9000))) == "declined"
    fakes[release].assert_awaited_once()
    fakes[refund].assert_not_awaited()


async def approve(run):
    await run.signal(APPROVAL, True, delay=timedelta(days=1))


async def cancel(run):
    await run.until_waiting()
    await run.cancel()


@pytest.mark.parametrize(
    ("drive", "outcome", "paid"), [(approve, "shipped", [ORDER.price]), (None, "expired", []), (cancel, None, [])]
)
async def test_the_books_are_right_after_a_crash_anywhere(asyncflow_crash_test, drive, outcome, paid):
    def check():
        assert list(payments.values()) == paid

    assert await asyncflow_crash_test(saga, ORDER, drive=drive, reset=payments.clear, check=check) == outcome


def test_the_script(script):
    outcomes = [line for line in script("saga.py") if line.startswith("order")]
    assert outcomes == ["order-1: shipped", "order-2: rejected", "order-3: expired"]
