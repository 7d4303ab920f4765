"""The soak's ledger sees each kind of broken promise, and excuses only what the manual does."""

from types import SimpleNamespace

import pytest

from tests.processes.fleet.ledger import LEASE, Audit


def line(kind, time=0.0, pid=1, **facts):
    return SimpleNamespace(kind=kind, time=time, pid=pid, **facts)


def effect(what="pay", key="k", time=0.0, pid=1, of="run"):
    return line("effect", time, pid, of=of, what=what, key=key, attempt=1, repeatable=False)


def visit(key, since, until, pid=1, is_over=True):
    facts = {"key": key, "attempt": 1, "visit": (key, since)}
    entered = line("enter", since, pid, gate="gate", size=1, run=key, **facts)
    return [entered, line("exit", until, pid, is_over=is_over, **facts)]


def outage(since, until):
    return line("outage", worker=1, since=since, until=until)


def tick(second, of="steady"):
    return effect(f"{of}@1970-01-01T00:00:{second:02}Z", f"{of} {second}", of=of)


RERUN = [*visit("a", 0, 9), *visit("a", 5, 6, pid=2), *visit("b", 7, 8, pid=2)]
CASES = {
    "two keys": ("keys", [effect(), outage(1, None), effect(key="other", time=2, pid=2)]),
    "one key for two": ("keys", [effect(), effect("ship")]),
    "a repeat": ("repeats", [effect(), effect(time=2, pid=2)]),
    "a repeat after a kill": (None, [effect(), outage(1, None), effect(time=2, pid=2)]),
    "a repeat after a lost reply": (None, [effect(), line("disconnection", 1, workers=[1], since=1), effect(time=2)]),
    "a lost message": ("expected", [effect(0), line("expected", of="run", effects=[0, 1], exactly=True)]),
    "out of order": ("order", [effect(1), effect(0, "other")]),
    "a place lost in a crash": ("places", [*visit("a", 0, 1, is_over=False), *visit("b", 2, 3), *visit("a", 4, 5)]),
    "a brief freeze": ("executing", [*RERUN, outage(1, 1 + LEASE / 4)]),
    "a freeze past the lease": (None, [*RERUN, outage(1, 9)]),
    "too fast": ("rates", [line("start", n / 2, gate="gate", rate=1) for n in range(8)]),
    "a missed tick": ("ticks", [tick(4)]),
    "a tick in a pause": ("ticks", [tick(2, "paused"), line("pause", since=1, until=3)]),
}


@pytest.mark.parametrize("case", CASES)
def test_the_ledger_judges(case):
    check, lines = CASES[case]
    faults = Audit([tick(0), *lines, line("end", at=0)]).faults()
    assert [fault.partition(":")[0] for fault in faults] == ([check] if check else [])
