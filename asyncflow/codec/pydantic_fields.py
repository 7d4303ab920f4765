"""Fields of types that only pydantic knows, such as a URL."""

import sys
from datetime import date, datetime
from enum import Enum
from typing import Annotated, Any, get_args, get_origin

from asyncflow.codec.annotations import rewrite
from asyncflow.codec.budget import Budget
from asyncflow.codec.marks import Mark
from asyncflow.codec.shape import Misfit, Shape, Shapes
from asyncflow.codec.wire import dumps, parse, plain

_CHECKS = ("AfterValidator", "BeforeValidator", "WrapValidator", "PathType")


def mentions_enum(annotation: Any) -> bool:
    if isinstance(annotation, Enum) or (isinstance(annotation, type) and issubclass(annotation, Enum)):
        return True
    return any(map(mentions_enum, get_args(annotation)))


def _unconstrained(annotation: Any) -> Any:
    """The annotation without what only judges a value, such as `FutureDatetime`'s look at the clock."""
    pydantic = sys.modules["pydantic"]
    bases = {pydantic.PastDate: date, pydantic.FutureDate: date, pydantic.EmailStr: str}
    bases |= dict.fromkeys([pydantic.PastDatetime, pydantic.FutureDatetime], datetime)

    def change(part: Any) -> Any:
        if get_origin(part) is not Annotated:
            return bases.get(part, part) if isinstance(part, type) else part
        inner, *metadata = get_args(part)
        if any(isinstance(each, pydantic.PlainSerializer | pydantic.WrapSerializer) for each in metadata):
            return part  # its validators are what undoes the serializer
        return Annotated[inner, "pydantic", *(each for each in metadata if not _is_check(each))]

    return rewrite(annotation, change)


def _is_check(metadata: Any) -> bool:
    return type(metadata).__name__ in _CHECKS or type(metadata).__module__ == "annotated_types"


class Adapted(Shape):
    """Each value is checked to come back equal."""

    def __init__(self, info: Any, shapes: Shapes, enum_values: bool) -> None:
        super().__init__(Annotated[info.annotation, "pydantic", *info.metadata])
        self.json = shapes.shape(Any)
        config = {"use_enum_values": True} if enum_values and mentions_enum(info.annotation) else None
        annotation = self.annotation if shapes.mark is Mark.NONE else _unconstrained(self.annotation)
        self.adapter = sys.modules["pydantic"].TypeAdapter(annotation, config=config)
        self.adapter.json_schema(mode="serialization")  # raises for what has no JSON form

    def dump(self, value: Any, budget: Budget, depth: int) -> Any:
        try:
            text = self.adapter.dump_json(value, round_trip=True, by_alias=True, warnings=False)
            survives = self.adapter.validate_json(text) == value
        except ValueError as error:
            raise Misfit(f"pydantic cannot store it: {error}") from error
        if not survives:
            raise Misfit(f"pydantic would not give this {type(value).__name__} back unchanged")
        if getattr(value, "fold", 0) and value.tzinfo is None and not budget.bare:
            raise Misfit("pydantic would lose its fold")
        return self.json.dump(parse(text), budget, depth)

    def load(self, data: Any, owned: bool = False) -> Any:
        try:
            return self.adapter.validate_json(dumps(plain(data)))
        except ValueError as error:
            raise Misfit(f"pydantic refused the data: {error}") from error
