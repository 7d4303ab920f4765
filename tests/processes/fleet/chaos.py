"""The five workers, and what is done to them and to the server. The ledger is told of each outage."""

import asyncio
import contextlib
import signal
import sys
import time
from collections import Counter
from pathlib import Path

from tests.processes.fleet.ledger import LEASE
from tests.processes.fleet.proxy import Proxy

WORKERS = 5


class Worker:
    """One place in the fleet, which a process after another fills."""

    process = None

    def __init__(self, proxy, url, folder):
        self.proxy, self._url, self._folder = proxy, url, folder

    async def start(self, release):
        """A worker does not open while the server is down, so this goes on trying, as a supervisor would."""
        self.release = release
        command = sys.executable, "-m", "tests.processes.fleet.worker", self._url, self._folder / "ledger", release
        while True:
            with (self._folder / "workers.log").open("a") as log:
                self.process = await asyncio.create_subprocess_exec(
                    *command, cwd=Path(__file__).parents[3], stdout=asyncio.subprocess.PIPE, stderr=log
                )
            if await self.process.stdout.readline():
                return
            await self.process.wait()

    async def end(self, how):
        self.process.send_signal(how)
        async with asyncio.timeout(30):
            await self.process.communicate()


class Chaos:
    def __init__(self, server, url, folder, ledger, chance):
        self._server, self._url, self._folder, self._ledger, self._chance = server, url, folder, ledger, chance
        self._release, self._workers, self._idle = "old", [], []
        self._restarting = asyncio.Lock()
        self.done = Counter()

    async def __aenter__(self):
        self._clients = Proxy(self._server)
        self.url = await self._clients.open(self._url)
        for _ in range(WORKERS):
            proxy = Proxy(self._server)
            self._workers.append(Worker(proxy, await proxy.open(self._url), self._folder))
        self._idle = list(self._workers)
        return self

    async def __aexit__(self, *_):
        self._clients.close()
        for worker in self._workers:
            if worker.process is not None and worker.process.returncode is None:
                await worker.end(signal.SIGKILL)
            worker.proxy.close()

    async def start(self):
        await asyncio.gather(*[worker.start(self._release) for worker in self._workers])

    async def storm(self, seconds):
        """Faults overlap, though not on one worker. It ends with all healed and some worker of the new release."""
        end, deck, pace = time.monotonic() + seconds, [], self._chance.choice([0.7, 1, 2])
        async with asyncio.TaskGroup() as faults:
            while time.monotonic() < end:
                await asyncio.sleep(self._chance.uniform(0.2, 1.4) * pace)
                if not deck:
                    deck = [self._kill, self._freeze, self._cut] * 2 + [self._deploy] * 5
                    deck += self._restart_server, self._cut_clients
                    self._chance.shuffle(deck)
                if len(self._idle) > 1:
                    faults.create_task(self._inflict(deck.pop()))
        if all(worker.release == "old" for worker in self._workers):
            await self._inflict(self._deploy)

    async def _inflict(self, fault):
        if all(worker.release == self._release for worker in self._workers):
            self._release = "new" if self._release == "old" else "old"
            self.done["deploy" if self._release == "new" else "rollback"] += 1
        behind = [worker for worker in self._idle if worker.release != self._release and fault == self._deploy]
        self._idle.remove(worker := self._chance.choice(behind or self._idle))
        assert worker.process.returncode is None, f"worker {worker.process.pid} ended by itself"
        self.done[fault.__name__.strip("_").replace("deploy", "replace")] += 1
        await fault(worker)
        self._idle.append(worker)

    @contextlib.contextmanager
    def _outage(self, *workers, is_final=False):
        pids, since = [worker.process.pid for worker in workers], time.monotonic()
        try:
            yield
        finally:
            for pid in pids:
                self._ledger.write("outage", worker=pid, since=since, until=None if is_final else time.monotonic())

    def _note_disconnection(self, workers, since):
        self._ledger.write("disconnection", workers=[worker.process.pid for worker in workers], since=since)

    def _while(self):
        return asyncio.sleep(self._chance.choice([0.1, 0.5, 1.3, 2, 2]) * LEASE)

    async def _kill(self, worker):
        with self._outage(worker, is_final=True):
            await worker.end(signal.SIGKILL)
        await worker.start(worker.release)

    async def _deploy(self, worker):
        with self._outage(worker, is_final=True):
            await worker.end(signal.SIGTERM)
        assert worker.process.returncode == 0, f"worker {worker.process.pid} did not stop cleanly"
        await worker.start(self._release)

    async def _freeze(self, worker):
        with self._outage(worker):
            worker.process.send_signal(signal.SIGSTOP)
            await self._while()
            worker.process.send_signal(signal.SIGCONT)
        await asyncio.sleep(1)  # to renew its lease, which one outage straight after another would cost it

    async def _cut(self, worker):
        since = time.monotonic()
        with self._outage(worker):
            worker.proxy.cut(only_replies=self._chance.random() < 0.4)
            await self._while()
            if self._chance.random() < 0.3:
                worker.proxy.heal()
            else:
                self._note_disconnection([worker], since)
                worker.proxy.reset(late := self._chance.choice([None, 0.3, 0.9]))
                await asyncio.sleep(late or 0)
        await asyncio.sleep(1)

    async def _cut_clients(self, _):
        self._clients.cut(only_replies=True)
        await asyncio.sleep(0.3)
        self._clients.reset()

    async def _restart_server(self, _):
        """It is no excuse for exceeding a limit, as each worker then has a whole lease to come back."""
        async with self._restarting:
            since = time.monotonic()
            await asyncio.to_thread(self._server.crash)
            await asyncio.sleep(self._chance.choice([0, 0, LEASE + 1]))
            await asyncio.to_thread(self._server.start)
            self._note_disconnection(self._workers, since)
