"""`Asked.reply`. Like `now`, it is a timer that is due as it is set, which gives it a place in the order of calls."""

from asyncflow.client import entries
from asyncflow.core import records as r
from asyncflow.core.state import OPEN, WAIT
from asyncflow.machine.context import Call
from asyncflow.runtime.attempt.scope import Scope
from asyncflow.runtime.durable.waits import new_timer
from asyncflow.runtime.replay.calls import Calls


def reply(scope: Scope, ticket: str, value: bytes) -> Call:
    calls = scope.open_calls()
    timer = new_timer(calls, "reply", f"reply:{ticket}", calls.run.services.clock.time())
    return calls.promise(timer.path, _reply(calls, timer, scope.home, r.Replied(scope.node.path, ticket, value)))


async def _reply(calls: Calls, timer: r.Waiting, home: str, replied: r.Replied) -> None:
    run, node = calls.run, await calls.enter(timer, WAIT)
    # The reply comes first, so no history has the call without it. A rematch may have given the call another's timer.
    if node is None or node.matched:
        run.record(replied)
        run.journal.put(entries.reply(home, replied))
    if node is None:
        run.record(timer)
        node = run.state.nodes[timer.path]
    waiter = calls.expect(node)
    if node.status == OPEN:
        run.end_wait(r.Woke(node.path))
    await calls.outcome(node, waiter)
