"""A billing service with one run for each customer: a trial, monthly charges with dunning, and plan changes.

The payment provider's webhook may come before the sign-up, each charge reaches the ledger exactly once, and a burst of
changes makes one re-index. The ledger shares the store's database, so this needs PostgreSQL. Nothing here asks who is
calling, so put your own log-in in front before you serve it beyond this computer.

    pip install fastapi uvicorn "asyncflow[postgres]"
    DATABASE_URL=postgresql://localhost/shop uvicorn examples.subscriptions:app     # then open /docs
"""

import contextlib
import dataclasses
import enum
import os
from collections.abc import AsyncIterator
from datetime import datetime, timedelta
from typing import Annotated, Any, Literal

import asyncpg
from fastapi import FastAPI, Header, HTTPException

from asyncflow import (
    Asked,
    Event,
    Machine,
    Request,
    Retry,
    Runtime,
    WaitTimeout,
    again,
    current,
    now,
    publish,
    resource,
    wait,
    wait_any,
)


class Plan(enum.StrEnum):
    BASIC = "basic"
    PRO = "pro"
    NONE = "none"


CENTS = {Plan.BASIC: 900, Plan.PRO: 2900}
TRIAL, MONTH = timedelta(days=14), timedelta(days=30)
DUNNING = [timedelta(days=days) for days in (1, 3, 7)]
QUIET = timedelta(seconds=5)
LEDGER = "create table if not exists ledger(customer text, cents integer, payment text)"


@dataclasses.dataclass(frozen=True)
class Account:
    plan: Plan = Plan.NONE
    status: Literal["new", "trial", "active", "past due", "ended"] = "new"
    card: str | None = None
    due: datetime | None = None
    """When it is next charged."""
    declines: int = 0


@dataclasses.dataclass(frozen=True)
class Decision:
    accepted: bool
    reason: str = ""


account = Event("account", Account)
card_added = Event("card added", str)
change = Request("change", Plan, Decision)
changed = Event("changed", str)

subscription = Machine[Account | None, Account]("subscription")
reindex = Machine[None, list[str]]("reindex")


@contextlib.asynccontextmanager
async def transaction() -> AsyncIterator[Any]:
    async with resource(asyncpg.Pool).acquire() as connection, connection.transaction():
        yield connection


@subscription.task(retry=Retry(5))
async def charge(card: str, cents: int) -> str | None:
    """Stands for the provider, which is given the key so that a repeat is one payment. None if it declines."""
    return None if card.startswith("declined") else f"payment-{current().idempotency_key}"


@subscription.task(transaction=transaction)
async def book(cents: int, payment: str) -> None:
    await current().connection.execute("insert into ledger values ($1, $2, $3)", current().run_id, cents, payment)


@subscription.task(retry=Retry(5))
async def announce() -> None:
    await current().client.signal(reindex, "reindex", changed, current().run_id, key=current().idempotency_key)


async def bill(it: Account) -> Account:
    cents, today = CENTS[it.plan], await now()
    if it.card and (payment := await charge(it.card, cents)):
        await book(cents, payment)
        return dataclasses.replace(it, status="active", due=today + MONTH, declines=0)
    if it.declines == len(DUNNING):
        return dataclasses.replace(it, status="ended", due=None)
    return dataclasses.replace(it, status="past due", due=today + DUNNING[it.declines], declines=it.declines + 1)


async def decide(it: Account, plan: Plan) -> tuple[Account, Decision]:
    if plan is Plan.NONE:
        return dataclasses.replace(it, plan=plan, status="ended", due=None), Decision(True)
    if it.status == "past due":
        return it, Decision(False, "the last charge is unpaid")
    if it.status == "new":
        it = dataclasses.replace(it, status="trial", due=await now() + TRIAL)
    return dataclasses.replace(it, plan=plan), Decision(True)


@subscription.state
async def serve(before: Account | None) -> Account:
    """One round for each thing that happens, so a customer of ten years is as cheap to resume as a new one."""
    before, asked = before or Account(), None
    try:
        _, got = await wait_any(card_added, change, timeout=before.due)
    except WaitTimeout:
        after = await bill(before)
    else:
        if isinstance(got, Asked):
            asked, (after, decision) = got, await decide(before, got.value)
        else:
            after = dataclasses.replace(before, card=got)
            after = await bill(after) if after.status == "past due" else after
    publish(account, after)
    if asked:
        await asked.reply(decision)
    if (after.plan, after.status) != (before.plan, before.status):
        await announce()
    return after if after.status == "ended" else again(after)


@reindex.task
async def rebuild(customers: list[str]) -> None:
    """Stands for the search engine."""


@reindex.state
async def debounce() -> list[str]:
    """It ends when idle. A change that comes as it ends starts the next run, so none is lost."""
    customers = [await wait(changed)]
    with contextlib.suppress(WaitTimeout):
        while len(customers) < 500:
            customers.append(await wait(changed, timeout=QUIET))
    await rebuild(batch := sorted(set(customers)))
    return batch


@contextlib.asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    url = os.environ["DATABASE_URL"]
    async with asyncpg.create_pool(url, min_size=1) as pool:
        await pool.execute(LEDGER)
        async with Runtime(subscription, reindex, store=url, resources={asyncpg.Pool: pool}) as app.state.runtime:
            yield


app = FastAPI(lifespan=lifespan)
Key = Annotated[str | None, Header(min_length=1, max_length=200)]


@app.put("/customers/{customer}/plan/{plan}")
async def choose(customer: int, plan: Plan, idempotency_key: Key = None) -> Decision:
    """Signs up, changes plan, or with `none` leaves. A caller that repeats its Idempotency-Key gets the same answer."""
    runtime: Runtime = app.state.runtime
    return await runtime.ask(subscription, f"customer-{customer}", change, plan, key=idempotency_key, timeout=30)


@app.post("/webhooks/customers/{customer}/cards/{card}", status_code=202)
async def webhook(customer: int, card: str, event_id: Key = None) -> None:
    """The provider may send this twice, and before the customer has signed up."""
    await app.state.runtime.signal(subscription, f"customer-{customer}", card_added, card, key=event_id)


@app.get("/customers/{customer}")
async def show(customer: int) -> Account:
    runtime: Runtime = app.state.runtime
    try:
        return await (await runtime.get(f"customer-{customer}")).read(account, wait=1)
    except LookupError:
        raise HTTPException(404, "there is no such customer") from None
