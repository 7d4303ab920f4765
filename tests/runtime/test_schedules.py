"""Cron schedules."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from asyncflow import DefinitionError, EncodingError, Machine, Runtime, Schedule, wait
from asyncflow.testing import VirtualClock

NEW_YORK = ZoneInfo("America/New_York")
NEW_YEAR = datetime(2027, 1, 1, 0, 30, tzinfo=UTC)


def ticking(clock, log, waits=False):
    m = Machine("m")

    @m.task
    async def note(label: str) -> None:
        log.append((label, clock.now()))

    @m.state
    async def main(label: str) -> None:
        await note(label)
        if waits:
            await wait("never", timeout=timedelta(minutes=150))

    return m


@pytest.mark.parametrize("first_day", [datetime(2027, 3, 12, 12), datetime(2027, 11, 5, 12)], ids=["spring", "autumn"])
async def test_daily_schedules_fire_once_a_day_across_clock_changes_on_two_workers(start, first_day):
    clock, log = VirtualClock(first_day.replace(tzinfo=NEW_YORK)), []
    m = ticking(clock, log)
    schedules = [Schedule(m, f"30 {hour} * * *", str(hour), "America/New_York") for hour in (1, 2)]
    for _ in range(2):
        runtime = await start(m, clock=clock, schedules=schedules)
    await clock.advance(timedelta(days=4))
    for label in "12":
        days = [when.astimezone(NEW_YORK).day for each, when in log if each == label]
        assert days == [first_day.day + n for n in range(1, 5)]
    assert len([info async for info in runtime.runs()]) == 8


@pytest.mark.parametrize(("catch_up", "hours"), [("latest", [1, 4, 5]), ("all", [1, 2, 3, 4, 5]), ("none", [1, 5])])
async def test_ticks_missed_while_no_worker_ran(start, catch_up, hours):
    clock = VirtualClock(NEW_YEAR)
    m = ticking(clock, [])
    options = {"clock": clock, "schedules": [Schedule(m, "0 * * * *", "x", catch_up=catch_up)], "retention": 86400}
    first = await start(m, **options)
    await clock.advance(3600)
    await first.aclose()
    await clock.advance(3 * 3600)
    second = await start(m, **options)
    await clock.advance(3600)
    assert sorted([int(info.id[-9:-7]) async for info in second.runs()]) == hours


@pytest.mark.parametrize(("overlap", "hours"), [("skip", [1, 4]), ("allow", [1, 2, 3, 4, 5])])
async def test_ticks_while_the_last_run_is_unfinished(start, overlap, hours):
    clock, log = VirtualClock(NEW_YEAR), []
    m = ticking(clock, log, waits=True)
    await start(m, clock=clock, schedules=[Schedule(m, "0 * * * *", "x", overlap=overlap)])
    await clock.advance(5 * 3600)
    assert [when.hour for _, when in log] == hours


def test_bad_schedules_are_refused():
    m = ticking(None, [])
    for options, message in [
        ({"cron": "61 * * * *"}, "bad cron line"),
        ({"cron": "0 0 31 2 *"}, "bad cron line"),
        ({"cron": "* * * * *", "tz": "Mars/Olympus"}, "no time zone"),
        ({"cron": "* * * * *", "overlap": "queue"}, "overlap must be"),
    ]:
        with pytest.raises(DefinitionError, match=message):
            Schedule(m, **options)
    with pytest.raises(EncodingError):
        Runtime(m, store="memory://", schedules=[Schedule(m, "* * * * *", 7)])
    with pytest.raises(DefinitionError, match="does not host"):
        Runtime(store="memory://", schedules=[Schedule(m, "* * * * *", "x")])
