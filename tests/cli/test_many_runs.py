"""Filters, actions on all that match, and the commands about the whole store."""

import io

import pytest


@pytest.fixture
def failures(cli):
    for id, tenant, error in ("a", "t7", '"100% down"'), ("b", "t7", '"full"'), ("c", "t8", '"100% down"'):
        cli("run", "flows:fragile", "--id", id, "--input", error, "--label", f"tenant={tenant}", code=1)


def ids(cli, *filters):
    return [each["id"] for each in cli("list", "--json", *filters).json]


def test_runs_are_filtered_counted_and_grouped(cli, failures):
    cli("start", "flows:echo", "--id", "q", "--label", "url=a=b", "--priority", "-2")
    [queued] = cli("list", "--json", "--label", "url=a=b").json
    assert (queued["labels"], queued["priority"], queued["parent"]) == ({"url": "a=b"}, -2, None)
    assert ids(cli, "--label", "tenant=t7", "--error", "%") == ["a"]
    assert ids(cli, "--since", queued["updated"]) == ["q"]
    assert ids(cli, "--until", "2001-01-01") == []
    stats = [(each["machine"], each["counts"], each["queued"]) for each in cli("stats", "--json").json]
    assert stats == [("echo", {"running": 1}, 1), ("fragile", {"failed": 3}, 0)]
    assert cli("stats").out.splitlines()[2].split() == ["fragile", *"0003000", "-", "-"]
    assert cli("errors").out.splitlines()[1].endswith("OSError: 100% down")
    assert cli("workers", "--json").json == cli("limits", "--json").json == []


def test_an_action_on_many_needs_a_filter_and_consent(cli, failures, monkeypatch):
    for action in "retry", "cancel", "delete":
        assert "or a filter" in cli(action, "--yes", code=2).err
        assert "not both" in cli(action, "a", "--status", "failed", code=2).err
        for bad in ("--error", ""), ("--label", "tenant"), ("--since", "yesterday"):
            cli(action, "--yes", "--status", "failed", *bad, code=2)
        for answer in "", "n\n":
            monkeypatch.setattr("sys.stdin", io.StringIO(answer))
            assert "3 runs match" in cli(action, "--status", "failed", code=1).err
    assert ids(cli, "--status", "failed") == ["c", "b", "a"]
    monkeypatch.setattr("sys.stdin", io.StringIO("y\n"))
    assert cli("retry", "--label", "tenant=t8").out == "1 run queued to retry\n"
    outcome = cli("delete", "--machine", "fragile", "--yes", "--json", code=1)
    assert (outcome.json["done"], [each["id"] for each in outcome.json["refused"]]) == (2, ["c"])
    assert "run 'c' cannot be deleted: it is running" in outcome.err
    cli("cancel", "--status", "running", "--force", "--yes")
    cli("delete", "c")
    assert ids(cli) == []


def test_schedules_are_listed_and_steered(cli, folder):
    (folder / "timed.py").write_text(
        "from asyncflow import Runtime, Schedule\nfrom flows import echo\n"
        "runtime = Runtime(echo, schedules=[Schedule(echo, '0 0 29 2 *', 'hi', name='leap')])"
    )
    cli("run", "timed:runtime")
    assert cli("schedules", "pause", "leap").out == "paused the schedule 'leap'\n"
    id = cli("schedules", "trigger", "leap").out.strip()
    [info] = cli("schedules", "--json").json
    assert (info["paused"], info["next"], info["last_run"]) == (True, None, id)
    cli("schedules", "resume", "leap")
    assert "0 0 29 2 *" in cli("schedules").out
    assert "it has 'leap'" in cli("schedules", "pause", "lep", code=1).err
