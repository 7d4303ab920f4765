"""Exceptions that come back as themselves.

Like `copy`, this restores an exception's state, but it never calls `__init__`, whose parameters need not
match `args`. Each argument and attribute is stored as `{"value": data}`. One that holds a user's class also
has `"as"`, the name of the attribute or parameter whose annotation reads it.
"""

import contextlib
import inspect
from collections.abc import Iterable
from types import MemberDescriptorType
from typing import Any

from asyncflow.codec.annotations import field_type, resolve
from asyncflow.codec.budget import Budget
from asyncflow.codec.records import UNSET
from asyncflow.codec.shape import Misfit, Shape, Shapes
from asyncflow.codec.untyped import BUILTIN
from asyncflow.errors import DefinitionError


class Raised(Shape):
    def __init__(self, cls: type[BaseException], shapes: Shapes) -> None:
        self.annotation = cls
        self.shapes = shapes
        self.builtin = shapes.shape(BUILTIN)
        self.parameters: dict[str, tuple[Any, str]] = {}
        for base in cls.__mro__:
            if inspect.isfunction(init := vars(base).get("__init__")):
                for name, hint in inspect.get_annotations(init).items():
                    self.parameters.setdefault(name, (hint, base.__module__))
        self.parameters.pop("return", None)

    def _typed(self, name: str) -> Shape:
        hint = field_type(self.annotation, name)
        if hint is Any and name in self.parameters:
            hint = resolve(*self.parameters[name], {})
        return self.shapes.shape(hint)

    def dump(self, value: Any, budget: Budget, depth: int) -> Any:
        attributes = _attributes(value)
        names = [*attributes, *self.parameters]
        data = {
            "args": [self._dump(f"args[{i}]", arg, names, budget) for i, arg in enumerate(value.args)],
            "attributes": {k: self._dump(k, item, [k, *names], budget) for k, item in attributes.items()},
        }
        self.load(budget.readable(data))  # better refused now than when it is too late to record something else
        return data

    def _dump(self, where: str, item: Any, names: Iterable[str], budget: Budget) -> Any:
        room = budget.room
        try:
            return {"value": self.builtin.dump(item, budget, 0)}
        except Misfit:
            # Shapes are strict, so any annotation that takes the value will also give it back.
            for name in names:
                budget.room = room
                with contextlib.suppress(Misfit, DefinitionError):
                    return {"as": name, "value": self._typed(name).dump(item, budget, 0)}
        raise Misfit(
            f"this {type(item).__name__} cannot be stored; give it an annotation that it fits, "
            f"on {self.annotation.__name__} or its __init__"
        ).under(where)

    def load(self, data: Any, owned: bool = False) -> Any:
        cls = self.annotation
        # A `__new__` written in Python may want arguments too.
        new = next(base.__new__ for base in cls.__mro__ if not inspect.isfunction(base.__new__))
        error = new(cls)
        object.__setattr__(error, "args", tuple(map(self._load, data["args"])))
        for name, slot in data["attributes"].items():
            object.__setattr__(error, name, self._load(slot))
        return error

    def _load(self, slot: Any) -> Any:
        return (self._typed(slot["as"]) if "as" in slot else self.builtin).load(slot["value"])


def _attributes(error: BaseException) -> dict[str, Any]:
    found = {}
    for base in type(error).__mro__:
        for name, member in vars(base).items():
            if not isinstance(member, MemberDescriptorType) or (base, name) == (AttributeError, "obj"):
                continue
            item = getattr(error, name, UNSET)
            # A built-in slot reads None when it is empty, but OSError prints one that was set to None.
            if item is not UNSET and not (item is None and base.__module__ == "builtins"):
                found[name] = item
    return {name: item for name, item in (found | vars(error)).items() if not name.startswith("__")}
