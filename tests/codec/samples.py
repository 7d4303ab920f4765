"""Types that the codec's tests share. Their annotations are strings, which is the harder case."""

from __future__ import annotations

import enum
from dataclasses import InitVar, dataclass, field
from datetime import date
from typing import (
    TYPE_CHECKING,
    ClassVar,
    Generic,
    Literal,
    NamedTuple,
    NewType,
    NotRequired,
    TypedDict,
    TypeVar,
)

import attrs

from asyncflow.codec import Codec

if TYPE_CHECKING:
    from logging import Logger

T = TypeVar("T")
UserId = NewType("UserId", int)
Json = int | str | list["Json"] | dict[str, "Json"]

codec = Codec()


def assert_survives(annotation, value, codec=codec):
    """Reprs are compared, because equality takes True for 1 and never holds for NaN."""
    form = codec.form(annotation)
    for data in form.encode(value), codec.send(value), codec.loose(value):
        back = form.decode(data)
        assert type(back) is type(value)
        assert back == value if isinstance(value, set | frozenset) else repr(back) == repr(value)
        assert form.same(data, form.encode(value))


@attrs.frozen
class Cat:
    name: str


@attrs.frozen
class Dog:
    name: str


@attrs.frozen
class Lion(Cat):
    pride: int


@dataclass
class Item:
    sku: str
    weight: int = 1


@dataclass
class Order:
    id: str
    items: list[Item]
    due: date | None = None
    log: ClassVar[Logger]


@attrs.define
class Box(Generic[T]):
    item: T
    spare: T | None = None


@attrs.define
class Crate(Box[list[T]], Generic[T]):
    label: T | None = None


@dataclass
class Node:
    value: int
    next: Node | None = None


@dataclass
class Document:
    body: Json


@attrs.define
class Private:
    _secret: int
    renamed: str = attrs.field(alias="other")
    late: int = attrs.field(init=False, default=0)
    never: int = attrs.field(init=False, repr=False, eq=False)
    keyword: bool = attrs.field(kw_only=True)


@attrs.frozen
class Parsed:
    words: list[str] = attrs.field(converter=lambda text: text.split())


@dataclass(frozen=True)
class Scaled:
    size: int
    factor: InitVar[int]
    double: int = field(init=False)

    def __post_init__(self, factor):
        object.__setattr__(self, "size", self.size * factor)
        object.__setattr__(self, "double", self.size * 2)


@dataclass
class Stamped:
    marks: list[str]

    def __post_init__(self):
        self.marks.append("made")


@attrs.define
class Positive:
    number: int = attrs.field(validator=attrs.validators.gt(0))


class Point(NamedTuple):
    x: int
    y: bytes = b""


class Movie(TypedDict):
    title: str
    seen: NotRequired[date]


class Sequel(Movie, total=False):
    part: int


class Add(TypedDict):
    left: Add | Negate | int
    op: Literal["add"]


class Negate(TypedDict):
    left: Add | Negate | int
    op: Literal["negate"]


class Colour(enum.Enum):
    RED = "red"
    NOTHING = None


class Level(enum.IntEnum):
    LOW = 1


class Planet(enum.Enum):
    EARTH = (5.9, 6.3)


class Access(enum.Flag):
    READ = 1
    WRITE = 2
