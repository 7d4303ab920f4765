"""`run.history()`."""

import asyncio
import json
import re
from datetime import UTC, datetime
from pathlib import Path
from typing import get_args

import pytest

from asyncflow import Client, Machine, RunFailed, fork, wait
from asyncflow.core.records import Record
from tests.history.test_queries import busy

MB = 1 << 20

m = Machine("m")


@m.task
async def text(size: int) -> str:
    return "x" * size


@m.state
async def main(sizes: list[int]) -> int:
    for size in sizes:
        await text(size)
    while size := await wait("more"):
        await text(size)
    return len(sizes)


async def finished(runtime, sizes):
    run = await runtime.start(m, sizes, id="r")
    await run.until_waiting()
    await run.signal("more", 0)
    await run.result()
    return run


async def seqs(events):
    return [event.seq async for event in events]


async def test_events_tell_what_happened_to_any_client(store, start):
    before = datetime.now(UTC)
    run = await finished(await start(m), [2])
    async with Client(store()) as client:
        events = [event async for event in (await client.get("r")).history()]
    assert [(event.seq, event.kind, event.state) for event in events] == [
        (1, "started", None),
        (2, "declared", None),
        (3, "called", "main/text#0"),
        (4, "done", "main/text#0"),
        (5, "waiting", "main/wait:more#0"),
        (6, "signalled", None),
        (7, "woke", "main/wait:more#0"),
        (8, "done", "main"),
        (9, "closed", None),
    ]
    assert [events[n].value for n in (0, 3, 5)] == [[2], "xx", {"event": "more", "value": 0}]
    assert (events[2].value["args"], events[8].value["status"]) == ([2], "completed")
    assert before <= events[0].time <= events[-1].time <= datetime.now(UTC)
    assert [event async for event in run.history(reverse=True)] == events[::-1]


async def test_every_value_is_plain_data(start):
    machine, _ = busy()
    run = await (await start(machine)).start(machine)
    await run.until_waiting()
    await run.cancel()
    assert json.dumps([event.value async for event in run.history(follow=True)])


@pytest.mark.parametrize("size", [1, 4, 13, 1000])
async def test_both_directions_from_every_place(start, size):
    run = await finished(await start(m), [1, 1, 1])
    everything = list(range(1, 14))
    for after in [None, *range(16)]:
        assert await seqs(run.history(size, after=after)) == everything[after:]
        assert await seqs(run.history(size, True, after)) == [n for n in everything[::-1] if after is None or n < after]
    for reverse in False, True:
        pages = [page async for page in run.history(size, reverse).pages()]
        assert [len(page.events) for page in pages] == [len(everything[n : n + size]) for n in range(0, 13, size)]
        assert [page.next_token is None for page in pages] == [False] * (len(pages) - 1) + [True]


async def test_a_large_stored_batch_is_cut_to_the_page_size(start):
    wide = Machine("wide")

    @wide.state
    async def spread() -> None:
        await fork(text, [1] * 500)

    await (run := await (await start(wide, m)).start(wide)).result()
    pages = [page.events async for page in run.history(7).pages()]
    assert {len(events) for events in pages[:-1]} == {7}
    assert [event.seq for events in pages for event in events] == list(range(1, pages[-1][-1].seq + 1))


@pytest.mark.parametrize("reverse", [False, True])
async def test_pages_of_large_events_are_bounded_and_stable_while_the_run_appends(start, reverse):
    run = await (await start(m)).start(m, [MB, 10, MB, MB, MB // 3, MB // 3, MB // 3, MB // 3, 3 * MB, 10])
    await run.until_waiting()
    before, seen = await seqs(run.history(reverse=reverse)), []
    async for page in run.history(reverse=reverse).pages():
        seen += [event.seq for event in page.events]
        assert len(page.events) == 1 or sum(len(str(event.value)) for event in page.events) < 1.25 * MB
        await run.signal("more", MB)
        await run.until_waiting()
    assert seen == before == sorted(range(1, 24), reverse=reverse)
    assert len(await seqs(run.history())) > len(before)


async def test_following_gives_events_as_they_come_and_ends_with_the_run(store, start, park_after):
    run = await (await start(m, park_after=park_after)).start(m, [1], id="r")
    sizes, seen = [0, 3, 2], []
    async with Client(store()) as client:
        async for event in (await client.get("r")).history(after=2, follow=True):
            seen.append(event.seq)
            if event.kind == "waiting":
                await run.signal("more", sizes.pop())
    assert not sizes
    assert seen == await seqs(run.history(after=2)) == await seqs(run.history(after=2, follow=True))


async def test_following_ends_when_the_run_fails(start):
    run = await (await start(m)).start(m, [])
    following = asyncio.create_task(seqs(run.history(follow=True)))
    await run.signal("more", "not a size")
    with pytest.raises(RunFailed):
        await run.result()
    assert await following == await seqs(run.history())


async def test_bad_arguments_are_refused_at_the_call(start):
    run = await finished(await start(m), [])
    for options, message in [
        ({"page_size": 0}, "page size must be"),
        ({"after": -1}, "after must be"),
        ({"after": "3"}, "after must be"),
        ({"follow": True, "reverse": True}, "only forwards"),
    ]:
        with pytest.raises(ValueError, match=message):
            run.history(**options)


def test_the_manual_lists_every_kind_of_event():
    manual = (Path(__file__).parents[2] / "docs/history.md").read_text()
    table = manual.partition("## Event kinds")[2].partition("\n## ")[0]
    kinds = {kind.__struct_config__.tag for kind in get_args(Record)} - {"news"}  # which is only ever mail
    assert set(re.findall(r"^\| `(\w+)`", table, re.M)) == kinds
