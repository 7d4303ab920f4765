"""What a worker claims, by its name in the store: the runs of a machine, or that machine's tasks on another list."""

import attrs

from asyncflow.client.catalogue import Catalogue
from asyncflow.history.strategies import TaskList
from asyncflow.machine.plan import Plan
from asyncflow.runtime.durable import remote
from asyncflow.runtime.shared.settings import Settings
from asyncflow.stores.protocol import UNLISTED


@attrs.frozen
class Queue:
    name: str
    plan: Plan
    task_list: TaskList

    @property
    def is_task(self) -> bool:
        return self.name != self.plan.name


def queues_of(catalogue: Catalogue, settings: Settings) -> dict[str, Queue]:
    machines, served = catalogue.hosted.values(), settings.task_lists
    lists = sorted({task.task_list for machine in machines for task in machine.tasks.values() if task.task_list})
    queues = {}
    for machine in machines:
        if not machine.states or (settings.leftovers and UNLISTED in machine.name):  # a schedule's ticks
            continue
        names = {remote.queue_name(machine.name, name): name for name in lists if UNLISTED not in machine.name}
        for queue, name in {**names, machine.name: machine.task_list}.items():
            if name in served:
                queues[queue] = Queue(queue, catalogue.plan(machine), served[name])
    return queues
