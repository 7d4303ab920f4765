"""From Python 3.14 an annotation may name, without quotes, what is defined later or never imported."""
# ruff: noqa: F821

import functools
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pytest

from asyncflow import DefinitionError, Machine, Runtime

if TYPE_CHECKING:
    from ssl import SSLSocket

pytestmark = pytest.mark.skipif(sys.version_info < (3, 14), reason="needs deferred annotations")


async def test_only_the_annotations_of_what_is_stored_must_resolve(start):
    m = Machine("m")

    def is_wanted(point: Point | SSLSocket) -> bool:
        return True

    async def flip(link: SSLSocket, point: Point) -> Point:
        return Point(point.y, point.x)

    flipped = m.state(functools.partial(flip, None), name="flip", when=is_wanted)

    @dataclass
    class Point:
        x: int
        y: int

        @m.task
        async def plus(self, other: Point) -> Point:
            return Point(self.x + other.x, self.y + other.y)

    @m.state(needs=flipped)
    async def double(point: Point) -> Point:
        return await point.plus(point)

    assert await (await start(m)).run(m, Point(1, 2)) == Point(4, 2)


def test_a_stored_parameter_whose_type_is_not_imported_is_refused():
    m = Machine("m")

    @m.state
    async def send(links: list[SSLSocket]) -> None: ...

    with pytest.raises(DefinitionError, match=r"'send'.*SSLSocket"):
        Runtime(m, store="memory://")
