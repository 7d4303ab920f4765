"""The job of `warehouse.py`, built from `add_state` and `emit` alone, in the style of Flipkart's Flux.

The machine declares one state. That state adds a chain of three for each bag, and an end state that needs
every chain's last event. Then it emits the events that set the chains off. All of it is committed together
with its success, or not at all.

    python examples/warehouse_flux.py
"""

import asyncio
from dataclasses import dataclass, replace

from asyncflow import Event, Machine, Retry, Runtime, add_state, emit


@dataclass(frozen=True)
class Order:
    id: str
    weight: int
    bag_limit: int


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


PUBLISHED = Event("published", Manifest)

warehouse = Machine[Order, Manifest]("warehouse-flux", result=PUBLISHED)


@warehouse.task
async def create(name: str) -> Bag:
    return Bag(name)


@warehouse.task
async def pack(weight: int, bag: Bag) -> Bag:
    return replace(bag, weight=weight)


@warehouse.task(retry=Retry(attempts=3), timeout=30)
async def ship(bag: Bag) -> Label:
    return Label(f"parcel/{bag.name}", bag.weight)


@warehouse.task
async def publish(order: str, *labels: Label) -> Manifest:
    return Manifest(order, sum(label.weight for label in labels), list(labels))


@warehouse.state
async def split(order: Order) -> None:
    if order.weight < 0 or order.bag_limit < 1:
        raise ValueError(f"{order.weight} kg cannot be split into bags of {order.bag_limit} kg")
    shipped = []
    for number, left in enumerate(range(order.weight, 0, -order.bag_limit), 1):
        # An added state gets its own arguments first, and then the values of the events that it needs.
        created = add_state(f"create{number}", create, needs=(f"processBag{number}",))
        packed = add_state(f"pack{number}", pack, min(order.bag_limit, left), needs=(created,))
        shipped.append(add_state(f"ship{number}", ship, needs=(packed,), output=f"done_processBag{number}"))
        emit(f"processBag{number}", f"{order.id}/bag-{number}")
    add_state("publish", publish, order.id, needs=shipped, output=PUBLISHED)


async def main() -> None:
    async with Runtime(warehouse, store="memory://") as runtime:
        manifest = await runtime.run(warehouse, Order("order-17", weight=75, bag_limit=10))
    for label in manifest.labels:
        print(f"  {label.tracking}: {label.weight} kg")
    print(f"{manifest.order}: {manifest.weight} kg in {len(manifest.labels)} bags")


if __name__ == "__main__":
    asyncio.run(main())
