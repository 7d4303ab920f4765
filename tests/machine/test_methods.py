"""Tasks that are methods."""

import threading
from dataclasses import dataclass
from decimal import Decimal

import pytest

from asyncflow import DefinitionError, Machine, RunFailed, Runtime, fork, wait


async def test_a_method_is_stored_with_its_instance(start):
    m, priced = Machine("m"), []

    @dataclass(slots=True)
    class Pricer:
        each: Decimal

        @m.task
        async def price(self, count: int = 1) -> Decimal:
            priced.append(count)
            await wait("open")
            return self.each * count

        @m.task
        def rounded(self) -> "Pricer":
            return Pricer(round(self.each, 0))

    @m.state
    async def quote() -> Decimal:
        pricer = await Pricer(Decimal("2.9")).rounded()
        return await pricer.price.options(key="four")(4)

    first = await start(m)
    await (await first.start(m, id="a")).until_waiting()
    await first.aclose()
    run = await (await start(m)).get("a")
    await run.signal("open")
    assert await run.result() == Decimal(12) and priced == [4, 4]
    assert await Pricer(Decimal("1.2")).rounded() == Pricer(Decimal(1))


async def test_static_bound_and_class_methods_take_no_instance(start):
    m = Machine("m")

    class Tools:
        factor = 10

        def __init__(self):
            self.lock = threading.Lock()

        @staticmethod
        @m.task
        def above(n):
            return n + 1

        @m.task
        @staticmethod
        async def beneath(n):
            return n + 2

        @classmethod
        def scale(cls, n: int) -> int:
            return n * cls.factor

        async def guarded(self, n: int) -> int:
            with self.lock:
                return -n

    scale, guarded = m.task(Tools.scale), m.task(Tools().guarded)

    @m.state
    async def use() -> list[int]:
        return [await Tools().above(1), await Tools().beneath(1), await scale(1), *await fork(guarded, [1])]

    assert await (await start(m)).run(m) == [2, 3, 10, -1]


def test_a_method_whose_instance_cannot_be_stored_is_refused():
    m = Machine("m")
    m.state(lambda: None, name="begin")

    class Api:
        @m.task
        async def get(self, path: str) -> str: ...

    with pytest.raises(DefinitionError, match=r"'get'.* is a method.*method of one instance"):
        Runtime(m, store="memory://")


def test_class_methods_and_states_are_refused_in_their_class():
    m = Machine("m")

    class Steps:
        with pytest.raises(DefinitionError, match=r"'one'.*class method.*afterwards"):

            @classmethod
            @m.task
            def one(cls): ...

        with pytest.raises(DefinitionError, match=r"'two'.*class method.*afterwards"):

            @m.task
            @classmethod
            def two(cls): ...

        with pytest.raises(DefinitionError, match=r"'three'.*no instance"):

            @m.state
            def three(self): ...

    assert not m.tasks


async def test_a_fork_over_a_method_is_refused(start):
    m = Machine("m")

    @dataclass
    class Pricer:
        @m.task
        async def price(self, count: int = 1) -> int: ...

    @m.state
    async def quote() -> list[int]:
        return await fork(Pricer().price, [1])

    with pytest.raises(RunFailed, match=r"item first.*'price'"):
        await (await start(m)).run(m)
