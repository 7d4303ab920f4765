"""A partial of a task, where only a task's name and positional arguments are stored."""

from functools import partial

import pytest

from asyncflow import Machine, RunFailed, UsageError, add_branch, add_state, fork, wait


def labeller(m):
    @m.task
    async def label(n: int, prefix: str, middle: str = "-", suffix: str = "", *, upper: bool = False) -> str:
        return f"{prefix}{middle}{n}{suffix}"

    return label


async def test_a_fork_of_a_partial_survives_a_restart(start):
    label = labeller(m := Machine("m"))

    @m.state
    async def begin() -> list[str]:
        labels = await fork(partial(label, suffix="!"), [1, 2], "a")
        await wait("go")
        return labels + await fork(partial(partial(label, prefix="b"), middle="+"), [3])

    first = await start(m)
    await (await first.start(m, id="a")).until_waiting()
    await first.aclose()
    run = await (await start(m)).get("a")
    await run.signal("go")
    assert await run.result() == ["a-1!", "a-2!", "b+3"]


@pytest.mark.parametrize(
    ("args", "keywords", "message"),
    [
        ((1,), {}, "item first.*bind by keyword"),
        ((), {"prefix": "a", "upper": True}, "cannot bind 'upper'; make that an ordinary parameter"),
        ((), {"n": 1}, "cannot bind 'n'"),
        ((), {"suffix": "!"}, "no argument 'prefix'"),
    ],
)
async def test_a_partial_that_cannot_be_stored_is_refused(start, args, keywords, message):
    label = labeller(m := Machine("m"))

    @m.state
    async def begin() -> list[str]:
        return await fork(partial(label, *args, **keywords), [1])

    with pytest.raises(RunFailed, match=message):
        await (await start(m)).run(m)


async def test_a_branch_or_a_state_can_be_added_from_a_partial(start):
    label = labeller(m := Machine("m", result="last"))

    @m.task
    async def grow(n: int) -> str:
        add_branch(partial(label, prefix="branch"), n)
        return "grown"

    @m.state
    async def begin() -> None:
        labels = await fork(grow, [1])
        first = add_state("first", partial(label, 2, suffix="!"), labels[1])
        with pytest.raises(UsageError, match="cannot bind 'suffix' by keyword"):
            add_state("last", partial(label, suffix="?"), 3, needs=first)
        add_state("last", partial(label, 3), needs=first)

    assert await (await start(m)).run(m) == "branch-1-2!-3"
