"""Whatever condition a release left a run in, it finishes with the right result and repeats no recorded step."""

import json
from collections import Counter
from datetime import timedelta

import pytest

from asyncflow import RunCancelled, RunFailed, Runtime
from tests.formats.conditions.machines import WRITTEN, ClockFrom, Conditions, word
from tests.formats.conditions.write import HERE
from tests.formats.test_upgrading import query
from tests.support import eventually, reaches

pytestmark = pytest.mark.asyncio(loop_factories=["asyncio"])

BRANCHES = ["a", "hang 1", "b", "hang 2", "c", "d"]
FORKED = [*BRANCHES, *(f"before {name}" for name in BRANCHES)]


def upper(*effects):
    """For a run whose result is made of those of its steps."""
    return [effect.upper() for effect in effects], effects


# Each run's result, or None if it is cancelled, and all its effects.
AT_ONCE = {
    "queued": upper("a", "b"),
    "completed": upper("a", "b"),
    "stepping": upper("a", "hang", "b"),
    "forking": ([f"{name.upper()}!" for name in BRANCHES] + ["ADDED?"], [*FORKED, "before added", "added"]),
    "spreading": ([f"{name.upper()}!" for name in BRANCHES], FORKED),
    "iterating": (["GOT A", "GOT B", "GOT HANG"], ["a", "hang", "b", "got A", "got HANG", "got B"]),
    "unserved": upper(*"abcde"),
    "limited": upper("hang", "a", "b"),
    "racing": upper("a", "hang"),
    "handling": (["ConnectionError", "HANG"], ["fail", "hang"]),
    "checkpointed": upper("a", "hang 89700"),
    "blocked": upper("a", "b"),
    "unread": (["X", "Y"], ["a", "x", "y"]),
    "cancelled": (None, ["a", "undo"]),
    "unread_cancel": (None, ["a", "undo"]),
    "cancelling": (None, ["a", "undo", "hang", "undone"]),
    "parent/completed": upper("a", "b"),
    "parent/stepping": upper("a", "hang", "b"),
}
WHEN_RETRIED = {
    "failed": upper("a", "fail", "b"),
    "failed_far": upper("a", "fail", "b"),
    "failed_parent": (["A", "FAIL", "B"], []),
}
LATER = {
    "failed_parent/failed": upper("a", "fail", "b"),
    "delayed": upper("a"),
    "holding": upper("in", "out"),
    "pausing": upper("a", "fail"),
    "pausing_state": upper("a", "fail"),
    "sleeping": upper("a", "b"),
    "parent/sleeping": upper("a", "b"),
    "parent": (["A", "B", "A", "HANG", "B", "A", "B"], []),
    "timing_out": (["B"], ["a", "expired", "b"]),
    "waiting": (["X", "Y"], ["a", "x", "y"]),
    "early": (["X", "Y"], ["a", "x", "y"]),
    "delayed_signal": (["X", "LATER"], ["a", "x", "later"]),
    "needing": upper("a", "x"),
    "looping": upper("x", "y", "z"),
}
LAST = {"awaiting": upper("in", "out")}
SIGNALS = {"waiting": "xy", "early": "xy", "needing": "x", "looping": "z"}
PREFIXES = "stopped", "killed"


def each(table):
    return {f"{prefix}-{name}": value for prefix in PREFIXES for name, value in table.items()}


async def finish(runtime, table):
    for id, (expected, _) in each(table).items():
        try:
            result = await (await runtime.get(id)).result()
        except RunCancelled:
            result = None
        assert (id, result) == (id, expected)


@pytest.mark.parametrize("file", sorted(HERE.glob("*.gz")), ids=lambda file: file.stem)
async def test_runs_that_a_release_left_in_every_condition_finish(file, restore, no_faults):
    url, now = restore(f"conditions/{file.name}"), []
    then = [json.loads(line) for line in file.with_suffix(".jsonl").read_text().splitlines()]
    assert await query(url, "select count(*) from checkpoints") and await query(url, "select count(owner) from runs")
    if not url.startswith("sqlite"):  # the killed worker's lease has run out, whatever this machine's date
        await query(url, "update workers set lease = '1ms', expires = now()")

    def open_after(delay):
        both = [Conditions(prefix, "now", now.append) for prefix in PREFIXES]
        machines = [machine for conditions in both for machine in conditions.machines.values()]
        schedules = [conditions.schedule for conditions in both]
        return Runtime(*machines, store=url, schedules=schedules, clock=ClockFrom(WRITTEN + delay))

    async with open_after(timedelta(hours=1)) as runtime:
        await finish(runtime, AT_ONCE)
        for id in each(WHEN_RETRIED):
            with pytest.raises(RunFailed, match="ConnectionError: fail"):
                await (run := await runtime.get(id)).result()
            await run.retry()
        await finish(runtime, WHEN_RETRIED)
        for id in each({name: None for name in LATER if not name.startswith("failed")}):
            await reaches(await runtime.get(id), "waiting")
        for id, texts in each(SIGNALS).items():
            for text in texts:
                await (await runtime.get(id)).signal(word, text, key=text)  # "early" has had these keys
        for id in each({"waiting": None, "early": None}):
            await (await runtime.get(id)).signal("go")
    async with open_after(timedelta(days=400)) as runtime:
        await finish(runtime, LATER)
        for prefix in PREFIXES:

            async def ticks(prefix=prefix):
                return [info.id async for info in runtime.runs(f"{prefix}-scheduled", "completed")]

            [tick] = await eventually(ticks)
            assert tick.endswith("@2027-01-01T00:00:00Z")
        await eventually(lambda: sum(id.endswith("awaiting") for id, _, _ in now) == len(PREFIXES))
        for id in each(LAST):
            await reaches(await runtime.get(id), "waiting")
    async with open_after(timedelta(days=402)) as runtime:
        await finish(runtime, LAST)
        assert {info.status async for info in runtime.runs()} == {"completed", "cancelled"}

    keys, repeats = {}, Counter()
    for id, what, key in then + now:
        id = "tick" + id.partition("-")[0] if "@" in id else id
        assert keys.setdefault((id, what), key) == key, f"{id} did {what!r} under two keys"
        repeats[id, what] += 1
    everything = each(AT_ONCE | WHEN_RETRIED | LATER | LAST)
    expected = {(id, what) for id, (_, effects) in everything.items() for what in effects}
    assert set(keys) == expected | {(f"tick{prefix}", "yearly") for prefix in PREFIXES}
    unfinished = {(id, what) for id, what, _ in then if what.startswith(("hang", "fail"))}
    unfinished -= {(f"{prefix}-handling", "fail") for prefix in PREFIXES}
    assert {effect: count for effect, count in repeats.items() if count > 1} == dict.fromkeys(unfinished, 2)
    for prefix in PREFIXES:
        under_limit = [what for id, what, _ in then + now if id in (f"{prefix}-holding", f"{prefix}-awaiting")]
        assert under_limit == ["in", "out", "in", "out"]
