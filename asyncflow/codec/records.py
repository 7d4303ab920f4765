"""Classes with named fields, which are stored as JSON objects."""

import sys
from collections.abc import Callable, Iterable
from typing import Any, Literal, get_origin

import attrs

from asyncflow.codec.annotations import describe, origin_of
from asyncflow.codec.budget import Budget
from asyncflow.codec.containers import entries_in, escaped
from asyncflow.codec.shape import Misfit, Shape, Shapes, name_of
from asyncflow.codec.untyped import WriteOnly
from asyncflow.codec.wire import TYPE, same_data, tag_of, tagged
from asyncflow.errors import DefinitionError

UNSET: Any = object()
_VERBATIM = "$verbatim"


@attrs.frozen
class Field:
    name: str
    shape: Shape
    required: bool
    parameter: str | None = None
    """Its name in the constructor, if the constructor takes it. Data may use this name too."""
    default: Callable[[Any], Any] | None = None
    """Makes its default for an instance that is built without the constructor."""


class Fields(Shape):
    """The data side of a shape with named fields."""

    kinds = frozenset({dict})
    extra: Shape | None = None
    """The shape of undeclared fields, if they are allowed."""

    def __init__(self, annotation: Any) -> None:
        self.annotation = annotation
        self.cls = origin_of(annotation)
        self.classes = (self.cls,)

    def find_fields(self, shapes: Shapes) -> Iterable[Field]:
        raise NotImplementedError

    def shape_of(self, name: str, find: Callable[[], Shape]) -> Shape:
        try:
            return find()
        except DefinitionError as error:
            raise DefinitionError(f"{describe(self.annotation)}.{name}: {error}") from None

    def link(self, shapes: Shapes) -> None:
        self.fields = {field.name: field for field in self.find_fields(shapes)}
        fields = self.fields.values()
        self.required = frozenset(field.name for field in fields if field.required)
        self.aliases = {f.parameter: f.name for f in fields if f.parameter and f.parameter not in self.fields}
        self.literals = [field for field in fields if get_origin(field.shape.annotation) is Literal]
        # A call matches interned keywords by identity, and the parser's copies only by comparing their text.
        self.loaders = {f.name: (sys.intern(str.__str__(f.name)), f.shape.as_is, f.shape.load) for f in fields}
        self.size = sum(len(name) + 4 for name in self.required)

    def spend_on_optional(self, data: dict[str, Any], budget: Budget) -> None:
        """With no required field it has no size up front, and a tree of shared parts would never run out."""
        budget.spend(len(data) * len('"":0,'))

    def claims(self, data: Any) -> bool:
        names = set(map(self.aliases.get, data, data)) if self.aliases else data.keys()
        if not (names >= self.required and (self.extra is not None or names <= self.fields.keys())):
            return False
        return not self.literals or all(f.shape.claims(data[f.name]) for f in self.literals if f.name in data)

    def entries(self, data: Any) -> dict[str, Any]:
        bare = data if tag_of(data) == "dict" else self.untag(data)
        if type(bare) is not dict or bare.get(TYPE, "dict") != "dict":
            raise self.wrong_data(data)
        return entries_in(bare)

    def load_fields(self, data: dict[str, Any], owned: bool = False) -> dict[str, Any]:
        loaders = self.loaders
        values = {}
        try:
            for name, item in data.items():
                if name in loaders:
                    key, as_is, load = loaders[name]
                elif name in self.aliases and self.aliases[name] not in data:
                    key, as_is, load = loaders[self.aliases[name]]
                else:
                    key, as_is, load = name, frozenset(), self.extra_shape().load
                values[key] = item if type(item) in as_is else load(item, owned)
        except Misfit as misfit:
            raise misfit.under(f".{name}") from misfit.__cause__
        if len(values) < len(loaders) or self.extra is not None:
            self.require(values)
        return values

    def extra_shape(self) -> Shape:
        if self.extra is None:
            raise Misfit(f"{describe(self.annotation)} has no such field")
        return self.extra

    def require(self, present: dict[str, Any]) -> None:
        if not present.keys() >= self.required:
            name = min(self.required - present.keys())
            raise Misfit(f"missing, and {describe(self.annotation)} requires it").under(f".{name}")


class Record(Fields):
    """A class whose instances are rebuilt by its constructor, so that data from outside is validated.

    A constructor that runs the user's code may change or refuse what it once produced: think of a converter
    that parses a string. Such an instance is found out when it is written, by rebuilding it, and is marked
    to be restored field by field instead.
    """

    runs_user_code = False

    def link(self, shapes: Shapes) -> None:
        super().link(shapes)
        self.dumpers = [(name, field.shape.dump) for name, field in self.fields.items()]
        self.direct = all(field.parameter == name for name, field in self.fields.items())

    def dump(self, value: Any, budget: Budget, depth: int) -> Any:
        if type(value) not in self.classes:
            raise self.wrong_value(value)
        budget.spend(self.size, depth)
        depth += 1
        data = {}
        try:
            for name, dump in self.dumpers:
                item = getattr(value, name, UNSET)
                if item is not UNSET:
                    data[name] = dump(item, budget, depth)
                elif name in self.required:
                    raise Misfit("the attribute is not set")
            if self.extra is not None:
                for name, item in self.extras_of(value).items():
                    data[name] = self.extra.dump(item, budget, depth)
        except Misfit as misfit:
            raise misfit.under(f".{name}") from misfit.__cause__
        if not self.size:
            self.spend_on_optional(data, budget)
        if self.runs_user_code and not budget.rehearsing and not self._rebuilds(budget.readable(data)):
            self._require_only_fields(value)
            return tagged(name_of(self.cls), escaped(data)) | {_VERBATIM: True}
        return data if self.extra is None else escaped(data)

    def _rebuilds(self, data: dict[str, Any]) -> bool:
        budget = Budget()
        budget.rehearsing = True
        try:
            again = self.dump(self.build(self.load_fields(data)), budget, 0)
        except WriteOnly:
            return True
        except RecursionError:
            raise
        except Exception:
            return False
        return same_data(again, escaped(data))

    def _require_only_fields(self, value: Any) -> None:
        for name in getattr(value, "__dict__", ()):
            if name not in self.fields and not name.startswith("__") and not hasattr(self.cls, name):
                raise Misfit(f"{self.cls.__name__} cannot be rebuilt from its fields, and {name!r} is not one of them")

    def load(self, data: Any, owned: bool = False) -> Any:
        entries, verbatim = data, False
        if type(data) is not dict or TYPE in data:
            entries = self.entries(data)
            verbatim = type(data) is dict and _VERBATIM in data
        values = self.load_fields(entries, owned)
        try:
            return self.restore(values) if verbatim else self.build(values)
        except Exception as error:
            raise Misfit(f"{self.cls.__name__} refused the data: {type(error).__name__}: {error}") from error

    def extras_of(self, value: Any) -> dict[str, Any]:
        return {}

    def build(self, values: dict[str, Any]) -> Any:
        if self.direct:
            return self.cls(**values)
        parameters = {name: self.fields[name].parameter for name in values}
        instance = self.cls(**{key: values[name] for name, key in parameters.items() if key})
        for name, key in parameters.items():
            if not key:
                object.__setattr__(instance, name, values[name])
        return instance

    def restore(self, values: dict[str, Any]) -> Any:
        instance = object.__new__(self.cls)
        for name, field in self.fields.items():
            if name in values:
                object.__setattr__(instance, name, values[name])
            elif field.default:
                object.__setattr__(instance, name, field.default(instance))
        return instance
