"""Reading annotations: wrappers, abstract collections, forward references and type variables."""

import inspect
import re
import sys
import typing
from collections import abc, deque
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from types import GenericAlias, NoneType, UnionType
from typing import Annotated, Any, ForwardRef, Literal, TypeVar, Union, get_args, get_origin

from asyncflow.errors import DefinitionError

_QUALIFIERS = {"Final", "Required", "NotRequired", "ReadOnly"}
_CONCRETE: dict[Any, tuple[type, ...]] = {
    abc.Iterable: (list, tuple, deque, set, frozenset),
    abc.Collection: (list, tuple, deque, set, frozenset),
    abc.Sequence: (list, tuple, deque),
    abc.MutableSequence: (list, deque),
    abc.Set: (set, frozenset),
    abc.MutableSet: (set,),
    abc.Mapping: (dict,),
    abc.MutableMapping: (dict,),
}


def annotations_of(owner: Any) -> dict[str, Any]:
    """Those of one class or function. A name that only type checkers import stays a reference."""
    if sys.version_info >= (3, 14):
        import annotationlib

        return annotationlib.get_annotations(owner, format=annotationlib.Format.FORWARDREF)
    return inspect.get_annotations(owner)


def origin_of(annotation: Any) -> Any:
    return get_origin(annotation) or annotation


def describe(annotation: Any) -> str:
    if annotation is NoneType:
        return "None"
    if isinstance(annotation, type):
        return annotation.__name__
    if get_origin(annotation) in (Union, UnionType):
        return " | ".join(map(describe, get_args(annotation)))
    if get_origin(annotation) is Literal:
        return repr(annotation).removeprefix("typing.")
    return re.sub(r"(?:(?:\w+|<locals>)\.)+(?=\w)", "", repr(annotation))


def qualifier_of(annotation: Any) -> str | None:
    # By name, because typing_extensions has its own copies of these.
    name = getattr(get_origin(annotation), "_name", None)
    return name if name in _QUALIFIERS else None


def alternatives(annotation: Any, opaque: Callable[[Any], bool]) -> list[Any]:
    """The concrete types that an annotation allows, with every wrapper off except from `opaque` ones."""
    inner = None if opaque(annotation) else _unwrap(annotation)
    if inner is None:
        return [annotation]
    found: list[Any] = []
    for member in inner:
        found += [each for each in alternatives(member, opaque) if each not in found]
    return found


def _unwrap(annotation: Any) -> abc.Sequence[Any] | None:
    origin, args = origin_of(annotation), get_args(annotation)
    if annotation is None or annotation is typing.NoReturn or annotation is typing.Never:
        return [NoneType]
    if annotation is object or annotation is typing.Final:
        return [Any]
    if annotation is typing.LiteralString:
        return [str]
    if annotation is PurePath:
        return [Path, type(PurePath())]
    if args and origin in (Union, UnionType):
        return args
    if args and (origin is Annotated or qualifier_of(annotation)):
        return args[:1]
    if isinstance(annotation, typing.NewType):
        return [annotation.__supertype__]
    if isinstance(annotation, TypeVar):
        return annotation.__constraints__ or [annotation.__bound__ or Any]
    if type(origin).__name__ == "TypeAliasType":
        names = {origin.__name__: origin}
        value = resolve(origin.__value__, origin.__module__, names)
        return [substitute(value, dict(zip(origin.__type_params__, args, strict=False)))]
    if isinstance(annotation, ForwardRef) and annotation.__forward_module__:
        return [resolve(annotation.__forward_arg__, annotation.__forward_module__, {})]
    if isinstance(annotation, str | ForwardRef):
        raise DefinitionError(f"the forward reference {annotation!r} cannot be resolved")
    if isinstance(origin, type) and origin in _CONCRETE:
        args = args or ((Any, Any) if issubclass(origin, abc.Mapping) else (Any,))
        return [GenericAlias(cls, (*args, ...) if cls is tuple else args) for cls in _CONCRETE[origin]]
    return None


def resolve(annotation: Any, module: str, names: dict[str, Any]) -> Any:
    """Evaluate the strings in an annotation that was written in `module`."""
    holder = type("Holder", (), {"__annotations__": {"it": annotation}})
    scope = getattr(sys.modules.get(module), "__dict__", {})
    try:
        hint = typing.get_type_hints(holder, scope, names, include_extras=True)["it"]
    except Exception as error:
        raise DefinitionError(
            f"the annotation {annotation!r} cannot be resolved ({error}); "
            f"what it names must exist at run time, at the top level of {module}"
        ) from None
    # A recursive alias leaves a reference to itself, which has to remember where it came from.
    return rewrite(hint, lambda part: _anchor(part, module))


def _anchor(part: Any, module: str) -> Any:
    if isinstance(part, ForwardRef) and not part.__forward_module__:
        return ForwardRef(part.__forward_arg__, module=module)
    return part


def substitute(annotation: Any, bindings: dict[Any, Any]) -> Any:
    return rewrite(annotation, lambda part: bindings.get(part, part) if isinstance(part, TypeVar) else part)


def rewrite(annotation: Any, change: Callable[[Any], Any]) -> Any:
    """The annotation with `change` applied to each part, innermost first."""
    origin, args = get_origin(annotation), get_args(annotation)
    if not args or origin is Literal:
        return change(annotation)
    parts = tuple(rewrite(arg, change) for arg in args)
    if all(new is old for new, old in zip(parts, args, strict=True)):
        return change(annotation)
    if origin in (Union, UnionType):
        return change(Union[parts])  # noqa: UP007
    if origin is Annotated or qualifier_of(annotation):
        return change(origin[parts if len(parts) > 1 else parts[0]])
    return change(GenericAlias(origin, parts))


def _lineage(annotation: Any) -> Iterator[tuple[type, dict[Any, Any]]]:
    """A class and its bases, each with what its type variables stand for."""
    cls = origin_of(annotation)
    bindings = dict(zip(getattr(cls, "__parameters__", ()), get_args(annotation), strict=False))
    yield cls, bindings
    for base in vars(cls).get("__orig_bases__", cls.__bases__):
        if isinstance(origin_of(base), type):
            yield from _lineage(substitute(base, bindings))


def field_type(annotation: Any, name: str, declared: Any = None) -> Any:
    """The type of one field of a class, which may be generic, or Any if it has none.

    Fields are resolved one at a time, so a class variable that only type checkers can see does no harm.
    `declared` is what a library already knows, and wins over the class's text.
    """
    lineage = dict(_lineage(annotation))
    classes = origin_of(annotation).__mro__
    owner = next((cls for cls in classes if name in annotations_of(cls)), classes[0])
    if declared is None:
        declared = annotations_of(owner).get(name, Any)
    names = {key: member for key, member in vars(owner).items() if isinstance(member, type)}
    names |= {each.__name__: each for each in (*getattr(owner, "__type_params__", ()), owner)}
    hint = resolve(declared, owner.__module__, names)
    # A TypedDict copies its bases' annotations, and has them in no MRO.
    for cls in lineage if issubclass(owner, dict) else [owner]:
        hint = substitute(hint, lineage.get(cls, {}))
    return hint
