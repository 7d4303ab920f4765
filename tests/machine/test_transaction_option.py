"""What `transaction=` refuses before any run begins."""

import contextlib

import pytest

from asyncflow import DefinitionError, Machine, RunFailed, Runtime, current


async def credit() -> int:
    return current().connection


def debit() -> None: ...


@pytest.mark.parametrize(
    ("function", "options", "complaint"),
    [
        (credit, {"transaction": contextlib.nullcontext()}, "without the brackets"),
        (debit, {"transaction": contextlib.nullcontext}, "must be `async def`"),
        (credit, {"transaction": contextlib.nullcontext, "pool": "cpu"}, "cannot go with pool="),
    ],
)
def test_a_task_that_could_have_no_connection_is_refused(function, options, complaint):
    with pytest.raises(DefinitionError, match=complaint):
        Machine("shop").task(function, **options)


async def test_another_store_is_refused_unless_the_task_is_overridden(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shop = Machine("shop")
    task = shop.state(credit, transaction=contextlib.nullcontext)
    for store in "memory://", "sqlite:///runs.db":
        with pytest.raises(DefinitionError, match="needs a PostgreSQL store"):
            Runtime(shop, store=store)
    undecided = Runtime(shop)
    with pytest.raises(DefinitionError, match="needs a PostgreSQL store"):
        await undecided.__aenter__()
    assert list(tmp_path.iterdir()) == []
    async with Runtime(shop, store="memory://", overrides={task: lambda: 7}) as runtime:
        assert await runtime.run(shop) == 7
    async with Runtime(shop, store="memory://", overrides={task: lambda: current().connection}) as runtime:
        with pytest.raises(RunFailed, match="state 'credit' has no connection"):
            await runtime.run(shop)
