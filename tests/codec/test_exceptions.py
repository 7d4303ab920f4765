from __future__ import annotations

import json
import subprocess
import threading
from dataclasses import dataclass
from decimal import Decimal

import attrs
import pytest

from asyncflow.errors import EncodingError
from tests.codec.samples import Cat, Dog, Item, codec


class Declined(Exception):
    def __init__(self, item: Item, *, amount: Decimal, pet: Cat | Dog | None = None):
        super().__init__(f"{item.sku} declined")
        self.culprit = item
        self.amount = amount
        self.pet = pet


class Fussy(Exception):
    def __new__(cls, code):
        return super().__new__(cls, code)


@attrs.frozen
class Frozen(Exception):
    item: Item
    codes: tuple[int, ...] = attrs.field(kw_only=True)


@dataclass
class Missing(LookupError):
    items: list[Item]


@pytest.mark.parametrize(
    "error",
    [
        ValueError(),
        KeyError(("a", 1)),
        FileNotFoundError(2, "No such file", "a.txt"),
        OSError("just words"),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"),
        ImportError("no", name="module"),
        json.JSONDecodeError("bad", "{", 1),
        subprocess.CalledProcessError(1, ["ls"], b"out"),
        Declined(Item("a"), amount=Decimal("1.50"), pet=Dog("d")),
        Fussy(3),
        Frozen(Item("a"), codes=(1,)),
        Missing([Item("a")]),
    ],
    ids=lambda error: type(error).__name__,
)
def test_an_exception_comes_back_as_itself(error):
    back = codec.decode_error(type(error), codec.encode_error(error))
    assert (type(back), back.args, vars(back)) == (type(error), error.args, vars(error))
    assert (str(back), repr(back)) == (str(error), repr(error))
    for name in "errno", "filename", "name", "item", "codes":
        assert getattr(back, name, None) == getattr(error, name, None)


def test_dunder_attributes_are_left_out():
    error = ValueError("a")
    error.add_note("note")
    assert vars(codec.decode_error(ValueError, codec.encode_error(error))) == {}


def test_what_cannot_be_stored_is_named():
    error = ValueError("a")
    error.lock = threading.Lock()
    with pytest.raises(EncodingError, match=r"^lock: "):
        codec.encode_error(error)
    with pytest.raises(EncodingError, match=r"^args\[0\]: this Cat"):
        codec.encode_error(ValueError(Cat("a")))


def test_data_that_does_not_fit_is_an_encoding_error():
    for data in b"[]", codec.encode_error(Missing([Item("a")])).replace(b"sku", b"old"):
        with pytest.raises(EncodingError):
            codec.decode_error(Missing, data)
