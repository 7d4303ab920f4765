"""Long collections are written by columns and read by mirrors, which must show in nothing but their speed."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import date, datetime
from math import nan
from typing import Any, Literal

import attrs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from asyncflow.codec import Codec, unmarked
from asyncflow.codec.marks import as_sent
from asyncflow.errors import EncodingError
from tests.codec.samples import Box, Cat, Dog, Item, Level, Movie, Order, Point, codec
from tests.codec.test_refusals import MISFITS
from tests.codec.test_round_trips import CASES, LEAVES, compounds

PADDING = "x" * 5000
"""Enough for a value to be read by its mirror."""


class Reply(BaseModel):
    text: str
    score: float = 0.5
    seen: list[date] = []


@dataclass
class Backwards:
    second: int = field(kw_only=True)
    first: int


@attrs.frozen
class Said:
    role: Literal["user", "model"]
    text: str | list[Item] | None
    at: datetime | None


@dataclass
class Words:
    text: str
    type: Literal["words"] = "words"


@dataclass
class Anything:
    text: str
    type: str


class Tool(BaseModel):
    type: Literal["tool"] = "tool"
    text: str


def assert_alike_one_by_one(annotation, values):
    one, many = codec.form(tuple[annotation]), Codec().form(tuple[str, list[annotation]])
    each = [one.encode((value,)) for value in values]
    data = many.encode((PADDING, values))
    assert unmarked(data) == b'["%s",[%s]]' % (PADDING.encode(), b",".join(unmarked(it)[1:-1] for it in each))
    back = [one.decode(it)[0] for it in each]
    assert repr(many.decode(data)[1]) == repr(back)
    assert codec.send(many.decode(data)[1]) == codec.send(values if repr(values) == repr(back) else back)
    assert unmarked(codec.send(values)) == b"[%s]" % b",".join(unmarked(codec.send([it]))[1:-1] for it in values)


MIXTURES = [
    (float, [0.5, 1, 2**53 + 1, 1e300, nan]),
    (float | None, [0.5, None, 2]),
    (int, [1, 2**64, -(2**3000)]),
    (str, ["é", "\ud800", "$type"]),
    (Any, [1, "a", None, [1.5, {"a": nan}], {"$type": 1}, {}]),
    (dict[str, Any], [{"a": 1, "b": [2]}, {"b": nan, "a": None}]),
    (dict[str, int], [{"a": 1}, {"$type": 2}]),
    (dict[int | str, date], [dict.fromkeys([*range(40), "1"], date.min), dict.fromkeys(map(chr, range(40)), date.max)]),
    (dict[tuple[int, int], Item], [{(number, 0): Item("a") for number in range(40)}]),
    (frozenset[Point], [frozenset(map(Point, range(40)))]),
    (Movie, [{"title": "a"}, {"seen": date.min, "title": "b"}]),
    (Reply, [Reply(text="a"), Reply(text="b", score=1, seen=[date.min])]),
    (Reply, [Reply(text="a"), Reply.model_construct(text=1), Reply.model_construct()]),
    (Sequence[Item], [[Item("a")], (Item("b"),), []]),
    (Cat | Dog | None, [Cat("a"), Dog("a"), None]),
    (Words | Tool | None, [Words("a"), Tool(type="tool", text="b"), None]),
    (Words | Tool, [Words("a"), Tool(text="b"), Tool.model_construct(type="words", text="c")]),
    (Words | Anything, [Words("a"), Anything("a", "other"), Anything("a", "words")]),
    (Item | Cat | dict[str, str], [Item("a"), Cat("a"), {"name": "a"}]),
    (Item | Point | Movie, [Item("a"), Point(1), {"title": "a"}]),
    (dict[int, Item], [{1: Item("a"), -(2**70): Item("b")}]),
    (Backwards, [Backwards(1, second=2)]),
    (Said, [Said("user", "a", None), Said("model", [Item("a")], datetime.min), Said("user", None, datetime.max)]),
    (datetime, [datetime.min, datetime.max.replace(fold=1)]),
]


@pytest.mark.parametrize(("annotation", "values"), MIXTURES, ids=range(len(MIXTURES)))
def test_a_mixture_is_stored_and_read_as_its_items_are(annotation, values):
    for some in [values, *([value] for value in values)]:
        assert_alike_one_by_one(annotation, some * 40)


def test_every_kind_of_value_is_stored_and_read_alike_in_a_long_list():
    for annotation, value in CASES:
        assert_alike_one_by_one(annotation, [value] * 40)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.recursive(LEAVES, compounds, max_leaves=4), st.data())
def test_any_values_of_any_annotation_are_stored_and_read_alike_in_a_long_list(typed, data):
    assert_alike_one_by_one(typed[0], data.draw(st.lists(typed[1], min_size=1, max_size=3)) * 35)


def test_an_odd_item_far_into_a_list_is_in_its_place():
    assert_alike_one_by_one(Box[float], [*map(Box, map(float, range(1500))), Box(nan), *[Box(1.0)] * 1500])


def refusal(function, argument):
    with pytest.raises(EncodingError) as raised:
        function(argument)
    return str(raised.value)


def test_a_misfit_is_refused_in_the_same_words_in_a_long_list():
    for annotation, value in MISFITS:
        form, values = Codec().form(tuple[str, list[annotation]]), [value] * 40
        assert refusal(form.encode, (PADDING, values)) == refusal(form.encode, ("", [value]))
        if not isinstance(value, Iterator):
            long, short = (b"[ " + codec.send(each)[2:] for each in ([PADDING, values], ["", [value]]))
            assert refusal(form.decode, long) == refusal(form.decode, short)


@pytest.mark.parametrize(
    ("annotation", "text"),
    [
        (Item, '{"sku":"a","weight":1,"other":1}'),
        (Item, '{"weight":1}'),
        (Movie, '{"title":"a","other":1}'),
        (Reply, '{"score":1.0,"seen":[]}'),
        (Reply, '{"$type":"Cat","$value":{"text":"a","score":1.0,"seen":[]},"$unset":[]}'),
        (Reply, '{"$value":{"text":"a","score":1.0,"seen":[]},"$unset":[]}'),
        (Words | Tool, '{"type":"words","text":"a","$type":"words"}'),
        (Words | Tool, '{"type":"other","text":"a"}'),
        (dict[int, int], '{"0":1,"-0":2}'),
        (dict[int, int], '{"01":1}'),
        (dict[str, str], '{"$type":"Cat","$value":"a"}'),
        (bytes, '"YQ"'),
        (bytes, '"Y=Q="'),
        (Level, "true"),
        (date, '"2024-02-30"'),
    ],
)
def test_stored_data_that_does_not_fit_is_refused_in_the_same_words_in_a_large_value(annotation, text):
    form = Codec().form(tuple[str, list[annotation]])
    long, short = (f'[ "{padding}",[{text}]]'.encode() for padding in (PADDING, ""))
    assert refusal(form.decode, long) == refusal(form.decode, short)


def test_old_data_gets_the_defaults_of_new_fields_and_plain_data_is_judged():
    @attrs.define
    class Shouted:
        text: str = attrs.field(converter=lambda text: text + "!")
        times: int = 1

    form, rows = codec.form(list[Shouted]), codec.form(Any).encode([{"text": PADDING}] * 40)
    assert {(each.text, each.times) for each in form.decode(b"[ " + rows[1:])} == {(PADDING, 1)}
    assert {(each.text, each.times) for each in form.decode(as_sent(rows))} == {(PADDING + "!", 1)}


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Order, Order("a", [Item("b")] * 3, date.min)),
        (Said, Said("user", None, None)),
        (Reply, Reply(text="a", score=1, seen=[])),
        (Reply, Reply(text="a")),
        (Words | Tool | None, Words("a")),
        (Words | Tool, Tool(type="tool", text="a")),
        (Movie, {"title": "a"}),
        (Any, {"a": [1, "b", None]}),
        (tuple[int, str], (1, "a")),
    ],
)
def test_the_usual_items_cost_no_call_each(annotation, value):
    form, calls = Codec().form(list[annotation]), []
    form.decode(form.encode(values := [value] * 1000))

    def count(frame, event, _):
        if event == "call" and frame.f_globals["__name__"].startswith("asyncflow.codec."):
            calls.append(frame.f_code.co_name)

    sys.setprofile(count)
    try:
        back = form.decode(form.encode(values))
    finally:
        sys.setprofile(None)
    assert back == values
    assert len([name for name in calls if name in ("dump", "load")]) < 10
