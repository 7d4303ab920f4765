"""Large values are written and read with less kept alive, which must show in nothing but their memory."""

import json
import tracemalloc
from datetime import date

import attrs
import cattrs
import pytest

from asyncflow.codec import Codec, unmarked
from asyncflow.errors import EncodingError
from tests.codec.samples import Box, Cat, Dog, Item, Order, assert_survives, codec

PADDING = "x" * 100_000
"""Enough to make whatever follows it part of a large value."""
ROWS = [[number] for number in range(100)]


@attrs.define
class Checked:
    rows: list[list[int]] = attrs.field(validator=attrs.validators.min_len(1))


@attrs.define
class Grid:
    rows: list[list[int]]


class Rejected(Exception):
    pass


converter = cattrs.Converter()
converter.register_unstructure_hook(Grid, lambda grid: grid.rows)
converter.register_structure_hook(Grid, lambda data, _: Grid([list(row) for row in data]))


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (list[Item | None], [Item("a"), None] * 50),
        (dict[int, Item], dict.fromkeys(range(100), Item("a"))),
        (frozenset[tuple[int, int]], frozenset((number, 0) for number in range(100))),
        (list[Cat] | list[Dog], [Dog("a")] * 100),
        (Checked, Checked(ROWS)),
        (Grid, Grid(ROWS)),
        (Grid | tuple[list[int], ...], tuple(ROWS)),
    ],
    ids=["list", "dict", "set", "union", "validator", "hook", "hook in a union"],
)
def test_a_part_is_stored_alike_in_a_large_value(annotation, value):
    hooked = Codec(converter)
    form = hooked.form(tuple[str, annotation])
    data = form.encode((PADDING, value))
    assert unmarked(data) == b'["%s",%s]' % (PADDING.encode(), unmarked(hooked.form(annotation).encode(value)))
    assert form.decode(data) == (PADDING, value)


def test_a_large_exception_survives():
    assert codec.decode_error(Rejected, codec.encode_error(Rejected(PADDING, ROWS))).args == (PADDING, ROWS)


def test_an_error_in_a_large_value_has_its_path():
    form, order = codec.form(Order), Order(PADDING, [Item("a")] * 99 + [Item("b", 1.9)])
    with pytest.raises(EncodingError, match=r"^items\[99\]\.weight: "):
        form.encode(order)
    with pytest.raises(EncodingError, match=r"^items\[99\]\.weight: "):
        form.decode(codec.form(object).encode({"id": PADDING, "items": [vars(item) for item in order.items]}))


def test_a_member_that_fails_leaves_the_data_whole_for_the_next():
    assert_survives(list[date] | list[str], ["2024-02-29", "later"])
    assert_survives(dict[str, date] | dict[str, str], {"a": "2024-02-29", "b": "later"})


def peak_of(function, argument):
    tracemalloc.start()
    try:
        function(argument)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_large_value_and_all_its_data_are_never_held_together():
    form, value = codec.form(list[Box[list[int]]]), [Box([1], [2])] * 40_000
    data = form.encode(value)
    parsed = peak_of(json.loads, data)
    assert peak_of(form.encode, value) < parsed / 2
    assert peak_of(form.decode, data) < parsed * 1.1
