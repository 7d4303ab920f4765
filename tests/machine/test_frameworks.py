"""A task can be handed to a framework that inspects its callbacks."""

import inspect
import typing

from asyncflow import Machine


def test_a_task_looks_like_a_coroutine_function_with_its_own_parameters():
    @Machine("tools").task
    def search(query: str, most: int = 3) -> list[str]:
        return [query] * most

    assert inspect.iscoroutinefunction(search)
    assert str(inspect.signature(search)) == "(query: str, most: int = 3) -> list[str]"
    assert typing.get_type_hints(search) == {"query": str, "most": int, "return": list[str]}
