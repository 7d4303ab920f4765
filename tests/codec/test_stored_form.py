"""These bytes are in users' databases: a change here is a change of format."""

import os
import subprocess
import sys
from collections import deque
from collections.abc import Sequence
from dataclasses import make_dataclass
from datetime import date, datetime, timedelta
from decimal import Decimal
from math import nan
from typing import Any
from zoneinfo import ZoneInfo

import pytest

from tests.codec.samples import (
    Access,
    Cat,
    Colour,
    Dog,
    Item,
    Lion,
    Order,
    Parsed,
    Planet,
    Point,
    Private,
    Stamped,
    codec,
)


@pytest.mark.parametrize(
    ("annotation", "value", "stored"),
    [
        (Order, Order("o", [Item("é")]), '{ "id":"o","items":[{"sku":"é","weight":1}],"due":null}'),
        (Point, Point(1, b"a"), '{ "x":1,"y":"YQ=="}'),
        (tuple[Colour, Planet, Access], (Colour.RED, Planet.EARTH, Access.WRITE), '["red","EARTH",2]'),
        (tuple[Decimal, timedelta], (Decimal("1.50"), timedelta(1, 30)), '["1.50","P1DT30S"]'),
        (
            datetime,
            datetime(2024, 7, 1, tzinfo=ZoneInfo("Europe/Paris")),
            '"2024-07-01T00:00:00+02:00[Europe/Paris]"',
        ),
        (set[int], {10, 9, -1}, "[-1,9,10]"),
        (dict[tuple[int, int], int], {(1, 2): 3}, '{"[1,2]":3}'),
        (dict[int | str, int], {1: 2}, '{"$type":"dict","$value":[[1,2]]}'),
        (Any, {"$type": 1}, '{"$type":"dict","$value":[["$type",1]]}'),
        (float, nan, '{"$type":"float","$value":"nan"}'),
        (str, "\ud800", r'{"$type":"str","$value":"\\ud800"}'),
        (int, 2**2048, '{"$type":"int","$value":"0x1' + "0" * 512 + '"}'),
        (deque[int], deque([1], 2), '{"$type":"deque","$value":[1],"$maxlen":2}'),
        (Parsed, Parsed("a"), '{ "words":["a"]}'),
        (Stamped, Stamped([]), '{ "$type":"Stamped","$value":{"marks":["made"]},"$verbatim":true}'),
        (datetime, datetime(2026, 1, 1, fold=1), '{"$type":"datetime","$value":"2026-01-01T00:00:00","$fold":1}'),
        (Cat | Dog, Dog("a"), '{ "$type":"Dog","$value":{"name":"a"}}'),
        (Cat | Lion | None, Lion("a", 1), '{ "name":"a","pride":1}'),
        (date | datetime | int, date(2024, 1, 1), '"2024-01-01"'),
        (bytes | str, "a", '"a"'),
        (Sequence[int], [1], "[1]"),
    ],
    ids=lambda it: type(it).__name__,
)
def test_stored_form(annotation, value, stored):
    form = codec.form(annotation)
    assert form.encode(value).decode() == stored
    assert repr(form.decode(stored.encode())) == repr(value) or isinstance(value, set)


@pytest.mark.parametrize(
    ("value", "stored", "identity"),
    [
        (Cat("a"), b'{"name":"a"}', b'{"$type":"Cat","$value":{"name":"a"}}'),
        (Parsed("a"), *[b'{"$type":"Parsed","$value":{"words":["a"]},"$verbatim":true}'] * 2),
    ],
)
def test_what_the_first_release_wrote_is_the_same_value_with_the_same_identity(value, stored, identity):
    form = codec.form(type(value))
    assert form.decode(stored) == value
    assert form.same(stored, form.encode(value))
    assert codec.loose(value) == identity


def test_plain_data_is_read_as_the_annotation():
    def read(annotation, value):
        return codec.form(annotation).decode(codec.send(value))

    typed = {"id": "o", "items": [{"sku": "a"}], "due": "2024-01-01"}
    assert read(Order, typed) == Order("o", [Item("a")], date(2024, 1, 1))
    assert read(Sequence[Cat], [{"name": "a"}]) == [Cat("a")]
    assert read(dict[int, Point], {"1": [2]}) == read(dict[int, Point], {1: {"x": 2}}) == {1: Point(2)}
    assert read(Private, {"secret": 1, "other": "a", "keyword": True}) == Private(1, "a", keyword=True)


def test_plain_has_no_tags():
    data = codec.loose([Dog("a"), {1: (b"a", date(2024, 1, 1))}, {"$type": 2**3000}, {1: 1, "1": 2}])
    expected = [{"name": "a"}, {"1": ["YQ==", "2024-01-01"]}, {"$type": 2**3000}, [[1, 1], ["1", 2]]]
    assert codec.plain(data) == codec.form(Any).decode(data) == expected


def test_same_is_judged_under_today_s_type():
    form = codec.form(make_dataclass("Grown", [("a", dict[int | str, float]), ("b", set[int]), ("c", int, 0)]))
    stored = b'{"b": [2, 1], "a": {"y": 1, "x": {"$type": "float", "$value": "nan"}}}'
    assert form.same(stored, form.encode(form.annotation({"x": nan, "y": 1.0}, {1, 2})))
    assert not form.same(stored, form.encode(form.annotation({"x": nan, "y": 1.0}, {1, 3})))
    assert not form.same(b'{"gone": 1}', form.encode(form.annotation({}, set())))
    assert not codec.form(Cat | Dog).same(codec.loose(Cat("a")), codec.loose(Dog("a")))
    assert not codec.form(Any).same(b"1", b"true")
    assert codec.form(dict[int | str, int]).same(codec.loose({1: 1, 2: 2}), codec.loose({2: 2, 1: 1}))


def test_same_without_an_annotation_ignores_tags_and_dict_order():
    value = {2: {Cat("b"), Cat("a")}, 1: {10, 9.5}, 3: {nan}}
    typed = codec.form(dict[int, set[Cat | float]]).encode(value)
    assert codec.same(typed, codec.loose(dict(sorted(value.items()))))
    assert not codec.same(b"[1]", b"[true]")
    assert not codec.same(b'{"a":null}', b'{"b":null}')


def test_optional():
    assert all(codec.form(each).optional for each in (Any, object, None, int | None, Sequence[int] | None))
    assert not any(codec.form(each).optional for each in (int, list[None], Colour))


def test_sets_do_not_depend_on_hashing_and_pydantic_and_numpy_are_not_imported():
    script = """
import sys
from asyncflow.codec import Codec
print(Codec().loose({"a", "b", b"a", 1, None, ("c", frozenset("xyz"))}))
assert "pydantic" not in sys.modules and "numpy" not in sys.modules
"""
    outputs = {
        subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    }
    assert len(outputs) == 1
