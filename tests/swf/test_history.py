"""Strategies and queries over SWF's pages."""

import asyncio
from datetime import UTC, datetime

import pytest

from asyncflow import HistoryPage, IncompleteHistory, ReadAllEvents, ReadFirstPage, StrategyError, TaskList
from asyncflow.swf import decision
from asyncflow.swf.events import OPENINGS, ends_work, opening_of, parse
from tests.history.strategies import BAD, answer, two_pages
from tests.support import eventually
from tests.swf.proxy import GET, MODEL, NEXT_PAGE, POLL, RESPOND

one_loop = pytest.mark.asyncio(loop_factories=["asyncio"])


def pack(id):
    return decision("ScheduleActivityTask", activityId=id, activityType={"name": "pack", "version": "1"})


async def decide(swf, decider, strategy=ReadAllEvents()):  # noqa: B008
    """Give one decision task to `decider`, answer it with no decisions, and return what it found."""
    found = asyncio.get_running_loop().create_future()

    async def once(task):
        if not found.done():
            found.set_result((await asyncio.gather(decider(task.history), return_exceptions=True))[0])
        return []

    async with swf.host(once, task_list=TaskList(read_strategy=strategy)):
        return await found


@pytest.mark.parametrize("strategy", [ReadAllEvents(5), ReadFirstPage(8), two_pages], ids=["all", "first", "custom"])
async def test_a_workflow_of_several_pages_completes_under_every_strategy(swf, strategy):
    async def decider(task):
        bags = int(await task.history.input())
        packed = [event.state for event in await task.history.new_events() if event.kind == "ActivityTaskCompleted"]
        number = int(packed[-1]) + 1 if packed else 0
        return [pack(str(number)) if number < bags else decision("CompleteWorkflowExecution", result=f"{number} bags")]

    execution = await swf.start(input="4")
    async with swf.host(decider, task_list=TaskList(read_strategy=strategy)):
        for _ in range(4):
            await swf.work()
        assert await swf.result(execution) == "4 bags"
    assert len(await swf.events(execution)) > 25
    assert swf.proxy.calls[GET]
    assert {call["maximumPageSize"] for call in swf.proxy.calls[POLL][1:]} == {getattr(strategy, "page_size", 4)}
    assert bool(swf.proxy.calls[NEXT_PAGE]) == (strategy != ReadFirstPage(8))


@one_loop
@pytest.mark.parametrize("empty_pages", [False, True])
async def test_short_pages_arrive_whole_and_in_order_and_none_is_fetched_twice(swf, empty_pages):
    swf.proxy.longest_page, swf.proxy.empty_pages = 3, empty_pages
    await swf.start(signals=10)

    async def ask(history):
        return await asyncio.gather(history.all_events(), history.all_events(), history.new_events(), history.input())

    events, again, new, input = await decide(swf, ask, ReadAllEvents(5000))
    assert events == again == new
    assert [event.seq for event in events] == list(range(1, len(events) + 1))
    assert [event.state for event in events if event.state] == [f"s{number}" for number in range(10)]
    assert (events[0].kind, events[-1].kind, input) == ("WorkflowExecutionStarted", "DecisionTaskStarted", None)
    assert events[0].time <= datetime.now(UTC)
    tokens = [call["nextPageToken"] for call in swf.proxy.calls[NEXT_PAGE]]
    assert len(tokens) == len(set(tokens)) >= 4


@one_loop
async def test_the_first_page_costs_one_call_and_the_input_one_more(swf):
    await swf.start(signals=10, input="order")

    async def ask(history):
        return await history.input(), await history.input(), await answer(history.all_events())

    assert await decide(swf, ask, ReadFirstPage(3)) == ("order", "order", IncompleteHistory)
    assert (len(swf.proxy.calls[NEXT_PAGE]), len(swf.proxy.calls[GET])) == (0, 1)


@one_loop
async def test_every_query_is_right_or_incomplete_at_every_page_size(swf):
    reach, answers = 0, []
    script = [
        [pack("a"), decision("RecordMarker", markerName="note", details="hello")],
        [pack("again")],
        [pack("b"), decision("StartTimer", timerId="t", startToFireTimeout="1")],
        [],
    ]

    async def shortened(source):
        yield await source.page(size=reach)

    async def kind(history, name):
        return getattr(await history.last_event(name), "kind", None)

    async def kinds(history, name):
        return [event.kind.removeprefix("ActivityTask") for event in await history.all_events(name)]

    async def decider(task):
        nonlocal reach
        if script:
            return script.pop(0)
        h = task.history
        for reach in range(1, 40):  # noqa: B007
            queries = [h.is_active(name) for name in ("a", "b", "pack", "t", "never")]
            queries += [h.attempts(name) for name in ("a", "b", "pack", "t")]
            queries += [kind(h, name) for name in ("a", "b", "t", "note", "go", "never")]
            answers.append([await answer(query) for query in (*queries, kinds(h, "pack"))])
        return []

    await swf.start()
    async with swf.host(decider, task_list=TaskList(read_strategy=shortened)):
        await swf.work(fail=True)
        await swf.work()
        await eventually(lambda: len(swf.proxy.calls[RESPOND]) == 4 and swf.proxy.open_polls)
        await swf.signal("w", "go")
        await eventually(lambda: len(answers) == 39)
    right = [False, True, True, False, False, 1, 1, 3, 1]
    right += ["ActivityTaskFailed", "ActivityTaskScheduled", "TimerFired", "MarkerRecorded"]
    right += ["WorkflowExecutionSignaled", None]
    right += [["Scheduled", "Started", "Failed", "Scheduled", "Started", "Completed", "Scheduled"]]
    assert answers[0] == [IncompleteHistory] * len(right)
    assert answers[-1] == right
    for each in answers:
        assert all(given in (wanted, IncompleteHistory) for given, wanted in zip(each, right, strict=True))
    assert any(each[11] == "TimerFired" and each[5] is IncompleteHistory for each in answers)


@one_loop
async def test_bad_strategies_meet_the_same_checks(swf):
    strategies = list(BAD)

    async def ask(history):
        errors = []
        while strategies:
            with pytest.raises(StrategyError) as caught:
                await history.all_events()
            errors.append(str(caught.value))
            strategies.pop(0)
        return errors

    await swf.start(signals=10)
    errors = await decide(swf, ask, lambda source: strategies[0](source))
    assert [error for error, reason in zip(errors, BAD.values(), strict=True) if reason not in error] == []


@one_loop
async def test_tokens_and_events_of_another_task_are_refused(swf):
    pages = []

    async def keeps(source):
        pages.append(await source.page(size=2))
        yield pages[0]

    async def reuses_the_token(source):
        yield await source.page(token=pages[0].next_token)

    async def reuses_the_events(source):
        yield HistoryPage(pages[0].events)

    await swf.start("first")
    await decide(swf, lambda history: history.all_events(), keeps)
    for strategy, reason in (reuses_the_token, "not a page token"), (reuses_the_events, "not from its source"):
        await eventually(lambda: not swf.proxy.open_polls)
        await swf.start(strategy.__name__)
        error = await decide(swf, lambda history: history.all_events(), strategy)
        assert isinstance(error, StrategyError)
        assert reason in str(error)


def test_every_kind_in_the_model_is_named_or_points_to_its_opening():
    """moto has neither child workflows nor Lambda functions, so their events are made from botocore's model."""
    shape = MODEL.shape_for("HistoryEvent")
    events = {}
    for kind in shape.members["eventType"].enum:
        key = f"{kind[0].lower()}{kind[1:]}EventAttributes"
        samples = {"long": 1, "structure": {"name": "type"}}
        value = {name: samples.get(member.type_name, name) for name, member in shape.members[key].members.items()}
        events[kind] = parse({"eventId": 2, "eventType": kind, "eventTimestamp": None, key: value})
    assert {kind: (events[kind].state, events[kind].type_name) for kind in OPENINGS} == {
        "ActivityTaskScheduled": ("activityId", "type"),
        "LambdaFunctionScheduled": ("id", "name"),
        "StartChildWorkflowExecutionInitiated": ("workflowId", "type"),
        "TimerStarted": ("timerId", None),
    }
    for kind, event in events.items():
        if kind.startswith(("ActivityTask", "ChildWorkflow", "Lambda", "Timer", "Marker")):
            assert event.state or opening_of(event), kind
        if opening_of(event):
            assert ends_work(event) != kind.endswith(("Started", "Signaled", "Requested")), kind


def test_every_decision_in_the_model_has_its_attributes_where_expected():
    shape = MODEL.shape_for("Decision")
    assert {key for kind in shape.members["decisionType"].enum for key in decision(kind)} == set(shape.members)
