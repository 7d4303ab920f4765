from __future__ import annotations

from collections.abc import Callable
from datetime import date
from math import inf
from typing import Generic, TypeVar

import pytest
from pydantic import BaseModel, ConfigDict, Field, HttpUrl, PrivateAttr, RootModel, SecretStr, field_validator

from asyncflow.errors import DefinitionError, EncodingError
from tests.codec.samples import Cat, Colour, Dog, assert_survives, codec

T = TypeVar("T")


class User(BaseModel):
    model_config = ConfigDict(arbitrary_types_allowed=True)
    name: str = Field(alias="userName")
    age: int = Field(0, ge=0)
    photo: bytes = Field(b"", exclude=True)
    score: float = 0.0
    pet: Cat | Dog | None = None
    friend: User | None = None
    _visits: int = PrivateAttr(0)


class Admin(User):
    level: int = 1


class Doubling(BaseModel):
    number: int

    @field_validator("number")
    @classmethod
    def double(cls, number):
        return number * 2


class Open(BaseModel):
    model_config = ConfigDict(extra="allow", use_enum_values=True)
    colour: Colour
    links: list[HttpUrl] = []


class Page(BaseModel, Generic[T]):
    rows: list[T]


class Login(BaseModel):
    password: SecretStr


Days = RootModel[list[date]]


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (User, User(userName="a", photo=b"\xff", score=inf, pet=Dog("d"), friend=User(userName="b"))),
        (User | Admin, Admin(userName="a")),
        (User | Admin, User(userName="a")),
        (Doubling, Doubling(number=1)),
        (Open, Open(colour=Colour.RED, links=["https://example.com/"], **{"$type": [1]})),
        (Page[date], Page[date](rows=[date(2024, 1, 1)])),
        (Days, Days([date(2024, 1, 1)])),
    ],
)
def test_a_model_survives(annotation, value):
    assert_survives(annotation, value)
    assert codec.form(annotation).decode(codec.form(annotation).encode(value)) == value


def test_private_attributes_survive():
    user = User(userName="a")
    user._visits = 3
    assert codec.form(User).decode(codec.form(User).encode(user))._visits == 3


def test_a_generic_model_may_be_built_without_its_argument():
    form, page = codec.form(Page[date]), Page(rows=[date(2024, 1, 1)])
    assert form.decode(form.encode(page)) == form.decode(codec.loose(page)) == page


def test_data_from_outside_may_use_aliases_and_is_validated_but_not_coerced():
    form = codec.form(User)
    assert form.decode(b'{"userName": "a"}') == form.decode(b'{"name": "a"}') == User(userName="a")
    assert codec.form(Doubling).decode(b'{"number": 1}').number == 2
    for data in b'{"name": "a", "age": -1}', b'{"name": "a", "age": "1"}', b'{"name": "a", "other": 1}':
        with pytest.raises(EncodingError):
            form.decode(data)


def test_what_would_be_lost_is_refused():
    with pytest.raises(EncodingError, match=r"^friend: .*subclass"):
        codec.form(User).encode(User(userName="a", friend=Admin(userName="b")))
    with pytest.raises(EncodingError, match=r"^password: "):
        codec.form(Login).encode(Login(password="secret"))


def test_a_field_that_cannot_be_stored_is_a_definition_error():
    class Job(BaseModel):
        work: Callable[[], None]

    with pytest.raises(DefinitionError, match=r"Job\.work"):
        codec.form(Job)
