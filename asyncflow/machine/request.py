"""Events that are answered."""

import builtins
from collections.abc import Coroutine
from typing import Any, Generic, TypeVar, overload

import attrs

from asyncflow.codec.type_of import TypeOf
from asyncflow.machine.context import context
from asyncflow.machine.event import Event

Q = TypeVar("Q")
A = TypeVar("A")


@attrs.frozen
class Asked(Generic[Q, A]):
    """What a wait for a request gives. It can be passed to a task, which then replies."""

    value: Q
    ticket: str
    """What the asker awaits the reply under."""
    replies_with: TypeOf[A] = attrs.field(repr=False, eq=False)

    def reply(self, answer: A) -> Coroutine[Any, Any, None]:
        """Answer the asker, durably. Only the first reply counts."""
        return context("reply").reply(self.ticket, self.replies_with.annotation, answer)


class Request(Event[Asked[Q, A]], Generic[Q, A]):
    """A name, the type of what is asked, and that of the reply, for `wait` and `ask`."""

    __slots__ = ("reply_type", "value_type")

    @overload
    def __init__(self, name: str, value: builtins.type[Q], reply: builtins.type[A]) -> None: ...
    @overload
    def __init__(self: "Request[None, A]", name: str, value: None, reply: builtins.type[A]) -> None: ...
    @overload
    def __init__(self: "Request[Q, None]", name: str, value: builtins.type[Q], reply: None) -> None: ...
    @overload
    def __init__(self: "Request[Any, Any]", name: str, value: object = Any, reply: object = Any) -> None: ...
    def __init__(self, name: str, value: Any = Any, reply: Any = Any) -> None:
        super().__init__(name, Asked[value, reply])
        self.value_type: Any = value
        self.reply_type: Any = reply

    def __repr__(self) -> str:
        types = (getattr(each, "__name__", each) for each in (self.value_type, self.reply_type))
        return "Request({!r}, {}, {})".format(self.name, *types)
