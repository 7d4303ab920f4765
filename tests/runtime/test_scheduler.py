"""A run's task group: it spawns, cancels once, and drains by a deadline."""

import asyncio
import contextlib
import contextvars
import gc
import weakref

import pytest

from asyncflow.runtime.run.scheduler import Scheduler
from tests.support import forever


class Member:
    task, stops = None, 0

    def stop(self):
        self.stops += 1

    def start(self, group, work, context=None):
        self.task = group.spawn("a", self, work, context)
        return self.task


@pytest.fixture
async def group(no_faults):
    yield Scheduler(asyncio.get_running_loop())
    left = asyncio.all_tasks() - {asyncio.current_task()}
    for task in left:
        task.cancel()
    assert not left


def within(seconds):
    return asyncio.get_running_loop().time() + seconds


async def test_a_task_begins_only_once_the_group_holds_it_and_in_the_context_given(group):
    name, context, seen = contextvars.ContextVar("name"), contextvars.Context(), []
    context.run(name.set, "given")

    async def work():
        seen.append((name.get(), group.unfinished, group.members["a"]))
        group.retire("a")

    task = (member := Member()).start(group, work(), context)
    assert not seen
    await task
    assert (seen, group.unfinished, group.members) == ([("given", 1, member)], 0, {})


async def test_a_helper_is_held_until_it_ends_and_no_longer(group):
    helper = weakref.ref(group.spawn_helper(forever()))
    await asyncio.sleep(0)
    gc.collect()
    helper().cancel()
    await group.drain(within(60))
    await asyncio.sleep(0)
    gc.collect()
    assert (helper(), group.unfinished) == (None, 0)


async def test_one_that_fails_leaves_the_others_alone(group):
    async def fail():
        raise ValueError

    sibling = Member().start(group, forever())
    with pytest.raises(ValueError):
        await group.spawn_helper(fail())
    assert not sibling.cancelling()
    group.cancel()
    await group.drain(within(60))


async def test_a_cancel_reaches_each_task_and_member_once_and_draining_waits_for_their_clean_up(group):
    members, cleaned, drained = [Member(), Member()], [], []

    async def work():
        try:
            await forever()
        finally:
            await asyncio.sleep(0)
            cleaned.append(asyncio.current_task().cancelling())

    members[0].start(group, work())
    group.enter("b", members[1])
    group.spawn_helper(work())
    await asyncio.sleep(0)
    assert group.cancel() == group.unfinished == 2
    group.when_drained(lambda: drained.append(len(cleaned)))
    await group.drain(within(60))
    assert (cleaned, drained, group.unfinished) == ([1, 1], [2], 0)
    assert group.cancel() == 0
    assert ([member.stops for member in members], group.members) == ([1, 1], {})


async def test_a_member_that_has_retired_is_neither_cancelled_nor_stopped(group):
    async def work():
        group.retire("a")
        assert group.cancel() == 0
        await asyncio.sleep(0)

    await (member := Member()).start(group, work())
    assert member.stops == 0


@pytest.mark.parametrize("seconds", [-1, 0.01])
async def test_draining_ends_at_its_deadline_and_leaves_a_stubborn_task_to_a_second_cancel(group, seconds):
    async def stubborn():
        with contextlib.suppress(asyncio.CancelledError):
            await forever()
        await forever()

    task = Member().start(group, stubborn())
    await asyncio.sleep(0)
    group.cancel()
    await group.drain(within(seconds))
    assert (task.done(), group.unfinished) == (False, 1)
    assert group.cancel() == 1
    await group.drain(within(60))
    assert (task.cancelled(), group.unfinished) == (True, 0)
