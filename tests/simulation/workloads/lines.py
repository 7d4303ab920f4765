"""Jobs whose first state takes one place for each account, so that each account's go in the order of their starts."""

import asyncio
import contextlib

from asyncflow import Machine, RunNotFound, current, resource, sleep
from asyncflow.core import records as r
from tests.simulation.interpreter import Doomed, sealed
from tests.simulation.ledger import Ledger
from tests.simulation.workloads.workload import Workload

teller = Machine("teller")


@teller.state(limit=1, per=lambda job: job["account"])
async def apply(job):
    resource(Ledger).began("apply", 0, ())
    resource(Lines).applying(current().run_id)
    with resource(Ledger).holding(("account", job["account"]), 1):
        await (sleep if job["parks"] else asyncio.sleep)(job["seconds"])
    if job["fails"]:
        raise Doomed
    return sealed(None)


class Lines(Workload):
    def __init__(self, world, errands):
        super().__init__(world, errands)
        random = self.random
        self._jobs = {
            f"job{number}": {
                "account": random.choice("aab"),
                "seconds": random.choice((0, 0.01, 0.1)),
                "parks": random.random() < 0.3,
                "fails": random.random() < 0.1,
            }
            for number in range(random.randint(3, 7))
        }
        self._cancelled = set()
        self.requests = [self._cancel]

    def __str__(self):
        return "\n".join(f"{id} {job}" for id, job in self._jobs.items())

    def equip(self, worker):
        worker.resources[Lines] = self
        return [teller]

    def begin(self):
        self.errands.begin(self._start_all)

    async def _start_all(self):
        for id, job in self._jobs.items():
            await asyncio.sleep(self.random.choice((0, 0, 0, 0.1)))
            await self.errands.until_answered(self.start, teller, job, id)

    def _cancel(self):
        async def cancel(client, id):
            self._cancelled.add(id)
            with contextlib.suppress(RunNotFound):
                await (await client.get(id)).cancel()

        self.errands.ask(self.errands.anyone(), cancel, self.random.choice(list(self._jobs)))

    def applying(self, id):
        for earlier, job in self._jobs.items():
            if earlier == id or not self.ledger.is_owner():
                return
            book = self.ledger.books[earlier]
            has_ended = any(type(each) in (r.Done, r.Failed, r.Cancelled) for each in book.records)
            may_pass = has_ended or book.was_blocked or job["account"] != self._jobs[id]["account"]
            self.ledger.demand(may_pass, f"{id} got its place ahead of {earlier}")

    def check(self):
        for id, job in self._jobs.items():
            status = self.ledger.books[id].status
            expected = status == ("failed" if job["fails"] else "completed")
            assert expected or (status == "cancelled" and id in self._cancelled), f"run {id} is {status}"
