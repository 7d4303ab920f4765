"""Structured values of growing size, as attrs classes, dataclasses and pydantic models."""

import dataclasses
from typing import Any

import attrs

from asyncflow import Machine, Runtime, fork
from benchmarks.harness.gauges import Timing, check, sum_below
from benchmarks.machines import time_run

KINDS = ("attrs", "dataclass", "pydantic")
LINE_BYTES = 100
"""About what one line takes as JSON."""


def define(kind: str, name: str, fields: dict[str, Any]) -> Any:
    if kind == "attrs":
        return attrs.make_class(name, {field: attrs.field(type=type) for field, type in fields.items()}, slots=True)
    if kind == "dataclass":
        return dataclasses.make_dataclass(name, fields.items())
    import pydantic

    return pydantic.create_model(name, **{field: (type, ...) for field, type in fields.items()})


async def round_trips(store: str, kind: str, size: int, count: int) -> Timing:
    """Each branch returns an order of `size` bytes, which is encoded, stored, decoded and compared."""
    line = define(kind, "Line", {"sku": str, "quantity": int, "price": float, "gift": bool, "tags": list[str]})
    order = define(kind, "Order", {"number": int, "lines": list[line]})
    lines = [
        line(sku=f"sku-{each:012}", quantity=each, price=each + 0.25, gift=not each % 2, tags=["fragile", "boxed"])
        for each in range(size // LINE_BYTES)
    ]
    machine = Machine[int, int]("payloads")

    @machine.task
    async def make(number: int) -> order:
        return order(number=number, lines=lines)

    @machine.state
    async def receive(width: int) -> int:
        total = 0
        async for each in fork(make, range(width)):
            check((len(each.lines), each.lines[-1]), (len(lines), lines[-1]), "an order's length and last line")
            total += each.number
        return total

    async with Runtime(machine, store=store) as runtime:
        await runtime.run(machine, 0)
        return await time_run(runtime, machine, count, sum_below(count))
