"""Tests of the billing example, as its author would write them. Only the last needs a database."""

from datetime import timedelta
from unittest.mock import AsyncMock

import asyncpg
import httpx
import pytest

from examples.subscriptions import (
    Decision,
    Plan,
    account,
    app,
    book,
    card_added,
    change,
    changed,
    rebuild,
    reindex,
    subscription,
)


@pytest.fixture
def ledger():
    return AsyncMock(return_value=None)


@pytest.fixture
def search():
    return AsyncMock(return_value=None)


@pytest.fixture
async def shop(asyncflow_runtime, ledger, search):
    return await asyncflow_runtime(subscription, reindex, overrides={book: ledger, rebuild: search})


def booked(ledger):
    return [call.args[0] for call in ledger.await_args_list]


async def test_a_card_that_comes_before_the_sign_up_pays_after_the_trial(shop, ledger, asyncflow_clock):
    run = await shop.signal(subscription, "ada", card_added, "visa")
    assert await shop.ask(subscription, "ada", change, Plan.BASIC) == Decision(True)
    await asyncflow_clock.advance(timedelta(days=13))
    assert ((await run.read(account)).status, booked(ledger)) == ("trial", [])
    await asyncflow_clock.advance(timedelta(days=1))
    await run.ask(change, Plan.PRO)
    await asyncflow_clock.advance(timedelta(days=30))
    assert ((await run.read(account)).status, booked(ledger)) == ("active", [900, 2900])


async def test_an_unpaid_customer_cannot_upgrade_until_a_new_card_pays(shop, ledger, asyncflow_clock):
    await shop.ask(subscription, "ada", change, Plan.BASIC)
    run = await shop.signal(subscription, "ada", card_added, "declined")
    await asyncflow_clock.advance(timedelta(days=16))
    assert await run.ask(change, Plan.PRO) == Decision(False, "the last charge is unpaid")
    await run.signal(card_added, "visa")
    assert (await run.ask(change, Plan.PRO), booked(ledger)) == (Decision(True), [900])


async def test_dunning_ends_a_subscription_and_the_customer_can_come_back(shop):
    await shop.ask(subscription, "ada", change, Plan.BASIC)
    assert (await (await shop.get("ada")).result()).status == "ended"
    await shop.ask(subscription, "ada", change, Plan.PRO)
    assert (await (await shop.get("ada")).read(account)).status == "trial"


async def test_a_burst_of_changes_makes_one_reindex(shop, search, asyncflow_clock):
    for customers in (["bo", "ada", "bo"], ["cy"]):
        for customer in customers:
            await shop.ask(subscription, customer, change, Plan.BASIC)
        await asyncflow_clock.advance(10)
    assert [call.args[0] for call in search.await_args_list] == [["ada", "bo"], ["cy"]]


async def test_a_subscription_survives_a_crash_anywhere(asyncflow_crash_test):
    async def customer(run):
        assert (await run.ask(change, Plan.BASIC)).accepted
        await run.signal(card_added, "visa")
        await run.signal(card_added, "declined", delay=timedelta(days=20))

    payments = set()

    async def keep(cents, payment):
        payments.add(payment)

    def paid_once():
        assert len(payments) == 1

    ended = await asyncflow_crash_test(
        subscription, machines=[reindex], overrides={book: keep}, drive=customer, reset=payments.clear, check=paid_once
    )
    assert (ended.status, ended.declines) == ("ended", 3)


async def test_the_reindex_survives_a_crash_anywhere(asyncflow_crash_test):
    async def burst(run):
        for customer in ("bo", "ada"):
            await run.signal(changed, customer)

    assert await asyncflow_crash_test(reindex, drive=burst) == ["ada", "bo"]


@pytest.mark.asyncio(loop_factories=["asyncio"])
async def test_the_service_on_postgres(postgres, monkeypatch):
    postgres.tool("psql", "--command=create database shop")
    monkeypatch.setenv("DATABASE_URL", url := postgres.dsn.removesuffix("postgres") + "shop")
    monkeypatch.setattr("examples.subscriptions.TRIAL", timedelta(0))
    web = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://shop")
    async with app.router.lifespan_context(app), web, asyncpg.create_pool(url, min_size=1) as database:
        assert (await web.get("/customers/7")).status_code == 404
        for _ in range(2):
            await web.post("/webhooks/customers/7/cards/visa", headers={"event-id": "evt-1"})
        assert (await web.put("/customers/7/plan/pro")).json() == {"accepted": True, "reason": ""}
        await (await app.state.runtime.get("customer-7")).until_waiting()
        assert (await web.get("/customers/7")).json()["status"] == "active"
        rows = await database.fetch("select customer, cents from ledger")
        assert [tuple(row) for row in rows] == [("customer-7", 2900)]
