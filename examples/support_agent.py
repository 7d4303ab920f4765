"""A pydantic-ai agent that survives restarts, waits for a person's approval, and streams its replies.

    pip install pydantic-ai-slim
    python examples/support_agent.py

The glue comes first, and suits any agent. The model is a script that stands in for a provider's.
"""

import asyncio
import json
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from contextvars import ContextVar
from typing import Any

import pydantic_ai
from pydantic_ai import Agent, ModelRetry, RunContext
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.messages import (
    ModelMessage,
    ModelResponse,
    PartDeltaEvent,
    PartStartEvent,
    RetryPromptPart,
    TextPart,
    TextPartDelta,
    ToolCallPart,
    ToolReturnPart,
)
from pydantic_ai.models import Model, StreamedResponse
from pydantic_ai.models.function import AgentInfo, DeltaToolCall, DeltaToolCalls, FunctionModel
from pydantic_ai.models.wrapper import WrapperModel

from asyncflow import Event, Machine, Retry, Runtime, current, keyed, progress, resource, wait

support = Machine[str, str]("support")

# The glue.

# A request is not an argument, as its timestamps differ on a rerun, and each would store the conversation again.
request: ContextVar[Callable[[], AbstractAsyncContextManager[StreamedResponse]]] = ContextVar("request")


@support.task(retry=Retry(attempts=5, delay=2), timeout=120)
async def ask_model() -> ModelResponse:
    # After a failure or a crash the turn begins again, and a reader drops its earlier draft.
    turn, draft = current().state, uuid.uuid4().hex
    async with request.get()() as stream:
        async for event in stream:
            match event:
                case PartStartEvent(part=TextPart(text)) | PartDeltaEvent(delta=TextPartDelta(text)):
                    progress({"turn": turn, "draft": draft, "text": text})
        return stream.get()


class DurableModel(WrapperModel):
    async def request(self, *args: Any, **kwargs: Any) -> ModelResponse:
        request.set(lambda: self.wrapped.request_stream(*args, **kwargs))
        with keyed("model"):
            return await ask_model()


class DurableTools(AbstractCapability[Any]):
    async def wrap_tool_execute(self, ctx: RunContext[Any], *, call: ToolCallPart, **tool: Any) -> Any:
        with keyed(call.tool_call_id):
            return await tool["handler"](tool["args"])


# The agent. Its tools are tasks.

PRICES = {"A1": 30, "B2": 45}


def approval(order: str) -> Event[bool]:
    return Event(f"approve {order}", bool)


@support.task(raises=ModelRetry, timeout=30)
async def look_up(order: str) -> str:
    """Say what an order cost."""
    if order not in PRICES:
        raise ModelRetry(f"There is no order {order}.")
    return f"{order} cost {PRICES[order]}."


@support.task(retry=Retry(attempts=5))
async def pay_back(order: str) -> None:
    """Stands for a call to a payment provider, which would be given `current().idempotency_key`."""


@support.task
async def refund(order: str) -> str:
    """Refund an order, if a person approves."""
    if not await wait(approval(order)):
        return f"I may not refund {order}."
    await pay_back(order)
    return f"I have refunded {order}."


agent = Agent(tools=[look_up, refund], capabilities=[DurableTools()])


@support.state
async def answer(question: str) -> str:
    return (await agent.run(question, model=DurableModel(resource(Model)))).output


async def scripted(messages: list[ModelMessage], info: AgentInfo) -> AsyncIterator[str | DeltaToolCalls]:
    """Looks up each order that the question names, refunds the last, and says what its tools said."""
    orders = [word for word in str(getattr(messages[0].parts[-1], "content", "")).split() if word[-1].isdigit()]
    parts = [part for message in messages for part in message.parts]
    said = [str(part.content) for part in parts if isinstance(part, ToolReturnPart | RetryPromptPart)]
    if not said:
        yield {n: DeltaToolCall("look_up", json.dumps({"order": order})) for n, order in enumerate(orders)}
    elif len(said) == len(orders):
        yield {0: DeltaToolCall("refund", json.dumps({"order": orders[-1]}))}
    else:
        for n, word in enumerate(" ".join(said).split()):
            yield f" {word}" if n else word


async def main() -> None:
    pydantic_ai.BANNER_ENABLED = False  # and with it the check for updates
    model = FunctionModel(stream_function=scripted)
    async with Runtime(support, store="memory://", resources={Model: model}) as runtime:
        run = await runtime.start(support, "I have A1 and want my money back for B2")
        await run.until_waiting()
        print((await run.describe()).reason)
        await run.signal(approval("B2"), True)
        async for token in run.progress():
            print(token["text"], end="", flush=True)
        print()


if __name__ == "__main__":
    asyncio.run(main())
