from datetime import date
from fractions import Fraction

import attrs
import cattrs
import pytest
from cattrs.gen import make_dict_structure_fn, make_dict_unstructure_fn, override
from cattrs.preconf.json import make_converter
from cattrs.strategies import configure_tagged_union, include_subclasses

from asyncflow.codec import Codec
from asyncflow.errors import DefinitionError, EncodingError
from tests.codec.samples import Box, Cat, Dog, Item, Level, Lion, assert_survives


@pytest.fixture(params=[cattrs.Converter, make_converter])
def converter(request):
    converter = request.param()
    converter.register_unstructure_hook(Fraction, lambda value: (value.numerator, value.denominator))
    converter.register_structure_hook(Fraction, lambda data, _: Fraction(*data))
    return converter


def test_hooks_are_used_wherever_their_type_appears(converter):
    codec, half = Codec(converter), Fraction(1, 2)
    assert codec.form(Fraction).encode(half) == b"[1,2]"
    assert_survives(Box[Fraction], Box(half), codec)
    assert_survives(dict[Fraction, Fraction | None], {half: half}, codec)
    assert_survives(list[Fraction | list[int]], [half, [1, 2]], codec)


def test_everything_else_stays_strict_and_their_converter_stays_lenient(converter):
    converter.register_structure_hook(int, lambda data, _: int(data))
    codec = Codec(converter)
    assert_survives(tuple[bytes, date, Level, int | str], (b"a", date(2024, 1, 1), Level.LOW, "1"), codec)
    for annotation, data in (int, b"1.9"), (Item, b'{"sku": null}'), (Level, b"true"), (Fraction, b"[1,0]"):
        with pytest.raises(EncodingError):
            codec.form(annotation).decode(data)
    with pytest.raises(EncodingError):
        codec.form(Fraction).encode(1)
    assert converter.structure({"sku": None, "more": 1}, Item) == Item("None")


def test_a_hook_factory_is_given_the_strict_converter(converter):
    rename = {"name": override(rename="Name")}
    converter.register_unstructure_hook_factory(
        attrs.has, lambda cls, strict: make_dict_unstructure_fn(cls, strict, **rename)
    )
    converter.register_structure_hook_factory(
        attrs.has, lambda cls, strict: make_dict_structure_fn(cls, strict, **rename)
    )
    form = Codec(converter).form(Cat)
    assert form.encode(Cat("a")) == b'{"Name":"a"}'
    assert form.decode(b'{"Name":"a"}') == Cat("a")
    for data in b'{"Name":null}', b'{"Name":"a","age":1}':
        with pytest.raises(EncodingError):
            form.decode(data)
    with pytest.raises(EncodingError, match="Lion"):
        form.encode(Lion("a", 1))


def test_cattrs_strategies_are_honoured(converter):
    configure_tagged_union(Item | Dog, converter)
    include_subclasses(Cat, converter)
    codec = Codec(converter)
    assert codec.form(Item | Dog).encode(Dog("a")) == b'{"name":"a","_type":"Dog"}'
    assert_survives(Item | Dog, Dog("a"), codec)
    assert_survives(Cat, Lion("a", 1), codec)


def test_an_unknown_type_needs_a_way_back(converter):
    converter.register_unstructure_hook(range, list)
    for annotation in range, slice:
        with pytest.raises(DefinitionError, match=annotation.__name__):
            Codec(converter).form(annotation)


def test_a_subclass_is_not_narrowed_by_the_hooks_it_inherits(converter):
    converter.register_unstructure_hook(Cat, lambda cat: cat.name)
    converter.register_structure_hook(Cat, lambda name, _: Cat(name))
    with pytest.raises(EncodingError, match="do not give a Lion back"):
        Codec(converter).form(Lion).encode(Lion("a", 1))
