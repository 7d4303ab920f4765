"""Temporal in its fastest form: local activities, which are not committed one by one, and no sandbox."""

import asyncio
import contextlib
import functools
import uuid
from collections.abc import AsyncIterator, Awaitable
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from benchmarks.peers.workloads import Engine


@activity.defn
async def echo(number: int) -> int:
    return number


def step(number: int) -> Awaitable[int]:
    return workflow.execute_local_activity(echo, number, start_to_close_timeout=timedelta(minutes=1))


@workflow.defn
class Fanout:
    @workflow.run
    async def run(self, width: int) -> int:
        return sum(await asyncio.gather(*map(step, range(width))))


@workflow.defn
class Chain:
    @workflow.run
    async def run(self, length: int) -> int:
        reached = 0
        while reached < length:
            reached = await step(reached + 1)
        return reached


@contextlib.asynccontextmanager
async def connect(address: str, callers: int) -> AsyncIterator[Engine]:
    client, queue = await Client.connect(address), str(uuid.uuid4())

    async def run(name: str, size: int) -> int:
        # An eager start hands the first task straight to this process's worker.
        return await client.execute_workflow(
            name, size, id=str(uuid.uuid4()), task_queue=queue, request_eager_start=True
        )

    runner = UnsandboxedWorkflowRunner()
    async with Worker(client, task_queue=queue, workflows=[Fanout, Chain], activities=[echo], workflow_runner=runner):
        yield Engine(functools.partial(run, "Fanout"), functools.partial(run, "Chain"))
