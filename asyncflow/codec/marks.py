"""Whether a stored value has been judged, which its own bytes tell.

To judge data is to run its classes' validators, converters and default factories, and that is done once. The
mark is one byte of white space after the opening bracket. So the JSON means what it did, and the mark goes
wherever the text is embedded. A scalar holds no class, and has no mark.

Plain data cannot be judged until somebody reads it as a class, and two readers may read it as two classes. So a
completed value keeps the data as it was sent, and beside it what each kind of reader made of it.
"""

from enum import Enum

import msgspec

from asyncflow.codec.wire import TYPE, VALUE, dumps


class Mark(Enum):
    JUDGED = b" "
    """Written from instances, which come back without being judged again."""
    SENT = b"\t"
    """Written without the reader's type. What has a class's tag was an instance, and the rest is plain data."""
    NONE = b""
    """From release 0.1, where it may be either, and every class is read by its constructor."""


_COMPLETED = b"\n"
_MARKS = {mark.value: mark for mark in Mark}


def mark_of(data: bytes) -> Mark:
    return _MARKS.get(data[1:2], Mark.NONE) if data.startswith((b"{", b"[")) else Mark.NONE


def as_sent(data: bytes) -> bytes:
    """Fresh data, marked as plain unless it has been judged."""
    if data.startswith((b"{", b"[")) and not data[1:2].isspace():
        return data[:1] + Mark.SENT.value + data[1:]
    return data


def unmarked(data: bytes) -> bytes:
    """The bytes without their mark, for a digest that must not depend on it."""
    data = original(data)
    return data if mark_of(data) is Mark.NONE else data[:1] + data[2:]


class _Completed(msgspec.Struct, tag_field=TYPE, tag="completed", rename={"sent": VALUE, "readings": "$readings"}):
    sent: msgspec.Raw
    readings: list[tuple[list[str], msgspec.Raw]]
    """The names of the outermost classes in a reader's annotation, and the judged value."""


_parse = msgspec.json.Decoder(_Completed).decode


def is_completed(data: bytes) -> bool:
    return data[1:2] == _COMPLETED


def original(data: bytes) -> bytes:
    return bytes(_parse(data).sent) if is_completed(data) else data


def readings(data: bytes, names: frozenset[str]) -> list[bytes]:
    """What earlier readers of classes with these names made of the data."""
    if not is_completed(data):
        return []
    return [bytes(value) for own, value in _parse(data).readings if not names.isdisjoint(own)]


def with_reading(data: bytes, names: frozenset[str], judged: bytes) -> bytes:
    completed = _parse(data) if is_completed(data) else _Completed(msgspec.Raw(data), [])
    completed.readings.append((sorted(names), msgspec.Raw(judged)))
    return dumps(completed).replace(b"{", b"{" + _COMPLETED, 1)
