"""`wait_any` says which event came."""

import pytest

from asyncflow import Event, Machine, WaitTimeout, wait, wait_any

yes, no = Event("yes", int), Event("no", list[str])


async def test_it_gives_each_event_as_it_was_passed_with_its_value_on_every_rerun(start, park_after):
    votes = Machine("votes")

    @votes.state
    async def count() -> list[str]:
        heard = [await wait_any(yes, no, "other") for _ in range(3)]
        await wait("end")
        assert heard[0][0] is no
        return [repr(each) for each in heard]

    run = await (await start(votes, park_after=park_after)).start(votes)
    for event, value in (no, ["late"]), ("other", None), (yes, 3), (yes, 4):
        await run.signal(event, value)
    await run.until_waiting()
    await run.signal("end")
    assert await run.result() == [repr(each) for each in [(no, ["late"]), ("other", None), (yes, 3)]]


async def test_it_times_out_as_wait_does(start):
    votes = Machine("votes")

    @votes.state
    async def count() -> None:
        with pytest.raises(WaitTimeout, match="no 'yes' or 'no' came"):
            await wait_any(yes, no, timeout=0)

    await (await start(votes)).run(votes)
