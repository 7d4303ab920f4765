"""Deciders for Amazon SWF, reading history through the same strategies and queries as the runtime."""

try:
    import aiobotocore  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "asyncflow.swf needs the extra 'swf'. Install it with pip install '/path/to/asyncflow[swf]' or "
        "pip install 'asyncflow[swf] @ git+<repository URL>'; the package named asyncflow on PyPI is another project",
        name=error.name,
    ) from error

from asyncflow.swf.events import SwfEvent
from asyncflow.swf.host import SwfHost
from asyncflow.swf.queries import SwfHistory
from asyncflow.swf.tasks import Decider, Decision, DecisionTask, decision

__all__ = ["Decider", "Decision", "DecisionTask", "SwfEvent", "SwfHistory", "SwfHost", "decision"]
