from typing import Any, Literal

import numpy as np
import pytest
from numpy.typing import NDArray

from asyncflow.errors import DefinitionError, EncodingError
from tests.codec.samples import Box, codec


@pytest.mark.parametrize(
    ("annotation", "value", "expected"),
    [
        (int, np.uint64(2**64 - 1), 2**64 - 1),
        (float, np.float32(0.5), 0.5),
        (float, np.float64("inf"), float("inf")),
        (float, np.int8(1), 1.0),
        (bool, np.True_, True),
        (float | int | None, np.int64(1), 1),
        (Literal[1, 2], np.int64(2), 2),
        (dict[str, int], {np.str_("a"): np.int16(1)}, {"a": 1}),
        (Any, [np.float64(1.5), np.False_], [1.5, False]),
        (np.float32, np.float32(0.1), np.float32(0.1)),
        (np.int8 | None, np.int8(3), np.int8(3)),
    ],
)
def test_a_scalar_comes_back_as_its_annotation(annotation, value, expected):
    form = codec.form(annotation)
    assert repr(form.decode(form.encode(value))) == repr(form.decode(codec.send(value))) == repr(expected)


@pytest.mark.parametrize(
    ("annotation", "value"),
    [(int, np.float64(1)), (int, np.True_), (int, np.timedelta64(1, "ns")), (np.int8, 300), (np.float32, 0.1)],
)
def test_a_scalar_is_not_coerced(annotation, value):
    with pytest.raises(EncodingError):
        codec.form(annotation).encode(value)
    with pytest.raises(EncodingError):
        codec.form(annotation).decode(codec.send(value))


@pytest.mark.parametrize(
    "array",
    [
        np.array([[1.5, np.nan], [np.inf, 0]]).T,
        np.arange(10, dtype=">i2")[::3],
        np.array(True),
        np.empty((0, 3)),
        np.array(["é", "long"]),
        np.array(["2026-01-01", "NaT"], "datetime64[ms]"),
        np.array([(1, [2.0, 3.0])], np.dtype([("a", "i1"), ("b", "f8", 2)], align=True)),
    ],
    ids=range(7),
)
def test_an_array_keeps_its_dtype_and_shape(array):
    for annotation in np.ndarray, NDArray[array.dtype.type], NDArray[Any], np.ndarray | list[int] | None:
        form = codec.form(annotation)
        for data in form.encode(array), codec.send(array):
            back = form.decode(data)
            assert (str(back), back.dtype, back.shape) == (str(array), array.dtype, array.shape)
            assert back.flags.writeable
            assert form.same(data, form.encode(array.copy()))


def test_lists_are_read_as_an_array_unless_that_changes_them():
    assert repr(codec.form(NDArray[np.float32]).decode(b"[[1, 2]]")) == repr(np.array([[1, 2]], np.float32))
    for data in b"[1.5]", b"[[1], [1, 2]]", b"[null]", b'{"dtype": "|O", "shape": [1], "data": "AAAAAAAAAAA="}':
        with pytest.raises(EncodingError):
            codec.form(NDArray[np.int64]).decode(data)


def test_an_array_that_would_not_survive_is_refused():
    for annotation, value, message in [
        (np.ndarray, np.array([{}]), r"Python objects; pass its tolist\(\)"),
        (NDArray[np.floating], np.arange(2), "array of floating, got one of int64"),
        (np.ndarray, np.ma.array([1]), "convert it to a plain ndarray"),
        (np.ndarray, np.broadcast_to(0.0, 2**40), "too large"),
    ]:
        with pytest.raises(EncodingError, match=message):
            codec.form(annotation).encode(value)
    with pytest.raises(DefinitionError, match="use a list"):
        codec.form(NDArray[np.object_])


@pytest.mark.parametrize(
    ("produced", "consumed", "value", "expected"),
    [
        (np.float64, float, np.float64(1), 1.0),
        (NDArray[np.int8], np.ndarray, np.ones(1, np.int8), np.ones(1, np.int8)),
        (Box[np.ndarray], Box[NDArray[np.floating]], Box(np.ones(1)), Box(np.ones(1))),
    ],
)
def test_a_consumer_reads_what_a_producer_wrote(produced, consumed, value, expected):
    assert codec.fits(produced, consumed)
    assert repr(codec.reader(produced, consumed)(codec.form(produced).encode(value))) == repr(expected)
