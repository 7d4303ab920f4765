"""Stands in front of moto, and adds what SWF has and moto lacks: paging, long polls and faults on demand."""

import asyncio
import contextlib
import json
import uuid
from collections import defaultdict, deque

import aiohttp
import botocore.session
from aiohttp import web
from botocore.validate import validate_parameters

MODEL = botocore.session.get_session().get_service_model("swf")
POLL, RESPOND, GET = "PollForDecisionTask", "RespondDecisionTaskCompleted", "GetWorkflowExecutionHistory"
NEXT_PAGE = "a further page of a decision task"
JSON = "application/x-amz-json-1.0"


class Fault(Exception):
    def __init__(self, code, status=400):
        self.code, self.status = code, status


class Proxy:
    def __init__(self, moto):
        self.calls = defaultdict(list)
        self.faults = defaultdict(deque)
        self.longest_page = 1000
        self.empty_pages = False
        self.holds_polls = True
        self.open_polls = 0
        self.own_errors = []
        self._moto, self._rest, self._turn = moto, {}, asyncio.Lock()

    @contextlib.asynccontextmanager
    async def serving(self):
        app = web.Application()
        app.router.add_post("/", self._serve)
        runner = web.AppRunner(app, access_log=None)
        async with aiohttp.ClientSession() as self._http:
            await runner.setup()
            try:
                await web.TCPSite(runner, "127.0.0.1", 0).start()
                self.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
                yield self
            finally:
                self.holds_polls = False
                await runner.cleanup()
        assert not self.own_errors

    async def moto(self, operation, **arguments):
        headers = {
            "X-Amz-Target": f"SimpleWorkflowService.{operation}",
            "Content-Type": JSON,
            "Authorization": "AWS4-HMAC-SHA256 Credential=testing/20240101/us-east-1/swf/aws4_request",
        }
        async with self._turn, self._http.post(self._moto, data=json.dumps(arguments), headers=headers) as response:
            text = await response.text()
        assert response.status < 500, text
        reply = json.loads(text or "{}")
        if response.status != 200:
            raise Fault(reply["__type"].rpartition("#")[2])
        return reply

    async def _serve(self, request):
        operation = request.headers["X-Amz-Target"].rpartition(".")[2]
        try:
            reply, status = await self._answer(request, operation, await request.json()), 200
        except Fault as fault:
            reply, status = {"__type": fault.code, "message": "from the proxy"}, fault.status
        except ConnectionError:
            reply, status = {}, 400
        except Exception as error:
            self.own_errors.append(error)
            raise
        return web.Response(text=json.dumps(reply), status=status, content_type=JSON)

    async def _answer(self, request, operation, arguments):
        model = MODEL.operation_model(operation)
        validate_parameters(arguments, model.input_shape)
        assert arguments.get("maximumPageSize", 0) <= 1000
        kind = NEXT_PAGE if operation == POLL and "nextPageToken" in arguments else operation
        self.calls[kind].append(dict(arguments))
        if self.faults[kind]:
            raise self.faults[kind].popleft()
        if token := arguments.pop("nextPageToken", None):
            asked, whole, skip = self._rest[token]
            assert asked == (operation, arguments), "a token holds only for the same call with the same arguments"
        else:
            whole = await (self._poll(request, arguments) if operation == POLL else self.moto(operation, **arguments))
            skip = self.empty_pages
        if "events" not in whole:
            return whole
        size = 0 if skip else min(arguments.get("maximumPageSize") or 1000, self.longest_page)
        reply = whole | {"events": whole["events"][:size]}
        if rest := whole["events"][size:]:
            token = reply["nextPageToken"] = uuid.uuid4().hex
            self._rest[token] = (operation, arguments), whole | {"events": rest}, self.empty_pages and not skip
        validate_parameters(reply, model.output_shape)
        return reply

    async def _poll(self, request, arguments):
        self.open_polls += 1
        try:
            while request.transport is not None:
                reply = await self.moto(POLL, **arguments)
                if reply.get("taskToken") or not self.holds_polls:
                    return reply
                await asyncio.sleep(0.02)
            return {"taskToken": ""}
        finally:
            self.open_polls -= 1
