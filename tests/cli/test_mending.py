"""`retry --force`, `retry --rematch` and `rewind --from-start`."""

import pytest

SHOP = """
from pathlib import Path

from asyncflow import Machine, again

order, billing = Machine("order"), Machine("billing")


def note(what):
    with Path("effects").open("a") as file:
        print(what, file=file)


@order.task
async def do(what: str) -> None:
    note(what)


@order.state
async def place() -> None:
    await do(Path("payment").read_text())
    try:
        Path("stock").read_text()
    except OSError:
        await do("ticket")
        raise
    await do("ship")


@billing.state
async def bill(month: int) -> None:
    note(month)
    return again(month + 1) if month < 2 else None
"""


@pytest.fixture
def effects(folder):
    (folder / "shop.py").write_text(SHOP)
    return lambda: (folder / "effects").read_text().split()


@pytest.fixture
def refused(cli, folder, effects):
    """A failed order whose cause is mended, and that a plain retry will not touch."""
    (folder / "payment").write_text("card")
    cli("run", "shop:order", "--id", "x", code=1)
    (folder / "stock").touch()
    assert "force" in cli("retry", "x", code=1).err


def test_force_retries_after_clean_up(cli, effects, refused):
    cli("retry", "x", "--force")
    cli("run", "shop:order", "--id", "x")
    assert effects() == ["card", "ticket", "ship"]


def test_rematch_frees_a_mismatch(cli, folder, effects, refused):
    (folder / "payment").write_text("invoice")
    cli("retry", "x", "--force")
    assert "ReplayMismatch" in cli("run", "shop:order", "--id", "x", code=1).err
    cli("retry", "x", "--rematch")
    cli("run", "shop:order", "--id", "x")
    assert effects() == ["card", "ticket", "invoice", "ship"]


@pytest.mark.parametrize(("options", "redone"), [((), "2"), (("--from-start",), "012")])
def test_rewind_redoes_a_loops_last_round_or_all_of_them(cli, effects, options, redone):
    cli("run", "shop:billing", "--id", "x", "--input", "0")
    cli("rewind", "x", "bill", *options)
    cli("run", "shop:billing", "--id", "x")
    assert effects() == [*"012", *redone]
