"""Strategies, good and bad, for the runtime's tests and those of the SWF host."""

import asyncio

from asyncflow import HistoryPage, IncompleteHistory, ReadAllEvents, ReadFirstPage


async def answer(query):
    try:
        return await query
    except IncompleteHistory:
        return IncompleteHistory


class Spy:
    """Notes the `seq` of every event that a strategy yields: a list of pages for each reading."""

    def __init__(self, strategy):
        self.strategy, self.readings, self.sources = strategy, [], []

    async def __call__(self, source):
        self.readings.append(pages := [])
        self.sources.append((source.run_id, source.task_list, source.identity))
        async for page in self.strategy(source):
            pages.append([event.seq for event in page.events])
            yield page


async def two_pages(source):
    yield (page := await source.page(size=4))
    if page.next_token:
        yield await source.page(size=4, token=page.next_token)


async def nothing(source):
    return
    yield


GOOD = {"default": ReadAllEvents(), "small": ReadAllEvents(2), "first": ReadFirstPage(1), "two": two_pages}
GOOD["nothing"] = nothing


async def raises(source):
    yield await source.page(size=1)
    raise KeyError("oops")


async def awaits_something_cancelled(source):
    raise asyncio.CancelledError
    yield


async def repeats(source):
    for _ in range(2):
        yield await source.page(size=1)


async def skips_a_page(source):
    yield (page := await source.page(size=1))
    page = await source.page(size=1, token=page.next_token)
    yield await source.page(size=1, token=page.next_token)


async def swaps_pages(source):
    newest = await source.page(size=1)
    yield await source.page(size=1, token=newest.next_token)
    yield newest


async def reverses(source):
    yield HistoryPage((await source.page()).events[::-1])


async def filters(source):
    yield HistoryPage((await source.page()).events[::2])


async def forges_a_token(source):
    yield await source.page(token="2.0123456789abcdef")


async def asks_for_no_events(source):
    yield await source.page(size=0)


async def yields_events(source):
    yield (await source.page()).events


async def invents_events(source):
    yield HistoryPage([{"seq": 1}])


async def never_gets_anywhere(source):
    while True:
        yield HistoryPage([])


async def returns_a_page(source):
    return await source.page()


BAD = {
    raises: "raised KeyError: 'oops'",
    awaits_something_cancelled: "raised CancelledError",
    repeats: "an overlap",
    skips_a_page: "a gap",
    swaps_pages: "out of order",
    reverses: "out of order",
    filters: "a gap",
    forges_a_token: "is not a page token",
    asks_for_no_events: "at least 1, not 0",
    yields_events: "yielded a list instead of a page",
    invents_events: "not from its source",
    never_gets_anywhere: "keeps yielding empty pages",
    returns_a_page: "must be an async def that yields pages",
}
