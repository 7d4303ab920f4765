"""How a host hears that a call has left an executor's queue and begun in another process.

An executor's futures cannot tell: a process pool's are "running" while they still queue, and Dask's never are.
So the call takes along a function, which it calls there just before it begins.
"""

import asyncio
import contextlib
import functools
import importlib
import os
from collections.abc import Callable
from concurrent.futures import Executor
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import tempfile

Callback = Callable[[], None]

_POLL_SECONDS = 0.02


class Starts:
    """For an executor that has no way to send word back."""

    def __init__(self) -> None:
        self._expected: dict[str, Callback] = {}

    def expect(self, token: str, on_start: Callback) -> Callback | None:
        """What the call should take along, if anything."""
        self._expected[token] = on_start
        return self._announcer(token)

    def forget(self, token: str) -> None:
        self._expected.pop(token, None)

    def close(self) -> None:
        pass

    def _announcer(self, token: str) -> Callback | None:
        return None

    def _heard(self, token: str) -> None:
        if on_start := self._expected.pop(token, None):
            on_start()


def _touch(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError):  # the reactor has closed
        path.touch()


class _ByFiles(Starts):
    """A process pool is on this machine, so each call leaves an empty file."""

    _folder: "tempfile.TemporaryDirectory[str] | None" = None
    _polling: asyncio.TimerHandle | None = None

    def _announcer(self, token: str) -> Callback:
        import tempfile  # it is slow to load, and few runtimes need it

        self._folder = self._folder or tempfile.TemporaryDirectory(prefix="asyncflow-", ignore_cleanup_errors=True)
        folder = Path(self._folder.name)
        folder.mkdir(0o700, exist_ok=True)  # systems clear old temporary folders away
        if self._polling is None:
            self._polling = asyncio.get_running_loop().call_later(_POLL_SECONDS, self._poll, folder)
        return functools.partial(_touch, folder / token)

    def _poll(self, folder: Path) -> None:
        self._polling = None
        for path in folder.glob("*"):
            path.unlink()
            self._heard(path.name)
        if self._expected:
            self._polling = asyncio.get_running_loop().call_later(_POLL_SECONDS, self._poll, folder)

    def close(self) -> None:
        if self._polling:
            self._polling.cancel()
        if self._folder:
            self._folder.cleanup()


def _log_event(topic: str, token: str) -> None:
    importlib.import_module("distributed").get_worker().log_event(topic, token)


class _ByDaskEvents(Starts):
    def __init__(self, client: Any) -> None:
        super().__init__()
        self._client, self._topic = client, ""

    def _announcer(self, token: str) -> Callback:
        if not self._topic:
            topic = f"asyncflow-{os.urandom(8).hex()}"
            self._client.subscribe_topic(topic, lambda event: self._heard(event[1]))
            self._topic = topic
        return functools.partial(_log_event, self._topic, token)

    def close(self) -> None:
        if self._topic and self._client.status == "running":
            self._client.unsubscribe_topic(self._topic)


def starts_of(executor: Executor) -> Starts:
    # By name, as importing either class would load all of multiprocessing or Dask.
    kinds = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(executor).__mro__}
    if ("distributed", "ClientExecutor") in kinds:
        return _ByDaskEvents(vars(executor)["_client"])
    return _ByFiles() if any(name == "ProcessPoolExecutor" for _, name in kinds) else Starts()
