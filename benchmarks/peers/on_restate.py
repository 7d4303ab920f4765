"""Restate: a service of journalled `run` steps, served over HTTP/2 from the process that calls it."""

import asyncio
import contextlib
import functools
import socket
from collections.abc import AsyncIterator, Awaitable

import aiohttp
import hypercorn.asyncio
import restate

from benchmarks.peers.workloads import Engine

service = restate.Service("Steps")


async def echo(number: int) -> int:
    return number


def step(context: restate.Context, number: int) -> Awaitable[int]:
    return context.run_typed("echo", echo, number=number)


@service.handler()
async def fanout(context: restate.Context, width: int) -> int:
    begun = [step(context, number) for number in range(width)]
    return sum([await each for each in begun])


@service.handler()
async def chain(context: restate.Context, length: int) -> int:
    reached = 0
    while reached < length:
        reached = await step(context, reached + 1)
    return reached


@contextlib.asynccontextmanager
async def connect(address: str, callers: int) -> AsyncIterator[Engine]:
    """`address` is the ingress URL and the admin URL, with a space between."""
    ingress, admin = address.split()
    listener = socket.create_server(("127.0.0.1", 0))
    endpoint = f"http://127.0.0.1:{listener.getsockname()[1]}"
    config = hypercorn.Config()
    config.bind, config.loglevel = [f"fd://{listener.detach()}"], "ERROR"
    config.h2_max_concurrent_streams = config.keep_alive_max_requests = 1_000_000
    async with aiohttp.ClientSession(raise_for_status=True) as http:
        serving = asyncio.create_task(hypercorn.asyncio.serve(restate.app([service]), config))

        async def post(url: str, body: object) -> int:
            async with http.post(url, json=body) as response:
                return await response.json()

        await post(f"{admin}/deployments", {"uri": endpoint, "force": True})
        yield Engine(*[functools.partial(post, f"{ingress}/Steps/{name}") for name in ("fanout", "chain")])
        serving.cancel()
