from __future__ import annotations

import re
import threading
from collections.abc import Callable
from datetime import date, datetime
from math import inf
from typing import Annotated, Generic, Literal, TypeVar

import pytest
from pydantic import (
    AfterValidator,
    AliasChoices,
    AliasPath,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FutureDatetime,
    HttpUrl,
    NaiveDatetime,
    PastDate,
    PrivateAttr,
    RootModel,
    SecretStr,
    create_model,
    field_validator,
    model_validator,
)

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


def test_unmarked_data_may_use_aliases_and_is_validated_but_not_coerced():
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


def back(value, annotation=None):
    """Through both ways of writing, which must agree."""
    form = codec.form(annotation or type(value))
    typed, sent = form.decode(form.encode(value)), form.decode(codec.send(value))
    assert (repr(typed), typed.model_fields_set) == (repr(sent), sent.model_fields_set)
    return typed


def read(cls, data):
    return codec.form(cls).decode(codec.send(data))


class Edit(BaseModel):
    city: str | None = None
    phone: str | None = None


class Move(BaseModel):
    city: str | None = None
    phone: str | None = None


def test_a_model_keeps_which_fields_were_set_and_plain_readers_see_no_sign_of_it():
    for annotation in Edit, Edit | None, Edit | Move, Edit | dict[str, str | None], Edit | User:
        edit = back(Edit(phone=None), annotation)
        assert (type(edit), edit.model_dump(exclude_unset=True)) == (Edit, {"phone": None})
    data = codec.form(Edit).encode(Edit(city="Rome"))
    assert codec.plain(data) == codec.form(dict).decode(data) == {"city": "Rome", "phone": None}
    assert codec.form(Move | User).decode(data).model_fields_set == {"city"}
    assert codec.form(Edit).same(b'{"city":"Rome","phone":null}', data)
    assert codec.loose(Edit(city="Rome")) == b'{"$type":"Edit","$value":{"city":"Rome","phone":null}}'
    assert codec.form(Edit).decode(codec.complete(Edit, codec.send({"city": "a"}))).model_fields_set == {"city"}


class Timed(BaseModel):
    at: FutureDatetime
    days: list[PastDate | None] = []
    link: Annotated[HttpUrl, AfterValidator(lambda url: HttpUrl(f"{url}x"))] | None = None
    local: NaiveDatetime | None = None


def test_constrained_types_judge_plain_data_and_not_instances():
    timed = Timed(at=datetime.max, link="https://example.com/", local=datetime(2026, 11, 1, 1, 30, fold=1))
    timed.at, timed.days = datetime(2000, 1, 1), [date.max]
    assert repr(back(timed)) == repr(timed)
    assert codec.plain(codec.form(Timed).encode(timed))["link"] == "https://example.com/x"
    assert read(Timed, {"at": datetime.max, "link": "https://example.com/"}).link == timed.link
    with pytest.raises(EncodingError, match="in the future"):
        read(Timed, {"at": "2000-01-01T00:00:00"})


class Session(BaseModel):
    hosts: list[str]
    _lock: threading.Lock = PrivateAttr(default_factory=threading.Lock)
    _pattern: re.Pattern
    _uses: int = 0

    @field_validator("hosts")
    @classmethod
    def extend(cls, hosts):
        return [*hosts, "spare"]

    @model_validator(mode="after")
    def compile(self):
        self._pattern = re.compile("|".join(self.hosts))
        return self


class Stamping(BaseModel):
    marks: list[str]
    _lock: threading.Lock = PrivateAttr(default_factory=threading.Lock)

    def model_post_init(self, context):
        self.marks.append("made")


def test_private_attributes_that_cannot_be_stored_are_made_again():
    session = Session(hosts=["a"])
    session._uses = 2
    session, stamping = back(session), back(Stamping(marks=[]))
    assert (session.hosts, session._pattern.pattern, session._uses) == (["a", "spare"], "a|spare", 2)
    assert (stamping.marks, stamping._lock.locked(), session._lock.locked()) == (["made"], False, False)


class Swapped(BaseModel):
    left: str = Field("", alias="right")
    right: str = Field("", alias="left")


class Imported(BaseModel):
    id: int = Field(validation_alias=AliasChoices("key", "pk"))
    city: str = Field("", validation_alias=AliasPath("address", 0))
    tags: Annotated[list[str], BeforeValidator(lambda it: it.split() if type(it) is str else it)] = []


@pytest.mark.parametrize(
    ("cls", "data"),
    [
        (Swapped, {"left": "a"}),
        (Swapped, {"left": "a", "right": "b"}),
        (Imported, {"pk": "7", "address": ["Rome"], "tags": "a b", "unknown": 1}),
        (User, {"userName": "a", "friend": {"userName": "b", "age": "3"}}),
        (Days, ["2024-01-01"]),
    ],
)
def test_plain_data_is_read_as_pydantic_reads_it(cls, data):
    expected = cls.model_validate(data)
    assert (read(cls, data), read(cls, data).model_fields_set) == (expected, expected.model_fields_set)
    assert back(expected) == expected


def test_plain_data_may_be_in_the_stored_form_too():
    assert read(User, {"name": "a", "photo": "/w==", "pet": Dog("d")}) == User(
        userName="a", photo=b"\xff", pet=Dog("d")
    )
    assert read(Imported, {"id": 1, "city": "Rome"}) == Imported(pk=1, address=["Rome"])
    with pytest.raises(EncodingError, match=r"^friend: expected User \| None, got Admin"):
        read(User, {"name": "a", "friend": Admin(userName="b")})


def test_unmarked_data_is_read_by_field_name():
    assert codec.form(Swapped).decode(b'{"left":"a","right":"b"}').left == "a"


class Block(BaseModel, extra="allow"):
    kind: Literal["text"]
    text: str


class Reply(BaseModel, extra="allow"):
    id: str
    blocks: list[Block]
    best: Block | Edit | None = None
    day: date | None = None
    link: HttpUrl | None = None


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"id": None, "blocks": None, "day": "soon", "link": "https://example.com"},
        {"id": 7, "blocks": [Block.model_construct(kind="image", url="u"), {"kind": "new"}, None]},
        {"id": "a", "blocks": (Block(kind="text", text="a"),), "best": Block.model_construct()},
        {"id": "a", "blocks": [], "best": Edit.model_construct(city=3), "new": {1: (date(2024, 1, 1), Edit())}},
    ],
    ids=range(5),
)
def test_a_model_built_without_validation_comes_back_as_it_stands(fields):
    reply = Reply.model_construct(**fields)
    for annotation in Reply, Reply | Block | None:
        restored = back(reply, annotation)
        assert (restored, repr(restored), restored.model_fields_set) == (reply, repr(reply), reply.model_fields_set)
    assert "$" not in repr(codec.plain(codec.form(Reply).encode(reply)))


def test_what_no_annotation_mentions_is_refused_at_once_however_deep():
    user = User.model_construct(name=threading.Lock())
    for _ in range(40):
        user = User.model_construct(name="a", friend=user)
    with pytest.raises(EncodingError, match=r"^(friend\.){40}name: expected str, got lock"):
        codec.form(User).encode(user)


def test_a_field_that_a_stored_model_lacks_gets_its_default_and_is_not_set():
    earlier = create_model("Edit", phone=(str | None, None))
    edit = codec.form(Edit).decode(codec.form(earlier).encode(earlier(phone="5")))
    assert (repr(edit), edit.model_fields_set) == (repr(Edit(phone="5")), {"phone"})
