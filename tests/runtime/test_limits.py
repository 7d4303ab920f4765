"""`limit`, `rate` and `per` on tasks."""

import asyncio
from collections import Counter

from asyncflow import Machine, fork, now, sleep
from asyncflow.testing import VirtualClock
from tests.support import eventually


async def test_a_limit_holds_across_runs_and_through_durable_waits(start, park_after):
    m, clock, spans = Machine("m"), VirtualClock(), []

    @m.task(limit=2)
    async def use(_: int) -> None:
        began = await now()
        await sleep(3600)
        spans.append((began, await now()))

    @m.state
    async def main() -> None:
        await fork(use, range(2))

    runtime = await start(m, clock=clock, park_after=park_after)
    await asyncio.gather(*[run.result() for run in [await runtime.start(m) for _ in range(3)]])
    assert list(Counter(spans).values()) == [2, 2, 2]
    assert {(end - began).total_seconds() for began, end in spans} == {3600}


async def test_a_rate_spaces_starts_for_each_key(start):
    m, clock, starts = Machine("m"), VirtualClock(), {"a": [], "b": []}
    zero = clock.time()

    @m.task(rate=0.5, per=lambda url: url[0])
    async def fetch(url: str) -> None:
        starts[url[0]].append(clock.time() - zero)

    @m.state
    async def main() -> None:
        await fork(fetch, ["a1", "a2", "a3", "b1", "b2"])

    await (await start(m, clock=clock)).run(m)
    assert starts == {"a": [0, 2, 4], "b": [0, 2]}


async def test_a_busy_key_never_starves_the_others(start):
    m, began, release = Machine("m"), [], asyncio.Event()

    @m.state(limit=1, per=lambda tenant: tenant)
    async def main(tenant: str) -> str:
        began.append(tenant)
        if tenant == "busy":
            await release.wait()
        return tenant

    runtime = await start(m, concurrency=2)
    busy = [await runtime.start(m, "busy") for _ in range(20)]
    await eventually(lambda: began)
    assert await runtime.run(m, "quiet") == "quiet"
    assert began == ["busy", "quiet"]
    for run in busy[1:10]:
        await run.cancel()
    release.set()
    assert [await run.result() for run in busy[10:]] == ["busy"] * 10


async def test_runs_queued_at_a_shutdown_go_on_elsewhere(start):
    m, clock = Machine("m"), VirtualClock()

    @m.state(rate=0.001)
    async def main(n: int) -> int:
        return n

    first = await start(m, clock=clock)
    for n in range(3):
        await (await first.start(m, n, id=str(n))).until_waiting()
    await first.aclose()
    second = await start(m, clock=clock)
    assert [await second.run(m, n, id=str(n)) for n in range(3)] == [0, 1, 2]
