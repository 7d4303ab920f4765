"""The application. Its two releases differ in a guarded call, so the old one refuses some runs of the new."""

import asyncio
import contextlib
import uuid
from dataclasses import dataclass

import asyncpg

from asyncflow import (
    Event,
    Limit,
    Machine,
    Request,
    Retry,
    RetryAfter,
    Schedule,
    WaitTimeout,
    add_branch,
    again,
    child,
    current,
    fork,
    patched,
    publish,
    resource,
    sleep,
    wait,
)
from tests.processes.fleet.ledger import TICK, Ledger


@dataclass
class Order:
    id: str
    tenant: int
    twist: str


@dataclass
class Release:
    is_new: bool


def note(of, what, repeatable=False):
    here = current()
    facts = {"key": here.idempotency_key, "attempt": here.attempt, "repeatable": repeatable}
    resource(Ledger).write("effect", of=of, what=what, **facts)


@contextlib.contextmanager
def within(limit, key, run):
    here, ledger, is_over = current(), resource(Ledger), True
    facts = {"key": here.idempotency_key, "attempt": here.attempt, "visit": uuid.uuid4().hex}
    ledger.write("enter", gate=f"{limit.name} {key}", size=limit.at_once, run=run, **facts)
    try:
        yield
    except asyncio.CancelledError:
        is_over = False
        raise
    finally:
        ledger.write("exit", is_over=is_over, **facts)


def paced(limit):
    resource(Ledger).write("start", gate=limit.name, rate=limit.rate)


async def do(of: str, what: str | int) -> str:
    note(of, what)
    return f"{of} {what}"


tenant = Limit("tenant", at_once=2, per=lambda order: order.tenant)
vendor, postage = Limit("vendor", rate=40), Limit("postage", rate=5)
account = Limit("account", at_once=1, per=lambda job: job[0])
scanners = Limit("scanners", at_once=4)

orders, parcels = Machine("orders", result="fulfil"), Machine("parcels")
step, screen = orders.task(do, name="step"), orders.task(do, name="screen")
approved, corrected = Event("approved", int), Event("corrected", bool)


@orders.task(limits=[tenant, vendor], retry=Retry(delay=0.05))
async def charge(order: Order) -> str:
    with within(tenant, order.tenant, order.id):
        paced(vendor)
        note(order.id, "charge")
        await asyncio.sleep(0.1)
        if order.twist == "flaky" and current().attempt == 1:
            raise ConnectionError("flaky")
    return "charged"


@orders.task(limits=[tenant])
async def reserve(order: Order) -> None:
    """It may park with its place."""
    with within(tenant, order.tenant, order.id):
        await step(order.id, "reserve")
        await sleep(0.4)


@orders.task
async def validate(order: Order) -> None:
    if order.twist == "invalid":
        raise ValueError("invalid")


@parcels.state(limits=[tenant])
async def pack(order: Order) -> str:
    with within(tenant, order.tenant, order.id):
        note(order.id, "pack")
        await asyncio.sleep(0.05)
    return "packed"


@orders.state
async def fulfil(order: Order) -> list[str | int]:
    await step(order.id, "open")
    try:
        if order.twist == "screened" and resource(Release).is_new and await patched("screen"):
            await screen(order.id, "screen")
        results = [await charge(order)]
        await validate(order)
        await asyncio.gather(reserve(order), step(order.id, "notify"))
        results += await asyncio.gather(child(parcels, order), wait(approved))
    except asyncio.CancelledError:
        await step(order.id, "undo")
        raise
    await step(order.id, "ship")
    return results


accounts = Machine("accounts")


@accounts.state(limits=[account])
async def apply(job: tuple[str, int]) -> int:
    with within(account, job[0], current().run_id):
        note(*job)
        await asyncio.sleep(0.02)
    return job[1]


mailings = Machine("mailings", result="mail")


@mailings.task(limits=[vendor, postage])
async def send(n: int, of: str) -> int:
    paced(vendor)
    paced(postage)
    note(of, f"send {n}", repeatable=n == 0)
    if n == 0 and uuid.uuid4().int % 3 == 0:
        raise RetryAfter(0.2)
    return n


@mailings.state
async def mail(count: int) -> list[int]:
    return await fork(send, range(count), current().run_id)


surveys = Machine("surveys", result="survey")
measure = surveys.task(do, name="measure")


@surveys.task(task_list="far", retry=Retry(delay=0.05))
async def probe(n: int, of: str) -> int:
    note(of, f"probe {n}", repeatable=n % 50 == 7)
    if n % 50 == 3 and current().attempt == 1:
        raise ConnectionError("flaky")
    if n % 50 == 7:
        await measure(of, f"measure {n}")
        await sleep(0.1)
    await asyncio.sleep(0.1 * (n % 40 == 9))
    return n * n


@surveys.task(task_list="far", limits=[scanners])
async def scan(n: int, of: str) -> int:
    with within(scanners, "", of):
        note(of, f"scan {n}")
        await asyncio.sleep(0.05)
    return -n


@surveys.state
async def survey(width: int) -> list[int]:
    of = current().run_id
    return [*await fork(probe, range(width), of), *await fork(scan, range(width // 15), of)]


crawls = Machine("crawls", result="crawl")
fetch = crawls.task(do, name="fetch")


@crawls.task(task_list="far")
async def visit(page: int, of: str, ballast: str) -> int:
    await fetch(of, f"fetch {page}")
    if page in (6, 16) and not resource(Ledger).mark(of).exists():
        raise LookupError(page)
    if page < 10:
        add_branch(visit, page + 100, of, "")
    return page + len(ballast)


@crawls.task(task_list="far", limit=8)
async def mirror(n: int) -> int:
    await sleep(0 if n < 3 else 3600)
    return n


@crawls.state
async def crawl() -> list[int]:
    """Its join grows, fails and is retried, and then a quorum cancels branches that hold places."""
    pages = await fork(visit, range(25), current().run_id, "x" * 100_000)
    return sorted(page % 1000 for page in pages) + sorted(await fork(mirror, range(4), quorum=3))


counters = Machine("counters", result="count")
tick = counters.task(do, name="tick")


@counters.state
async def count(n: int) -> int:
    """Long enough for checkpoints."""
    await tick(current().run_id, n)
    return n if n == 120 else again(n + 1, after=0.01 if n % 20 == 0 else None)


payments = Machine("payments", result="pay")


@contextlib.asynccontextmanager
async def begin():
    async with resource(asyncpg.Pool).acquire() as connection, connection.transaction():
        yield connection


@payments.task(transaction=begin)
async def credit(n: int, of: str) -> int:
    await current().connection.execute("insert into public.credits values ($1, $2)", of, n)
    await asyncio.sleep(0.01)
    return n


@payments.state
async def pay(count: int) -> int:
    return sum(await fork(credit, range(count), current().run_id, limit=3))


boxes = Machine("boxes", result="drain")
take = boxes.task(do, name="take")
item, double, latest = Event("item", int), Request("double", int, int), Event("latest", int)


@boxes.state
async def drain(name: str) -> None:
    """It ends when it is idle or has had enough, so that messages race its end and pass to its successors.

    Each sender has a hundred numbers to itself.
    """
    for _ in range(4):
        try:
            message = await wait(item, double, timeout=0.1)
        except WaitTimeout:
            return
        number = message if isinstance(message, int) else message.value
        await take(f"{name}/{number // 100}", number % 100)
        publish(latest, number)
        if not isinstance(message, int):
            await message.reply(2 * number)


reports = Machine("reports")


@reports.state
async def report(schedule: str) -> None:
    note(schedule, current().run_id)


MACHINES = orders, parcels, accounts, mailings, surveys, crawls, counters, payments, boxes, reports
# The sixth field, of seconds, is cronsim's own. Minutes would give too few ticks.
SCHEDULES = [
    Schedule(reports, f"*/{TICK} * * * * *", name, name=name, catch_up="all", overlap="allow")
    for name in ("steady", "paused")
]
