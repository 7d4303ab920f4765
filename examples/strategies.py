"""One machine under three read strategies, with the pages of history that each one read.

Run it with `python examples/strategies.py`.
"""

import asyncio
from collections.abc import AsyncIterator, Callable

from asyncflow import (
    Event,
    HistoryPage,
    HistorySource,
    IncompleteHistory,
    Machine,
    ReadAllEvents,
    ReadFirstPage,
    Runtime,
    TaskList,
    current,
    wait,
)

Strategy = Callable[[HistorySource], AsyncIterator[HistoryPage]]

shipping = Machine[list[str], int]("shipping")
approved = Event("approved", bool)


@shipping.task
async def weigh(item: str) -> int:
    return len(item)


@shipping.state
async def pack(items: list[str]) -> int:
    return sum([await weigh(item) for item in items])


@shipping.state(needs=(pack,))
async def ship(weight: int) -> int:
    await wait(approved)
    print("  asking for the last weighing")
    try:
        print(f"    it was {(await current().history.last_event(weigh)).value}")
    except IncompleteHistory as error:
        print(f"    {error}")
    return weight


async def two_pages(source: HistorySource) -> AsyncIterator[HistoryPage]:
    page = await source.page(size=4)
    yield page
    if page.next_token:
        yield await source.page(size=4, token=page.next_token)


def printing(strategy: Strategy) -> Strategy:
    async def read(source: HistorySource) -> AsyncIterator[HistoryPage]:
        async for page in strategy(source):
            print(f"    page {[event.seq for event in page.events]}")
            yield page

    return read


async def show(name: str, strategy: Strategy) -> None:
    print(name)
    task_list = TaskList(read_strategy=printing(strategy))
    # With park_after=0 the run leaves memory as soon as it waits, so the signal makes the runtime load it.
    async with Runtime(shipping, store="memory://", task_lists=[task_list], park_after=0) as runtime:
        run = await runtime.start(shipping, ["tea", "coffee", "cocoa", "sugar"])
        await run.until_waiting()
        print("  loading the run")
        await run.signal(approved, True)
        print(f"  result: {await run.result()}")


async def main() -> None:
    await show("default", ReadAllEvents(page_size=4))
    await show("first page", ReadFirstPage(page_size=4))
    await show("custom", two_pages)


if __name__ == "__main__":
    asyncio.run(main())
