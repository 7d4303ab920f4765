"""`asyncflow check`."""

import pytest

FLOWS = """
from asyncflow import Machine, Runtime, wait

shop = Machine("shop")


@shop.task
async def charge(amount: int) -> None:
    print("charged")


@shop.state
async def order(amount: int) -> None:
    print("a line of the state's own")
    await charge({amount})
    await wait("go")


def build():
    return Runtime(shop, store="sqlite:///{database}")
"""


@pytest.fixture
def waiting(folder, cli, terminal):
    (folder / "old.py").write_text(FLOWS.format(amount="amount", database="asyncflow.db"))
    (folder / "new.py").write_text(FLOWS.format(amount="min(amount, 5)", database="asyncflow.db"))
    (folder / "elsewhere.py").write_text(FLOWS.format(amount="min(amount, 5)", database="other.db"))
    for id, amount in ("small", "1"), ("large", "9"):
        cli("start", "old", "--id", id, "--input", amount)
    worker = terminal.spawn("worker", "old")
    for id in "small", "large":
        terminal.reaches(id, "waiting")
    assert worker.stop() == 0


def test_check_names_runs_and_says_so_in_its_exit_code(cli, waiting):
    fits = cli("check", "old")
    assert (fits.out, "fits every unfinished run" in fits.err, cli("check", "old", "--json").json) == ("", True, [])
    for target in ["new"], ["new:build"], ["elsewhere:build", "--store", "sqlite:///asyncflow.db"]:
        blocks = cli("check", *target, code=1)
        [line] = blocks.out.splitlines()
        assert line.startswith("large: ReplayMismatch at 'order/charge#0'")
        assert "would block 1 run(s)" in blocks.err
        assert "charged" not in blocks.err
    assert cli("check", "new", "--json", code=1).json == [{"id": "large", "reason": line.removeprefix("large: ")}]
    assert cli("show", "large", "--json").json["status"] == "waiting"


def test_check_makes_no_database_and_needs_a_target(cli, folder):
    (folder / "old.py").write_text(FLOWS.format(amount="amount", database="asyncflow.db"))
    refused = cli("check", "old", "--json", code=1)
    assert (refused.out, "there is no database" in refused.err) == ("", True)
    assert list(folder.glob("*.db*")) == []
    cli("check", code=2)
    cli("check", "nowhere", code=2)
