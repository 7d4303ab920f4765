import socket
import tracemalloc
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, make_dataclass
from datetime import date, datetime
from decimal import Decimal
from typing import Any, Literal, TypedDict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from asyncflow.codec import MAX_VALUE_BYTES
from asyncflow.codec.budget import Budget
from asyncflow.errors import DefinitionError, EncodingError
from tests.codec.samples import (
    Access,
    Box,
    Cat,
    Colour,
    Dog,
    Item,
    Level,
    Lion,
    Movie,
    Node,
    Order,
    Point,
    Positive,
    codec,
)

MISFITS = [
    (int, 1.9),
    (int, 1.0),
    (int, True),
    (int, "1"),
    (int, Level.LOW),
    (float, True),
    (bool, 1),
    (str, None),
    (str, b"a"),
    (None, 0),
    (Decimal, 1.5),
    (date, datetime(2024, 1, 1)),
    (datetime, date(2024, 1, 1)),
    (Literal[1], True),
    (Literal["a"], "b"),
    (Colour, "blue"),
    (Access, 8),
    (list[str], "abc"),
    (Sequence[str], "abc"),
    (Iterable[int], iter([1])),
    (set[int], [1, 1]),
    (tuple[int, int], (1, 2, 3)),
    (tuple[int, int], (1,)),
    (dict[str, int], {1: 1}),
    (dict[int, int], {"a": 1}),
    (Cat, Dog("a")),
    (Cat, Lion("a", 1)),
    (Cat | None, Lion("a", 1)),
    (Box[int], Box("a")),
    (Point, (1, b"", 3)),
    (Movie, {"title": "a", "year": 1}),
    (Movie, {}),
    (Cat | Dog, {"name": "a"}),
    (int | None, "a"),
]


@pytest.mark.parametrize(("annotation", "value"), MISFITS, ids=range(len(MISFITS)))
def test_a_misfit_is_refused_in_both_directions(annotation, value):
    form = codec.form(annotation)
    with pytest.raises(EncodingError):
        form.encode(value)
    with pytest.raises(EncodingError):
        form.decode(codec.send(value))


@pytest.mark.parametrize("value", [(1,), {1}, b"", Cat("a"), {1: 2}, [{"a": Decimal(1)}], Level.LOW])
def test_an_unannotated_value_must_be_plain_json(value):
    with pytest.raises(EncodingError, match="annotate"):
        codec.form(Any).encode(value)


def test_the_error_names_the_field():
    order = Order("o", [Item("a"), Item("b"), Item("c", 1.9)])
    with pytest.raises(EncodingError, match=r"^items\[2\]\.weight: expected int, got float 1\.9$"):
        codec.form(Order | None).encode(order)
    with pytest.raises(EncodingError, match=r"^\['k'\]\.colour: Item has no such field$"):
        codec.form(dict[str, Item]).decode(b'{"k": {"sku": "a", "colour": 1}}')
    with pytest.raises(EncodingError, match=r"^sku: missing"):
        codec.form(Item).decode(b"{}")


def test_an_error_tells_two_classes_of_one_name_apart():
    first, second = (make_dataclass("Twin", []) for _ in range(2))
    with pytest.raises(EncodingError, match="expected Twin, got another class of that name"):
        codec.form(first).encode(second())
    with pytest.raises(EncodingError, match=r"expected bool, got tests\.codec\.test_refusals\.bool$"):
        codec.form(bool).encode(type("bool", (), {})())
    with pytest.raises(EncodingError, match="expected date, got one that is stored as str 'soon'"):
        codec.form(date).decode(b'{"$type": "date", "$value": "soon"}')


def test_an_error_advises_naming_a_subclass_only_if_that_can_be_stored():
    for annotation, value in (Cat, Lion("a", 1)), (int, Level.LOW), (date, datetime(2024, 1, 1)), (tuple, Point(1)):
        with pytest.raises(EncodingError, match="name it in the annotation"):
            codec.form(annotation).encode(value)
        assert codec.form(annotation | type(value)).encode(value)
    with pytest.raises(EncodingError, match="convert it to a plain str"):
        codec.form(str).encode(type("Markup", (str,), {})())


def test_data_from_outside_meets_the_class_s_validators():
    with pytest.raises(EncodingError, match="must be > 0"):
        codec.form(Positive).decode(b'{"number": 0}')


def test_classes_of_one_name_and_shape_are_refused_when_written():
    first, second = (make_dataclass("Twin", [("x", int)]) for _ in range(2))
    for annotation, value in (first | second, second(1)), (list[first] | list[second], [second(1)]):
        with pytest.raises(EncodingError, match="more than one member"):
            codec.form(annotation).encode(value)


@pytest.mark.parametrize("annotation", [Callable[[], int], socket.socket, Iterator[int], type[int], "Later", 5])
def test_a_type_that_cannot_be_stored_is_a_definition_error(annotation):
    for each in annotation, list[annotation]:
        with pytest.raises(DefinitionError):
            codec.form(each)


@dataclass
class Job:
    parent: "Job | None"
    link: socket.socket


def test_a_definition_error_names_the_field_every_time():
    for annotation in Job, Job | None, Job:
        with pytest.raises(DefinitionError, match=r"Job\.link: socket cannot be stored"):
            codec.form(annotation)
    with pytest.raises(DefinitionError, match=r"Lost\.x: .*Nowhere"):
        codec.form(make_dataclass("Lost", [("x", "Nowhere")]))


def test_cycles_and_absurd_depth_are_encoding_errors():
    loop = []
    loop.append(loop)
    node = Node(1)
    node.next = node
    for encode, value in (codec.form(Any).encode, loop), (codec.loose, loop), (codec.form(Node).encode, node):
        with pytest.raises(EncodingError, match="contains itself"):
            encode(value)
    with pytest.raises(EncodingError):
        codec.form(Any).decode(b"[" * 100_000)


def test_the_deepest_value_that_is_written_can_be_read():
    node = None
    for _ in range(200):
        node = Node(1, node)
    form = codec.form(Node)
    assert form.encode(form.decode(form.encode(node))) == form.encode(node)
    with pytest.raises(EncodingError, match="200 levels"):
        form.encode(Node(1, node))


def test_the_size_limit_is_exact():
    form = codec.form(str)
    assert len(form.encode("a" * (MAX_VALUE_BYTES - 2))) == MAX_VALUE_BYTES
    with pytest.raises(EncodingError, match=r"33,554,433 bytes.*32 MiB"):
        form.encode("a" * (MAX_VALUE_BYTES - 1))


@pytest.mark.parametrize(
    "make",
    [lambda: "é" * (MAX_VALUE_BYTES + 1), lambda: bytes(MAX_VALUE_BYTES), lambda: ["a" * 2**20] * 10_000],
)
def test_a_huge_value_is_refused_without_being_copied(make):
    value = make()
    tracemalloc.start()
    try:
        with pytest.raises(EncodingError, match="too large"):
            codec.loose(value)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


@dataclass
class Fork:
    left: "Fork | None" = None
    right: "Fork | None" = None


class Branches(TypedDict, total=False):
    left: "Branches"
    right: "Branches"


@pytest.mark.parametrize("cls", [Fork, Branches])
def test_shared_parts_are_charged_for_though_no_field_is_required(cls, monkeypatch):
    monkeypatch.setattr(Budget, "room", 1000)  # the real limit takes seconds to reach
    value = cls()
    for _ in range(12):
        value = cls(left=value, right=value)
    with pytest.raises(EncodingError, match="too large"):
        codec.form(cls).encode(value)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 200), st.binary(max_size=2))
def test_damaged_data_raises_nothing_but_encoding_errors(position, damage):
    form = codec.form(tuple[Order, Cat | Dog, dict[int | str, float]])
    data = form.encode((Order("o", [Item("a")], date(2024, 1, 1)), Dog("d"), {1: float("inf")}))
    try:
        form.decode(data[:position] + damage + data[position + 1 :])
    except EncodingError as error:
        assert str(error)
