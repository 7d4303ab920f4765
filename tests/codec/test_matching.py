from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any, Literal

import pytest

from asyncflow.errors import EncodingError
from tests.codec.samples import Box, Cat, Dog, Lion, Movie, Point, UserId, codec


@pytest.mark.parametrize(
    ("produced", "consumed", "value", "expected"),
    [
        (Cat, Cat, Cat("a"), Cat("a")),
        (Dog, Any, Dog("a"), Dog("a")),
        (Any, Cat, {"name": "a"}, Cat("a")),
        (Dog, Cat | Dog, Dog("a"), Dog("a")),
        (Cat | Dog, Dog | None, Dog("a"), Dog("a")),
        (bytes, bytes | str, b"a", b"a"),
        (bytes | int, bytes | str, b"a", b"a"),
        (int, float, 1, 1.0),
        (int, UserId, 1, 1),
        (Literal["a"], str, "a", "a"),
        (str, Literal["a"], "a", "a"),
        (list[int], tuple[int, ...], [1], (1,)),
        (tuple[int, int], list[float], (1, 2), [1.0, 2.0]),
        (list[Dog], Sequence[Cat | Dog], [Dog("a")], [Dog("a")]),
        (list[Dog], list, [Dog("a")], [Dog("a")]),
        (list[Lion], list[Cat], [Lion("a", 1)], [Lion("a", 1)]),
        (dict[int, int], Mapping[int, float], {1: 1}, {1: 1.0}),
        (dict[str, str], Cat, {"name": "a"}, Cat("a")),
        (Movie, dict[str, str], {"title": "a"}, {"title": "a"}),
        (Box[int], Box[float], Box(1), Box(1.0)),
        (tuple[int, bytes], Point, (1, b"a"), Point(1, b"a")),
        (Point, tuple[int, bytes], Point(1, b"a"), Point(1, b"a")),
    ],
)
def test_a_consumer_reads_what_a_producer_wrote(produced, consumed, value, expected):
    assert codec.fits(produced, consumed)
    assert repr(codec.reader(produced, consumed)(codec.form(produced).encode(value))) == repr(expected)


@pytest.mark.parametrize(
    ("produced", "consumed"),
    [
        (int, str),
        (float, int),
        (bool, int),
        (None, int),
        (date, str),
        (Cat, Dog),
        (list[Cat], Cat),
        (Cat, list[Cat]),
        (list[int], Sequence[str]),
        (dict[str, int], dict[str, str]),
        (tuple[int, int], tuple[int]),
        (Literal["a"], Literal["b"]),
        (Box[int], Box[str]),
        (int | None, str | Cat),
    ],
)
def test_what_can_never_work_does_not_fit(produced, consumed):
    assert not codec.fits(produced, consumed)


def test_the_member_that_a_consumer_does_not_take_is_refused():
    with pytest.raises(EncodingError, match="got Cat"):
        codec.reader(Cat | Dog, Dog)(codec.form(Cat | Dog).encode(Cat("a")))


def test_forms_and_readers_are_made_once():
    assert codec.form(list[Cat]) is codec.form(list[Cat])
    assert codec.reader(int, float) is codec.reader(int, float)
