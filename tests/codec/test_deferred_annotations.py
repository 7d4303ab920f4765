"""From Python 3.14 an annotation may name what does not exist, without being a string."""

import sys
from dataclasses import InitVar, dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple, TypedDict

import attrs
import pytest

from asyncflow.errors import DefinitionError
from tests.codec.samples import Cat, assert_survives, codec

if TYPE_CHECKING:
    from logging import Logger

pytestmark = pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are deferred from Python 3.14")


@pytest.mark.parametrize("define", [dataclass, attrs.define])
def test_only_the_annotations_of_fields_need_exist(define):
    @define
    class Tree:
        log: ClassVar[Logger]
        children: list[Tree]  # noqa: F821
        pet: Cat | None = None

    assert_survives(Tree, Tree([Tree([], Cat("a"))]))


def test_a_parameter_of_the_constructor_need_not_exist():
    @dataclass
    class Job:
        name: str
        log: InitVar[Logger | None] = None

    assert_survives(Job, Job("a"))


def test_tuples_and_dicts_may_name_themselves():
    class Link(NamedTuple):
        next: Link | None  # noqa: F821

    class Entry(TypedDict):
        next: Entry | None  # noqa: F821

    assert_survives(Link, Link(Link(None)))
    assert_survives(Entry, {"next": {"next": None}})


def test_a_field_whose_type_does_not_exist_is_named():
    @dataclass
    class Job:
        log: Logger

    with pytest.raises(DefinitionError, match=r"Job\.log: .*Logger"):
        codec.form(Job)


def test_an_exception_keeps_what_its_other_annotations_describe():
    class Lost(Exception):
        def __init__(self, pet: Cat, log: Logger | None = None):
            self.pet = pet

    assert codec.decode_error(Lost, codec.encode_error(Lost(Cat("a")))).pet == Cat("a")
