"""The stored form: standard JSON, plus tags for what JSON alone cannot say.

A tag is an object `{"$type": name, "$value": payload}`. The name is only ever compared with the names of
types that an annotation mentions. Four names have payloads of their own:

    float   "nan", "inf" or "-inf"
    int     hexadecimal text, for numbers that are too long for decimal parsers
    str     backslash-escaped text, for lone surrogates
    dict    a list of [key, value] pairs, for keys that cannot be text or that collide with "$type"

The name `object` stands for any class, where a tag is there only to carry notes on an instance.

In this package "data" is parsed JSON, and a "value" is what the user's code sees.
"""

import json
from collections.abc import Callable
from typing import Any

import msgspec

TYPE = "$type"
VALUE = "$value"
OBJECT = "object"
SCALAR_TYPES = frozenset({type(None), bool, int, float, str})
JSON_TYPES = SCALAR_TYPES | {list, dict}

dumps: Callable[[Any], bytes] = msgspec.json.Encoder().encode
parse: Callable[[bytes | str], Any] = msgspec.json.Decoder().decode

_SCALAR_PAYLOADS: dict[str, Callable[[str], Any]] = {
    "float": float,
    "int": lambda text: int(text, 16),
    "str": lambda text: text.encode("ascii").decode("unicode_escape"),
}


def tag_of(data: Any) -> str | None:
    return data.get(TYPE) if type(data) is dict else None


def tagged(name: str, data: Any) -> Any:
    found = tag_of(data)
    return data if found == name else data | {TYPE: name} if found == OBJECT else {TYPE: name, VALUE: data}


def may_have_tags(data: Any) -> bool:
    """Writing data out and searching the text is several times faster than walking it."""
    return dumps(data).find(b'"$type"') >= 0


def plain(data: Any) -> Any:
    """`data` without its tags."""
    if type(data) is list:
        return list(map(plain, data))
    if type(data) is not dict:
        return data
    if TYPE not in data:
        return dict(zip(data, map(plain, data.values()), strict=True))
    name, payload = data[TYPE], data[VALUE]
    if name == "dict":
        pairs = plain(payload)
        entries = {_key_text(key): item for key, item in pairs}
        return entries if len(entries) == len(pairs) else pairs  # 1 and "1" must not merge
    return _SCALAR_PAYLOADS[name](payload) if name in _SCALAR_PAYLOADS else plain(payload)


def _key_text(key: Any) -> str:
    return key if type(key) is str else json.dumps(key, ensure_ascii=False, separators=(",", ":"))


def canonical(data: Any) -> bytes:
    """Bytes that are equal when two pieces of data differ in nothing but the order of their dicts."""
    return dumps(_ordered(data))


def same_data(a: Any, b: Any) -> bool:
    """Whether `canonical` would agree, without the walk when the order is the same too."""
    return dumps(a) == dumps(b) or canonical(a) == canonical(b)


def _ordered(data: Any) -> Any:
    if type(data) is list:
        return list(map(_ordered, data))
    if type(data) is not dict:
        return data
    if data.get(TYPE) == "dict":
        return tagged("dict", sorted(map(_ordered, data[VALUE]), key=dumps))
    return {key: _ordered(data[key]) for key in sorted(data)}


def alike(a: Any, b: Any) -> bool:
    """Equality of plain data, where NaN equals NaN and True is not 1."""
    if type(a) is list:
        return type(b) is list and len(a) == len(b) and all(map(alike, a, b))
    if type(a) is dict:
        return type(b) is dict and a.keys() == b.keys() and all(map(alike, a.values(), map(b.get, a)))
    return bool((a == b and (type(a) is bool) == (type(b) is bool)) or (a != a and b != b))


def sort_members(members: list[Any]) -> None:
    """Put a set's data in an order that depends on neither hashing nor tags."""
    if set(map(type, members)) in ({int}, {str}):
        members.sort()
    else:
        members.sort(key=_rank)


def _rank(data: Any) -> tuple[int, Any, bytes]:
    bare = plain(data)
    if type(bare) in (int, float) and bare == bare:
        return 0, bare, dumps(data)
    return 1, _key_text(bare), dumps(data)
