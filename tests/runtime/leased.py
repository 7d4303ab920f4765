"""Runs that wait at a gate with a branch, a step or a state to begin next. `worker` is a target that hosts them."""

import asyncio
import os
from pathlib import Path

from asyncflow import Machine, Runtime, current, fork, resource

LEASE = 1.0
WORK = [("branches", "branch 1"), ("branches", "branch 2"), ("second", "state"), ("steps", "step")]
"""What lies behind the gates, by run."""

branches, steps, states = Machine("branches"), Machine("steps"), Machine("states")


def note(what):
    with open(resource(Path) / "ledger", "a") as ledger:
        ledger.write(f"{resource(str)},{current().run_id},{what}\n")


def noted(folder, worker):
    lines = (folder / "ledger").read_text().splitlines() if (folder / "ledger").exists() else []
    return sorted((run, what) for who, run, what in (line.split(",") for line in lines) if who == worker)


async def pass_gate():
    note("at the gate")
    while not (resource(Path) / "open").exists():
        await asyncio.sleep(0.01)
    note("through the gate")


@branches.task
async def branch(n: int) -> None:
    note(f"branch {n}") if n else await pass_gate()


@branches.state
async def spread() -> None:
    await fork(branch, range(3), limit=1)


@steps.task
async def step() -> None:
    note("step")


@steps.state
async def walk() -> None:
    await pass_gate()
    await step()


@states.state(limit=1)
async def queue(is_first: bool) -> None:
    await pass_gate() if is_first else note("state")


def hosting(name, folder, **options):
    return Runtime(branches, steps, states, resources={str: name, Path: folder}, lease=LEASE, grace=0, **options)


def worker():
    return hosting("lapsed", Path(os.getcwd()))
