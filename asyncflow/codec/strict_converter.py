"""Our shapes as a cattrs converter. It is imported only for a user who has passed one, as cattrs is slow to load."""

from collections.abc import Callable
from typing import Any

import cattrs

from asyncflow.codec.budget import Budget
from asyncflow.codec.shape import Shapes


class StrictConverter(cattrs.Converter):
    """A converter whose hooks are shapes, for the user's hook factories. cattrs' stock hooks coerce."""

    def __init__(self, shapes: Shapes) -> None:
        super().__init__(forbid_extra_keys=True, detailed_validation=False)
        self._shapes = shapes

    def get_unstructure_hook(self, type: Any, cache_result: bool = True) -> Callable[[Any], Any]:
        shape = self._shapes.shape(type)
        return lambda value: shape.dump(value, Budget(), 0)

    def get_structure_hook(self, type: Any, cache_result: bool = True) -> Callable[[Any, Any], Any]:
        shape = self._shapes.shape(type)
        return lambda data, _: shape.load(data)

    def unstructure(self, obj: Any, unstructure_as: Any = None) -> Any:
        return self.get_unstructure_hook(type(obj) if unstructure_as is None else unstructure_as)(obj)

    def structure(self, obj: Any, cl: Any) -> Any:
        return self.get_structure_hook(cl)(obj, cl)
