"""Typed names for events."""

import builtins
from typing import Any, Generic, TypeVar, overload

from asyncflow.core.names import check_name

T = TypeVar("T")


class Event(Generic[T]):
    """A name and the type of its value, for `needs`, `wait`, `emit` and `signal`."""

    __slots__ = ("name", "type")

    @overload
    def __init__(self, name: str, type: builtins.type[T]) -> None: ...
    @overload
    def __init__(self: "Event[Any]", name: str, type: object = Any) -> None: ...
    def __init__(self, name: str, type: object = Any) -> None:
        self.name = check_name(name, "an event's name")
        self.type: Any = type

    def __repr__(self) -> str:
        return f"Event({self.name!r}, {getattr(self.type, '__name__', self.type)})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Event) and (self.name, self.type) == (other.name, other.type)

    def __hash__(self) -> int:
        return hash(self.name)
