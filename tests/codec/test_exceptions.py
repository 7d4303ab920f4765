from __future__ import annotations

import gzip
import http.client
import io
import json
import subprocess
import threading
import traceback
from dataclasses import dataclass
from decimal import Decimal
from urllib.error import HTTPError, URLError

import attrs
import httpx
import pydantic
import pytest
import requests
from pydantic_core import PydanticCustomError

from asyncflow.codec import MAX_VALUE_BYTES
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


def test_data_that_does_not_fit_is_an_encoding_error():
    for data in b"[]", codec.encode_error(Missing([Item("a")])).replace(b"sku", b"old"):
        with pytest.raises(EncodingError):
            codec.decode_error(Missing, data)


def back(error, *listed):
    restored = codec.decode_error(type(error), codec.encode_error(error, listed))
    assert str(restored) == str(error)
    assert isinstance(restored, listed or type(error))
    assert repr(restored)
    return restored


def caught(function):
    with pytest.raises(Exception) as info:
        function()
    return info.value


def test_only_what_cannot_be_stored_is_left_out():
    error = ValueError(Cat("a"), 2)
    error.lock, error.code, error.dump = threading.Lock(), 7, bytes(MAX_VALUE_BYTES)
    restored = back(error)
    assert (restored.args, vars(restored).get("code"), hasattr(restored, "lock")) == (("Cat(name='a')", 2), 7, False)


class Odd(Exception):
    __slots__ = ("never_set",)

    def __init__(self, body, connection):
        self.body, self.connection = body, connection

    def __getattr__(self, name):
        return self.__dict__["body"][name]

    def __len__(self):
        return 0

    def __str__(self):
        return f"{self.code} from {type(self.connection).__name__}"


def test_an_odd_exception_keeps_its_text_even_when_it_is_stored_again():
    restored = back(back(Odd({"code": 4}, threading.Lock())))
    assert (type(restored).__name__, restored.code, bool(restored)) == ("Odd", 4, False)


def test_a_class_that_cannot_be_made_is_stored_as_its_listed_base():
    group = ExceptionGroup("two", [ValueError()])
    back(group, Exception)
    with pytest.raises(EncodingError, match="ExceptionGroup cannot be made"):
        codec.encode_error(group)


def test_urllib_s_errors_keep_their_details():
    headers = http.client.parse_headers(io.BytesIO(b"Retry-After: 3\r\n\r\n"))
    for body in io.BytesIO(b"busy"), io.BufferedReader(io.BytesIO(b"a stream")):
        with HTTPError("/a", http.HTTPStatus.TOO_MANY_REQUESTS, "Busy", headers, body) as original:
            error = back(original)
        assert (type(error), error.code, error.reason, error.headers["retry-after"]) == (HTTPError, 429, "Busy", "3")
        assert "429" in traceback.format_exception(error)[-1]
        assert error.fp.closed if type(body) is io.BufferedReader else error.read() == b"busy"
        error.close()
    reason = back(URLError(ConnectionRefusedError(111, "refused"))).reason
    assert (type(reason), reason.errno) == (ConnectionRefusedError, 111)


def test_httpx_s_errors_keep_their_response_and_no_credentials():
    request = httpx.Request("POST", "https://example.com/a", headers={"Authorization": "hush"}, content=b"hush")
    headers = {"Content-Encoding": "gzip", "Retry-After": "3", "Set-Cookie": "id=hush"}
    response = httpx.Response(503, headers=headers, content=gzip.compress(b'{"a": 1}'), request=request)
    original = caught(response.raise_for_status)
    error = back(original)
    assert (type(error), error.request.method, error.response.url) == (httpx.HTTPStatusError, "POST", request.url)
    assert (error.response.status_code, error.response.json(), error.response.headers["retry-after"]) == (
        503,
        {"a": 1},
        "3",
    )
    assert b"hush" not in codec.encode_error(original)
    assert back(httpx.ConnectError("refused", request=request)).request.url == request.url


def test_requests_errors_keep_their_response():
    response = requests.Response()
    response.status_code, response.raw = 404, io.BytesIO(b'{"a": 1}')
    response.headers["Retry-After"] = "3"
    assert response.json()
    kept = back(caught(response.raise_for_status)).response
    assert (kept.status_code, kept.json(), kept.headers["retry-after"]) == (404, {"a": 1}, "3")


@pytest.mark.parametrize("hide", [False, True])
def test_a_validation_error_keeps_its_errors(hide):
    class Row(pydantic.BaseModel, hide_input_in_errors=hide):
        count: int = pydantic.Field(gt=0)
        names: list[str]
        code: str
        note: str

        @pydantic.field_validator("code")
        @classmethod
        def refuse(cls, code):
            raise ValueError("no")

        @pydantic.field_validator("note")
        @classmethod
        def refuse_in_own_words(cls, note):
            raise PydanticCustomError("own", "not {what}", {"what": "this"})

    original = caught(lambda: Row(count=0, names=[1], code="hush", note="a"))
    error = back(original)
    assert type(error) is pydantic.ValidationError
    assert [(it["type"], it["loc"]) for it in error.errors()] == [(it["type"], it["loc"]) for it in original.errors()]
    assert (b"hush" in codec.encode_error(original)) != hide


def test_a_validation_error_of_an_object_keeps_its_messages():
    original = caught(lambda: pydantic.TypeAdapter(int).validate_python(Cat("a")))
    [line] = codec.decode_error(type(original), codec.encode_error(original)).errors()
    assert (line["msg"], line["input"]) == ("Input should be a valid integer", "Cat(name='a')")
