"""Requests, which are made through any process and may die with it."""

import asyncio

from asyncflow import StoreError, UsageError

LOST = object()
"""The outcome of a request whose process went, or whose connection broke. It may or may not have had its effect."""


class Errands:
    def __init__(self, world, operator):
        self._world, self.operator, self._going = world, operator, []

    def unfinished(self):
        self._going = [(process, task) for process, task in self._going if not (task.done() or process.dead)]
        return [(process.name, task.get_name()) for process, task in self._going]

    def anyone(self):
        return self._world.random.choice([self.operator, *self._world.workers])

    def ask(self, process, request, *args, delay=0.0, insist=False):
        """`request` gets the process's client first."""

        async def errand():
            await asyncio.sleep(delay)
            while (client := process.client) is not None:
                try:
                    return await request(client, *args)
                except StoreError:
                    if not insist:
                        break
                except UsageError:
                    if process.client is not None:
                        raise
                await asyncio.sleep(0.02)
            return LOST

        errand.__name__ = request.__name__
        self._going.append((process, task := self._world.spawn(process, errand)))
        return task

    def insist(self, request, *args, delay=0.0):
        """Through a worker, and again through the operator, who does not give up."""
        random = self._world.random
        if random.random() < 0.7:
            self.ask(random.choice(self._world.workers), request, *args, delay=delay)
        self.ask(self.operator, request, *args, delay=delay + random.choice((0, 0.03)), insist=True)

    def begin(self, function, *args):
        """A user outside every worker, who makes requests one after another."""
        self._going.append((self.operator, self._world.spawn(self.operator, function, *args)))

    async def once(self, request, *args):
        task, pause = self.ask(process := self.anyone(), request, *args), 0.005
        while not (task.done() or process.dead):
            await asyncio.sleep(pause := min(pause * 1.5, 0.3))
        return task.result() if task.done() else LOST

    async def until_answered(self, request, *args):
        while (answer := await self.once(request, *args)) is LOST:
            pass
        return answer
