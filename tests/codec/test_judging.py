"""Validators, converters and default factories see a value once."""

import re
import threading
from dataclasses import dataclass, field, make_dataclass
from datetime import datetime
from typing import Any, NamedTuple
from uuid import UUID, uuid4

import attrs
import msgspec
import pytest

from asyncflow.codec import unmarked
from asyncflow.errors import EncodingError
from tests.codec.samples import Cat, Item, Order, Positive, codec


def back(annotation, value):
    return codec.form(annotation).decode(codec.form(annotation).encode(value))


@dataclass
class Ticket:
    subject: str
    id: UUID = field(default_factory=uuid4)


@dataclass
class Memo:
    subject: str
    copy: UUID = field(default_factory=uuid4)


@pytest.mark.parametrize("slots", [True, False])
def test_an_instance_meets_no_validator_or_converter_again(slots):
    seen = []

    @attrs.frozen(slots=slots, cache_hash=True)
    class Price:
        cents: int = attrs.field(converter=lambda euros: euros * 100, validator=lambda *args: seen.append(args))

    price = Price(2)
    form = codec.form(list[Price])
    for data in form.encode([price]), codec.send([price]):
        assert set(form.decode(data)) == set(codec.reader(list[Price], tuple[Price, ...])(data)) == {price}
    assert len(seen) == 1
    assert form.decode(codec.send([price, {"cents": 3}])) == [price, Price(3)]


def test_a_validator_that_is_added_later_does_not_judge_a_stored_value():
    earlier = attrs.make_class("Positive", {"number": attrs.field(type=int)})
    assert codec.form(Positive).decode(codec.form(earlier).encode(earlier(-1))).number == -1


def test_a_post_init_can_neither_refuse_nor_replace_a_stored_field():
    now = [1]

    @dataclass
    class Offer:
        until: int
        seen: int = 0

        def __post_init__(self):
            self.seen = now[0]
            if now[0] > self.until:
                raise ValueError("expired")

    offer, form = Offer(2), codec.form(Offer)
    data = form.encode(offer)
    for now[0] in 2, 3:
        assert form.decode(data) == back(Offer, offer) == offer


@dataclass(frozen=True)
class Search:
    words: list[str]

    def __post_init__(self):
        object.__setattr__(self, "pattern", re.compile("|".join(self.words)))
        object.__setattr__(self, "same_words", self.words)


@attrs.define(slots=False)
class Guarded:
    cents: int = attrs.field(converter=lambda euros: euros * 100)

    def __attrs_post_init__(self):
        self.lock, self.label = threading.Lock(), f"{self.cents}c"


class Span(NamedTuple("Span", [("start", int)])):
    def __new__(cls, start):
        span = super().__new__(cls, start)
        span.end = start + 1
        return span


def test_attributes_that_are_not_fields_are_made_again():
    search, guarded = back(Search, Search(["a", "b"])), back(Guarded, Guarded(2))
    assert search.pattern.pattern == "a|b"
    assert search.same_words is search.words
    assert (guarded.cents, guarded.label, guarded.lock.locked()) == (200, "200c", False)
    assert back(Span, Span(1)).end == 2
    earlier = make_dataclass("Search", [("words", list[str])], namespace={"__post_init__": lambda self: None})
    assert codec.form(Search).decode(codec.form(earlier).encode(earlier(["c"]))).pattern.pattern == "c"


def test_an_instance_is_never_handed_over_without_an_attribute_that_its_post_init_makes():
    files = {"a": 1}

    @dataclass
    class Upload:
        name: str

        def __post_init__(self):
            self._measure()

        def _measure(self):
            self.size = files[self.name]

    data = codec.form(Upload).encode(Upload("a"))
    files.clear()
    with pytest.raises(EncodingError, match="Upload refused the data: KeyError"):
        codec.form(Upload).decode(data)


def test_unmarked_data_is_read_by_the_constructor():
    assert codec.form(Guarded).decode(b'{"cents":2}').cents == 200


def test_a_field_that_stored_data_lacks_gets_its_default_and_is_not_compared():
    @attrs.define
    class Grown:
        subject: str
        id: UUID = attrs.Factory(uuid4)
        tags: tuple[str, ...] = attrs.field(factory=list, converter=tuple)

    earlier, form = make_dataclass("Grown", [("subject", str)]), codec.form(list[Grown])
    judged = codec.form(list[earlier]).encode([earlier("a")])
    for stored in judged, unmarked(judged):
        [first], [second] = form.decode(stored), form.decode(stored)
        assert (first.tags, first.id == second.id) == ((), False)
        assert form.same(stored, form.encode([first]))
        assert not form.same(stored, form.encode([Grown("b")]))
    assert not form.same(form.encode([first]), form.encode([second]))


def test_an_argument_of_an_earlier_release_is_the_same_though_its_validator_now_objects():
    value = codec.form(Positive).decode(b'{ "number":-1}')
    form = codec.form(tuple[Positive, datetime])
    fresh = form.encode((value, datetime(2026, 11, 1, 1, 30, fold=1)))
    assert form.same(b'[{"number":-1},"2026-11-01T01:30:00"]', fresh)
    assert not form.same(b'[{"number":-2},"2026-11-01T01:30:00"]', fresh)


def test_plain_data_is_completed_once_for_each_class_that_reads_it():
    namesake = make_dataclass("Ticket", [("subject", str), ("serial", UUID, field(default_factory=uuid4))])
    data = sent = codec.send({"subject": "a"})
    values = {}
    for cls in Ticket, Memo, namesake:
        data = codec.complete(cls, data)
        values[cls] = codec.form(cls).decode(data)
    for cls, value in values.items():
        assert codec.complete(cls, data) is None
        assert codec.form(cls).decode(data) == codec.form(cls | None).decode(data) == value
        assert codec.form(cls).same(data, sent)
    assert codec.plain(data) == codec.form(dict[str, str]).decode(data) == {"subject": "a"}
    assert codec.same(data, sent)
    assert codec.form(Ticket).same(data, codec.form(Ticket).encode(values[Ticket]))


@pytest.mark.parametrize("produced", [Any, dict[str, str], Ticket])
def test_a_consumer_gets_the_completed_value_whatever_its_event_s_type(produced):
    data = codec.complete(Ticket | None, codec.send({"subject": "a"}), produced)
    read = codec.reader(produced, Ticket | None)
    assert read(data) == read(data) == codec.reader(produced, Ticket)(data)
    assert codec.complete(Ticket, data, produced) is None


def test_plain_data_is_not_the_same_as_data_with_more_fields():
    form, sent = codec.form(Item), codec.send({"sku": "a"})
    for stored in sent, codec.complete(Item, sent):
        assert form.same(stored, form.encode(Item("a")))
        assert not form.same(stored, form.encode(Item("a", 2)))
        assert not form.same(stored, codec.send({"sku": "a", "weight": 2}))


@pytest.mark.parametrize(
    ("annotation", "data"),
    [
        (dict[str, int], codec.send({"a": 1})),
        (Any, codec.send({"a": 1})),
        (Ticket | None, codec.send(None)),
        (Cat, codec.send({"name": "a"})),
        (Positive, codec.send(Positive(1))),
        (Order, codec.form(Order).encode(Order("o", []))),
    ],
)
def test_there_is_nothing_to_record_of_a_value_that_cannot_change(annotation, data):
    assert codec.complete(annotation, data) is None


def test_completing_data_that_does_not_fit_refuses_it():
    with pytest.raises(EncodingError, match="must be > 0"):
        codec.complete(Positive, codec.send({"number": 0}))


def test_a_mark_survives_being_embedded_in_other_json():
    data = codec.form(Guarded).encode(Guarded(2))
    [raw] = msgspec.json.decode(msgspec.json.encode([msgspec.Raw(data)]), type=list[msgspec.Raw])
    assert codec.form(Guarded).decode(bytes(raw)).cents == 200
