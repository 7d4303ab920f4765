"""numpy's scalars and arrays, without importing numpy: a process that has one has done that already."""

import math
import sys
from typing import Any, get_args

from asyncflow.codec.budget import Budget
from asyncflow.codec.shape import Leaf, Misfit, Shape, Shapes, python_class
from asyncflow.codec.untyped import BUILTIN
from asyncflow.codec.wire import plain
from asyncflow.errors import DefinitionError

_PARTS = {"dtype", "shape", "data"}
_NO_OBJECTS = "an array of dtype {} holds Python objects; pass its tolist(), or use astype() to give it a plain dtype"


def is_array(cls: type) -> bool:
    return "numpy" in sys.modules and cls is sys.modules["numpy"].ndarray


def is_scalar(cls: type) -> bool:
    """Whether it is a class such as `float64`, and not an abstract one such as `floating`."""
    return python_class(cls) is not None and cls in sys.modules["numpy"].sctypeDict.values()


class Scalar(Leaf):
    """Stored as Python's own scalar of its kind."""

    def __init__(self, annotation: Any) -> None:
        self.annotation = annotation
        self.classes = (annotation,)
        native = python_class(annotation)
        assert native is not None
        self.kinds = frozenset({int, float} if native is float else {native})

    def link(self, shapes: Shapes) -> None:
        self.native = shapes.shape(python_class(self.annotation))

    def dump(self, value: Any, budget: Budget, depth: int) -> Any:
        if type(value) is not self.annotation:
            raise self.wrong_value(value)
        return self.native.dump(value, budget, depth)

    def load(self, data: Any, owned: bool = False) -> Any:
        native = self.native.load(self.untag(data))
        try:
            value = self.annotation(native)
        except OverflowError:
            raise self.wrong_data(data) from None
        if value.item() != native and native == native:
            raise self.wrong_data(data)
        return value


class NDArray(Shape):
    """Its dtype, its shape and its memory in C order. Nested lists are read too."""

    kinds = frozenset({dict, list})

    def __init__(self, annotation: Any) -> None:
        self.annotation = annotation
        self.numpy = sys.modules["numpy"]
        self.classes = (self.numpy.ndarray,)

    def link(self, shapes: Shapes) -> None:
        self.builtin, self.bytes = shapes.shape(BUILTIN), shapes.shape(bytes)
        item = next((item for dtype in get_args(self.annotation)[1:] for item in get_args(dtype)), Any)
        allowed = [getattr(each, "__origin__", each) for each in shapes.alternatives(item)]
        if allowed == [self.numpy.object_]:
            raise DefinitionError("an array of Python objects cannot be stored; use a list")
        self.items = tuple(self.numpy.generic if each is Any else each for each in allowed)

    def claims(self, data: Any) -> bool:
        return type(data) is list or data.keys() == _PARTS

    def _check(self, dtype: Any) -> None:
        if dtype.hasobject:
            raise Misfit(_NO_OBJECTS.format(dtype))
        if not any(self.numpy.issubdtype(dtype, item) for item in self.items):
            wanted = " | ".join(item.__name__ for item in self.items)
            raise Misfit(f"expected an array of {wanted}, got one of {dtype}; convert it with astype()")

    def dump(self, value: Any, budget: Budget, depth: int) -> Any:
        if type(value) not in self.classes:
            raise self.wrong_value(value)
        self._check(value.dtype)
        budget.spend(value.nbytes * 4 // 3, depth)  # before it is copied
        dtype = self.builtin.dump(self.numpy.lib.format.dtype_to_descr(value.dtype), budget, depth)
        return {"dtype": dtype, "shape": list(value.shape), "data": self.bytes.dump(_memory(value), Budget(), depth)}

    def load(self, data: Any, owned: bool = False) -> Any:
        bare = self.untag(data)
        if type(bare) not in self.kinds or not self.claims(bare):
            raise self.wrong_data(data)
        try:
            return self._from_lists(plain(bare)) if type(bare) is list else self._from_memory(bare)
        except (TypeError, ValueError, OverflowError) as error:
            raise Misfit(f"the data is no array: {error}") from None

    def _from_memory(self, data: dict[str, Any]) -> Any:
        dtype = self.numpy.lib.format.descr_to_dtype(self.builtin.load(data["dtype"]))
        self._check(dtype)
        memory = bytearray(self.bytes.load(data["data"]))
        if len(memory) != math.prod(data["shape"]) * dtype.itemsize:
            raise ValueError("its length does not match its shape")
        return self.numpy.ndarray(data["shape"], dtype, memory)

    def _from_lists(self, lists: list[Any]) -> Any:
        array = self.numpy.array(lists, self.items[0] if is_scalar(self.items[0]) else None)
        self._check(array.dtype)
        if array.dtype.kind != "f" and array.tolist() != lists:
            raise ValueError(f"dtype {array.dtype} would change its items")
        return array


def _memory(array: Any) -> bytes:
    if array.dtype.names is not None:  # the padding between fields is arbitrary, and equal arrays must be stored alike
        cleared = sys.modules["numpy"].zeros(array.shape, array.dtype)
        cleared[...] = array
        array = cleared
    memory: bytes = array.tobytes()
    return memory
