"""Finding the machines that a machine needs, by following the names in its tasks' code."""

import functools
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from asyncflow.machine.machine import Machine
from asyncflow.machine.task import Task

_LIBRARIES = sys.stdlib_module_names | {"asyncflow"}
_LARGEST_TABLE = 1000


def machines_in(values: Iterable[Any]) -> list[Machine[Any, Any]]:
    return list(dict.fromkeys(each for each in values if issubclass(type(each), Machine)))


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _mentioned_by(function: FunctionType) -> Iterator[object]:
    codes = list(_codes(function.__code__))
    names = {name: None for code in codes for name in code.co_names}
    texts = {constant for code in codes for constant in code.co_consts if isinstance(constant, str)}
    yield from (machine for machine in machines_in(function.__globals__.values()) if machine.name in texts)
    yield function.__defaults__
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    # `billing.charge` is two names, so each name is also looked up in each module that one of them gives.
    spaces = [function.__globals__]
    for space in spaces:
        for value in [space[name] for name in names if name in space]:
            if type(value) is not ModuleType:
                yield value
            elif not any(vars(value) is known for known in spaces):
                spaces.append(vars(value))


def _leads_to(value: Any) -> Iterable[object]:
    # Types are compared rather than instances asked, as asking would wake a lazy proxy.
    kind = type(value)
    if issubclass(kind, Machine):
        return [*value.tasks.values()]
    if issubclass(kind, Task):
        return value.machine, value.fn
    if issubclass(kind, functools.partial):
        return value.func, value.args, value.keywords
    if kind in (MethodType, staticmethod, classmethod):
        return [value.__func__]
    if kind in (dict, list, tuple, set, frozenset):
        return () if len(value) > _LARGEST_TABLE else [*(value.values() if kind is dict else value)]
    if kind is not FunctionType and not issubclass(kind, type):
        return [kind]
    if str(value.__module__).partition(".")[0] in _LIBRARIES:
        return ()
    return _mentioned_by(value) if kind is FunctionType else [*vars(value).values(), *value.__bases__]


def with_needed(machines: Iterable[Machine[Any, Any]]) -> list[Machine[Any, Any]]:
    """The machines, then those whose tasks they use or that they start as children."""
    found: list[Any] = list(dict.fromkeys(machines))
    seen = set(map(id, found))
    for value in found:
        for each in _leads_to(value):
            if id(each) not in seen:
                seen.add(id(each))
                found.append(each)
    return machines_in(found)
