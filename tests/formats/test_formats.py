"""A database written by any release opens whole, and its runs go on."""

import pytest

from asyncflow import RunCancelled, RunFailed, Runtime
from asyncflow.testing import VirtualClock
from tests.formats.machines import approved, counter, order, orders
from tests.formats.write import CURRENT, HERE

PLAIN = {"price": "9.90", "day": "2027-01-02", "lines": [1, 2, 3]}


def test_todays_formats_have_a_stored_database():
    assert [file.name for file in CURRENT if not file.exists()] == []


@pytest.fixture(params=sorted(file.name for file in HERE.glob("*.gz")))
def url(request, restore):
    return restore(request.param)


async def test_a_stored_database_opens_whole_and_resumes(url):
    picked, picks = [], [10, 20, 30, 40]
    async with Runtime(
        orders, counter, store=url, resources={list: picked, str: "now"}, clock=VirtualClock()
    ) as runtime:
        runs = {info.id: await runtime.get(info.id) async for info in runtime.runs()}
        assert sorted(runs) == ["cancelled", "child", "delayed", "done", "failed", "parent", "signal", "timer"]
        assert [(info.id, info.parent) async for info in runtime.runs(parent="parent")] == [("child", "parent")]
        assert (await runtime.count(), await runtime.count(status="failed")) == (8, 1)
        for run in runs.values():
            events = [event async for event in run.history()]
            assert [event.seq for event in events] == list(range(1, len(events) + 1))
            values = [event.value for event in events]
            assert values[0] in (300, {"id": run.id, **PLAIN})
        assert [value async for value in runs["done"].progress()] == [4]
        with pytest.raises(RunCancelled):
            await runs["cancelled"].result()
        with pytest.raises(RunFailed, match="out of stock"):
            await runs["failed"].result()
        await runs["failed"].retry()
        await runs["child"].signal("stop", "counted")
        await runs["signal"].signal(approved, False, key="later")
        notes = dict.fromkeys(["done", "failed", "timer", "delayed"], "plain")
        for id, note in {**notes, "parent": "counted", "signal": "approved=True"}.items():
            assert await runs[id].result() == (order(id), picks, note)
    assert sorted(picked) == [("delayed", n) for n in (1, 2, 3, 4)] + [("failed", n) for n in (2, 3, 4)]
