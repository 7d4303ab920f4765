"""Workers, a store and a clock, with everything that varies drawn from one seed."""

import asyncio
import contextlib
import gc
import logging
import random
import warnings
from types import SimpleNamespace
from unittest import mock

from asyncflow import RunNotFound, Runtime, StoreError
from asyncflow.runtime.attempt import attempt
from asyncflow.runtime.run import run
from asyncflow.stores.protocol import MAIL_LIMIT
from asyncflow.stores.sqlite import claims
from asyncflow.tuning import Tuning
from tests.simulation.databases import MemoryDatabase, SqliteDatabase
from tests.simulation.ledger import Ledger
from tests.simulation.loop import Process, VirtualLoop
from tests.simulation.store import FaultyStore, View

LEASE = 0.3
ON_SQLITE = 0.3
"""The share of the seeds."""

_BOUNDS = {
    "checkpoint_records": (3, 10),
    "checkpoint_at_once": (4,),
    "checkpoint_piece": (3,),
    "commit_bytes": (2, 200),
    "batch_records": (1, 3),
    "mail_limit": (1, 2),
    "window": (2,),
    "most_waiting": (0, 1),
    "held_bytes": (0,),
    "wide_fork": (1,),
    "waiting_branches": (0,),
    "purge_rows": (1, 3),
    "passed_as_mail": (0, 0, 1),
}
"""Small programs reach these only if they are lowered, so each seed lowers some."""


class _LeaseThread:
    """Renews from outside the worker's process, as the real one's thread does from outside its loop."""

    def __init__(self, renew, lease, name):
        self._loop, self._renew, self._interval = asyncio.get_running_loop(), renew, lease / 3
        self._worker = self._loop.process
        with self._loop.inside(self._loop.outside):
            self._keep()

    def _keep(self):
        if self._loop.now >= self._worker.store.silent_until and not self._worker.dead:
            self._renew()
        self._timer = self._loop.call_later(self._interval, self._keep)

    def beat(self):
        pass

    def stop(self):
        self._timer.cancel()


class _CheckedPhase:
    """In place of a class's `phase`, it holds every change to that class's table of transitions."""

    def __init__(self, world, transitions):
        self._world, self._transitions = world, transitions

    def __get__(self, instance, owner):
        return self if instance is None else vars(instance)["phase"]

    def __set__(self, instance, phase):
        if "phase" in vars(instance) and phase not in self._transitions[instance.phase]:
            self._world.complain(f"{type(instance).__name__} went from {instance.phase.name} to {phase.name}")
        vars(instance)["phase"] = phase


class _Faults(logging.Handler):
    def __init__(self, world):
        super().__init__()
        self._world = world

    def emit(self, record):
        if record.exc_info and not self._is_stale(record):
            self._world.complain(self.format(record))

    def _is_stale(self, record):
        """A worker that has lost a run may look for a child that has since been removed. It can store nothing."""
        if record.exc_info[0] is not RunNotFound or not record.msg.startswith("asyncflow failed while executing"):
            return False
        return not self._world.loop.process.store.knows_that_it_owns(record.args[0])


class World:
    over = is_healed = False
    retention = None
    _epoch = 1_800_000_000

    def __init__(self, seed):
        self.random = chance = random.Random(seed)
        self.loop = VirtualLoop(chance.choice((1e-6, 1e-5, 2e-4)))
        lowered = {name: chance.choice(values) for name, values in _BOUNDS.items() if chance.random() < 0.3}
        self._mail_limit = lowered.pop("mail_limit", MAIL_LIMIT)
        self.database = SqliteDatabase() if chance.random() < ON_SQLITE else MemoryDatabase(self._mail_limit)
        self.view = View(self.database.connect(self.loop.outside))
        self.ledger = Ledger(self.view, self.ambush)
        lowered["first_chunk"] = chance.choice((1, 3, 3))
        self.tuning = Tuning(seized_seconds=1.0, lease_thread=_LeaseThread, **lowered)
        self.weather = SimpleNamespace(
            latency=chance.choice((0, 0.001, 0.005, 0.02)),
            hints=chance.random() < 0.5,
            stalls=chance.choice((0, 0, 0.01)),
            errors=chance.choice((0, 0, 0.02, 0.1)),
            crashes=chance.choice((0, 0.01, 0.04, 0.1)),
            ambushes=chance.choice((0, 0, 0.1, 0.5)),
        )
        self.workloads, self.processes, self.workers, self.trace = [], [], [], []

    def __str__(self):
        return f"{type(self.database).__name__} {self.weather}"

    def wall_time(self):
        return self._epoch + self.loop.now

    def skip(self, seconds):
        """Before anything has happened: begin that much later in the day."""
        self._epoch += seconds

    def note(self, who, what):
        self.trace.append((self.loop.now, who, what))

    def complain(self, violation):
        if not self.over:
            self.ledger.violations.append(violation)

    @contextlib.contextmanager
    def installed(self):
        """Take over all that the runtime could learn from the real world."""
        logger, chance = logging.getLogger("asyncflow"), self.random
        patches = [
            mock.patch.multiple("time", time=self.wall_time, monotonic=self.loop.time),
            mock.patch("time.time_ns", lambda: int(self.wall_time() * 1e9)),
            mock.patch("os.urandom", chance.randbytes),
            mock.patch("random.random", chance.random),
            mock.patch.object(claims, "MAIL_LIMIT", self._mail_limit),
            mock.patch.object(attempt.Attempt, "phase", _CheckedPhase(self, attempt.TRANSITIONS), create=True),
            mock.patch.object(run.OwnedRun, "phase", _CheckedPhase(self, run.TRANSITIONS), create=True),
            mock.patch.multiple(logger, handlers=[_Faults(self)], propagate=False),
        ]
        self.loop.set_exception_handler(lambda _, context: self.complain(f"the loop was told {context}"))
        with contextlib.ExitStack() as stack:
            for patch in patches:
                stack.enter_context(patch)
            # A collection closes abandoned generators, at a moment that depends on what ran before.
            gc.disable()
            stack.callback(gc.enable)
            try:
                yield
            finally:
                self.over = True
                with warnings.catch_warnings(action="ignore"):  # of what the dead had not yet awaited
                    self.loop.unwind(self.processes)
                    gc.collect(0)
                self.loop.close()
                self.database.close()

    def connect(self, name):
        process = Process(f"{name}{len(self.processes)}")
        process.store, process.client = FaultyStore(self, process), None
        self.processes.append(process)
        return process

    def spawn(self, process, function, *args):
        async def reporting():
            try:
                return await function(*args)
            except Exception as error:
                logging.getLogger("asyncflow").error("%s raised", function.__name__, exc_info=error)

        with self.loop.inside(process):
            return self.loop.create_task(reporting(), name=function.__name__)

    # Workers, and what befalls them.

    def hire(self, delay=0.0, **traits):
        """`traits` are for the workloads to go by."""
        worker = self.connect("worker")
        worker.traits = traits
        worker.leaving = asyncio.Event()
        self.workers.append(worker)
        worker.life = self.spawn(worker, self._serve, worker, delay)

    async def _serve(self, worker, delay):
        await asyncio.sleep(delay)
        chance = self.random
        worker.concurrency = chance.choice((1, 2, 3, 1000))
        worker.options = {"park_after": chance.choice((0, 0, 0.1, 9999)), "grace": chance.choice((0, 0.05, 1))}
        worker.resources = {Ledger: self.ledger}
        machines = [machine for workload in self.workloads for machine in workload.equip(worker)]
        shown = {name: value for name, value in worker.options.items() if name != "schedules"}
        self.note(worker.name, f"starts with concurrency {worker.concurrency} and {shown | worker.traits}")
        runtime = Runtime(
            *machines,
            store=worker.store,
            lease=LEASE,
            concurrency=worker.concurrency,
            resources=worker.resources,
            tuning=self.tuning,
            **worker.options,
        )
        while not worker.leaving.is_set():
            try:
                async with runtime as worker.client:
                    await worker.leaving.wait()
                    worker.client = None
            except StoreError:  # as it opened
                await asyncio.sleep(0.05)

    def _replace(self, worker):
        self.workers.remove(worker)
        self.hire(self.random.choice((0, 0.05, 0.3)))

    def kill(self, worker):
        if worker not in self.workers:
            return False
        self.note(worker.name, "is killed")
        worker.stopped = worker.dead = True
        self._replace(worker)
        return True

    def ambush(self):
        """The worst time to die is just after acting on an outcome, before what followed from it is stored."""
        if self.random.random() < self.weather.ambushes:
            self.kill(self.loop.process)

    def dismiss(self, worker):
        with self.loop.inside(worker):
            worker.leaving.set()

    def restart(self, worker):
        self.note(worker.name, "is asked to leave")
        self.dismiss(worker)
        self._replace(worker)

    def _spell(self, worker, what):
        """When a fault that begins now will end. Some are shorter than the lease, and some longer."""
        seconds = self.random.uniform(0, 3 * LEASE)
        self.note(worker.name, f"{what} for {seconds:.3f} s")
        return self.loop.now + seconds

    def block_loop(self, worker):
        worker.stopped = True
        self.loop.call_at(until := self._spell(worker, "stands still"), self.loop.thaw, worker)
        return until

    def freeze(self, worker):
        worker.store.silent_until = self.block_loop(worker)

    def lose_lease(self, worker):
        worker.store.silent_until = self._spell(worker, "cannot renew")

    def cut_off(self, worker):
        worker.store.down_until = worker.store.silent_until = self._spell(worker, "is cut off")

    def heal(self):
        self.note("world", "heals")
        self.is_healed = True
        self.weather.stalls = self.weather.errors = self.weather.crashes = self.weather.ambushes = 0
