import json
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from collections.abc import Set as AbstractSet
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from math import inf, nan
from pathlib import Path, PurePath, PureWindowsPath
from typing import Annotated, Any, Literal
from uuid import UUID
from zoneinfo import ZoneInfo

import attrs
import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.codec.samples import (
    Access,
    Add,
    Box,
    Cat,
    Colour,
    Crate,
    Document,
    Dog,
    Item,
    Level,
    Lion,
    Movie,
    Negate,
    Node,
    Order,
    Parsed,
    Planet,
    Point,
    Private,
    Scaled,
    Sequel,
    Stamped,
    UserId,
    assert_survives,
    codec,
)

DAY = date(2024, 2, 29)
PARIS = ZoneInfo("Europe/Paris")

CASES = [
    (None, None),
    (bool, True),
    (int, 2**200),
    (float, nan),
    (float, -inf),
    (float, -0.0),
    (str, "nul \0, é, lone \ud800, split \ud83d\ude00 and \\ud800"),
    (bytes, bytes(range(256))),
    (bytearray, bytearray(b"abc")),
    (Decimal, Decimal("1.10")),
    (Decimal, Decimal("NaN")),
    (UUID, UUID(int=7)),
    (date, DAY),
    (datetime, datetime(2024, 1, 1, 1, 2, 3, 4)),
    (datetime, datetime(2024, 1, 1, tzinfo=UTC)),
    (datetime, datetime(2024, 1, 1, tzinfo=timezone(timedelta(hours=-3, seconds=5)))),
    (datetime, datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=PARIS)),
    (datetime, datetime(2024, 3, 31, 2, 30, tzinfo=PARIS)),
    (time, time(1, 2, tzinfo=PARIS)),
    (timedelta, timedelta.max),
    (timedelta, timedelta.min),
    (timedelta, timedelta(microseconds=-1)),
    (Path, Path("/tmp/\udcff")),
    (Path | str, Path("\udcff")),
    (PurePath, Path("a")),
    (PureWindowsPath, PureWindowsPath("C:/a")),
    (Colour, Colour.RED),
    (Colour | None, Colour.NOTHING),
    (Planet, Planet.EARTH),
    (Access, Access.READ | Access.WRITE),
    (Access, Access(0)),
    (Literal[1, True, "red", Colour.RED, b"red"], Colour.RED),
    (Literal[1, True], True),
    (UserId, UserId(3)),
    (Annotated[list[Annotated[int, []]], {}], [1]),
    (tuple[()], ()),
    (tuple[int, bytes], (1, b"a")),
    (tuple, (1, "a")),
    (frozenset[tuple[int, str]], frozenset({(1, "a"), (2, "b")})),
    (deque[int], deque([1], maxlen=3)),
    (Sequence[Cat], [Cat("a")]),
    (Sequence[Cat], (Cat("a"),)),
    (Iterable[int], {1}),
    (AbstractSet[int], frozenset({1})),
    (Mapping[str, date], {"z": DAY, "a": DAY}),
    (dict[int, str], {2: "a", 1: "b"}),
    (dict[int | str, int], {1: 1, "1": 2}),
    (dict[UUID, int], {UUID(int=1): 1}),
    (dict[Level, Colour], {Level.LOW: Colour.RED}),
    (dict[tuple[date, Cat], int], {(DAY, Cat("a")): 1}),
    (dict[float, None], {inf: None, 1.5: None}),
    (dict[str, int], {"\ud800": 1}),
    (dict[str, str], {"$type": "float", "$value": "nan"}),
    (OrderedDict[str, int], OrderedDict(b=1, a=2)),
    (Counter[str], Counter("abb")),
    (defaultdict[str, list[int]], defaultdict(list, a=[1])),
    (Any, {"$type": "Cat", "$value": [nan, 2**200, None, True, {"$type": 1}]}),
    (object, [1]),
    (Order, Order("o-1", [Item("a", 2)], DAY)),
    (Box[bytes], Box(b"a", b"b")),
    (Box[Cat | Dog], Box(Dog("a"))),
    (Box, Box([1])),
    (Crate[date], Crate([DAY], None, DAY)),
    (Node, Node(1, Node(2))),
    (Document, Document({"a": [1, {"b": ["c"]}]})),
    (Private, Private(1, other="a", keyword=True)),
    (Parsed, Parsed("a b")),
    (Parsed | None, Parsed("a b")),
    (Scaled, Scaled(2, 3)),
    (Stamped, Stamped([])),
    (Point, Point(1, b"a")),
    (Sequel, {"seen": DAY, "title": "a"}),
    (Cat | Dog, Cat("a")),
    (Cat | Dog, Dog("a")),
    (Cat | Lion, Lion("a", 1)),
    (Cat | dict[str, str], {"name": "a"}),
    (Cat | dict[str, str], Cat("a")),
    (Cat | Any, Cat("a")),
    (Movie | Cat, {"title": "a"}),
    (list[Cat] | list[Dog], [Dog("a")]),
    (list[Cat] | list[Dog], []),
    (list[str] | list[date], ["2024-02-29"]),
    (list[str] | list[date], [DAY]),
    (list[int] | list[float], [1.0]),
    (Box[int] | Box[date], Box(DAY)),
    (dict[int, int] | dict[str, int], {1: 1}),
    (dict[int, int] | dict[str, int], {"1": 1}),
    (bytes | str, "YQ=="),
    (bytes | str, b"a"),
    (int | float | bool, 1),
    (int | Level, Level.LOW),
    (float | Level, Level.LOW),
    (date | datetime, DAY),
    (Point | tuple[int, bytes], (1, b"")),
]


@pytest.mark.parametrize(("annotation", "value"), CASES, ids=range(len(CASES)))
def test_value_survives_as_standard_json(annotation, value):
    assert_survives(annotation, value)
    msgspec.json.decode(codec.form(annotation).encode(value))


@pytest.mark.parametrize(
    "moment", [datetime(2026, 11, 1, 1, 30, fold=1), time(1, 30, fold=1), time(2, fold=1, tzinfo=PARIS)]
)
def test_a_moment_with_no_offset_keeps_its_fold(moment):
    cls = type(moment)
    for annotation, value in (cls, moment), (cls | str, moment), (dict[cls, set[cls]], {moment: {moment}}):
        form = codec.form(annotation)
        assert repr(form.decode(form.encode(value))) == repr(form.decode(codec.send(value))) == repr(value)
    assert codec.plain(codec.send(moment)) == codec.plain(codec.send(moment.replace(fold=0)))
    assert codec.loose(moment) == codec.loose(moment.replace(fold=0))


def test_an_int_too_long_to_print_survives():
    form = codec.form(int)
    assert form.decode(form.encode(-(10**5000))) == -(10**5000)


def test_an_int_is_a_fine_float_and_is_never_rounded():
    for annotation in float, float | None, float | Level:
        form = codec.form(annotation)
        assert repr(form.decode(form.encode(1))) == repr(form.decode(codec.loose(1))) == "1.0"
        for number in 2**53 + 1, 10**400, 10**5000:
            assert form.decode(form.encode(number)) == number


def test_a_field_outside_the_constructor_keeps_its_value():
    value = Private(1, other="a", keyword=False)
    value.late = 9
    back = codec.form(Private).decode(codec.form(Private).encode(value))
    assert back.late == 9
    assert not hasattr(back, "never")


@pytest.mark.parametrize(
    "value", [None, True, 2**64 - 1, 2**64, -(2**2048), "", "é", "\ud800", "a" * 1025], ids=range(9)
)
def test_a_scalar_is_stored_alike_alone_and_in_a_list(value):
    for annotation in type(value), Any, bool | int | str | None:
        assert b"[%s]" % codec.form(annotation).encode(value) == codec.form(list[annotation]).encode([value])


def test_each_decode_is_a_fresh_object():
    form = codec.form(list[list[int]])
    data = form.encode([[1]])
    form.decode(data)[0].append(2)
    assert form.decode(data) == [[1]]


def test_a_deep_union_of_typed_dicts_takes_no_time_to_tell_apart():
    value = 1
    for _ in range(60):
        value = {"left": value, "op": "negate"}
    form = codec.form(Add | Negate)
    assert json.loads(form.encode(value)) == form.decode(form.encode(value)) == value


def test_a_local_class_may_name_itself():
    @attrs.define
    class Tree:
        children: list["Tree"]

    assert_survives(Tree, Tree([Tree([])]))


HASHABLE = {
    type(None): st.none(),
    bool: st.booleans(),
    int: st.integers(),
    float: st.floats(allow_nan=False),
    str: st.text(st.characters(), max_size=4) | st.sampled_from(["$type", "1", "red", "2024-02-29", "YQ=="]),
    bytes: st.binary(max_size=3),
    date: st.dates(),
    datetime: st.datetimes(),
    timedelta: st.timedeltas(),
    Decimal: st.decimals(allow_nan=False),
    UUID: st.uuids(),
    Colour: st.sampled_from(Colour),
    Level: st.sampled_from(Level),
    Cat: st.builds(Cat, st.just("a")),
    Dog: st.builds(Dog, st.just("a")),
    Point: st.builds(Point, st.integers(), st.just(b"")),
}
LEAVES = st.sampled_from(list(HASHABLE.items()))


def union_of(a, b):
    return a[0] | b[0], a[1] | b[1]


def compounds(parts):
    keys = LEAVES | st.builds(union_of, LEAVES, LEAVES)
    return st.one_of(
        st.builds(union_of, parts, parts),
        st.builds(union_of, parts, parts),
        parts.map(lambda p: (list[p[0]], st.lists(p[1], max_size=2))),
        parts.map(lambda p: (tuple[p[0], ...], st.lists(p[1], max_size=2).map(tuple))),
        parts.map(lambda p: (Box[p[0]], st.builds(Box, p[1]))),
        keys.map(lambda k: (frozenset[k[0]], st.frozensets(k[1], max_size=1))),
        st.builds(lambda a, b: (tuple[a[0], b[0]], st.tuples(a[1], b[1])), parts, parts),
        st.builds(lambda k, v: (dict[k[0], v[0]], st.dictionaries(k[1], v[1], max_size=2)), keys, parts),
    )


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.recursive(LEAVES, compounds, max_leaves=6), st.data())
def test_any_value_of_any_annotation_survives(typed, data):
    annotation, values = typed
    value = data.draw(values)
    form = codec.form(annotation)
    for stored in form.encode(value), codec.send(value), codec.loose(value):
        back = form.decode(stored)
        assert back == value
        assert codec.loose(back) == codec.loose(value)
