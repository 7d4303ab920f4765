"""The stages of `write.py`, each of which runs under the earlier release in a process of its own."""

import asyncio
import json
import os
import signal
import sys

from asyncflow import Client, Runtime
from tests.formats.conditions.machines import DAY, WRITTEN, ClockFrom, Conditions, word
from tests.support import eventually, reaches

effects = []
# How far each run gets: the status at which it stays, or the effect at which it hangs.
STAYS = {
    "completed": ["completed"],
    "failed": ["failed", "failed_far", "failed_parent"],
    "waiting": [
        *("unserved", "holding", "pausing", "pausing_state", "sleeping", "timing_out", "waiting", "needing"),
        *("looping", "cancelled", "cancelling"),
    ],
}
HANGS = {
    **dict.fromkeys(["stepping", "iterating", "limited", "racing", "handling", "parent"], "hang"),
    "forking": "hang 2",
    "spreading": "hang 2",
    "checkpointed": "hang 89700",
}


def runtime(url, conditions, **options):
    machines = [machine for name, machine in conditions.machines.items() if name != "queued"]
    return Runtime(
        *machines, store=url, clock=ClockFrom(WRITTEN), task_lists=["default", "far"], grace=0, lease=0.5, **options
    )


async def work(url, prefix):
    """The "stopped" worker leaves its runtime, and the "killed" one does not."""

    async def start(name, id=None, input=None, **options):
        return await worker.start(conditions.machines[name], input, f"{prefix}-{id or name}", **options)

    async def has(id, what):
        await eventually(lambda: any(run.startswith(f"{prefix}-{id}") and did == what for run, did, _ in effects))

    async with runtime(url, conditions := Conditions(prefix, "before", effects.append)) as worker:
        await reaches(blocked := await start("blocked"), "waiting")
    conditions = Conditions(prefix, "then", effects.append)
    async with runtime(url, conditions, schedules=[conditions.schedule]) as worker:
        await (blocked := await worker.get(blocked.id)).signal(word, "b")
        await reaches(blocked, "blocked")
        runs = {}
        for status, names in STAYS.items():
            for name in names:
                runs[name] = await start(name, input=[] if name == "looping" else None)
                await reaches(runs[name], status)
        for name, effect in HANGS.items():
            await start(name)
            await has(name, effect)
        await start("holding", "awaiting")
        await start("delayed", delay=DAY)
        for id in "early", "delayed_signal", "unread":
            await reaches(await start("waiting", id), "waiting")
        await reaches(await start("cancelled", "unread_cancel"), "waiting")
        early, delayed = await worker.get(f"{prefix}-early"), await worker.get(f"{prefix}-delayed_signal")
        await delayed.signal(word, "later", delay=DAY)
        await delayed.signal("go")
        for text in "x", "y":
            await early.signal(word, text, key=text)
            await runs["looping"].signal(word, text)
        await delayed.signal(word, "x")
        for name in "cancelled", "cancelling":
            await runs[name].cancel()
        await reaches(runs["cancelled"], "cancelled")
        for id, effect in ("cancelling", "hang"), ("looping", "y"), ("delayed_signal", "x"):
            await has(id, effect)
        await asyncio.sleep(1)  # for the commits of all that
        print(json.dumps(effects), flush=True)
        if prefix == "killed":
            os.kill(os.getpid(), signal.SIGKILL)


async def send(url):
    """What reaches the store while it has no worker."""
    async with Client(url, clock=ClockFrom(WRITTEN.replace(minute=1))) as client:
        for prefix in "stopped", "killed":
            await client.start(f"{prefix}-queued", id=f"{prefix}-queued")
            await (await client.get(f"{prefix}-unread_cancel")).cancel()
            unread = await client.get(f"{prefix}-unread")
            for text in "x", "y":
                await unread.signal(word, text, key=text)
            await unread.signal("go")
    print("[]")


if __name__ == "__main__":
    url, stage = sys.argv[1:]
    asyncio.run(send(url) if stage == "send" else work(url, stage))
