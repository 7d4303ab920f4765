"""The codec's public face, where bytes come and go and every failure becomes an `EncodingError`."""

from collections.abc import Callable
from types import UnionType
from typing import Any, Union, get_args, get_origin

import cattrs

from asyncflow.codec import wire
from asyncflow.codec.annotations import describe
from asyncflow.codec.budget import MAX_VALUE_BYTES, SealingBudget, too_deep, too_large
from asyncflow.codec.exceptions import Raised
from asyncflow.codec.matching import always_fits, may_fit
from asyncflow.codec.registry import Registry, cache_key
from asyncflow.codec.shape import Misfit, Shape
from asyncflow.codec.untyped import Loose, Plain
from asyncflow.codec.wire import dumps, parse
from asyncflow.errors import DefinitionError, EncodingError

_DOLLAR = ord("$")


def _refusal(error: Exception, doing: str) -> EncodingError:
    if isinstance(error, RecursionError):
        return too_deep()
    if isinstance(error, Misfit | EncodingError):
        refusal = EncodingError(str(error))
        refusal.__cause__ = error.__cause__
    else:
        refusal = EncodingError(f"the value cannot be {doing}: {type(error).__name__}: {error}")
        refusal.__cause__ = error
    return refusal


def _encoder(shape: Shape) -> Callable[[Any], bytes]:
    dump, as_is = shape.dump, shape.as_is

    def encode(value: Any) -> bytes:
        # Most steps return one of these, and they are too small to need a tag or a budget.
        if (cls := type(value)) in as_is and (
            value is None
            or (cls is int and value.bit_length() <= 64)
            or (cls is str and len(value) <= 1024 and value.isascii())
            or cls is bool
        ):
            return dumps(value)
        try:
            data = dumps(dump(value, SealingBudget(), 0))
        except Exception as error:
            refusal = _refusal(error, "stored")
            raise refusal from refusal.__cause__
        if len(data) > MAX_VALUE_BYTES:
            raise too_large(f"{len(data):,}")
        return data

    return encode


def _decoder(shape: Shape) -> Callable[[bytes], Any]:
    load, as_is = shape.load, shape.as_is
    untyped = isinstance(shape, Plain)

    def decode(data: bytes) -> Any:
        try:
            parsed = parse(data)
            if type(parsed) in as_is or (untyped and _DOLLAR not in data):  # no tags, so there is nothing to walk
                return parsed
            return load(parsed, True)
        except Exception as error:
            refusal = _refusal(error, "read")
            raise refusal from refusal.__cause__

    return decode


class Form:
    """One annotation, with its hooks prepared."""

    __slots__ = ("annotation", "decode", "encode", "optional")

    def __init__(self, annotation: Any, shape: Shape) -> None:
        self.annotation = annotation
        self.encode: Callable[[Any], bytes] = _encoder(shape)
        """Canonical UTF-8 JSON. An `EncodingError` names the field, and leaves the state to the caller."""
        self.decode: Callable[[bytes], Any] = _decoder(shape)
        """A fresh object each time, or an `EncodingError`."""
        self.optional: bool = type(None) in shape.classes or (
            get_origin(annotation) in (Union, UnionType) and type(None) in get_args(annotation)
        )
        """Whether None fits."""

    def same(self, stored: bytes, fresh: bytes) -> bool:
        """Whether two encodings mean one value under today's type. Data that does not fit it never does."""
        if stored == fresh:
            return True
        try:
            old, new = (wire.canonical(parse(self.encode(self.decode(data)))) for data in (stored, fresh))
        except EncodingError:
            return False
        return old == new


class Codec:
    """Forms for annotations. `converter` lends its hooks for the user's own types, and is not changed."""

    def __init__(self, converter: cattrs.Converter | None = None) -> None:
        self._shapes = Registry(converter)
        self._forms: dict[Any, Form] = {}
        self._readers: dict[tuple[Form, Form], Callable[[bytes], Any]] = {}
        self.loose: Callable[[Any], bytes] = _encoder(self._shapes.shape(Loose))
        """Encode a value by its own classes, so that any annotation that it fits can decode it."""
        self.plain: Callable[[bytes], Any] = self.form(Any).decode
        """Any stored value as JSON-like data, with no tags."""

    def form(self, annotation: Any) -> Form:
        """The form of an annotation, or a `DefinitionError`. `Any` stands for none, and means plain JSON."""
        try:
            return self._forms[annotation]
        except (KeyError, TypeError):
            pass
        key = cache_key(annotation)
        form = self._forms.get(key)
        if form is None:
            try:
                shape = self._shapes.shape(annotation)
            except (RecursionError, NameError) as error:
                raise DefinitionError(f"{describe(annotation)} cannot be stored: {error}") from None
            form = self._forms[key] = Form(annotation, shape)
        return form

    def encode(self, annotation: Any, value: Any) -> bytes:
        """By the annotation, or with `Any` by the value's own classes."""
        return self.loose(value) if annotation is Any else self.form(annotation).encode(value)

    def same(self, a: bytes, b: bytes) -> bool:
        """Whether two stored values are alike but for tags and the order of dicts."""
        try:
            return a == b or wire.alike(self.plain(a), self.plain(b))
        except (EncodingError, RecursionError):
            return False

    def fits(self, produced: Any, consumed: Any) -> bool:
        """Whether a value annotated `produced` may go to a `consumed` parameter. True when in doubt."""
        try:
            return may_fit(self._shapes, produced, consumed)
        except DefinitionError:  # `form` reports that one, with a better message
            return True

    def reader(self, produced: Any, consumed: Any) -> Callable[[bytes], Any]:
        """What decodes the output of `form(produced)` for a consumer annotated `consumed`."""
        forms = self.form(produced), self.form(consumed)
        if forms not in self._readers:
            self._readers[forms] = self._reader(*forms)
        return self._readers[forms]

    def _reader(self, source: Form, target: Form) -> Callable[[bytes], Any]:
        if always_fits(self._shapes, source.annotation, target.annotation):
            return source.decode
        if self._shapes.alternatives(source.annotation) == [Any]:
            return target.decode
        return lambda data: target.decode(self.loose(source.decode(data)))

    def encode_error(self, error: BaseException) -> bytes:
        """An exception's arguments and attributes. Its class is for the caller to remember."""
        return _encoder(Raised(type(error), self._shapes))(error)

    def decode_error(self, cls: type[BaseException], data: bytes) -> BaseException:
        error: BaseException = _decoder(Raised(cls, self._shapes))(data)
        return error
