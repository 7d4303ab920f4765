"""One decision task's history as a `HistorySource`.

SWF sends the first page with the task, and each further one only for the same arguments as the poll.
So its pages are kept as they come, and cut to the sizes that the strategy asks for. No page is fetched
twice, however many queries the decider makes.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from botocore.exceptions import BotoCoreError, ClientError

from asyncflow.errors import StoreError
from asyncflow.history.pages import HistoryPage, Tokens, check_page_size
from asyncflow.swf.events import SwfEvent, parse

LARGEST_PAGE = 1000

Reply = Mapping[str, Any]


class SwfSource:
    def __init__(self, client: Any, poll: Mapping[str, Any], reply: Reply) -> None:
        """`poll` holds the arguments of the call that gave `reply`."""
        self.run_id: str = reply["workflowExecution"]["runId"]
        self.task_list: str = poll["taskList"]["name"]
        self.identity: str = poll["identity"]
        self.largest_asked = 0
        self.failure: StoreError | None = None
        """Set once a read has failed. Nothing that is decided after that may be sent."""
        self._client, self._poll, self._execution = client, poll, reply["workflowExecution"]
        self._tokens = Tokens(self.run_id, reply["taskToken"])
        self._events: list[SwfEvent] = []
        self._first: SwfEvent | None = None
        self._lock = asyncio.Lock()
        self._keep(reply)

    def _keep(self, reply: Reply) -> None:
        self._next: str | None = reply.get("nextPageToken")
        for event in map(parse, reply.get("events", ())):
            if self._events and event.seq != self._events[-1].seq - 1:
                raise self._fail(f"SWF sent event {event.seq} after event {self._events[-1].seq}")
            self._events.append(event)
            if event.seq == 1:
                self._first = event

    def _fail(self, reason: object) -> StoreError:
        self.failure = StoreError(f"cannot read the history of workflow {self._execution['workflowId']!r}: {reason}")
        return self.failure

    async def _call(self, operation: Callable[..., Awaitable[Reply]], **arguments: Any) -> Reply:
        if self.failure is not None:
            raise self.failure
        try:
            return await operation(**arguments)
        except (BotoCoreError, ClientError) as error:
            raise self._fail(error) from error

    async def _fill(self, count: int) -> None:
        """Have the newest `count` events at hand."""
        async with self._lock:
            while len(self._events) < count:
                if not self._next:
                    raise self._fail("SWF's pages ended before its first event")
                self._keep(
                    await self._call(self._client.poll_for_decision_task, **self._poll, nextPageToken=self._next)
                )

    async def head(self) -> int:
        await self._fill(1)
        return self._events[0].seq

    def gave(self, event: object) -> bool:
        index = self._events[0].seq - event.seq if isinstance(event, SwfEvent) else -1
        return 0 <= index < len(self._events) and self._events[index] is event

    async def page(self, size: int = 1000, token: str | None = None) -> HistoryPage:
        size = min(check_page_size(size), LARGEST_PAGE)
        self.largest_asked = max(self.largest_asked, size)
        head = await self.head()
        start = head - self._tokens.place(token, head)
        stop = min(start + size, head)
        await self._fill(stop)
        return HistoryPage(self._events[start:stop], self._tokens.at(head - stop))

    async def first_event(self) -> SwfEvent:
        """If no page so far has held it, it is read from the other end of the history."""
        arguments = {"domain": self._poll["domain"], "execution": self._execution, "maximumPageSize": 1}
        async with self._lock:
            while self._first is None:
                reply = await self._call(self._client.get_workflow_execution_history, **arguments)
                if reply["events"] and reply["events"][0]["eventId"] == 1:
                    self._first = parse(reply["events"][0])
                elif reply["events"] or not reply.get("nextPageToken"):
                    raise self._fail("SWF did not send its first event")
                else:
                    arguments["nextPageToken"] = reply["nextPageToken"]
            return self._first
