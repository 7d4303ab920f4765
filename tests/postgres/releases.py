"""Two releases of a shop, with a machine for each kind of change between them. `old` and `new` are workers' targets."""

import contextlib
import json
import os
from dataclasses import dataclass

from asyncflow import Event, Machine, Retry, Runtime, WaitTimeout, child, current, fork, patched, sleep, wait

SIGNALS = 3
CHANGES = {}


@dataclass
class Change:
    row: str
    """How its row in the manual's table begins."""
    blocks_forwards: bool
    blocks_backwards: bool
    """Whether a run of one release that has taken its first signal is blocked on the other."""
    opening: object


def change(row, forwards=False, backwards=False):
    def register(opening):
        CHANGES[opening.__name__] = Change(row, forwards, backwards, opening)

    return register


@dataclass
class Plain:
    n: int


@dataclass
class Noted:
    n: int
    note: str = ""


class Shop:
    """A run does what its change's `opening` gives, takes three signals, and ships."""

    kind = Plain

    def __init__(self, name, is_new):
        self.new, self.machine = is_new, Machine(name, result="main")
        self.task, self.others = self.machine.task, []
        self.after_second_signal = None
        self.pay, self.do, heard = self.effect("pay"), self.effect("do"), self.effect("heard")
        opening = CHANGES[name].opening(self)

        @self.machine.state
        async def main() -> list[int]:
            await opening()
            numbers = []
            for turn in range(SIGNALS):
                numbers.append((await wait(Event("number", self.kind))).n)
                await heard(f"heard {numbers[-1]}")
                if turn == 1 and self.after_second_signal:
                    await self.after_second_signal()
            await heard("ship")
            return numbers

    def note(self, what):
        """The ledger is the outside world: a file that the store knows nothing of."""
        line = json.dumps([current().run_id, what, current().idempotency_key, os.getpid()])
        with open(os.environ["LEDGER"], "a") as ledger:
            ledger.write(line + "\n")

    def effect(self, name, **options):
        @self.task(name=name, **options)
        async def effect(what: str, detail: int = 0) -> None:
            self.note(what)

        return effect


@change("The body of a task")
def policy(s):
    charge = s.effect("charge", **({"retry": Retry(), "timeout": 60, "limit": 5} if s.new else {}))
    return lambda: charge("charge")


@change("The body of a task")
def body(s):
    @s.task
    async def charge() -> int:
        s.note("charge")
        return 2 if s.new else 1

    return charge


@change("A new field or parameter", backwards=True)
def field(s):
    kind = Noted if s.new else Plain

    @s.task
    async def charge(order: kind) -> kind:
        s.note("charge")
        return order

    return lambda: charge(kind(1))


@change("A new field or parameter")
def parameter(s):
    async def then(n: int) -> None:
        s.note("charge")

    async def today(n: int, currency: str = "EUR") -> None:
        s.note("charge")

    charge = s.task(name="charge")(today if s.new else then)
    return lambda: charge(1)


@change("New states", backwards=True)
def new_state(s):
    if s.new:

        @s.machine.state(needs=("main",))
        async def survey(numbers: list[int]) -> None:
            await s.do("survey")

    return lambda: s.pay("charge")


@change("New states")
def needs(s):
    @s.machine.state
    async def quote() -> list[int]:
        return []

    @s.machine.state(needs=("main" if s.new else quote,))
    async def survey(numbers: list[int]) -> None:
        await s.do("survey")

    return lambda: s.pay("charge")


@change("A new call after")
def later_call(s):
    if s.new:
        s.after_second_signal = lambda: s.do("thank")
    return lambda: s.pay("charge")


def inserting(s, call):
    async def opening():
        if s.new:
            await call()
        await s.pay("charge")

    return opening


@change("A new task, fork or child", forwards=True)
def inserted_task(s):
    return inserting(s, lambda: s.do("screen"))


@change("A new task, fork or child", forwards=True)
def inserted_fork(s):
    return inserting(s, lambda: fork(s.do, ["screen", "score"]))


@change("A new task, fork or child", forwards=True)
def inserted_child(s):
    s.others.append(screening := Machine("screening"))

    @screening.state
    async def screen() -> None:
        await s.do("screen")

    return inserting(s, lambda: child(screening))


@change("A new task, fork or child", forwards=True, backwards=True)
def replaced_task(s):
    return lambda: (s.do if s.new else s.pay)("charge")


@change("A new task, fork or child", forwards=True, backwards=True)
def other_arguments(s):
    return lambda: s.pay("charge", 2 if s.new else 1)


@change("A new task, fork or child", backwards=True)
def guarded(s):
    async def opening():
        await (s.do if s.new and await patched("provider") else s.pay)("charge")

    return opening


@change("A new harmless task")
def harmless(s):
    alert = s.effect("alert", harmless=True)
    return inserting(s, lambda: alert("alert"))


@change("A new harmless task")
def explicit_key(s):
    return inserting(s, lambda: s.do.options(key="screen")("screen"))


@change("A new harmless task")
def timer(s):
    return inserting(s, lambda: sleep(0.01))


@change("A new harmless task")
def brief_wait(s):
    async def objection():
        with contextlib.suppress(WaitTimeout):
            await wait("objection", timeout=0.01)

    return inserting(s, objection)


def removing(s, task):
    async def opening():
        if not s.new:
            await task("screen")
        await s.pay("charge")

    return opening


@change("A removed call", backwards=True)
def removed_call(s):
    return removing(s, s.do)


@change("A removed call", forwards=True, backwards=True)
def moved_up(s):
    return removing(s, s.pay)


@change("A renamed task", forwards=True, backwards=True)
def renamed(s):
    charge = s.effect("bill" if s.new else "charge")
    return lambda: charge("charge")


@change("A renamed task", forwards=True)
def removed_state(s):
    if not s.new:

        @s.machine.state(needs=("main",))
        async def survey(numbers: list[int]) -> None:
            await s.do("survey")

    return lambda: s.pay("charge")


def returning(s, value):
    @s.task
    async def charge() -> type(value):
        s.note("charge")
        return value

    return charge


@change("A removed field", forwards=True)
def removed_field(s):
    return returning(s, Plain(1) if s.new else Noted(1, "note"))


@change("A removed field", forwards=True, backwards=True)
def changed_type(s):
    return returning(s, "one" if s.new else 1)


@change("A new field in a signal", backwards=True)
def signal_field(s):
    s.kind = Noted if s.new else Plain
    return lambda: s.pay("charge")


def signal_for(name, n):
    value = Noted(n, "note") if name == "signal_field" else Plain(n)
    return Event("number", type(value)), value


def _runtime(is_new):
    shops = [Shop(name, is_new) for name in CHANGES]
    # Runs park at every wait, so each signal may take its run to a worker of the other release.
    return Runtime(*[each for shop in shops for each in (shop.machine, *shop.others)], park_after=0, lease=60, grace=30)


def old():
    return _runtime(False)


def new():
    return _runtime(True)
