"""A field that tells a generic class's instance one of its own type arguments, which Python does not."""

from typing import Any, Generic, TypeVar, get_args

import attrs

from asyncflow.codec.budget import Budget
from asyncflow.codec.shape import Shape

T = TypeVar("T", covariant=True)


@attrs.frozen
class TypeOf(Generic[T]):
    annotation: Any = Any


class TypeArgument(Shape):
    """It is stored as null, and read from the reader's annotation."""

    classes = (TypeOf,)
    kinds = frozenset({type(None)})

    def dump(self, value: Any, budget: Budget, depth: int) -> Any:
        return None

    def load(self, data: Any, owned: bool = False) -> Any:
        return TypeOf(*get_args(self.annotation))
