"""An event loop in virtual time, on which several pretend processes run.

Every callback belongs to the process that scheduled it. A frozen process's callbacks are held back until it
thaws, and a killed one's for good, so its `finally` blocks no more run than they would after `kill -9`.
"""

import asyncio
import contextlib
import itertools
from heapq import heappop, heappush

MOST_TURNS = 300_000


class Stuck(Exception):
    """The loop spins, or has nothing left to wait for."""


class Process:
    def __init__(self, name):
        self.name = name
        self.stopped = self.dead = False
        self.held = []
        self.tasks = {}


class _Task(asyncio.Task):
    """asyncio and anyio keep tasks in sets, whose order would otherwise follow memory addresses."""

    def __init__(self, number, coroutine, **options):
        self._number = number
        super().__init__(coroutine, **options)

    def __hash__(self):
        return self._number


class _Handle(asyncio.Handle):
    __slots__ = ("process",)


class _TimerHandle(asyncio.TimerHandle):
    __slots__ = ("number", "process")

    def __lt__(self, other):
        return self._when < other._when or (self._when == other._when and self.number < other.number)


class VirtualLoop(asyncio.BaseEventLoop):
    def __init__(self, turn_seconds):
        super().__init__()
        self.set_debug(False)
        self.now = 0.0
        self.process = self.outside = Process("outside")
        self._turn_seconds, self._turns = turn_seconds, 0
        self._numbers = itertools.count()

    def time(self):
        return self.now

    def call_soon(self, callback, *args, context=None):
        handle = _Handle(callback, args, self, context)
        handle.process = self.process
        self._ready.append(handle)
        return handle

    call_soon_threadsafe = call_soon

    def call_at(self, when, callback, *args, context=None):
        handle = _TimerHandle(when, callback, args, self, context)
        handle.number, handle.process = next(self._numbers), self.process
        heappush(self._scheduled, handle)
        return handle

    def create_task(self, coroutine, **options):
        task, tasks = _Task(next(self._numbers), coroutine, loop=self, **options), self.process.tasks
        tasks[task] = None
        task.add_done_callback(tasks.pop)
        return task

    @contextlib.contextmanager
    def inside(self, process):
        outer, self.process = self.process, process
        try:
            yield
        finally:
            self.process = outer

    def thaw(self, process):
        if not process.dead:
            process.stopped = False
            self._ready += process.held
            process.held.clear()

    def unwind(self, processes):
        """Let every coroutine end, those of the dead too, so that none is left for the garbage collector."""

        async def cancel_all():
            for process in processes:
                process.dead = False
                self.thaw(process)
            await asyncio.sleep(0)
            while tasks := [task for each in (*processes, self.outside) for task in each.tasks if task is not last]:
                for task in tasks:
                    task.cancel()
                for _ in range(4):
                    await asyncio.sleep(0)

        self._turns, self.process = 0, self.outside
        self.run_until_complete(last := self.create_task(cancel_all()))

    def _run_once(self):
        soon, later = self._ready, self._scheduled
        self._turns += 1
        if self._turns > MOST_TURNS or not (soon or later):
            raise Stuck(f"no end after {self._turns} turns of the loop")
        self.now = (self.now if soon else max(self.now, later[0].when())) + self._turn_seconds
        while later and later[0].when() <= self.now:
            soon.append(heappop(later))
        for _ in range(len(soon)):
            handle = soon.popleft()
            process = handle.process
            if process.stopped:
                process.held.append(handle)
            elif not handle._cancelled:
                self.process = process
                handle._run()
        self.process = self.outside
