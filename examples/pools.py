"""The four kinds of pool, each serving three customers with the same load-then-save stream.

Run it with `python examples/pools.py`.
"""

import asyncio
import time
from functools import partial

from asyncflow import EagerReactor, ReactorPool


async def load(customer: str, table: str) -> str:
    await asyncio.sleep(0.01)
    return f"{customer}/{table}"


def save(record: str) -> str:
    time.sleep(0.01)  # A blocking call is safe here: plain stages run off the event loop.
    return f"saved {record}"


async def copy(pool: ReactorPool[EagerReactor], customer: str) -> list[str]:
    orders, invoices = partial(load, customer, "orders"), partial(load, customer, "invoices")
    return await pool.react(lambda reactor: reactor.react(orders, invoices).then(save))


async def serve(name: str, pool: ReactorPool[EagerReactor]) -> None:
    async with pool:
        copies = await asyncio.gather(*(copy(pool, customer) for customer in ("ada", "bo", "cy")))
        print(f"{name}: {sum(map(len, copies))} records saved, reactors: {pool.idle}")


async def main() -> None:
    # Two customers at a time. The third waits.
    await serve("bounded", ReactorPool.bounded([EagerReactor(4), EagerReactor(4)]))

    # As many at a time as you have added reactors.
    growing = ReactorPool.unbounded([EagerReactor(4), EagerReactor(4)])
    growing.add(EagerReactor(4, on="thread"))
    growing.add(EagerReactor(2, on="process"))
    await serve("unbounded", growing)

    # One at a time.
    await serve("synchronous", ReactorPool.synchronous(EagerReactor(4)))

    # Nobody waits: the pool makes a reactor when none is idle.
    await serve("elastic", ReactorPool.elastic(lambda: EagerReactor(4)))


if __name__ == "__main__":
    asyncio.run(main())
