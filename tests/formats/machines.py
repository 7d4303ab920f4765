"""The code that the stored databases were written by. Add to it, but change nothing that is here."""

from dataclasses import dataclass
from datetime import date, timedelta
from decimal import Decimal

from asyncflow import Event, Machine, add_branch, add_state, again, child, emit, fork, progress, resource, sleep, wait

orders, counter = Machine("orders", result="invoice"), Machine("counter")
approved = Event("approved", bool)


@dataclass
class Order:
    id: str
    price: Decimal
    day: date
    lines: list[int]


def order(id):
    return Order(id, Decimal("9.90"), date(2027, 1, 2), [1, 2, 3])


@counter.state
async def count(n: int) -> str:
    return again(n - 1) if n else await wait("stop")


@orders.task(raises=KeyError)
async def pick(line: int, id: str) -> int:
    resource(list).append((id, line))
    if line == 3:
        add_branch(pick, 4, id)
    if (id, line) == ("failed", 2) and resource(str) == "then":
        raise KeyError("out of stock")
    return line * 10


@orders.task
async def invoice(order: Order, picked: list[int], note: str) -> tuple[Order, list[int], str]:
    return order, picked, note


@orders.state
async def pack(order: Order) -> list[int]:
    picked = await fork(pick, order.lines, order.id, limit=1, identity=int)
    progress(len(picked))
    note = "plain"
    if order.id in ("signal", "cancelled"):
        note = f"approved={await wait(approved, timeout=timedelta(days=36500))}"
    elif order.id == "timer":
        await sleep(timedelta(days=30))
    elif order.id == "parent":
        note = await child(counter, 300, id="child")
    add_state("invoice", invoice, order, needs=(pack, "note"))
    emit("note", note)
    return picked
