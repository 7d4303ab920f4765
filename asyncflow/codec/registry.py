"""Which shape an annotation has."""

import dataclasses
import threading
from collections.abc import Callable
from enum import Enum, Flag
from functools import cached_property
from types import UnionType
from typing import TYPE_CHECKING, Annotated, Any, Literal, NewType, Union, get_args

import attrs

from asyncflow.codec import numpy_values
from asyncflow.codec.annotations import alternatives, describe, origin_of
from asyncflow.codec.classes import AttrsClass, Dataclass, NamedTupleClass, TypedDictClass
from asyncflow.codec.containers import ARRAYS, Array, Dictionary, FixedTuple, is_fixed_tuple
from asyncflow.codec.marks import Mark
from asyncflow.codec.pydantic_marked import JudgedModel, SentModel
from asyncflow.codec.pydantic_models import Model, is_model
from asyncflow.codec.scalars import SCALARS, Choice, Flags, Literals
from asyncflow.codec.shape import DICTS, Shape, Shapes
from asyncflow.codec.type_of import TypeArgument, TypeOf
from asyncflow.codec.unions import OneOf
from asyncflow.codec.untyped import Loose, Plain
from asyncflow.codec.user_hooks import Hooked, find_hooks
from asyncflow.errors import DefinitionError

if TYPE_CHECKING:
    import cattrs


def _unknown(annotation: Any) -> Shape:
    raise DefinitionError(
        f"{describe(annotation)} cannot be stored; use an attrs class or a dataclass, "
        "or register hooks for it on a cattrs converter and pass that as Runtime(converter=...)"
    )


# Each test is given the annotation without its type arguments. The first that holds wins.
_RULES: list[tuple[Callable[[Any], bool], Callable[[Any], Shape]]] = [
    (lambda cls: cls is Any, Plain),
    (lambda cls: cls is Loose, Loose),
    (lambda cls: cls is TypeOf, TypeArgument),
    (lambda cls: cls is Literal or repr(cls) == "typing_extensions.Literal", Literals),
    (lambda cls: not isinstance(cls, type), _unknown),
    (lambda cls: cls in SCALARS, SCALARS.__getitem__),
    (lambda cls: cls in ARRAYS, lambda it: FixedTuple(it) if is_fixed_tuple(it) else Array(it)),
    (lambda cls: cls in DICTS, Dictionary),
    (lambda cls: issubclass(cls, Flag), Flags),
    (lambda cls: issubclass(cls, Enum), Choice),
    (lambda cls: issubclass(cls, dict) and hasattr(cls, "__required_keys__"), TypedDictClass),
    (lambda cls: issubclass(cls, tuple) and hasattr(cls, "_fields"), NamedTupleClass),
    (attrs.has, AttrsClass),
    (dataclasses.is_dataclass, Dataclass),
    (numpy_values.is_array, numpy_values.NDArray),
    (numpy_values.is_scalar, numpy_values.Scalar),
]
_MODELS = {Mark.NONE: Model, Mark.SENT: SentModel, Mark.JUDGED: JudgedModel}


class Registry:
    """The shape of each annotation, made once. Each mark has a registry, so no value pays for the choice."""

    def __init__(
        self, theirs: "cattrs.BaseConverter | None", mark: Mark = Mark.JUDGED, kin: "Registry | None" = None
    ) -> None:
        self.theirs, self.mark = theirs, mark
        self._shapes: dict[Any, Shape] = {}
        # Shapes are in the cache before they are linked, and no other thread may see them so.
        self._linking: threading.RLock = kin._linking if kin else threading.RLock()
        self._by_mark: dict[Mark, Registry] = kin._by_mark if kin else {mark: self}
        if kin is None:
            self._by_mark |= {other: Registry(theirs, other, self) for other in Mark if other is not mark}

    def marked(self, mark: Mark) -> Shapes:
        return self._by_mark[mark]

    @cached_property
    def converter(self) -> "cattrs.Converter":
        from asyncflow.codec.strict_converter import StrictConverter

        return StrictConverter(self)

    def alternatives(self, annotation: Any) -> list[Any]:
        return alternatives(annotation, self.is_hooked)

    def is_hooked(self, annotation: Any) -> bool:
        return self.theirs is not None and self._is_theirs(annotation) and any(find_hooks(self.theirs, annotation))

    def _is_theirs(self, annotation: Any) -> bool:
        """Whether the user's hooks have a say. For `int` or `list[Bag]` they have none."""
        origin = origin_of(annotation)
        if origin in (Union, UnionType):
            return any(map(self._is_theirs, get_args(annotation)))
        if origin is Annotated or isinstance(annotation, NewType):
            return True
        if not isinstance(origin, type):
            return type(origin).__name__ == "TypeAliasType"
        return origin not in (*SCALARS, *ARRAYS, *DICTS, Any, Loose, object) and (
            origin.__module__ != "collections.abc"
        )

    def shape(self, annotation: Any) -> Shape:
        with self._linking:
            known = len(self._shapes)
            try:
                return self._shape(annotation)
            except BaseException:
                while len(self._shapes) > known:  # they may refer to the one that failed
                    self._shapes.popitem()
                raise

    def _shape(self, annotation: Any) -> Shape:
        if isinstance(annotation, Shape):
            return annotation
        key = cache_key(annotation)
        if key in self._shapes:
            return self._shapes[key]
        members = self.alternatives(annotation)
        if Loose in members:
            members = [Loose]
        elif len(members) == 2 and Any in members and type(None) in members:
            members = [Any]
        if len(members) == 1 and members[0] is not annotation:
            return self._shape(members[0])
        shape = self._shapes[key] = OneOf(annotation) if len(members) > 1 else self._make(annotation)
        shape.link(self)
        return shape

    def _make(self, annotation: Any) -> Shape:
        if self.theirs is not None and self.is_hooked(annotation):
            return Hooked(annotation, self.theirs)
        cls = origin_of(annotation)
        make = next((make for applies, make in _RULES if applies(cls)), None)
        return (make or (_MODELS[self.mark] if is_model(cls) else _unknown))(annotation)


def cache_key(annotation: Any) -> Any:
    try:
        hash(annotation)
    except TypeError:  # `Annotated` with a list in it. Whatever is cached keeps it alive, and so its id
        return id(annotation)
    return annotation
