"""A run that this runtime owns and holds in memory.

It starts what the fold says is ready, folds in mail and deadlines, and leaves when the run ends,
parks, is blocked or is lost. Leaving always fences first and cancels second, so nothing that the
cancelled code does on its way out is recorded.
"""

from __future__ import annotations

import asyncio
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, TypeVarTuple, cast

from asyncflow.client.committer import patiently
from asyncflow.core import records as r
from asyncflow.core.events import matches
from asyncflow.core.names import INPUT, parent_of, show, storable
from asyncflow.core.state import CHILD, DONE, JOIN, OPEN, WAIT, Node
from asyncflow.core.verdict import verdict
from asyncflow.errors import StrategyError
from asyncflow.history.pages import StoredSource
from asyncflow.history.reader import DamagedHistory, Reader
from asyncflow.history.restore import restore
from asyncflow.logs import about, log
from asyncflow.runtime import arguments, invocation, remote
from asyncflow.runtime.attempt import Attempt
from asyncflow.runtime.children import ChildRun
from asyncflow.runtime.forking import Forking
from asyncflow.runtime.join import Join
from asyncflow.runtime.journal import Journal
from asyncflow.runtime.mailbox import Mailbox
from asyncflow.runtime.quarantine import SUSPECT
from asyncflow.runtime.scope import Scope
from asyncflow.runtime.shares import Shares
from asyncflow.runtime.timers import Timers
from asyncflow.stores.protocol import Batch, Mail, Row, Status

if TYPE_CHECKING:
    from asyncflow.runtime.host import Host


_NARROW = 32
"""A run with more than this in progress is costly to look over, and to rerun, so it is slower to rest and park."""
_FIRED_AT_ONCE = 1000

R = TypeVar("R")
Ts = TypeVarTuple("Ts")


class Live(Protocol):
    def on_cancel(self) -> None: ...
    def is_idle(self) -> bool: ...
    def stop(self) -> None: ...


class Resident(Journal):
    call = staticmethod(invocation.call)
    fork = Forking

    held_back = False
    """Work was left unstarted because the runtime is stopping."""
    missed_mail = is_news = False
    _mailbox: Mailbox | None = None
    _unfired = 0

    def __init__(self, host: Host, id: str, queue: str, epoch: int, seq: int) -> None:
        super().__init__(host, id, epoch, seq)
        self.queue = queue
        self.plan, self.task_list = host.queues[queue]
        self.live: dict[str, Live] = {}
        self.closed: r.Closed | None = None
        self.pins = 0
        """Attempts that hold or await a place under a task's `limit` or `rate`."""
        self._timers: Timers | None = None
        self._loading: asyncio.Task[None] | None = None
        self._checking = False
        self.children: dict[str, list[ChildRun]] = {}

    @functools.cached_property
    def reader(self) -> Reader:
        return Reader(self.host.read_patiently, self.id)

    @functools.cached_property
    def shares(self) -> defaultdict[int, Shares]:
        """By depth."""
        return defaultdict(functools.partial(Shares, self.host))

    def source(self, head: int) -> StoredSource:
        task_list = self.task_list
        return StoredSource(self.reader, self.host.codec, head, self.epoch, task_list.name, task_list.identity)

    def spawn(self, work: Callable[[*Ts], Coroutine[Any, Any, None]], *args: *Ts) -> asyncio.Task[None]:
        return self.host.spawn(self._guarded(work, *args), None)

    async def _guarded(self, work: Callable[[*Ts], Coroutine[Any, Any, None]], *args: *Ts) -> None:
        try:
            await work(*args)
        except Exception as error:
            self.broke(error)

    def guard(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            self.broke(error)

    # Arriving.

    def load(self, row: Row, batches: list[Batch], now: float | None) -> None:
        """`now` is the time up to which all its mail is on its way, if it is."""
        self._loading = self.spawn(self._load, row, batches, now)

    async def _load(self, row: Row, batches: list[Batch], now: float | None) -> None:
        checkpoint = await patiently(self.host.store.checkpoint, self.id) if row.checkpoint else None
        self.reader.keep(batches)
        state = await restore(checkpoint, self.task_list.read_strategy, self.source(row.seq))
        await self.checkpoints.loaded(checkpoint, state, self.reader.bytes_read)
        if row.crashes >= SUSPECT:
            await self.committer.drained()  # the other suspects must be back in the store first
        self.state = state
        if not state.declared:
            at_home = self.queue == self.plan.name
            self.write(self.plan.declared if at_home else remote.assignment(state.first[INPUT].value or b""))
        while state.rejectable and (unreadable := arguments.rejectable_need(self)):
            self.reject(unreadable[0], await self.recall(unreadable[1]))
        for node in state.nodes.values():
            if node.kind == WAIT:
                self.arm(node)
        self._loading = None
        if self._mailbox is not None:
            self._mailbox.fold_into(self, math.inf if now is None else now)
        if missing := self.plan.missing(state):
            self.block(missing)
            return
        if now is not None:
            self.expire(now)
        self.host.unflushed[self] = None  # the store must hear that it is no longer due
        self.react()
        self.check_idle_soon()

    def receive(self, mail: list[Mail], now: float) -> None:
        self._mailbox = self._mailbox or Mailbox()
        self._mailbox.add(mail, self.folded_mail())
        if self.fenced:
            self.missed_mail = True
        elif self._mailbox.unread and self._loading is None:
            self.rouse()
            self._mailbox.fold_into(self, now)
            self.react()
            self.check_idle_soon()

    # Acting on the state.

    def react(self) -> None:
        """Do what the latest records call for."""
        if self.fenced:
            return
        state, agenda = self.state, self.state.agenda
        if agenda.stirred:
            self.wake_waiters()
        if agenda.cancelled:
            cancelled, agenda.cancelled = agenda.cancelled, []
            for path in cancelled:
                if path in self.live:
                    self.live[path].on_cancel()
                elif not parent_of(path):
                    agenda.ready.append(path)
        if agenda.ready:
            ready, agenda.ready = agenda.ready, []
            self.after(functools.partial(self.fire, ready))
        if not state.active:
            if closed := verdict(state):
                self._close(closed)
            else:
                self.check_idle_soon()

    def wake_waiters(self) -> None:
        for woke in () if self.fenced else matches(self.state):
            self.wake(woke)

    def wake(self, woke: r.Woke) -> None:
        self.write(woke)
        self.after(functools.partial(self._tell_waiter, self.state.nodes[woke.path], self.state.seq))

    def _tell_waiter(self, wait: Node, seq: int) -> None:
        scope = self.live.get(wait.parent)
        turns = scope.calls.turns if isinstance(scope, Scope) and scope.calls else None
        if turns and wait.path in turns.waiting and (wait.status, wait.settled, wait.abandoned) == (DONE, seq, 0):
            turns.offer(turns.waiting[wait.path], seq, None)

    def fire(self, paths: list[str]) -> None:
        state, host, settled = self.state, self.host, False
        if len(paths) > _FIRED_AT_ONCE and not self.fenced:
            self._unfired += 1
            self.spawn(self._fire_in_turns, paths)
            return
        for path in paths:
            node = state.nodes.get(path)
            if node is None or node.status != OPEN or path in self.live or self.fenced:
                continue
            if host.draining:
                self.held_back = True
            elif state.start_at is not None and state.start_at > host.clock.time() and not state.cancelled:
                self.timers.gate(path, state.start_at)
            elif node.kind == CHILD:
                ChildRun(self, node, None).start()
            elif node.needs and all([state.first[name].value is None for name in node.needs]):
                self.write(r.Skipped(path))
                settled = True
            elif (signature := self.plan.find(node.task)) is not None:
                Attempt(self, node, None, signature, self._state_ended).start(host.context.copy())
        if settled:
            self.flush()
            self.react()

    async def _fire_in_turns(self, paths: list[str]) -> None:
        for start in range(0, len(paths), _FIRED_AT_ONCE):
            self.fire(paths[start : start + _FIRED_AT_ONCE])
            await asyncio.sleep(0)
        self._unfired -= 1
        self.check_idle_soon()

    def _state_ended(self, node: Node, record: r.Record | None) -> None:
        self.flush()

    def revive(self, node: Node, scope: Scope) -> None:
        """Start a cancelled call that is not executing, so that it can clean up."""
        assert scope.calls is not None
        if node.kind == CHILD:
            ChildRun(self, node, scope.calls).start()
        elif (signature := self.plan.find(node.task)) is None:
            self.write(dropped := r.Stopped(node.path, dropped=True))  # its code is gone, and its clean-up with it
            scope.calls.ended(node, dropped)
            self.react()
        elif node.kind == JOIN:
            Join(scope.calls, node, None, None).start()
        else:
            Attempt(self, node, scope, signature, scope.calls.ended).start()

    def reject(self, rejected: r.Rejected, signal: r.Record) -> None:
        log.warning("run %r rejected a signal %r: %s", self.id, rejected.event, rejected.reason, extra=about(self.id))
        self.write(rejected)
        if isinstance(signal, r.Signalled) and signal.key is not None:
            self.free_key(signal.key)

    def report(self, record: r.Reported) -> None:
        if self.state.origin is None:
            self.write(record)
            self.flush()
        elif not self.fenced:
            self.host.post(self.state.origin.run_id, record)

    async def recall(self, seq: int, kind: type[R] | None = None) -> R:
        """A record from the history."""
        if seq > self.stored:
            await self.durable()
        try:
            return cast(R, await self.reader.get(seq))
        except DamagedHistory as error:
            raise self.block(str(error)) from None

    async def outcome_of(self, node: Node, known: r.Record | None) -> r.Record:
        return await self.recall(node.settled) if known is None else known

    # Time.

    @property
    def timers(self) -> Timers:
        self._timers = self._timers or Timers(self)
        return self._timers

    def arm(self, wait: Node) -> None:
        if wait.due is not None and wait.status == OPEN and not wait.aside:
            self.timers.arm(wait)

    def expire(self, now: float) -> None:
        if self._timers is not None:
            self._timers.expire(now)

    # Resting and leaving.

    def check_idle_soon(self, however_wide: bool = False) -> None:
        may_rest = (
            self._timers or self.state.waiters or self.children or self.pins or not self.live or self.host.draining
        )
        if not may_rest or self._checking or self.idle or self.fenced:
            return
        if len(self.live) > _NARROW and not however_wide:
            self.host.restless[self] = None
        else:
            self._checking = True
            self.host.loop.call_soon(self._check_idle)

    def is_at_rest(self) -> bool:
        if self._acks or self._unfired or self._loading is not None:
            return False
        return all(each.is_idle() for each in reversed(self.live.values()))

    def _check_idle(self) -> None:
        self._checking = False
        if self.idle or self.fenced:
            return
        if not self.is_at_rest():
            self.host.restless[self] = None
            return
        self.idle, self.status, self.due = True, "waiting", self._timers.earliest() if self._timers else None
        if self._timers:
            self._timers.wind()
        self.flush()
        awaits_others = self.state.waiters or self.children or (self.state.pending and not self.live)
        self.host.rests(self, only_timers=not awaits_others and len(self.live) <= _NARROW)

    def park(self) -> None:
        if not self.is_at_rest():
            self.rouse()
            self.flush()
        elif self.held_back or self.pins:
            self.leave("running", due=0.0)
        else:
            self.leave("waiting", due=self.due)

    def _close(self, closed: r.Closed) -> None:
        self.is_news = closed.failure is None or not self.state.closed_as_failed
        self.write(closed)
        self.closed = closed
        reason = None if closed.failure is None else storable(str(closed.failure.as_error()), 2000)
        if closed.failure is not None and self.is_news and self.state.origin is None:
            log.warning("run %r: %s", self.id, reason, extra=about(self.id, closed.failure.state))
        self.leave(closed.status, reason)

    def leave(self, status: Status, reason: str | None = None, due: float | None = None) -> None:
        """Fence the run, cancel its code, and release it with the next commit."""
        if not self.fenced:
            self.status, self.reason, self.due, self.release = status, reason, due, True
            self._fence()
            self.flush()

    def _fence(self) -> None:
        self.fenced, self.idle = True, False
        self.host.stirs(self.id)
        self.host.restless.pop(self, None)
        if self._timers is not None:
            self._timers.wind()
            self._timers = None
        if self._loading is not None:
            self._loading.cancel()
        live, self.live = self.live, {}
        for each in live.values():
            each.stop()

    def left(self, accepted: bool) -> None:
        if self.live or not self.release:  # or `leave` has done it
            self._fence()
        self.host.lost_or_released(self, accepted)

    def is_doomed(self) -> bool:
        """Whether the run is fenced. If the whole loop is being cancelled, it is fenced now."""
        if not self.fenced and self.host.is_cancelled():
            self.leave("running", due=0.0)
        return self.fenced

    def block(self, reason: str) -> asyncio.CancelledError:
        """Stop until fitting code is deployed. Gives what to raise, which `except Exception` cannot swallow."""
        if not self.fenced:
            log.error("run %r is blocked: %s", self.id, reason, extra=about(self.id))
        self.leave("blocked", storable(reason, 2000))
        return asyncio.CancelledError()

    def mismatch(self, path: str, how: str) -> asyncio.CancelledError:
        return self.block(
            f"ReplayMismatch at {show(path)!r}: {how}. Run it on code that makes the recorded calls, guarding a change "
            f"with patched(), or use retry(rematch=True) to match them by task and arguments"
        )

    def unreadable(self, event: str, error: Exception) -> asyncio.CancelledError:
        return self.block(
            f"the signal {event!r} fitted its type at the sender, but the code here cannot read it: {error}. "
            f"Deploy code that can, or reject it with retry(force=True)"
        )

    def stale(self, path: str, error: Exception) -> asyncio.CancelledError:
        return self.block(
            f"what is stored for {show(path)!r} no longer fits the code: {error}. "
            f"Run it on code that it fits, or rewind() its state"
        )

    def broke(self, error: Exception) -> None:
        if not isinstance(error, StrategyError | DamagedHistory) and not self.fenced:
            log.error("asyncflow failed while executing run %r", self.id, exc_info=error, extra=about(self.id))
        self.block(f"{type(error).__name__}: {error}")
