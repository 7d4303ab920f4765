import asyncio
from datetime import timedelta
from unittest.mock import AsyncMock

import pytest

from asyncflow import RunFailed
from examples.agent import MOST_TURNS, Message, ToolCall, agent, ask_model, use_tool

QUESTION = "What do these cost together: tea, jam, caviar?"
ANSWER = "That comes to 7. Sorry, the shop has no caviar."


async def test_the_tools_of_a_turn_run_in_parallel(asyncflow_runtime):
    all_three = asyncio.Barrier(3)

    async def meet(call):
        await all_three.wait()
        return call.tool

    calls = Message("model", calls=[ToolCall(name, []) for name in "abc"])
    model = AsyncMock(side_effect=[calls, Message("model", "done")])
    runtime = await asyncflow_runtime(agent, overrides={ask_model: model, use_tool: meet})
    assert await runtime.run(agent, "go") == "done"
    model.assert_awaited_with([Message("user", "go"), calls, *(Message("tool", name) for name in "abc")])


async def test_an_overloaded_model_is_asked_again_after_a_pause(asyncflow_runtime, asyncflow_clock):
    model = AsyncMock(side_effect=[ConnectionError, Message("model", "hello")])
    runtime = await asyncflow_runtime(agent, overrides={ask_model: model})
    run = await runtime.start(agent, "hello")
    await asyncflow_clock.advance(timedelta(seconds=8))
    assert model.await_count == 1
    await asyncflow_clock.advance(timedelta(seconds=2))
    assert model.await_count == 2
    assert await run.result() == "hello"


async def test_a_model_that_never_answers_is_stopped(asyncflow_runtime):
    model = AsyncMock(return_value=Message("model", calls=[ToolCall("price", ["tea"])]))
    runtime = await asyncflow_runtime(agent, overrides={ask_model: model})
    with pytest.raises(RunFailed, match="no answer"):
        await runtime.run(agent, QUESTION)
    assert model.await_count == MOST_TURNS


async def test_it_survives_a_crash_anywhere(asyncflow_crash_test):
    assert await asyncflow_crash_test(agent, QUESTION) == ANSWER


def test_the_script(script):
    assert script("agent.py")[-1] == "That comes to 13. Sorry, the shop has no caviar."
