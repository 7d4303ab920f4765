"""Lists, tuples, sets, deques and dicts."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from typing import Any, get_args

from asyncflow.codec.annotations import origin_of
from asyncflow.codec.budget import Budget, Dump, sealing
from asyncflow.codec.scalars import PlainKey
from asyncflow.codec.shape import DICTS, Misfit, Shape, Shapes, step
from asyncflow.codec.wire import OBJECT, SCALAR_TYPES, TYPE, VALUE, dumps, parse, sort_members, tag_of, tagged
from asyncflow.errors import DefinitionError

ARRAYS = (list, tuple, set, frozenset, deque)
_ARRAY_NAMES = [cls.__name__ for cls in ARRAYS]
_MAXLEN = "$maxlen"
_FEW, _MANY = 16, 32
"""Above these, sealing a collection's items pays, and dumping them all at once does."""


def is_fixed_tuple(annotation: Any) -> bool:
    args = getattr(annotation, "__args__", None)  # `tuple[()]` has them, though empty; bare `tuple` has not
    return origin_of(annotation) is tuple and args is not None and args[-1:] != (...,)


def array_in(data: Any) -> Any:
    """Any array may be read as any other, so a producer's tuple can be a consumer's list."""
    return data[VALUE] if tag_of(data) in _ARRAY_NAMES else data


def _in_pairs(pairs: Iterable[Any]) -> Any:
    return tagged("dict", [list(pair) for pair in pairs])


def dump_of_many(shape: Shape, items: Iterable[Any], budget: Budget) -> Dump:
    """Sealing pays only for items that become lists or dicts, and the first item speaks for the rest."""
    nested = not shape.kinds.isdisjoint((list, dict)) and type(next(iter(items))) not in SCALAR_TYPES
    return sealing(shape.dump) if nested and budget.room < budget.seal_below else shape.dump


class Array(Shape):
    """A collection of any length, whose items have one type."""

    kinds = frozenset({list})

    def __init__(self, annotation: Any) -> None:
        self.annotation = annotation
        self.cls = origin_of(annotation)
        self.classes = (self.cls,)
        self.unordered = self.cls in (set, frozenset)

    def link(self, shapes: Shapes) -> None:
        item, *rest = get_args(self.annotation) or (Any,)
        if rest and self.cls is not tuple:
            raise DefinitionError(f"{self.cls.__name__} takes one type argument")
        self.item = shapes.shape(item)
        self.parts = [self.item]

    def dump(self, value: Any, budget: Budget, depth: int) -> Any:
        if type(value) is not self.cls:
            raise self.wrong_value(value)
        budget.spend(2 * len(value), depth)
        depth += 1
        if len(value) <= _MANY or self.unordered or (data := budget.dump_all(self.item, list(value), depth)) is None:
            dump = self.item.dump if len(value) <= _FEW else dump_of_many(self.item, value, budget)
            data = []
            try:
                for item in value:
                    data.append(dump(item, budget, depth))
            except Misfit as misfit:
                raise misfit.under(f"[{len(data)}]") from misfit.__cause__
        if self.unordered:
            data = budget.readable(data)
            sort_members(data)
        elif self.cls is deque and value.maxlen is not None:
            return tagged("deque", data) | {_MAXLEN: value.maxlen}
        return data

    def load(self, data: Any, owned: bool = False) -> Any:
        array = data if type(data) is list else array_in(data)
        if type(array) is not list:
            raise self.wrong_data(data)
        items = array if owned else array.copy()
        shape = self.item
        as_is = shape.as_is
        index = 0  # `enumerate` costs more to set up than a short list takes to load
        try:
            for item in items:
                if type(item) not in as_is:
                    items[index] = shape.load(item, owned)
                index += 1
        except Misfit as misfit:
            raise misfit.under(f"[{index}]") from misfit.__cause__
        if self.cls is list:
            return items
        try:
            value = deque(items, data.get(_MAXLEN)) if self.cls is deque and array is not data else self.cls(items)
        except TypeError as error:
            raise Misfit(str(error)) from None
        if len(value) != len(items):
            raise Misfit(f"a {self.cls.__name__} would drop some of these {len(items)} items")
        return value


class FixedTuple(Shape):
    classes = (tuple,)
    kinds = frozenset({list})

    def link(self, shapes: Shapes) -> None:
        self.parts = self.items = [shapes.shape(arg) for arg in get_args(self.annotation)]

    def claims(self, data: Any) -> bool:
        return len(data) == len(self.items)

    def dump(self, value: Any, budget: Budget, depth: int) -> Any:
        if type(value) is not tuple:
            raise self.wrong_value(value)
        budget.spend(2 * len(value), depth)
        data: list[Any] = []
        shapes = self._shapes_for(value)
        try:
            for shape in shapes:
                data.append(shape.dump(value[len(data)], budget, depth + 1))
        except Misfit as misfit:
            raise misfit.under(f"[{len(data)}]") from misfit.__cause__
        return data

    def load(self, data: Any, owned: bool = False) -> Any:
        array = data if type(data) is list else array_in(data)
        if type(array) is not list:
            raise self.wrong_data(data)
        items: list[Any] = []
        shapes = self._shapes_for(array)
        try:
            for shape in shapes:
                item = array[len(items)]
                items.append(item if type(item) in shape.as_is else shape.load(item, owned))
        except Misfit as misfit:
            raise misfit.under(f"[{len(items)}]") from misfit.__cause__
        return tuple(items)

    def _shapes_for(self, items: Any) -> list[Shape]:
        if len(items) != len(self.items):
            raise Misfit(f"expected a tuple of {len(self.items)} items, got {len(items)}")
        return self.items


def key_and_item(annotation: Any) -> tuple[Any, ...]:
    args = get_args(annotation)
    return (*(args or (Any,)), int) if origin_of(annotation) is Counter else args or (Any, Any)


class Dictionary(Shape):
    """A key is its own data if that is a string, and the JSON text of its data if it never is.

    Keys that are sometimes strings, as under `int | str`, could collide that way, and are stored in pairs.
    """

    kinds = frozenset({dict})

    def __init__(self, annotation: Any) -> None:
        self.annotation = annotation
        self.cls = origin_of(annotation)
        self.classes = DICTS if self.cls is dict else (self.cls,)

    def link(self, shapes: Shapes) -> None:
        args = key_and_item(self.annotation)
        if len(args) != 2:
            raise DefinitionError(f"{self.cls.__name__} takes a key type and a value type")
        self.parts = self.key, self.item = [*map(shapes.shape, args)]
        if self.key.annotation is Any:
            self.key = PlainKey(str)

    def dump(self, value: Any, budget: Budget, depth: int) -> Any:
        if type(value) not in self.classes:
            raise self.wrong_value(value)
        budget.spend(4 * len(value), depth)
        if len(value) > _MANY and (whole := self._dump_all(value, budget, depth + 1)) is not None:
            return whole
        dump_item = self.item.dump if len(value) <= _FEW else dump_of_many(self.item, value.values(), budget)
        dump_key, depth = self.key.dump, depth + 1
        data = {}
        pairs: list[tuple[Any, Any]] = []  # the entries from the first key on that is not its own text
        for key, item in value.items():
            try:
                name = dump_key(key, budget, depth)
            except Misfit as misfit:
                raise _in_key(misfit) from misfit.__cause__
            try:
                item = dump_item(item, budget, depth)
            except Misfit as misfit:
                raise misfit.under(step(key)) from misfit.__cause__
            if name is key and type(name) is str and not pairs:
                data[name] = item
            else:
                pairs.append((name, item))
        return self._keyed([*data.items(), *pairs] if data else pairs) if pairs or TYPE in data else data

    def _dump_all(self, value: Any, budget: Budget, depth: int) -> Any:
        keys, items, room = list(value), list(value.values()), budget.room
        are_text = set(map(type, keys)) == {str}
        if not self.key.kinds.isdisjoint((list, dict)) and not (are_text and str in self.key.kinds):
            return None  # a sealed key would not be known for text
        names = budget.dump_all(self.key, keys, depth)
        if names is None or (data := budget.dump_all(self.item, items, depth)) is None:
            budget.room = room
            return None
        if names is not keys or not are_text or TYPE in value:
            return self._keyed(list(zip(names, data, strict=True)))
        return value if data is items and type(value) is dict else dict(zip(keys, data, strict=True))

    def _keyed(self, pairs: list[tuple[Any, Any]]) -> Any:
        if all(type(name) is str for name, _ in pairs):
            data = dict(pairs)
        elif str not in self.key.kinds:
            data = {dumps(name).decode(): item for name, item in pairs}
        else:
            return _in_pairs(pairs)
        return _in_pairs(pairs) if TYPE in data or len(data) != len(pairs) else data

    def load(self, data: Any, owned: bool = False) -> Any:
        if type(data) is not dict or data.get(TYPE, "dict") != "dict":
            if tag_of(data) == OBJECT:
                return self.load(data[VALUE], owned)
            raise self.wrong_data(data)
        pairs = data[VALUE] if TYPE in data else data.items()
        quoted = str not in self.key.kinds
        keys_as_is, items_as_is = self.key.as_is, self.item.as_is
        value = data if owned and str in keys_as_is and TYPE not in data else {}
        for key, item in pairs:
            if type(key) not in keys_as_is:
                try:
                    key = self.key.load(_unquote(key) if quoted and type(key) is str else key)
                except Misfit as misfit:
                    raise _in_key(misfit) from misfit.__cause__
            try:
                value[key] = item if type(item) in items_as_is else self.item.load(item, owned)
            except Misfit as misfit:
                raise misfit.under(step(key)) from misfit.__cause__
        if len(value) != len(pairs):
            raise Misfit("two of its keys are equal")
        if self.cls is defaultdict:
            factory = origin_of(self.item.annotation)
            return defaultdict(factory if factory in (*ARRAYS, dict, int, float, str) else None, value)
        return value if self.cls is dict else self.cls(value)


def _in_key(misfit: Misfit) -> Misfit:
    return Misfit(f"in a key, {misfit}")


def _unquote(text: str) -> Any:
    try:
        return parse(text)
    except ValueError:
        return text


def escaped(entries: dict[str, Any]) -> Any:
    """Named fields as an object, or as pairs if the object would look like a tag."""
    return _in_pairs(entries.items()) if TYPE in entries else entries


def entries_in(data: dict[str, Any]) -> dict[str, Any]:
    """The reverse of `escaped`."""
    if TYPE not in data:
        return data
    if any(type(key) is not str for key, _ in data[VALUE]):
        raise Misfit("field names must be strings")
    return dict(data[VALUE])
