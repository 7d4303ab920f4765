"""LangGraph: `Send` for the fork, and `durability="sync"` so that a step is stored before the next begins."""

import contextlib
import operator
import os
import uuid
from collections.abc import AsyncIterator
from typing import Annotated, Any, TypedDict

from langgraph.graph import END, START, StateGraph
from langgraph.types import Send

from benchmarks.peers.workloads import Engine


class Progress(TypedDict):
    size: int
    total: Annotated[int, operator.add]


async def scatter(progress: Progress) -> list[Send]:
    return [Send("branch", number) for number in range(progress["size"])]


async def branch(number: int) -> dict[str, int]:
    return {"total": number}


async def link(progress: Progress) -> dict[str, int]:
    return {"total": 1}


async def after_link(progress: Progress) -> str:
    return END if progress["total"] == progress["size"] else "link"


def open_saver(address: str) -> contextlib.AbstractAsyncContextManager[Any]:
    if address.startswith("sqlite"):
        from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

        return AsyncSqliteSaver.from_conn_string(address.removeprefix("sqlite:///"))
    if address.startswith("postgres"):
        from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver

        return AsyncPostgresSaver.from_conn_string(address)
    return contextlib.nullcontext()


@contextlib.asynccontextmanager
async def connect(address: str, callers: int) -> AsyncIterator[Engine]:
    os.environ["LANGSMITH_TRACING_V2"] = "false"  # the first of the names that it looks at
    wide, long = StateGraph(Progress), StateGraph(Progress)
    wide.add_node(branch).add_conditional_edges(START, scatter)
    long.add_node(link).add_edge(START, "link").add_conditional_edges("link", after_link)
    async with open_saver(address) as saver:
        if saver:
            await saver.setup()
        wide_graph, long_graph = wide.compile(saver), long.compile(saver)

        async def run(graph: Any, size: int) -> int:
            config = {"configurable": {"thread_id": str(uuid.uuid4())}, "recursion_limit": size + 10}
            ending = await graph.ainvoke({"size": size, "total": 0}, config, durability="sync" if saver else None)
            return ending["total"]

        yield Engine(lambda width: run(wide_graph, width), lambda length: run(long_graph, length))
