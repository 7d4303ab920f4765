"""Stand-ins for lists and dicts that most runs never fill, since each real one is work for the garbage collector.

They cannot be changed, so a writer makes its own first: `self.items = self.items or []`.
"""

from types import MappingProxyType
from typing import Any

NO_LIST: Any = ()
NO_DICT: Any = MappingProxyType({})
