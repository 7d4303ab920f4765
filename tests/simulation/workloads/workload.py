"""What a scenario asks of each kind of work that it plays."""

import contextlib

from asyncflow import RunFinished, RunNotFound, UsageError
from asyncflow.stores.protocol import FINAL


async def retry(client, id):
    """The run may have moved on since it was seen to have stopped."""
    with contextlib.suppress(UsageError, RunFinished, RunNotFound):
        await (await client.get(id)).retry()


class Workload:
    requests = ()
    """What users may do to it at any moment. Each is called with no arguments."""

    def __init__(self, world, errands):
        self.world, self.errands, self.ledger, self.random = world, errands, world.ledger, world.random

    def __str__(self):
        """What the seed has drawn for it."""
        raise NotImplementedError

    def equip(self, worker):
        """The machines of a worker that is about to open. It may add to `worker.options` and `worker.resources`."""
        raise NotImplementedError

    def begin(self):
        """The first workers have been hired."""

    def heal(self):
        """The faults are over."""

    def is_done(self):
        """Whether it has no work to come, beyond its errands and what is in the store."""
        return True

    def repair_for(self, row):
        """A request that does what a person would about this failed or blocked run, if it is this workload's."""

    def check(self):
        """Once every run has settled."""

    async def finish(self, until):
        """After every check. `until` waits for a condition, for at most some seconds."""

    async def start(self, client, machine, input, id, **options):
        """Gives None if the run has been and gone, since this would then make a new one."""
        if (book := self.ledger.books[id]).is_removed:
            return None
        with self.ledger.start():
            run = await client.start(machine, input, id=id, **options)
        assert book.records, f"the start of {id} was acknowledged before it was stored"
        return run

    def is_final(self, id):
        return self.ledger.books[id].status in FINAL
