"""Shapes with no parts: JSON's own scalars, types that are stored as text, enums and literals."""

import base64
import math
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Flag
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import NoneType
from typing import Any, Union, get_args
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec

from asyncflow.codec.budget import Budget
from asyncflow.codec.shape import Leaf, Misfit, Shape, Shapes, python_scalar, show
from asyncflow.codec.wire import plain, tag_of, tagged

# Python lets a process lower its limit on decimal digits to 640, and this stays below that.
_MAX_DECIMAL_BITS = 2048
_FOLD = "$fold"


class Native(Shape):
    """None and bool, and the base of the other scalars that JSON has."""

    def __init__(self, annotation: type) -> None:
        self.annotation = annotation
        self.classes = (annotation,)
        self.kinds = self.as_is = frozenset(self.classes)

    def dump(self, value: Any, budget: Budget, depth: int) -> Any:
        if type(value) is self.annotation:
            return value
        return self.dump_other(value, budget, depth)

    def dump_other(self, value: Any, budget: Budget, depth: int) -> Any:
        own = python_scalar(value)
        if own is value:
            raise self.wrong_value(value)
        return self.dump(own, budget, depth)

    def load(self, data: Any, owned: bool = False) -> Any:
        if type(data) is self.annotation:
            return data
        if tag_of(data) == self.annotation.__name__ and type(value := plain(data)) is self.annotation:
            return value
        raise self.wrong_data(data)


class Int(Native):
    def dump(self, value: Any, budget: Budget, depth: int) -> Any:
        if type(value) is not int:
            return self.dump_other(value, budget, depth)
        bits = value.bit_length()
        if bits <= 64:
            return value
        budget.spend(bits // 4)
        return value if bits <= _MAX_DECIMAL_BITS else tagged("int", hex(value))


class Float(Native):
    def __init__(self) -> None:
        super().__init__(float)
        self.kinds = frozenset({float, int})

    def dump(self, value: Any, budget: Budget, depth: int) -> Any:
        if type(value) is float:
            return value if math.isfinite(value) else tagged("float", repr(value))
        if type(value) is not int:
            return self.dump_other(value, budget, depth)
        number = _as_float(value)
        return number if type(number) is float else INT.dump(value, budget, depth)

    def load(self, data: Any, owned: bool = False) -> Any:
        if type(data) is float:
            return data
        if type(data) is int or tag_of(data) == "int":
            return _as_float(plain(data))
        return super().load(data)


def _as_float(number: int) -> float:
    """An int stays an int where a float would round it."""
    return float(number) if number.bit_length() < 1024 and float(number) == number else number


class Str(Native):
    def dump(self, value: Any, budget: Budget, depth: int) -> Any:
        if type(value) is not str:
            return self.dump_other(value, budget, depth)
        if len(value) > 32:  # shorter ones cannot add up to much more than their containers paid
            budget.spend(len(value))
        if not value.isascii():
            try:
                value.encode()
            except UnicodeEncodeError:
                return tagged("str", value.encode("unicode_escape").decode("ascii"))
        return value


class PlainKey(Str):
    def wrong_value(self, value: Any) -> Misfit:
        return Misfit(f"plain JSON has only str keys, got {show(value)}; annotate the dict")


INT = Int(int)
STR = Str(str)


class Text(Leaf):
    """A type that is stored as a string."""

    kinds = frozenset({str})

    def __init__(self, cls: type, write: Callable[[Any], str], read: Callable[[str], Any]) -> None:
        self.annotation = cls
        self.classes = (cls,)
        self.write = write
        self.read = read

    def dump(self, value: Any, budget: Budget, depth: int) -> Any:
        if type(value) is not self.annotation:
            raise self.wrong_value(value)
        return STR.dump(self.write(value), budget, depth)

    def load(self, data: Any, owned: bool = False) -> Any:
        try:
            return self.read(data) if type(data) is str else self.load_tagged(data)
        except (Misfit, ValueError, ArithmeticError):
            if type(data) in (int, float):
                raise Misfit(f"expected {self.annotation.__name__} written as a string, got {data!r:.40}") from None
            raise self.wrong_data(data) from None

    def load_tagged(self, data: Any) -> Any:
        return self.read(STR.load(self.untag(data)))


class Binary(Text):
    def __init__(self, cls: type) -> None:
        super().__init__(cls, _write_base64, lambda text: cls(base64.b64decode(text, validate=True)))

    def dump(self, value: Any, budget: Budget, depth: int) -> Any:
        if type(value) is not self.annotation:
            raise self.wrong_value(value)
        budget.spend(len(value) * 4 // 3)
        return self.write(value)


class Moment(Text):
    """A time or a datetime. Where no offset tells the two readings of a repeated hour apart, a note does."""

    def dump(self, value: Any, budget: Budget, depth: int) -> Any:
        if type(value) is not self.annotation:
            raise self.wrong_value(value)
        text = STR.dump(self.write(value), budget, depth)
        if value.fold and value.utcoffset() is None and not budget.bare:
            return tagged(self.annotation.__name__, text) | {_FOLD: 1}
        return text

    def load_tagged(self, data: Any) -> Any:
        value = super().load_tagged(data)
        return value.replace(fold=1) if _FOLD in data else value


def _write_base64(value: bytes) -> str:
    return base64.b64encode(value).decode("ascii")


def _write_moment(value: datetime | time) -> str:
    zone = value.tzinfo
    return value.isoformat() + (f"[{zone.key}]" if isinstance(zone, ZoneInfo) and zone.key else "")


def _split_zone(text: str) -> tuple[str, ZoneInfo | None]:
    if not text.endswith("]"):
        return text, None
    moment, _, key = text[:-1].partition("[")
    try:
        return moment, ZoneInfo(key)
    except (KeyError, OSError, ValueError):
        raise ValueError(f"no time zone {key!r}") from None


def _read_datetime(text: str) -> datetime:
    text, zone = _split_zone(text)
    if len(text) <= len("2000-01-01"):
        raise ValueError("a date is not a datetime")
    moment = datetime.fromisoformat(text)
    if zone is None:
        return moment
    # The offset tells the two readings of a repeated hour apart. If the zone's rules have changed since
    # the value was written, neither matches, and the instant is what counts.
    for fold in (0, 1):
        local = moment.replace(tzinfo=zone, fold=fold)
        if moment.utcoffset() in (None, local.utcoffset()):
            return local
    return moment.astimezone(zone)


def _read_time(text: str) -> time:
    text, zone = _split_zone(text)
    moment = time.fromisoformat(text)
    return moment.replace(tzinfo=zone) if zone else moment


SCALARS: dict[type, Shape] = {
    shape.annotation: shape
    for shape in (
        Native(NoneType),
        Native(bool),
        INT,
        Float(),
        STR,
        Binary(bytes),
        Binary(bytearray),
        Text(Decimal, str, Decimal),
        Text(UUID, str, UUID),
        Moment(datetime, _write_moment, _read_datetime),
        Text(date, date.isoformat, date.fromisoformat),
        Moment(time, _write_moment, _read_time),
        Text(timedelta, msgspec.to_builtins, lambda text: msgspec.convert(text, timedelta)),
        *(Text(cls, str, cls) for cls in (type(Path()), PurePosixPath, PureWindowsPath)),
    )
}
SCALARS[Path] = SCALARS[type(Path())]


class Choice(Leaf):
    """An enum. Members are stored by value, or by name if JSON cannot hold all the values as they are."""

    is_class = True

    def __init__(self, annotation: Any) -> None:
        self.annotation = annotation
        self.classes = (annotation,)
        members = list(annotation)
        by_value = all(_is_simple(member.value) for member in members)
        self.data = {member.name: member.value if by_value else member.name for member in members}
        self.members = {(type(data), data): annotation[name] for name, data in self.data.items()}
        self.kinds = frozenset(map(type, self.data.values()))

    def dump(self, value: Any, budget: Budget, depth: int) -> Any:
        if type(value) is not self.annotation or value._name_ not in self.data:
            raise self.wrong_value(value)
        return self.data[value._name_]

    def load(self, data: Any, owned: bool = False) -> Any:
        bare = self.untag(data)
        try:
            return self.members[type(bare), bare]
        except (KeyError, TypeError):
            raise self.wrong_data(data) from None


def _is_simple(value: Any) -> bool:
    return type(value) in (NoneType, bool, int, str) or (type(value) is float and math.isfinite(value))


class Flags(Leaf):
    is_class = True
    kinds = frozenset({int})

    def __init__(self, annotation: type[Flag]) -> None:
        self.annotation = annotation
        self.classes = (annotation,)

    def dump(self, value: Any, budget: Budget, depth: int) -> Any:
        if type(value) is not self.annotation:
            raise self.wrong_value(value)
        return INT.dump(value.value, budget, depth)

    def load(self, data: Any, owned: bool = False) -> Any:
        try:
            bits = INT.load(self.untag(data))
            value = self.annotation(bits)
        except (Misfit, ValueError):
            raise self.wrong_data(data) from None
        if type(value) is not self.annotation or value.value != bits:  # a lenient flag drops unknown bits
            raise self.wrong_data(data)
        return value


class Literals(Leaf):
    def __init__(self, annotation: Any) -> None:
        self.annotation = annotation
        self.allowed = {(type(value), value) for value in get_args(annotation)}
        self.classes = tuple(dict.fromkeys(map(type, get_args(annotation))))

    def link(self, shapes: Shapes) -> None:
        self.base = shapes.shape(Union[self.classes])  # noqa: UP007
        self.kinds, self.parts = self.base.kinds, [self.base]

    def dump(self, value: Any, budget: Budget, depth: int) -> Any:
        if type(value) not in self.classes or (type(value), value) not in self.allowed:
            if (own := python_scalar(value)) is not value:
                return self.dump(own, budget, depth)
            raise self.wrong_value(value)
        return self.base.dump(value, budget, depth)

    def load(self, data: Any, owned: bool = False) -> Any:
        try:
            value = self.base.load(data)
        except Misfit:
            raise self.wrong_data(data) from None
        if (type(value), value) not in self.allowed:
            raise self.wrong_data(data)
        return value
