"""Split an order into bags; create, pack and ship each; publish the manifest.

How many bags there are is known only once the order has been split, so the fork's width is decided at run time.

    python examples/warehouse.py
    python examples/warehouse.py --weight 100 --bag-limit 30
    python examples/warehouse.py --crash      # kill the process halfway with SIGKILL, then resume
"""

import argparse
import asyncio
import math
import multiprocessing
import os
import signal
import tempfile
from dataclasses import dataclass, replace

from asyncflow import Machine, Retry, Runtime, fork


@dataclass(frozen=True)
class Order:
    id: str
    weight: int
    bag_limit: int


@dataclass(frozen=True)
class Share:
    """The part of an order that goes into one bag."""

    name: str
    weight: int


@dataclass(frozen=True)
class Bag:
    name: str
    weight: int = 0


@dataclass(frozen=True)
class Label:
    tracking: str
    weight: int


@dataclass(frozen=True)
class Manifest:
    order: str
    weight: int
    labels: list[Label]


warehouse = Machine[Order, Manifest]("warehouse")


async def work(what: str) -> None:
    """Stands for a call to another system."""
    await asyncio.sleep(0.01)
    print(f"  {what}", flush=True)


@warehouse.task
async def create(name: str) -> Bag:
    await work(f"created {name}")
    return Bag(name)


@warehouse.task
async def pack(bag: Bag, weight: int) -> Bag:
    await work(f"packed {bag.name} with {weight} kg")
    return replace(bag, weight=weight)


@warehouse.task(retry=Retry(attempts=3), timeout=30)
async def ship(bag: Bag) -> Label:
    await work(f"shipped {bag.name}")
    return Label(f"parcel/{bag.name}", bag.weight)


@warehouse.task
async def process(share: Share) -> Label:
    # Three recorded steps. After a crash, those that had finished give their results without running.
    bag = await create(share.name)
    return await ship(await pack(bag, share.weight))


@warehouse.state
async def split(order: Order) -> list[Share]:
    if order.weight < 0 or order.bag_limit < 1:
        raise ValueError(f"{order.weight} kg cannot be split into bags of {order.bag_limit} kg")
    weights = [min(order.bag_limit, left) for left in range(order.weight, 0, -order.bag_limit)]
    return [Share(f"{order.id}/bag-{number}", weight) for number, weight in enumerate(weights, 1)]


@warehouse.state(needs=(split,))
async def process_bags(shares: list[Share]) -> list[Label]:
    return await fork(process, shares, limit=3)


@warehouse.state(needs=(Machine.INPUT, process_bags))
async def publish(order: Order, labels: list[Label]) -> Manifest:
    await work(f"published the manifest of {order.id}")
    return Manifest(order.id, sum(label.weight for label in labels), labels)


async def fulfil(order: Order, runtime: Runtime) -> None:
    async with runtime:
        # If the store has a run of this id already, this carries on with it.
        manifest = await runtime.run(warehouse, order, id=order.id)
    print(f"{manifest.order}: {manifest.weight} kg in {len(manifest.labels)} bags")


def doomed_process(order: Order, store: str) -> None:
    """Works on the order, and is killed when it is about to ship the middle bag."""
    middle = math.ceil(order.weight / order.bag_limit) // 2 + 1

    async def ship_or_die(bag: Bag) -> Label:
        if bag.name.endswith(f"/bag-{middle}"):
            os.kill(os.getpid(), signal.SIGKILL)
        label: Label = await ship.fn(bag)
        return label

    asyncio.run(fulfil(order, Runtime(warehouse, store=store, overrides={ship: ship_or_die})))


def main() -> None:
    parser = argparse.ArgumentParser(description="Ship an order in bags.")
    parser.add_argument("--weight", type=int, default=75, help="of the order, in kg")
    parser.add_argument("--bag-limit", type=int, default=10, help="the most that a bag holds, in kg")
    parser.add_argument("--crash", action="store_true", help="kill the process halfway, then resume")
    parser.add_argument("--store", help="a URL such as sqlite:///warehouse.db; by default a temporary file")
    options = parser.parse_args()
    if options.weight < 1 or options.bag_limit < 1:
        parser.error("--weight and --bag-limit must be at least 1")
    order = Order("order-17", options.weight, options.bag_limit)

    with tempfile.TemporaryDirectory() as folder:
        store = options.store or f"sqlite:///{folder}/warehouse.db"
        if options.crash:
            doomed = multiprocessing.get_context("spawn").Process(target=doomed_process, args=(order, store))
            doomed.start()
            doomed.join()
            if doomed.exitcode != -signal.SIGKILL:
                raise SystemExit("the first process ended before it could be killed")
            print(f"Process {doomed.pid} was killed with SIGKILL. Resuming: only unrecorded steps run.")
        asyncio.run(fulfil(order, Runtime(warehouse, store=store)))


if __name__ == "__main__":
    main()
