"""An order saga: reserve, charge, wait up to three days for approval, ship. What cannot finish is undone.

Compensation is ordinary Python, here an exit stack. Its calls are recorded like any others, so it survives a
crash, and it also runs when the run is cancelled. It does not run when the run is only parked or restarted.

    python examples/saga.py
"""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from typing import Literal

from asyncflow import Event, Machine, Retry, Runtime, TaskFailed, WaitTimeout, current, wait
from asyncflow.testing import VirtualClock


@dataclass(frozen=True)
class Order:
    id: str
    item: str
    price: Decimal


class CardDeclined(Exception):
    pass


Outcome = Literal["shipped", "declined", "rejected", "expired", "undeliverable"]

APPROVAL = Event("approval", bool)
APPROVAL_TIME = timedelta(days=3)
PERSISTENTLY = Retry(attempts=5, delay=timedelta(minutes=1), max_delay=timedelta(hours=1))

saga = Machine[Order, Outcome]("saga")

payments: dict[str, Decimal] = {}
"""Stands for a payment provider's books."""


@saga.task(retry=PERSISTENTLY)
async def reserve(order: Order) -> None:
    print(f"  reserved the {order.item}")


@saga.task(retry=PERSISTENTLY)
async def release(order: Order) -> None:
    print(f"  released the {order.item}")


@saga.task(retry=PERSISTENTLY, raises=CardDeclined)
async def charge(order: Order) -> str:
    if order.price > 5000:
        raise CardDeclined(f"{order.price} is over the card's limit")
    # A crash just after the charge makes this run again. The key is then the same, so the card pays once.
    payment = current().idempotency_key
    payments.setdefault(payment, order.price)
    print(f"  charged {order.price}")
    return payment


@saga.task(retry=PERSISTENTLY)
async def refund(payment: str) -> None:
    payments.pop(payment, None)
    print("  refunded the payment")


@saga.task(retry=PERSISTENTLY, timeout=30)
async def ship(order: Order) -> None:
    print(f"  shipped the {order.item}")


@saga.state
async def fulfil(order: Order) -> Outcome:
    async with AsyncExitStack() as undo:
        try:
            await reserve(order)
            undo.push_async_callback(release, order)
            payment = await charge(order)
            undo.push_async_callback(refund, payment)
            if not await wait(APPROVAL, timeout=APPROVAL_TIME):
                return "rejected"
            await ship(order)
        except CardDeclined:
            return "declined"
        except WaitTimeout:
            return "expired"
        except TaskFailed:
            return "undeliverable"
        undo.pop_all()
        return "shipped"


async def main() -> None:
    answers = {
        Order("order-1", "desk", Decimal(450)): True,
        Order("order-2", "sofa", Decimal(900)): False,
        Order("order-3", "lamp", Decimal(60)): None,
    }
    # The virtual clock spares you the three days that nobody answers about the lamp.
    async with Runtime(saga, store="memory://", clock=VirtualClock()) as runtime:
        for order, answer in answers.items():
            run = await runtime.start(saga, order, id=order.id)
            await run.until_waiting()
            print(f"  {(await run.describe()).reason}")
            if answer is not None:
                await run.signal(APPROVAL, answer)
            print(f"{order.id}: {await run.result()}")


if __name__ == "__main__":
    asyncio.run(main())
