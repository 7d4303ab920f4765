"""What a decorator's wrapper does with the function beneath it.

`functools.wraps` makes a wrapper claim that function's parameters, even if it supplies some of them itself, and
nothing says whether a plain wrapper hands a coroutine on or runs it. Both can only be read from its code.
"""

import ast
import contextlib
import inspect
from types import FunctionType
from typing import NamedTuple

_RUNNERS = frozenset({"run", "run_until_complete", "run_coroutine_threadsafe", "run_sync", "async_to_sync"})


class Supplied(NamedTuple):
    positions: frozenset[int]
    keywords: frozenset[str]


def _named_by(function: FunctionType) -> dict[str, object]:
    found = {name: function.__globals__.get(name) for name in function.__code__.co_names}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            found[name] = cell.cell_contents
    return found


def blocks(wrapper: FunctionType, wrapped: object) -> bool:
    """Whether a plain wrapper runs the coroutine to its end, itself or through a helper."""
    helpers = [each for each in _named_by(wrapper).values() if type(each) is FunctionType and each is not wrapped]
    return any(not _RUNNERS.isdisjoint(each.__code__.co_names) for each in (wrapper, *helpers))


def supplied_by(wrapper: FunctionType, wrapped: object) -> Supplied | None:
    """The arguments that the wrapper always adds to those that it is given, or None if that is not plain to see."""
    try:
        source = inspect.getsource(wrapper.__code__)
        nodes = list(ast.walk(ast.parse(f"if True:\n{source}" if source[:1].isspace() else source)))
    except (OSError, SyntaxError):
        return None
    own = next((node.args for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)), None)
    if own is None:
        return None
    names = {name for name, value in _named_by(wrapper).items() if value is wrapped}
    calls = [node for node in nodes if isinstance(node, ast.Call) and _name(node.func) in names]
    readings = {_read(call, own, nodes) for call in calls}
    return readings.pop() if len(readings) == 1 else None


def _name(node: ast.AST) -> str | None:
    return node.id if isinstance(node, ast.Name) else None


def _read(call: ast.Call, own: ast.arguments, nodes: list[ast.AST]) -> Supplied | None:
    positional = {each.arg for each in (*own.posonlyargs, *own.args)}
    given = positional | {each.arg for each in own.kwonlyargs}
    fixed = list(call.args)
    if own.vararg:
        last = fixed.pop() if fixed else None
        is_rebound = any(
            isinstance(node, ast.Name) and node.id == own.vararg.arg and isinstance(node.ctx, ast.Store)
            for node in nodes
        )
        if is_rebound or not (isinstance(last, ast.Starred) and _name(last.value) == own.vararg.arg):
            return None
    passed = {_name(each) for each in (*fixed, *[keyword.value for keyword in call.keywords])}
    stored = _stored_in(own.kwarg.arg, nodes) if own.kwarg else set()
    if stored is None or not positional <= passed or any(isinstance(each, ast.Starred) for each in fixed):
        return None
    if any(each.arg is None and not (own.kwarg and _name(each.value) == own.kwarg.arg) for each in call.keywords):
        return None
    keywords = {each.arg for each in call.keywords if each.arg and _name(each.value) not in given} - given
    positions = [index for index, each in enumerate(fixed) if _name(each) not in given]
    return Supplied(frozenset(positions), frozenset(keywords | stored))


def _stored_in(kwargs: str, nodes: list[ast.AST]) -> set[str] | None:
    """The keys of each `kwargs["key"] = ...`, or None if anything else is done with it than to pass it on."""
    keys = [
        str(node.slice.value)
        for node in nodes
        if isinstance(node, ast.Subscript)
        and _name(node.value) == kwargs
        and isinstance(node.ctx, ast.Store)
        and isinstance(node.slice, ast.Constant)
    ]
    passes = sum(isinstance(node, ast.keyword) and not node.arg and _name(node.value) == kwargs for node in nodes)
    return set(keys) if sum(_name(node) == kwargs for node in nodes) == len(keys) + passes else None
