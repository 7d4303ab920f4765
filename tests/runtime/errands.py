"""A machine whose one state a test supplies, with tasks that note their effects."""

import asyncio
from collections import defaultdict

import pytest

from asyncflow import Machine, RunFailed, current
from asyncflow.testing import crash_test
from tests.support import eventually


class Errands:
    """Its state is `body(errands)`. Each of its tasks takes a word, and gives it back in capitals."""

    def __init__(self, body, name="m", **options):
        self.machine = m = Machine(name)
        self.log = []
        self.broken = set()
        """Words on which a task fails, before its effect."""
        self.held = set()
        """Words on which a task never returns, after its effect."""
        self.begun = defaultdict(asyncio.Event)
        self._tripped = set()
        self.do, self.other = self._task("do"), self._task("other")
        self.alert, self.afar = self._task("alert", harmless=True), self._task("afar", task_list="far")

        @m.task
        def in_thread(word: str) -> str:
            self.log.append((word, current().idempotency_key))
            return word.upper()

        @m.state(**options)
        async def main() -> object:
            return await body(self)

        self.in_thread = in_thread

    def _task(self, name, **options):
        @self.machine.task(name=name, **options)
        async def errand(word: str) -> str:
            if word in self.broken:
                raise ConnectionError(word)
            self.log.append((word, current().idempotency_key))
            self.begun[word].set()
            if word in self.held:
                await asyncio.Event().wait()
            return word.upper()

        return errand

    def trip(self, name="once"):
        """An error of the caller's own, the first time."""
        if name not in self._tripped:
            self._tripped.add(name)
            raise ConnectionError(name)

    @property
    def done(self):
        return [word for word, _ in self.log]

    @property
    def effects(self):
        """What a service that honours idempotency keys has done."""
        return [word for word, _ in dict.fromkeys(self.log)]

    async def survives(self, effects, **options):
        """The result, which like the effects must be the same whether the run parks, or crashes at any commit."""
        broken, held = set(self.broken), set(self.held)

        def reset():
            self.broken, self.held = set(broken), set(held)
            for each in (self.log, self.begun, self._tripped):
                each.clear()

        def check():
            assert sorted(self.effects) == sorted(effects)

        return await crash_test(self.machine, reset=reset, check=check, **options)


async def failure(run):
    with pytest.raises(RunFailed) as raised:
        await run.result()
    return raised.value.failure


async def stopped(run):
    """Its description, once it has ended or is blocked."""

    async def described():
        description = await run.describe()
        return None if description.status in ("running", "waiting") else description

    return await eventually(described)


async def redeployed(start, old, new):
    """A run that `old` took as far as it waits, and that a worker of `new` has sent "go"."""
    first = await start(old.machine)
    await (await first.start(old.machine, id="x")).until_waiting()
    await first.aclose()
    run = await (await start(new.machine, park_after=0)).get("x")
    await run.signal("go")
    return run


in_memory = pytest.mark.parametrize("store", ["memory"], indirect=True)
"""For a test to which the store is no matter."""
