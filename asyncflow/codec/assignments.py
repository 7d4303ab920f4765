"""Which attributes a class's constructor may assign, going by its code."""

import dis
import inspect
from functools import cache


@cache
def assigned_by(cls: type) -> frozenset[str]:
    """It follows the methods that the constructor names, and errs towards too many."""
    methods, found = ["__init__", "__post_init__", "__attrs_pre_init__", "__attrs_post_init__"], set()
    for name in methods:
        for function in filter(inspect.isfunction, (vars(base).get(name) for base in cls.__mro__)):
            code = inspect.unwrap(function).__code__
            methods += [each for each in code.co_names if each not in methods]
            found |= {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_ATTR"}
            if not {"setattr", "__setattr__", "__dict__", "vars"}.isdisjoint(code.co_names):
                found |= {each for each in code.co_consts if type(each) is str and each.isidentifier()}
    return frozenset(found)
