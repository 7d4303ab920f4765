"""A machine for each condition in which a release may leave a run. The stored databases were written by this code, so
it uses only what the first release had. Add to it, but change nothing that is here."""

import asyncio
import time
from datetime import UTC, datetime

from asyncflow import (
    Event,
    Machine,
    Retry,
    Schedule,
    TaskFailed,
    WaitTimeout,
    add_branch,
    again,
    child,
    current,
    fork,
    patched,
    sleep,
    timeout,
    wait,
)
from asyncflow.clock import Clock

WRITTEN = datetime(2026, 2, 1, tzinfo=UTC)
DAY = 86400
word = Event("word", str)


class ClockFrom(Clock):
    def __init__(self, start):
        self._offset = start.timestamp() - time.time()

    def time(self):
        return time.time() + self._offset


class Conditions:
    """`era` is "before", then "then", in which steps hang or fail and one machine's code is wrong, and then "now"."""

    def __init__(self, prefix, era, note):
        self.prefix, self.era, self._note, self.machines = prefix, era, note, {}
        for define in _DEFINITIONS:
            machine = self.machines[define.__name__] = Machine(f"{prefix}-{define.__name__}", result="main")
            define(self, machine, machine.task(self.do, name="do"))
        self.schedule = Schedule(self.machines["scheduled"], "0 0 1 1 *", input="yearly")

    def note(self, what):
        self._note([current().run_id, what, current().idempotency_key])

    @property
    def do(self):
        async def do(what: str) -> str:
            self.note(what)
            if self.era != "now" and what.startswith("hang"):
                await asyncio.Event().wait()
            if self.era != "now" and what.startswith("fail"):
                raise ConnectionError(what)
            return what.upper()

        return do


_DEFINITIONS = []
condition = _DEFINITIONS.append


def steps(machine, do, *names):
    @machine.state
    async def main() -> list[str]:
        return [await do(name) for name in names]


def plain(name, *names):
    def define(c, machine, do):
        steps(machine, do, *names)

    define.__name__ = name
    condition(define)


plain("queued", "a", "b")
plain("delayed", "a")
plain("completed", "a", "b")
plain("stepping", "a", "hang", "b")
plain("failed", "a", "fail", "b")


@condition
def scheduled(c, machine, do):
    @machine.state
    async def main(what: str) -> str:
        return await do(what)


@condition
def forking(c, machine, do):
    @machine.task
    async def branch(name: str, suffix: str) -> str:
        if name == "a":
            add_branch(branch, "added", "?")
        await do(f"before {name}")
        return await do(name) + suffix

    @machine.state
    async def main() -> list[str]:
        return await fork(branch, ["a", "hang 1", "b", "hang 2", "c", "d"], "!", limit=2)


@condition
def iterating(c, machine, do):
    @machine.state
    async def main() -> list[str]:
        return sorted([await do(f"got {name}") async for name in fork(do, iter(["a", "hang", "b"]), limit=1)])


@condition
def spreading(c, machine, do):
    @machine.task(task_list="far")
    async def branch(name: str, suffix: str) -> str:
        await do(f"before {name}")
        return await do(name) + suffix

    @machine.state
    async def main() -> list[str]:
        return await fork(branch, ["a", "hang 1", "b", "hang 2", "c", "d"], "!", limit=2)


@condition
def unserved(c, machine, do):
    far = machine.task(c.do, name="far", task_list="unserved")

    @machine.state
    async def main() -> list[str]:
        return [*await asyncio.gather(far("a"), far("b")), *await fork(far, ["c", "d", "e"], limit=2)]


@condition
def failed_far(c, machine, do):
    far = machine.task(c.do, name="far", task_list="far")

    @machine.state
    async def main() -> list[str]:
        return await fork(far, ["a", "fail", "b"], limit=1)


@condition
def limited(c, machine, do):
    one = machine.task(c.do, name="one", limit=1)

    @machine.state
    async def main() -> list[str]:
        return await asyncio.gather(one("hang"), one("a"), one("b"))


@condition
def holding(c, machine, do):
    """One run sleeps in its place, and another waits for that."""

    @machine.state(limit=1)
    async def main() -> list[str]:
        first = await do("in")
        await sleep(DAY)
        return [first, await do("out")]


@condition
def pausing(c, machine, do):
    flaky = machine.task(c.do, name="flaky", retry=Retry(delay=DAY, max_delay=DAY))

    @machine.state
    async def main() -> list[str]:
        return [await do("a"), await flaky("fail")]


@condition
def pausing_state(c, machine, do):
    @machine.state(retry=Retry(delay=DAY, max_delay=DAY))
    async def main() -> list[str]:
        return [await do("a"), await c.do("fail")]


@condition
def sleeping(c, machine, do):
    @machine.state
    async def main() -> list[str]:
        first = await do("a" if await patched("change") else "never")
        await sleep(DAY)
        return [first, await do("b")]


@condition
def timing_out(c, machine, do):
    @machine.state
    async def main() -> list[str]:
        try:
            async with timeout(DAY):
                await do("a")
                await wait(word)
        except TimeoutError:
            await do("expired")
        try:
            return [await wait(word, timeout=0)]
        except WaitTimeout:
            return [await do("b")]


@condition
def racing(c, machine, do):
    @machine.state
    async def main() -> list[str]:
        racers = [asyncio.ensure_future(sleep(DAY)), asyncio.ensure_future(do("a"))]
        (winner,), (loser,) = await asyncio.wait(racers, return_when=asyncio.FIRST_COMPLETED)
        loser.cancel()
        return [winner.result(), await do("hang")]


@condition
def handling(c, machine, do):
    @machine.state
    async def main() -> list[str]:
        try:
            return [await do("fail")]
        except TaskFailed as failure:
            return [failure.type, await do("hang")]


@condition
def waiting(c, machine, do):
    @machine.state
    async def main() -> list[str]:
        await do("a")
        await wait("go")
        return [await do(await wait(word)) for _ in range(2)]


@condition
def needing(c, machine, do):
    @machine.state
    async def first() -> str:
        return await do("a")

    @machine.state(needs=(first, word))
    async def main(earlier: str, heard: str) -> list[str]:
        return [earlier, await do(heard)]


@condition
def looping(c, machine, do):
    @machine.state
    async def main(heard: list[str]) -> list[str]:
        if len(heard) == 3:
            return heard
        return again([*heard, await do(await wait(word))], after=DAY if len(heard) == 1 else None)


@condition
def checkpointed(c, machine, do):
    @machine.task
    async def double(n: int) -> int:
        return 2 * n

    @machine.state
    async def main() -> list[str]:
        first, total = await do("a"), sum(await fork(double, range(300), limit=20))
        return [first, await do(f"hang {total}")]


@condition
def parent(c, machine, do):
    @machine.state
    async def main() -> list[str]:
        names = "completed", "stepping", "sleeping"
        results = await asyncio.gather(*[child(c.machines[name], id=f"{current().run_id}/{name}") for name in names])
        return [what for result in results for what in result]


@condition
def failed_parent(c, machine, do):
    @machine.state
    async def main() -> list[str]:
        return await child(c.machines["failed"], id=f"{current().run_id}/failed")


@condition
def blocked(c, machine, do):
    @machine.state
    async def main() -> list[str]:
        return [await do("wrong" if c.era == "then" else "a"), await do(await wait(word))]


def cleaning(name, *clean_up):
    def define(c, machine, do):
        @machine.state
        async def main() -> None:
            await do("a")
            try:
                await wait("never")
            finally:
                for step in clean_up:
                    await do(step)

    define.__name__ = name
    condition(define)


cleaning("cancelled", "undo")
cleaning("cancelling", "undo", "hang", "undone")
