"""Machines that run a generated program, and tell the ledger what they see.

Every task returns its value beside its idempotency key, so that a consumer can ask whether what it was
handed is durable.
"""

import asyncio
import contextlib

from asyncflow import (
    Limit,
    Machine,
    Retry,
    RetryAfter,
    Skip,
    TaskFailed,
    WaitTimeout,
    add_branch,
    add_state,
    again,
    child,
    current,
    emit,
    fork,
    resource,
    sleep,
    timeout,
    wait,
)
from tests.simulation.ledger import Ledger
from tests.simulation.programs import Program, mix


class Passing(Exception):
    """The task's own retries get past it."""


class Broken(Exception):
    """It lasts until the operator mends the run."""


class Doomed(Exception):
    """It always happens, and is always handled."""


library = Machine("library")
# A frozen worker can make any attempt time out, so there must be plenty.
RETRY = Retry(attempts=100, delay=0.01, backoff=1, on=(Passing, TimeoutError))


def begin(name, id, *args):
    resource(Ledger).began(name, id, args)
    return resource(Program).steps[id]


def sealed(value):
    return {"key": current().idempotency_key, "value": value}


def opened(outcome):
    resource(Ledger).consumed(outcome)
    return outcome["value"]


def fail_at_first(failures):
    if current().attempt <= failures:
        raise Passing


@library.task(retry=RETRY, timeout=0.15)
async def work(id, x):
    step = begin("work", id, x)
    if step.seconds:
        await asyncio.sleep(step.seconds)
    fail_at_first(step.flaw == "raises")
    if step.flaw == "hangs" and current().attempt == 1:
        await asyncio.Event().wait()
    if step.flaw == "broken" and not resource(Ledger).mended:
        raise Broken
    return sealed(mix(id, x))


# Limits are taken from the outside in, and those of the inner tasks are never held while waiting, so none can deadlock.
LEAVES = Limit("leaves", at_once=2, rate=100, burst=2)
EACH_STEP = Limit("each step", at_once=1, per=lambda id, x: id)


@library.task(limits=[EACH_STEP, LEAVES])
async def limited(id, x):
    ledger = resource(Ledger)
    with ledger.holding(("each step", id), 1), ledger.holding("leaves", 2):
        outcome = await work.fn(id, x)
        if x % 3 == 0 and ledger.is_first_try():
            raise RetryAfter(0.03)
        return outcome


@library.task(retry=RETRY)
async def call(id, x):
    step = begin("call", id, x)
    value = await evaluate(step.body, x)
    fail_at_first(step.failures)
    return sealed(value)


remote = library.task(call.fn, name="remote", retry=RETRY, task_list="elsewhere")


@library.task(retry=RETRY, limits=[EACH_STEP])
async def exclusive(id, x):
    with resource(Ledger).holding(("each step", id), 1):
        return await call.fn(id, x)


@library.state
async def part(input):
    id, x = input
    return sealed(await evaluate(begin("part", id, x).body, x))


@library.task
async def doomed(id, x):
    await evaluate(begin("doomed", id, x).body, x)
    raise Doomed


@library.task
async def loop(id, x, values):
    step = begin("loop", id, x)
    values.append(await evaluate(step.body, x))
    return sealed(values) if len(values) == step.rounds else again(id, mix(x, values[-1]), values, after=step.after)


@library.task(retry=RETRY)
async def grow(id, x):
    step, name = begin("grow", id, x), f"added-{current().idempotency_key}"
    add_state(name, added, id, needs=f"go-{name}")
    emit(f"go-{name}", [x, current().idempotency_key])
    fail_at_first(step.failures)
    return sealed(name)


@library.task
async def added(id, emitted):
    x, asker = emitted
    step = begin("added", id, x, asker)
    opened({"key": asker, "value": current().state})
    return sealed(await evaluate(step.body, x))


def add_successor(step, item, x):
    if item + step.width < step.total:
        for _ in range(1 + step.identity):
            add_branch(remote_branch if step.remote else branch, item + step.width, step.id, x)


@library.task
async def adder(id, x, item):
    add_successor(begin("adder", id, x, item), item, x)
    return sealed(None)


@library.task(retry=RETRY)
async def branch(item, id, x):
    step = begin("branch", id, x, item)
    if item >= step.width:
        resource(Ledger).needs_finished("branch", id, (x, item - step.width))
    if step.adds_by_call:
        opened(await adder(id, x, item))
    else:
        add_successor(step, item, x)
    value = await evaluate(step.body, mix(x, item))
    fail_at_first(step.failures)
    if item in step.bad:
        raise Doomed(item)
    return sealed([item, value])


remote_branch = library.task(branch.fn, name="remote_branch", retry=RETRY, task_list="elsewhere")


@library.task
async def mark(id, x, what):
    begin("mark", id, x, what)
    await asyncio.sleep(0.005)
    return sealed(what)


def start(step, x):
    """The one durable call of a step that is not a block."""
    match step.kind:
        case "work":
            return (limited if step.flaw == "limited" else work)(step.id, x)
        case "call":
            return (remote if step.remote else exclusive if step.exclusive else call)(step.id, x)
        case "child":
            return child(library, [step.id, x])
        case "loop":
            return loop(step.id, x, [])
        case "grow":
            return grow(step.id, x)
        case "sleep":
            return sleep(step.seconds)
        case "wait":
            resource(Ledger).wants(step, x)
            return wait(*step.events, timeout=step.timeout)


def finish(step, x, outcome):
    if step.kind == "wait":
        return resource(Ledger).woke(step, x, "late" if isinstance(outcome, WaitTimeout) else outcome)
    if isinstance(outcome, BaseException):
        raise outcome
    return None if step.kind == "sleep" else opened(outcome)


async def evaluate(step, x):
    if step.kind in BLOCKS:
        return await BLOCKS[step.kind](step, x)
    try:
        outcome = await start(step, x)
    except WaitTimeout as late:
        outcome = late
    return finish(step, x, outcome)


async def series(step, x):
    values = []
    for each in step.parts:
        values.append(await evaluate(each, x))
        x = mix(x, values[-1])
        if step.pause:
            await asyncio.sleep(step.pause)
    return values


async def gather(step, x):
    may_be_late = any(each.kind == "wait" and each.timeout is not None for each in step.parts)
    if step.group and not may_be_late:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(start(each, x)) for each in step.parts]
        outcomes = [task.result() for task in tasks]
    else:
        outcomes = await asyncio.gather(*[start(each, x) for each in step.parts], return_exceptions=may_be_late)
    return [finish(each, x, outcome) for each, outcome in zip(step.parts, outcomes, strict=True)]


async def race(step, x):
    tasks = [asyncio.create_task(start(each, x)) for each in step.parts]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
            task.add_done_callback(lambda task: task.cancelled() or task.exception())
    if step.awaits_losers:
        await asyncio.wait(tasks)
    winner = min(map(tasks.index, done))
    value = finish(step.parts[winner], x, tasks[winner].exception() or tasks[winner].result())
    return resource(Ledger).chose(step, x, [winner, value])


async def within_time(step, x):
    try:
        async with timeout(step.seconds):
            value = [await evaluate(step.body, x)]
    except TimeoutError:
        # A retry of the run counts attempts anew, and what was handled once must be handled again.
        if step.escapes and current().attempt == 1 and not resource(Ledger).has_chosen(step, x):
            raise
        value = "expired"
    return resource(Ledger).chose(step, x, value)


async def guard(step, x):
    ledger, interrupted = resource(Ledger), False
    opened(await mark(step.id, x, "take"))
    debt = ledger.owes_clean_up(step, x)
    try:
        return await evaluate(step.body, x)
    except asyncio.CancelledError:
        interrupted = True
        raise
    finally:
        try:
            if step.finish:
                await evaluate(step.finish, x)
            opened(await mark(step.id, x, debt))
        except asyncio.CancelledError:
            # As in plain asyncio, a first cancel may land on the clean-up itself, and so may a timeout.
            if step.timed or (current().cancelled and not interrupted):
                ledger.excuse(debt)
            raise


async def catch(step, x):
    try:
        await doomed(step.id, x)
    except TaskFailed as failure:
        return failure.type


async def slowly(step, x):
    for item in range(step.width):
        if step.source == "durable":
            opened(await mark(step.id, x, item))
        else:
            await asyncio.sleep(0.004)
        yield item


def result_of(outcome):
    return [int(outcome.message), outcome.type] if isinstance(outcome, TaskFailed) else opened(outcome)


async def fork_join(step, x):
    items = {"list": list(range(step.width)), "generator": iter(range(step.width))}.get(step.source)
    joined = fork(
        remote_branch if step.remote else branch,
        slowly(step, x) if items is None else items,
        step.id,
        x,
        limit=step.limit,
        return_exceptions=step.tolerant,
        quorum=step.wanted if step.use == "quorum" else None,
        identity=int if step.identity else None,
    )
    ledger, results, extras = resource(Ledger), [], []
    if step.use in ("await", "quorum"):
        return ledger.chose(step, x, [[result_of(outcome) for outcome in await joined], extras])
    async with contextlib.aclosing(aiter(joined)) if step.id % 2 else contextlib.nullcontext(joined) as outcomes:
        async for outcome in outcomes:
            results.append(ledger.chose(step, (x, len(results)), result_of(outcome)))
            if step.each:
                extras.append(await evaluate(step.each, mix(x, results)))
            if step.use == "leave" and len(results) == step.wanted:
                break
    return [results, extras]


BLOCKS = {
    "series": series,
    "gather": gather,
    "race": race,
    "timeout": within_time,
    "guard": guard,
    "catch": catch,
    "fork": fork_join,
}


def declare(machine, state):
    async def run(*needs):
        x = mix([need and opened(need) for need in needs] if state.needs else needs[0])
        begin("state", state.body.id, x)
        if state.skip:
            raise Skip
        with resource(Ledger).holding(state.name, 1) if state.limit else contextlib.nullcontext():
            return sealed([await evaluate(state.body, x)])

    when = (lambda *_: False) if state.skip == "when" else None
    machine.state(run, name=state.name, needs=state.needs or Machine.INPUT, when=when, **state.limit)


def machine_for(program):
    machine = Machine("main")
    for state in program.states:
        declare(machine, state)
    return machine
