"""An agent loop: ask a model, run the tools that it calls in parallel, and go round with `again`.

Each reply and each tool result is recorded, so a restart pays for none of them twice. `again` forgets the
calls of a finished turn, so resuming does not replay the turns before it.

    python examples/agent.py
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from asyncflow import Machine, Retry, Runtime, again, fork


@dataclass(frozen=True)
class ToolCall:
    tool: str
    arguments: list[str]


@dataclass(frozen=True)
class Message:
    role: Literal["user", "model", "tool"]
    text: str = ""
    calls: list[ToolCall] = field(default_factory=list)


MOST_TURNS = 8
PRICES = {"tea": 4, "scones": 6, "jam": 3}


def price(item: str) -> str:
    if item not in PRICES:
        raise LookupError(f"the shop has no {item}")
    return str(PRICES[item])


def add(*numbers: str) -> str:
    return str(sum(map(int, numbers)))


TOOLS: dict[str, Callable[..., str]] = {"price": price, "add": add}


def toy_model(messages: list[Message]) -> Message:
    """Stands for a language model. It looks up each item in the question, adds up the prices, and answers."""
    asked = [message.calls[0].tool for message in messages if message.calls]
    if not asked:
        items = messages[0].text.partition(":")[2].strip(" ?").split(",")
        return Message("model", calls=[ToolCall("price", [item.strip()]) for item in items])
    results = [message.text for message in messages if message.role == "tool"]
    if asked[-1] == "price":
        return Message("model", calls=[ToolCall("add", [text for text in results if text.isdigit()])])
    troubles = [f"Sorry, {text}." for text in results if not text.isdigit()]
    return Message("model", " ".join([f"That comes to {results[-1]}.", *troubles]))


agent = Machine[str, str]("agent")


@agent.task(retry=Retry(attempts=5, delay=10), timeout=120)
async def ask_model(messages: list[Message]) -> Message:
    return toy_model(messages)


@agent.task(timeout=30, raises=LookupError)
def use_tool(call: ToolCall) -> str:
    return TOOLS[call.tool](*call.arguments)


@agent.state
async def prompt(question: str) -> list[Message]:
    return [Message("user", question)]


@agent.state(needs=(prompt,))
async def converse(messages: list[Message], turn: int = 1) -> str:
    reply = await ask_model(messages)
    if not reply.calls:
        return reply.text
    if turn == MOST_TURNS:
        raise RuntimeError(f"the model has no answer after {turn} turns")
    # A tool's failure is news for the model, not the end of the run.
    results = await fork(use_tool, reply.calls, return_exceptions=True)
    messages += [reply, *(Message("tool", str(result)) for result in results)]
    return again(messages, turn + 1)


async def main() -> None:
    question = "What do these cost together: tea, scones, jam, caviar?"
    print(question)
    async with Runtime(agent, store="memory://") as runtime:
        print(await runtime.run(agent, question))


if __name__ == "__main__":
    asyncio.run(main())
